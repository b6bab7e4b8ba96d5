"""Fast arithmetic, true answers: descend, check in float64, and go on with more care if needed.

The rungs are pair steps on float32 blocks, pair steps on float64 blocks, and Newton steps. A
solve moves down one only when the rung that it is on stalls, or stops shrinking the true gap.
"""

import contextlib
import copy
import math
from typing import Any

import numpy as np

from gpusmo.kernels import maths
from gpusmo.kernels.cpu.newton import NewtonDescent, newton_plan
from gpusmo.kernels.problem import (
    FORMULAS,
    Batch,
    Flags,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
    summed,
)
from gpusmo.kernels.protocol import Backend, Descent, Gram, Plan, product
from gpusmo.solver.audit import audit, check_agreement
from gpusmo.solver.ledger import Ledger
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.records import Settings, Solution, Stop
from gpusmo.solver.resources import memory_budget
from gpusmo.solver.rounds import Method, descend

# Descents aim at this share of tol, which leaves the rest, and as much again, for drift.
_AIM = 0.9
# How much larger the drift may be, at some row, than at any that the audit drew.
_UNSEEN_DRIFT = 2.5
# Rows within this many times the drift of violating the KKT conditions are refreshed.
_REFRESH_BAND = 20
# So are all the support vectors, for an exact objective, if that adds at most this share of work.
_CHEAP_REFRESH = 0.05
# Predictions stay in float32 while their error is at most this share of tol. It is about the
# drift, or the second share of Σ|Kβ| where many equal terms round the same way.
_PREDICTION_DRIFT, _SINGLE_ROUNDING = 0.5, 1e-8
# Up to this many rows float64 costs little, and is used throughout.
_SMALL = 1024
# float32 is tried only for magnitudes within this factor of 1, and for tol above the next.
_SINGLE_RANGE, _SINGLE_TOL = 1e12, 1e-6
# An infinite bound stands at this many times 1/K. By then float64 has no digit left to give.
_RUNAWAY = 1e12
# Bytes that a position takes in a batch, its solution and the checks on them.
_POSITION_BYTES = 400
# Below this, halving the budget after running out of memory has nothing left to give.
_LEAST_BUDGET = 1 << 20

_EPSILON = float(np.finfo(np.float64).eps)
_EVERY = slice(None)


