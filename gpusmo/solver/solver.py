"""Fast arithmetic, true answers: descend, check in float64, and go on with more care if needed.

The rungs are pair steps on float32 blocks, pair steps on float64 blocks, and Newton steps. A
solve moves down one only when the rung that it is on stalls, or stops shrinking the true gap.
"""

import contextlib
import copy
import math
from functools import partial
from typing import Any

import numpy as np

from gpusmo.kernels import maths
from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import (
    FORMULAS,
    Batch,
    Flags,
    Floats,
    Ints,
    Kernel,
    Points,
    Precision,
    summed,
)
from gpusmo.kernels.protocol import Backend
from gpusmo.solver import tiny
from gpusmo.solver.gram import Gram, load_gram
from gpusmo.solver.journal import Journal
from gpusmo.solver.locality import local_order
from gpusmo.solver.memory import Budget
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.plan import Plan
from gpusmo.solver.records import Neighbour, Settings, Solution, Stop
from gpusmo.solver.rounds import Method, descend, make_resident
from gpusmo.solver.screening import screen
from gpusmo.solver.statistics import OutOfTimeError, Statistics
from gpusmo.solver.verification import Verifier, snap_to_bounds

# Up to this many rows float64 costs little, and is used throughout.
_SMALL = 1024
# float32 is tried only for magnitudes within this factor of 1, and for tol above the next.
_SINGLE_RANGE, _SINGLE_TOL = 1e12, 1e-6
# Where kernel values are larger than this, a problem that pair steps cannot solve is refused.
_HOPELESS = float(np.finfo(np.float32).max)
# An infinite bound stands at this many times 1/K. By then float64 has no digit left to give.
_RUNAWAY = 1e12
# Bytes that a position takes in a batch, its solution and the checks on them.
_POSITION_BYTES = 400
# The fewest and the most positions in a batch. More spread the cost of a round over more problems.
_BATCH_RANGE = 1 << 12, 1 << 21
# Below this, halving the budget after running out of memory has nothing left to give.
_LEAST_BUDGET = 1 << 20

_EPSILON = float(np.finfo(np.float64).eps)


