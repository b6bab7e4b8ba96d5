"""Fast arithmetic, true answers: descend, check in float64, and go on with more care if needed.

The rungs are pair steps on float32 blocks, pair steps on float64 blocks, and Newton steps. A
solve moves down one only when the rung that it is on stalls, or stops shrinking the true gap.
"""

import contextlib
import copy
import math
from typing import Any

import numpy as np

from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import (
    EPSILON,
    Batch,
    Flags,
    Floats,
    Ints,
    Kernel,
    Points,
    summed,
)
from gpusmo.kernels.protocol import Backend
from gpusmo.solver import tiny
from gpusmo.solver.journal import Journal
from gpusmo.solver.locality import local_order
from gpusmo.solver.memory import Budget
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.precision import HOPELESS, SINGLE_RANGE, Operator
from gpusmo.solver.records import Neighbour, Settings, Solution, Stop
from gpusmo.solver.rounds import Method
from gpusmo.solver.statistics import OutOfTimeError, Statistics
from gpusmo.solver.sub_batches import run_sub_batches
from gpusmo.solver.verification import AIM, Verifier, snap_to_bounds

# An infinite bound stands at this many times 1/K. By then float64 has no digit left to give.
_RUNAWAY = 1e12
# Bytes that a position takes in a batch, its solution and the checks on them.
_POSITION_BYTES = 400
# The fewest and the most positions in a batch. More spread the cost of a round over more problems.
_BATCH_RANGE = 1 << 12, 1 << 21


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
        self._operator: Operator | None = None
        self._rough: Floats | None = None  # the errors that screening has left in the outputs

    @property
    def float32_limit(self) -> float:
        """The sensitivity up to which a row can be predicted in float32; see `accuracy`."""
        return self._verifier.float32_limit if self._loaded.is_single else 0.0

    def __enter__(self) -> "Solver":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._backend.activate())
            self._budget = Budget(self._backend, self._settings.cache_size, self._settings.sharers)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._operator:
            self._operator.close()
        self._exit.close()

    def batch_limit(self, positions: int) -> int:
        """The most of these positions to put in one batch."""
        room = self._budget.grant(min(self._budget.total // 2, positions * _POSITION_BYTES))
        return min(max(room // _POSITION_BYTES, _BATCH_RANGE[0]), _BATCH_RANGE[1])

    @property
    def magnitude(self) -> float:
        """A bound on |K|, once a batch has been solved."""
        return self._loaded.magnitude

    @property
    def finest_gap(self) -> float:
        """The least gap worth asking for, where β is about 1, once a batch has been solved.

        Outputs that cancel to zero show no noise, so a finer one can be chased for minutes.
        """
        return 4 * EPSILON * min(1.0, self.magnitude)

    @property
    def spread(self) -> float:
        """`Gram.spread`, once a batch has been solved."""
        return self._loaded.gram.spread

    def solve(self, batch: Batch, near: Neighbour | None = None, spent: Ints | int = 0) -> Solution:
        """`spent` is the steps that each problem has taken before, and that its limit covers."""
        if self._operator is None:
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
        points = self._points if self._order is None else self._points.take(self._order)
        room, tol = self._budget.total // 8, float(batch.tol.min())
        self._operator = Operator(self._backend, points, self._kernel, room, tol, self._statistics)
        self._verifier = Verifier(self._operator, self._statistics)

    def _solve(
        self, batch: Batch, near: Neighbour | None, spent: Ints | int, journal: Journal | None
    ) -> Solution:
        operator, settings, statistics = self._loaded, self._settings, self._statistics
        settled = (near is not None or batch.outputs is not None) and _largest(batch.beta) > 0
        fresh = near is None and batch.outputs is None and journal is None
        batch, lag = self._prepare(batch, near, spent)
        if fresh and tiny.is_tiny(operator.gram, batch, settings):
            if solution := self._solve_tiny(batch, lag):
                return solution
            lag = None
        pending, hopeful = np.ones((2, len(batch)), np.bool_)
        best_gap, best_objective = np.full((2, len(batch)), np.inf)
        newton, double, goals, solved = False, False, AIM * batch.tol, ~pending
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
                goals[~pending | solved] = np.inf
                rule = "newton" if newton else settings.selection
                method = Method(
                    rule, settings.working_set_size, self._budget, settings.shrinking, settled
                )
                rough = None if newton else self._rough
                run_sub_batches(operator, batch, goals, method, statistics, lag, rough)
                snap_to_bounds(batch, self.magnitude)
                with interrupts.checked(statistics.check_time):
                    kkt, noise, doubt = verdict = self._verifier.verify(batch, pending, self._rough)
            except OutOfTimeError:
                return self._cut_short(batch, known=lag is None)
            if not noise < (batch.tol.max() if self.magnitude > HOPELESS else math.inf):
                raise self._loaded.overflow()
            gap, goals = kkt.gap + doubt, verdict.goals(batch.tol)
            stalled, lag = statistics.stalled, None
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
            if not pending.any() or (stuck and self.magnitude > HOPELESS):
                break
            if stuck and not newton:
                newton = not operator.is_single or bool(stalled[pending].any())
                double = True
            best_gap = np.minimum(gap, best_gap)
            best_objective = np.minimum(kkt.objective, best_objective)

        # Where rounding exceeds tol, no smaller gap can be vouched for.
        gap = np.where(noise > batch.tol, np.maximum(gap, noise), gap)
        statistics.close(kkt.objective, kkt.support, gap)
        return self._solution(batch, kkt.levels, gap, kkt.objective, self._reasons(batch, gap))

    def _solve_tiny(self, batch: Batch, lag: Floats | None) -> Solution | None:
        """Returns None if one round leaves more to do, or to check."""
        gram, statistics = self._loaded.gram, self._statistics
        tiny.solve_whole(gram, batch, self._budget, statistics, lag)
        steps = int(statistics.steps.max())
        if not tiny.needs_no_audit(self._loaded, batch, steps):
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
            self._loaded.go_double()
        with interrupts.checked(statistics.check_time):
            for behind, lag in journal.lags():
                statistics.reconstruct("start", self._loaded.gram, batch, behind, lag)
        statistics.restate(Optimality(batch))
        return batch.total(journal.exact(batch)) > 0

    def _cut_short(self, batch: Batch, known: bool) -> Solution:
        """Time ran out before the outputs were true, so the gap is unknown, and b is a sample's.

        The objective was followed round by round, and so is `known` if the first outputs were.
        """
        statistics, gap = self._statistics, np.full(len(batch), np.inf)
        self._verifier.float32_limit = 0.0  # since no audit has measured the rounding
        levels = self._verifier.sampled_levels(batch)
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
        if not 1 / SINGLE_RANGE < reach <= 10 * SINGLE_RANGE:
            self._loaded.go_double()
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
    def _loaded(self) -> Operator:
        assert self._operator is not None
        return self._operator

    def _go_double(self, batch: Batch) -> None:
        if self._loaded.is_single:
            self._loaded.go_double()
            statistics, everything = self._statistics, np.ones(batch.beta.shape[1], np.bool_)
            with interrupts.checked(statistics.check_time):
                statistics.timed(
                    "refresh", statistics.recompute, self._loaded.gram, batch, everything
                )

    def _reasons(self, batch: Batch, gap: Floats) -> Ints:
        statistics = self._statistics
        stop = np.zeros(len(batch), np.int64)
        short = gap > batch.tol
        if short.any():
            if self.magnitude > HOPELESS:
                raise self._loaded.overflow()
            stop[short] = Stop.MAX_TIME if statistics.out_of_time() else Stop.PRECISION
            stop[short & (statistics.steps_left() <= 0)] = Stop.MAX_ITER
        stop[statistics.unbounded()] = Stop.UNBOUNDED
        return stop


def _largest(values: Floats) -> float:
    return max(float(values.max()), -float(values.min()))