class Solver:
    """Solves batches over one set of points. Use it as a context manager."""

    def __init__(
        self, backend: Backend, points: Points, kernel: Kernel, settings: Settings
    ) -> None:
        self._backend, self._points, self._kernel = backend, points, kernel
        self._settings = settings
        self._ledger = Ledger(settings)
        self.counts = self._ledger.counts
        self._exit = contextlib.ExitStack()
        self._gram: Gram | None = None
        self._solves = 0
        # What predictions need. Solving only ever raises it.
        self.precision: Precision = np.float64 if len(points.rows) <= _SMALL else np.float32

    def __enter__(self) -> "Solver":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._backend.activate())
            self._budget = memory_budget(self._backend, self._settings.cache_size)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._gram = None
        self._exit.close()

    @property
    def batch_limit(self) -> int:
        """The most positions to put in one batch."""
        return int(np.clip(self._budget // _POSITION_BYTES, 1 << 16, 1 << 21))

    @property
    def finest_gap(self) -> float:
        """The least gap worth asking for, where β is about 1, once a batch has been solved.

        Outputs that cancel to zero show no noise, so a finer one can be chased for minutes.
        """
        return 4 * _EPSILON * min(1.0, self._magnitude)

    def matrix(self) -> Floats:
        """The whole Gram matrix, in float64 on the host."""
        size = len(self._points.rows)
        everything = Lists.single(np.arange(size))
        return self._operator(np.float64).blocks(everything, size)[0]

    def solve(self, batch: Batch, spent: Ints | int = 0) -> Solution:
        """`spent` is the steps that each problem has taken before, and that its limit covers."""
        ledger = self._ledger
        settled = batch.outputs is not None and _largest(batch.beta) > 0
        batch = self._prepare(batch, spent)
        self._solves += 1
        pending, hopeful = np.ones((2, len(batch)), np.bool_)
        best_gap, best_objective = np.full((2, len(batch)), np.inf)
        newton, noise = False, 0.0
        while True:
            targets = np.where(pending, np.maximum(_AIM * batch.tol, noise), np.inf)
            self._run_waves(batch, targets, self._method(newton, settled))
            batch.base = None
            optimality, noise = self._verify(batch, pending)
            gap, stalled = optimality.gap, ledger.stalled
            ledger.objective = optimality.objective
            unmet = gap > np.maximum(batch.tol, 2 * noise)
            if not unmet.any():
                break
            closer, settled = gap < best_gap / 2, not stalled.any()
            if newton:
                # The last rung goes on while the objective falls by more than its rounding.
                blur = noise * batch.total(np.abs(batch.beta))
                hopeful &= ~pending | closer | (ledger.objective < best_objective - blur)
            ledger.forgive()
            tried, pending = pending, unmet & hopeful & ledger.may_go_on(_EVERY)
            if not pending.any():
                break
            if not newton and (pending & tried & (stalled | ~closer)).any():
                newton = self._current.precision is np.float64 or bool(stalled[pending].any())
                self._go_double(batch)
            best_gap = np.minimum(gap, best_gap)
            best_objective = np.minimum(ledger.objective, best_objective)

        ledger.close(ledger.objective, gap)
        assert batch.outputs is not None
        thresholds, stop = optimality.thresholds(), self._reasons(batch, gap, noise)
        return Solution(
            batch.beta, batch.outputs, thresholds, gap, ledger.objective, ledger.steps, stop
        )

    def _prepare(self, batch: Batch, spent: Ints | int) -> Batch:
        """A private copy of the batch, with finite bounds and outputs."""
        batch = copy.copy(batch)
        batch.beta = batch.beta.copy()
        if self._gram is None:
            single = self.precision is np.float32 and batch.tol.min() >= _SINGLE_TOL
            self._operator(np.float32 if single else np.float64)
        reach = max(float(batch.upper.max()), -float(batch.lower.min()))
        floor = np.full(len(batch), -np.inf)
        if reach == math.inf:
            pull = _largest(batch.linear) or 1.0
            reach = _RUNAWAY * pull / (self._magnitude or 1.0)
            open_above, open_below = np.isinf(batch.upper), np.isinf(batch.lower)
            floor[batch.total(open_above | open_below) > 0] = -reach * pull / 4
            batch.upper = np.where(open_above, reach, batch.upper)
            batch.lower = np.where(open_below, -reach, batch.lower)
        if not 1 / _SINGLE_RANGE < reach <= 10 * _SINGLE_RANGE:
            self._operator(np.float64)
        if batch.outputs is None:
            batch.outputs = np.zeros(batch.beta.shape[1])
            if batch.beta.any():
                self._recompute(
                    self._current, batch, np.ones(len(batch.outputs), np.bool_), "start"
                )
        else:
            batch.outputs = batch.outputs.copy()
        support = int(np.count_nonzero(batch.beta != 0))
        objective = Optimality(batch).objective if support else np.zeros(len(batch))
        self._ledger.open(objective, support, floor, spent)
        return batch

    @property
    def _current(self) -> Gram:
        assert self._gram is not None
        return self._gram

    def _operator(self, precision: Precision) -> Gram:
        """Make the Gram operator one of at least this precision."""
        if self._gram is not None and precision in (np.float32, self._gram.precision):
            return self._gram
        self._gram = None
        arguments = (self._points, self._kernel, precision, self.counts)
        self._gram = gram = self._ledger.timed("prepare", self._backend.gram, *arguments)
        self._magnitude = _largest_value(self._kernel, gram.largest_norm)
        if precision is np.float64:
            self.precision = np.float64
            if not (self._magnitude < 1e150 and gram.largest_norm < 1e300):
                raise _overflow(self._kernel)
        else:
            scales = (self._magnitude, gram.largest_norm, self._kernel.gamma or 1.0)
            if not all(1 / _SINGLE_RANGE < scale < _SINGLE_RANGE for scale in scales):
                del gram
                return self._operator(np.float64)
        return gram

    def _go_double(self, batch: Batch) -> None:
        if self._current.precision is np.float32:
            self._operator(np.float64)
            self._recompute(self._current, batch, np.ones(batch.beta.shape[1], np.bool_))

    def _recompute(
        self, gram: Gram, batch: Batch, positions: Flags, phase: str = "refresh"
    ) -> None:
        assert batch.outputs is not None
        weights = summed(batch.beta)
        batch.outputs[positions] = self._ledger.timed(
            phase, product, gram, batch, positions, weights
        )

    def _plan(self, gram: Gram, batch: Batch) -> Plan:
        return gram.plan(batch, self._settings.working_set_size, self._budget)

    def _method(self, newton: bool, settled: bool) -> Method:
        shrinking = self._settings.shrinking
        if newton:
            self._current.release()
            return Method(self._newton_plan, NewtonDescent, shrinking, False, settled)
        return Method(self._plan, self._start, shrinking, True, settled)

    def _newton_plan(self, gram: Gram, batch: Batch) -> Plan:
        return newton_plan(batch, self._budget)

    def _start(self, gram: Gram, batch: Batch, plan: Plan) -> Descent:
        return gram.descent(batch, plan, self._settings.selection == "second_order")

    def _run_waves(self, batch: Batch, targets: Floats, method: Method) -> None:
        """Descend on the problems with a finite target, as many at a time as the budget allows."""
        waiting = np.isfinite(targets).nonzero()[0]
        while len(waiting):
            try:
                plan = method.plan(self._current, batch)
                if plan.resident:
                    self._gram = self._ledger.timed("resident", self._current.resident)
                    plan = method.plan(self._gram, batch)
                while len(waiting):
                    self._run_wave(batch, targets, waiting[: plan.wave], method)
                    waiting = waiting[plan.wave :]
            except MemoryError:
                if self._budget <= _LEAST_BUDGET:
                    raise
                self._budget //= 2
                self._current.release()

    def _run_wave(self, batch: Batch, targets: Floats, problems: Ints, method: Method) -> None:
        """The batch changes only when the wave ends, so one that fails can be run again."""
        assert batch.outputs is not None
        wave, positions = (
            batch.take(problems) if len(problems) < len(batch) else (copy.copy(batch), _EVERY)
        )
        descend(self._current, wave, targets[problems], problems, method, self._ledger)
        batch.beta[:, positions], batch.outputs[positions] = wave.beta, wave.outputs

    def _verify(self, batch: Batch, changed: Flags) -> tuple[Optimality, float]:
        """Make the outputs that decide the gap true. Also returns float64's noise in an output."""
        optimality, gram = Optimality(batch), self._current
        # Each solve audits other rows: a warm start's drift lies in those that were not refreshed.
        check = self._ledger.timed("audit", audit, self._points, self._kernel, batch, self._solves)
        drift, tol = check.drift(batch), float(batch.tol.min())
        noise = 4 * _EPSILON * _largest(batch.linear)
        if not math.isfinite(drift):
            raise _overflow(self._kernel)
        if max(drift, _SINGLE_ROUNDING * check.magnitude) > _PREDICTION_DRIFT * tol:
            self.precision = np.float64
        # The audit can miss a few rows far from the centre; this is one term's error at those.
        cancellation = 1 + self._kernel.radial * self._kernel.gamma * gram.largest_norm
        term = self._magnitude * cancellation * _largest(batch.beta)
        worst = max(_UNSEEN_DRIFT * drift, term * float(np.finfo(gram.precision).eps) / 2)
        if worst > (1 - _AIM) * tol:
            stale, support = optimality.contenders(_REFRESH_BAND * worst), batch.beta.any(axis=0)
            if (batch.total(support) ** 2).sum() < _CHEAP_REFRESH * self.counts.kernel_values:
                stale |= support
            stale &= changed.repeat(batch.sizes)
            stale[check.positions] = True
            self._refresh(batch, stale)
            # Two float64 computations now stand side by side, and differ only by rounding.
            noise = max(noise, check.drift(batch))
            check_agreement(
                self._kernel, self._backend.name, noise - tol, check.magnitude * cancellation
            )
            optimality = Optimality(batch)
        return optimality, noise

    def _refresh(self, batch: Batch, stale: Flags) -> None:
        """Compute some outputs again from β, in float64."""
        if self._current.precision is np.float64:
            self._recompute(self._current, batch, stale)
            return
        needed = np.zeros(len(self._points.rows), np.bool_)
        needed[batch.rows[stale | batch.beta.any(axis=0)]] = True
        arguments = (self._points.take(needed.nonzero()[0]), self._kernel, np.float64, self.counts)
        exact = self._ledger.timed("refresh", self._backend.gram, *arguments)
        self._recompute(exact.subset(np.maximum(needed.cumsum() - 1, 0)), batch, stale)

    def _reasons(self, batch: Batch, gap: Floats, noise: float) -> Ints:
        ledger = self._ledger
        stop = np.zeros(len(batch), np.int64)
        short = np.maximum(gap, noise) > batch.tol
        if short.any():
            if self._magnitude > float(np.finfo(np.float32).max):
                raise _overflow(self._kernel)
            stop[short] = Stop.MAX_TIME if ledger.out_of_time() else Stop.PRECISION
            stop[short & (ledger.steps_left(_EVERY) <= 0)] = Stop.MAX_ITER
        stop[ledger.unbounded(_EVERY)] = Stop.UNBOUNDED
        return stop


def _largest(values: Floats) -> float:
    return max(float(values.max()), -float(values.min()))


def _largest_value(kernel: Kernel, largest_norm: float) -> float:
    """A bound on |K|, given the largest squared norm."""
    if kernel.name == "poly":
        return maths.polynomial(largest_norm, kernel.gamma, abs(kernel.coef0), kernel.degree)
    return 1.0 if kernel.name in FORMULAS and kernel.name != "linear" else largest_norm


def _overflow(kernel: Kernel) -> ValueError:
    remedy = ", or lower gamma or degree" if kernel.name == "poly" else ""
    return ValueError(
        f"The values of the {kernel.name} kernel overflow on this data: they are too large for "
        f"the dual coefficients to be finite and accurate. Scale the features down{remedy}."
    )
