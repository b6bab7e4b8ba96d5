"""The round loop, the same on every device, and shrinking (Joachims, 1999)."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import Batch, Flags, Floats, offsets_of, summed
from gpusmo.solver.coordinates import suits_sweeps, swept
from gpusmo.solver.descent import Descent, restart_cost
from gpusmo.solver.gram import Gram
from gpusmo.solver.memory import Budget
from gpusmo.solver.monitor import Monitor
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.plan import Plan, plan_for
from gpusmo.solver.statistics import OutOfTimeError, Statistics
from gpusmo.solver.working_sets import Selector

# Shrinking keeps a + min(a, _SPARE_ROWS + _SPARE_SHARE·a) rows where a are active. More makes each
# round more expensive; fewer brings more surprises when the rest return.
_SPARE_ROWS, _SPARE_SHARE = 6000, 0.15
# It keeps at least this share of the rows, and is not worth it unless it keeps at most the next.
_LEAST_KEPT = 0.25
_MOST_KEPT = 0.5
# Fewer positions than this are not worth shrinking.
_LEAST_SHRUNK = 1500
# The dropped rows return when the gap has fallen to this share of what it was. Each return costs
# a reconstruction of their gradient, but the kept rows may be the wrong ones to polish.
_FIRST_RETURN = 0.15
# The same, near a solution.
_LATER_RETURN = 0.01
# A return is skipped if the gap would then be within this factor of its goal.
_LAST_STRETCH = 30
# Near a solution, the active variables are expected to move about so many times more.
_ROUNDS_AHEAD = 4
# Variables in a set for Newton steps. A step costs about this many times the number that are free.
_NEWTON_SET = 512
# The first where they change variables in bulk.
_FIRST_BULK_SET = 1024
# The most where they change variables in bulk, since their time grows with the cube.
_BULK_SET = 6144


@dataclass(frozen=True)
class Method:
    """How to run a sub-batch."""

    rule: str  # as `Descent` takes it
    working_set: int | None
    budget: Budget
    shrinking: bool
    settled: bool  # whether β is near a solution already, so that the right rows are active
    needs_matrix: bool = False  # whether most rows' kernel values will be needed
    partial: bool = False  # whether the batch has only some of its problems' rows

    def plan(self, gram: Gram, batch: Batch, lags: bool = False) -> Plan:
        if self.rule != "newton":
            return plan_for(gram, batch, self.working_set, self.budget, lags, self.needs_matrix)
        # A block and its factor take at most half the budget.
        size = max(
            32,
            min(
                _BULK_SET if gram.is_full_rank else _NEWTON_SET, math.isqrt(self.budget.total // 32)
            ),
        )
        if not gram.is_full_rank:
            return Plan(size, size, 0, len(batch), 0)
        return Plan(min(size, _FIRST_BULK_SET), min(size, _BULK_SET // 2), size, len(batch), 0)


class Pause(NamedTuple):
    """How a run of rounds ended. Live problems go on shrunk, unless they need the whole matrix."""

    kkt: Optimality
    live: Flags  # (P,) the problems that need more rounds
    needs_matrix: bool = False


def descend(
    gram: Gram,
    batch: Batch,
    goals: Floats,
    method: Method,
    statistics: Statistics,
    lag: Floats | None = None,
) -> None:
    """Lower each problem's gap to its goal, in place, unless it stalls or meets a limit.

    With a `lag`, the outputs start as those of β − lag, and are true by the end.
    """
    live = np.ones(len(batch), np.bool_)
    if _may_sweep(gram, batch, method, statistics):
        _sweep(gram, batch, goals, statistics)
        if not (Optimality(batch).gap > goals).any():
            return
        method, lag = replace(method, settled=True), None
    while True:
        plan = method.plan(gram, batch, lag is not None)
        if plan.resident:
            make_resident(gram, method, statistics)
            plan = method.plan(gram, batch, lag is not None)
        if method.settled and not plan.cache_bytes and _may_shrink(batch, plan, method):
            # The outputs, even those of a nearby solution, tell which rows will matter.
            kkt = Optimality(batch)
            live = (kkt.gap > goals) & statistics.may_go_on() if lag is None else live
            updates = (
                _ROUNDS_AHEAD * gram.values.costs.summed * float(kkt.active * live @ batch.sizes)
            )
            if live.any() and _saved_share(batch, kkt, live) * updates > restart_cost(gram, batch):
                nearer = goals if lag is not None else _nearer(kkt, goals, _LATER_RETURN)
                _descend_shrunk(gram, batch, kkt, nearer, live, method, statistics, lag)
                lag = None
                continue
        kkt, live, needs_matrix = _take_rounds(gram, batch, goals, plan, method, statistics, lag)
        if not live.any() or (needs_matrix and gram.is_rough):
            return
        if not needs_matrix:
            nearer = _nearer(kkt, goals, _LATER_RETURN if method.settled else _FIRST_RETURN)
            _descend_shrunk(gram, batch, kkt, nearer, live, method, statistics)
        settled = method.settled or not needs_matrix
        method, lag = replace(method, settled=settled, needs_matrix=needs_matrix), None


def _may_sweep(gram: Gram, batch: Batch, method: Method, statistics: Statistics) -> bool:
    """Not where the user limits the pair steps, or says how to take them."""
    return (
        method.rule == "second_order"
        and method.working_set is None
        and not method.settled
        and batch.sizes.max() > _LEAST_SHRUNK
        and statistics.steps_left().min() > np.iinfo(np.int32).max
        and suits_sweeps(gram, batch, method.budget.total // 4)
    )


def _sweep(gram: Gram, batch: Batch, goals: Floats, statistics: Statistics) -> None:
    """Start by coordinate descent. It counts as a round, with a step for each variable it moves."""
    assert batch.outputs is not None
    beta = statistics.timed("sweep", swept, gram, batch, goals, statistics)
    steps, everything = batch.total(beta != batch.beta), np.ones(beta.shape[1], np.bool_)
    batch.outputs[:] = statistics.timed("update", gram.product, batch, everything, summed(beta))
    batch.beta[:] = beta
    statistics.count_round(steps, int(steps.max()))


def make_resident(gram: Gram, method: Method, statistics: Statistics) -> None:
    """If time runs out first, a round is still taken without the matrix."""
    with contextlib.suppress(OutOfTimeError), interrupts.checked(statistics.check_time):
        statistics.timed("resident", gram.make_resident, method.budget)


def _take_rounds(
    gram: Gram,
    batch: Batch,
    goals: Floats,
    plan: Plan,
    method: Method,
    statistics: Statistics,
    lag: Floats | None,
) -> Pause:
    """Take rounds until no problem is live, or shrinking or the whole matrix would pay."""
    descent = Descent(gram, batch, plan, method.rule, method.budget, statistics.is_late)
    timed = statistics.timed
    selector = Selector(gram, batch, plan, method.rule != "max_violation")
    monitor = Monitor(gram, batch, goals, statistics, method.rule != "newton")

    def take_round(kkt: Optimality, live: Flags, lag: Floats | None = None) -> None:
        interrupts.poll()
        members = timed("select", selector.choose, kkt, live, descent.gradient)
        set_goals, limits = monitor.goals_and_limits(members)
        proposal = timed("step", descent.solve, members, kkt.levels, set_goals, limits, lag)
        moved, lengths = timed("update", descent.update, proposal)
        if method.partial and lag is None:
            statistics.objective[statistics.problems] += descent.gains(proposal, lengths)
        monitor.record_round(members, proposal.steps, moved, measured=lag is None)
        selector.learn(members, moved, lengths)

    if lag is not None and selector.whole:  # their blocks apply it in passing
        monitor.measure(kkt := timed("select", Optimality, batch), complete=False)
        take_round(kkt, np.ones(len(batch), np.bool_), lag)
    elif lag is not None:
        for sources in statistics.pieces(gram, batch, lag != 0, len(lag)):
            timed("start", descent.follow, lag * sources)

    savings = 0.0  # what shrinking would have saved so far
    while True:
        kkt = timed("select", Optimality, batch)
        monitor.measure(kkt, complete=not method.partial)
        if not (live := monitor.review(kkt)).any():
            return Pause(kkt, live)
        if plan.completable and descent.needs_matrix(kkt):
            return Pause(kkt, live, needs_matrix=True)
        if _may_shrink(batch, plan, method) and not selector.whole:
            share = _saved_share(batch, kkt, live)
            savings += share * descent.update_cost
            if share and savings > descent.restart_cost:
                return Pause(kkt, live)
        take_round(kkt, live)


def _descend_shrunk(
    gram: Gram,
    batch: Batch,
    kkt: Optimality,
    goals: Floats,
    live: Flags,
    method: Method,
    statistics: Statistics,
    lag: Floats | None = None,
) -> None:
    """Descend on the rows nearest to active, then reconstruct the gradient of the others."""
    assert batch.outputs is not None
    kept = statistics.timed("shrink", kkt.nearest_positions, _kept(batch, kkt) * live)
    before = summed(batch.beta) - (0.0 if lag is None else lag)
    if lag is not None:
        statistics.reconstruct("start", gram, batch, kept, lag)
    descend_on(
        gram, batch, kept, goals, replace(method, settled=False, needs_matrix=False), statistics
    )
    dropped, moves = live.repeat(batch.sizes) & ~kept, summed(batch.beta) - before
    statistics.reconstruct("reconstruct", gram, batch, dropped, moves)


def descend_on(
    gram: Gram,
    batch: Batch,
    kept: Flags,
    goals: Floats,
    method: Method,
    statistics: Statistics,
    lag: Floats | None = None,
) -> None:
    """`descend` on some positions, which include those of any `lag`. The rest are left alone."""
    assert batch.outputs is not None
    if kept.all():  # then the operator keeps its values, for any further descent
        descend(gram, batch, goals, method, statistics, lag)
        return
    gram.release()
    rows, positions = batch.lists(kept), kept.nonzero()[0]
    chosen = rows.sizes.nonzero()[0]
    layout = offsets_of(rows.sizes[chosen]), np.arange(len(chosen))[:, None]
    part = statistics.timed("shrink", batch.restrict, positions, *layout, chosen)
    try:
        with statistics.narrowed(chosen, part, positions):
            lag = None if lag is None else lag[positions]
            descend(
                gram.subset(rows.rows),
                part,
                goals[chosen],
                replace(method, partial=True),
                statistics,
                lag,
            )
    finally:  # if time runs out, β is still the best there is
        batch.beta[:, positions], batch.outputs[positions] = part.beta, part.outputs


def _may_shrink(batch: Batch, plan: Plan, method: Method) -> bool:
    return (
        method.shrinking
        and batch.beta.shape[1] > _LEAST_SHRUNK
        and batch.beta.size > plan.first_set * len(batch)
    )


def _nearer(kkt: Optimality, goals: Floats, share: float) -> Floats:
    """The gaps at which the dropped rows return."""
    return np.where(share * kkt.gap > _LAST_STRETCH * goals, share * kkt.gap, goals)


def _saved_share(batch: Batch, kkt: Optimality, live: Flags) -> float:
    """The share of the live problems' rows that shrinking would drop, or 0 if it is too small."""
    kept = float(_kept(batch, kkt) @ live) / float(batch.sizes @ live)
    return (1 - kept) * (kept <= _MOST_KEPT)


def _kept(batch: Batch, kkt: Optimality) -> Floats:
    """How many rows to keep: those that are active, and those most likely to join them."""
    widened = kkt.active + np.minimum(kkt.active, _SPARE_ROWS + _SPARE_SHARE * kkt.active)
    return np.maximum(widened, _LEAST_KEPT * batch.sizes) + 32