class Solver:
    """Solves batches over one set of points. Use it as a context manager."""

    def __init__(
        self, backend: Backend, points: Points, kernel: Kernel, settings: Settings
    ) -> None:
        self._backend, self._points, self._kernel = backend, points, kernel
        self._settings = settings
        self._statistics = Statistics(settings, backend.counts)
        self.counts = self._statistics.counts
        self._exit = contextlib.ExitStack()
        self._gram: Gram | None = None
        self.magnitude = 1.0  # a bound on |K|, once a batch has been solved
        self._rough: Floats | None = None  # the errors that screening has left in the outputs
        # A callable's values cost no more in float64, and nothing tells how they would round.
        self._single = len(points.rows) > _SMALL and kernel.name != "callable"

    @property
    def float32_limit(self) -> float:
        """The sensitivity up to which a row can be predicted in float32; see `accuracy`."""
        return self._verifier.float32_limit if self._single else 0.0

    def __enter__(self) -> "Solver":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._backend.activate())
            self._budget = Budget(self._backend, self._settings.cache_size, self._settings.sharers)
            self._exit = stack.pop_all()
        self._load = partial(load_gram, self._backend, self._kernel, self._budget.total // 8)
        return self

    def __exit__(self, *_: Any) -> None:
        self._gram = None
        self._exit.close()

    def batch_limit(self, positions: int) -> int:
        """The most of these positions to put in one batch."""
        room = self._budget.grant(min(self._budget.total // 2, positions * _POSITION_BYTES))
        return min(max(room // _POSITION_BYTES, _BATCH_RANGE[0]), _BATCH_RANGE[1])

    @property
    def finest_gap(self) -> float:
        """The least gap worth asking for, where β is about 1, once a batch has been solved.

        Outputs that cancel to zero show no noise, so a finer one can be chased for minutes.
        """
        return 4 * _EPSILON * min(1.0, self.magnitude)

    @property
    def spread(self) -> float:
        """`Gram.spread`, once a batch has been solved."""
        return self._current.spread

    def matrix(self) -> Floats:
        """The whole Gram matrix, in float64 on the host."""
        return self._operator(np.float64).block(np.arange(len(self._points.rows)))

    def solve(self, batch: Batch, near: Neighbour | None = None, spent: Ints | int = 0) -> Solution:
        """`spent` is the steps that each problem has taken before, and that its limit covers."""
        if self._gram is None:
            self._start(batch)
        store, positions = self._settings.checkpoint, None
        if self._order is not None:
            positions = np.arange(len(batch.rows)) + self._order[batch.rows] - batch.rows
        journal = None if store is None else Journal(store, batch, positions)
        if positions is not None:
            batch = batch.restrict(positions, batch.bounds, batch.segments, np.arange(len(batch)))
            near = near and Neighbour(*(part[positions] for part in near))
        try:
            solution = self._solve(batch, near, spent, journal)
        finally:
            if journal:
                journal.settle()
        if positions is not None:
            for array in solution.beta, solution.outputs:
                array[positions] = array.copy()
        return solution

    def _start(self, batch: Batch) -> None:
        """Load the rows, in the order that suits the kernel. Every batch has the same segments."""
        self._order = None
        if not self._backend.costs.shards:  # or else each shard orders its own
            self._order = self._statistics.timed(
                "prepare", local_order, self._points, self._kernel, batch.bounds
            )
        if self._order is not None:
            self._points = self._points.take(self._order)
        self._verifier = Verifier(self._points, self._kernel, self._load, self._statistics)
        self._operator(
            np.float32 if self._single and batch.tol.min() >= _SINGLE_TOL else np.float64
        )

    def _solve(
        self, batch: Batch, near: Neighbour | None, spent: Ints | int, journal: Journal | None
    ) -> Solution:
        statistics = self._statistics
        settled = (near is not None or batch.outputs is not None) and _largest(batch.beta) > 0
        fresh = near is None and batch.outputs is None and journal is None
        batch, lag = self._prepare(batch, near, spent)
        if fresh and tiny.is_tiny(self._current, batch, self._settings):
            if solution := self._solve_tiny(batch, lag):
                return solution
            lag = None
        pending, hopeful = np.ones((2, len(batch)), np.bool_)
        best_gap, best_objective = np.full((2, len(batch)), np.inf)
        newton, double, noise, solved = False, False, 0.0, ~pending
        if journal:
            settled |= journal.open(batch, lag)
            try:
                solved = self._resume(batch, journal)
            except OutOfTimeError:
                return self._cut_short(batch, known=False)
            newton, lag = journal.rung == 2, None
        while True:
            try:
                if double:
                    self._go_double(batch)
                    if journal:
                        journal.reach(1 + newton)
                goals = np.maximum(self._verifier.aim * batch.tol, noise)
                goals[~pending | solved] = np.inf
                self._run_sub_batches(batch, goals, newton, settled, lag)
                snap_to_bounds(batch, self.magnitude)
                with interrupts.checked(statistics.check_time):
                    kkt, noise = self._verifier.verify(self._current, batch, pending, self._rough)
            except OutOfTimeError:
                return self._cut_short(batch, known=lag is None)
            if not noise < (batch.tol.max() if self.magnitude > _HOPELESS else math.inf):
                raise _overflow(self._kernel)
            gap, stalled, lag = kkt.gap, statistics.stalled, None
            statistics.objective = kkt.objective.copy()
            unmet = gap > np.maximum(batch.tol, 2 * noise)
            if not unmet.any():
                break
            solved[:] = False
            closer, settled = gap < best_gap / 2, not stalled.any()
            if newton:
                # The last rung goes on while the objective falls by more than its rounding.
                blur = noise * batch.total(np.abs(batch.beta))
                hopeful &= ~pending | closer | (kkt.objective < best_objective - blur)
            statistics.forgive()
            tried, pending = pending, unmet & hopeful & statistics.may_go_on()
            stuck = (pending & tried & (stalled | ~closer)).any()
            if not pending.any() or (stuck and self.magnitude > _HOPELESS):
                break
            if stuck and not newton:
                newton = self._current.precision is np.float64 or bool(stalled[pending].any())
                double = True
            best_gap = np.minimum(gap, best_gap)
            best_objective = np.minimum(kkt.objective, best_objective)

        # Where rounding exceeds tol, no smaller gap can be vouched for.
        gap = np.where(noise > batch.tol, np.maximum(gap, noise), gap)
        statistics.close(kkt.objective, kkt.support, gap)
        return self._solution(batch, kkt.levels, gap, kkt.objective, self._reasons(batch, gap))

    def _solve_tiny(self, batch: Batch, lag: Floats | None) -> Solution | None:
        """Returns None if one round leaves more to do, or to check."""
        gram, statistics = self._current, self._statistics
        tiny.solve_whole(gram, batch, self._budget, statistics, lag)
        steps = int(statistics.steps.max())
        if not tiny.needs_no_audit(gram, batch, self._points, self._kernel, self.magnitude, steps):
            return None
        snap_to_bounds(batch, self.magnitude)
        if not ((kkt := Optimality(batch)).gap <= batch.tol).all():
            return None
        statistics.close(kkt.objective, kkt.support, kkt.gap)
        stop = np.zeros(len(batch), np.int64)
        return self._solution(batch, kkt.levels, kkt.gap, kkt.objective, stop)

    def _resume(self, batch: Batch, journal: Journal) -> Flags:
        """Make the outputs true. Returns the problems that had got as far as being checked."""
        statistics = self._statistics
        statistics.follow(journal, batch)
        if journal.rung:
            self._operator(np.float64)
        with interrupts.checked(statistics.check_time):
            for behind, lag in journal.lags():
                statistics.reconstruct("start", self._current, batch, behind, lag)
        statistics.restate(Optimality(batch))
        return batch.total(journal.exact(batch)) > 0

    def _cut_short(self, batch: Batch, known: bool) -> Solution:
        """Time ran out before the outputs were true, so the gap is unknown, and b is a sample's.

        The objective was followed round by round, and so is `known` if the first outputs were.
        """
        statistics, gap = self._statistics, np.full(len(batch), np.inf)
        self._single = False
        levels = self._verifier.sampled_levels(self._current, batch)
        objective = statistics.objective if known else np.full(len(batch), np.nan)
        statistics.close(objective, batch.total(batch.beta != 0), gap)
        stop = np.full(len(batch), Stop.MAX_TIME, np.int64)
        return self._solution(batch, levels, gap, objective, stop)

    def _solution(
        self, batch: Batch, levels: Floats, gap: Floats, objective: Floats, stop: Ints
    ) -> Solution:
        assert batch.outputs is not None
        threshold, margin = -(levels[0] + levels[-1]) / 2, (levels[0] - levels[-1]) / 2
        report = (
            gap,
            objective,
            self._statistics.steps,
            stop,
            np.empty((0, len(gap))),
            np.zeros(len(gap)),
        )
        return Solution(
            summed(batch.beta), batch.outputs, threshold, margin, np.ones(len(gap)), *report
        )

    def _prepare(
        self, batch: Batch, near: Neighbour | None, spent: Ints | int
    ) -> tuple[Batch, Floats | None]:
        """A private copy of the batch, with finite bounds and outputs, and how far those lag."""
        batch = copy.copy(batch)
        batch.beta = batch.beta.copy()
        reach = max(float(batch.upper.max()), -float(batch.lower.min()))
        floor = np.full(len(batch), -np.inf)
        if reach == math.inf:
            pull = _largest(batch.linear) or 1.0
            reach = _RUNAWAY * pull / (self.magnitude or 1.0)
            open_above, open_below = np.isinf(batch.upper), np.isinf(batch.lower)
            floor[batch.total(open_above | open_below) > 0] = -reach * pull / 4
            batch.upper = np.where(open_above, reach, batch.upper)
            batch.lower = np.where(open_below, -reach, batch.lower)
        if not 1 / _SINGLE_RANGE < reach <= 10 * _SINGLE_RANGE:
            self._operator(np.float64)
        lag = None
        if batch.outputs is None:
            self._rough = (
                np.zeros(batch.beta.shape[1]) if near is None and self._settings.screens else None
            )
            near = near or Neighbour(*np.zeros((2, batch.beta.shape[1])))
            batch.outputs, lag = near.outputs, summed(batch.beta) - near.beta
        batch.outputs = batch.outputs.copy()
        kkt = Optimality(batch)
        self._statistics.open(kkt.objective, kkt.support, floor, spent)
        return batch, lag if lag is not None and lag.any() else None

    @property
    def _current(self) -> Gram:
        assert self._gram is not None
        return self._gram

    def _operator(self, precision: Precision) -> Gram:
        """Make the Gram operator one of at least this precision."""
        if self._gram is not None and precision in (np.float32, self._gram.precision):
            return self._gram
        self._gram = None
        self._gram = gram = self._statistics.timed(
            "prepare", self._load, self._points, precision, True
        )
        largest_norm = float(gram.norms.max())
        self.magnitude = _largest_value(self._kernel, largest_norm)
        if precision is np.float64:
            self._single = False
            if not (self.magnitude < 1e150 and largest_norm < 1e300):
                raise _overflow(self._kernel)
        else:
            scales = (self.magnitude, largest_norm, self._kernel.gamma or 1.0)
            if not all(1 / _SINGLE_RANGE < scale < _SINGLE_RANGE for scale in scales):
                del gram
                return self._operator(np.float64)
        return gram

    def _go_double(self, batch: Batch) -> None:
        if self._current.precision is np.float32:
            self._operator(np.float64)
            with interrupts.checked(self._statistics.check_time):
                everything = np.ones(batch.beta.shape[1], np.bool_)
                recompute = self._statistics.recompute
                self._statistics.timed("refresh", recompute, self._current, batch, everything)

    def _run_sub_batches(
        self, batch: Batch, goals: Floats, newton: bool, settled: bool, lag: Floats | None
    ) -> None:
        """Descend on the problems with a finite goal, as many at a time as the budget allows."""
        settings, waiting, late = self._settings, np.isfinite(goals).nonzero()[0], False
        rule = "newton" if newton else settings.selection
        method = Method(rule, settings.working_set_size, self._budget, settings.shrinking, settled)
        while len(waiting):
            try:
                plan = method.plan(self._current, batch)
                if plan.resident and len(batch) > plan.sub_batch:
                    make_resident(self._current, method, self._statistics)
                    plan = method.plan(self._current, batch)
                rough = None if method.settled or newton else self._rough_operator(plan)
                while len(waiting):
                    late |= self._run(batch, goals, waiting[: plan.sub_batch], method, lag, rough)
                    waiting = waiting[plan.sub_batch :]
            except MemoryError:
                if self._budget.total <= _LEAST_BUDGET:
                    raise
                self._budget.total //= 2
                self._current.release(memory=True)
        if late:
            raise OutOfTimeError

    def _rough_operator(self, plan: Plan) -> Gram | None:
        """One to screen with, where rows are expensive and few of them may matter."""
        if self._rough is None or plan.resident or not (plan.screens and self._settings.shrinking):
            return None
        return self._statistics.timed("prepare", self._current.rough)

    def _run(
        self,
        batch: Batch,
        goals: Floats,
        problems: Ints,
        method: Method,
        lag: Floats | None,
        rough: Gram | None,
    ) -> bool:
        """Run one sub-batch, and return whether time ran out midway.

        The batch changes only when it ends, so one that runs out of memory can be run again.
        """
        part, positions = (
            batch.take(problems) if len(problems) < len(batch) else (copy.copy(batch), slice(None))
        )
        assert batch.outputs is not None and part.outputs is not None
        part.beta, part.outputs, late = part.beta.copy(), part.outputs.copy(), False

        def check() -> None:
            if self.magnitude > _HOPELESS and (
                self._statistics.stalled.any() or self._statistics.gap.max() > _HOPELESS
            ):
                raise _overflow(self._kernel)
            if part.beta.any():  # else there is no model to return yet
                self._statistics.check_time()

        try:
            with self._statistics.narrowed(problems, part, positions), interrupts.checked(check):
                self._statistics.note_part()  # an attempt that ran out of memory went elsewhere
                rest = (
                    part,
                    goals[problems],
                    method,
                    self._statistics,
                    None if lag is None else lag[positions],
                )
                if rough is None or self._rough is None:
                    descend(self._current, *rest)
                else:
                    self._rough[positions] = screen(self._current, rough, self._kernel, *rest)
        except OutOfTimeError:
            late = True
            self._current.release()
        batch.beta[:, positions], batch.outputs[positions] = part.beta, part.outputs
        return late

    def _reasons(self, batch: Batch, gap: Floats) -> Ints:
        statistics = self._statistics
        stop = np.zeros(len(batch), np.int64)
        short = gap > batch.tol
        if short.any():
            if self.magnitude > _HOPELESS:
                raise _overflow(self._kernel)
            stop[short] = Stop.MAX_TIME if statistics.out_of_time() else Stop.PRECISION
            stop[short & (statistics.steps_left() <= 0)] = Stop.MAX_ITER
        stop[statistics.unbounded()] = Stop.UNBOUNDED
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
