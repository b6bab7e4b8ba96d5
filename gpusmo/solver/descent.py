"""The work of a round: solve its working sets, and update the outputs, through the cache or not."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpusmo.kernels.host import interrupts, sets as passes
from gpusmo.kernels.host.threads import by_problem
from gpusmo.kernels.problem import (
    CHANGE,
    ERROR,
    FIELDS,
    MOVE,
    Batch,
    Floats,
    Ints,
    Lists,
    WorkingSets,
    offsets_of,
    ranges,
)
from gpusmo.kernels.protocol import CachedRows
from gpusmo.solver.cache import Directory
from gpusmo.solver.gram import Gram, RowCache
from gpusmo.solver.memory import Budget
from gpusmo.solver.newton import newton_steps
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.plan import Plan, starts_block
from gpusmo.solver.working_sets import Members

# Nanoseconds a variable of the host's work to start a descent.
_RESTART_COST = 40.0
# Once this share of the rows is support, the active variables tell how much more will be.
_TELLING = 0.12
# The share of the matrix, so foretold, from which it is quicker to compute half and mirror it.
_MATRIX_SHARE = 0.7


def restart_cost(gram: Gram, batch: Batch) -> float:
    """Nanoseconds to go on with a subset of the rows, and to come back."""
    return gram.backend.costs.restart + _RESTART_COST * batch.beta.size


class Proposal(NamedTuple):
    """Solved working sets, whose moves have yet to be taken."""

    members: Members
    positions: Ints  # (M,)
    table: Floats  # as in `WorkingSets`
    steps: Ints  # (S,)


class Descent:
    """Moves one sub-batch's β, and its outputs with it, in place."""

    def __init__(
        self,
        gram: Gram,
        batch: Batch,
        plan: Plan,
        rule: str,
        budget: Budget,
        late: Callable[[], bool] = lambda: False,
    ) -> None:
        """`rule` is "second_order" or "max_violation" for pair steps, or "newton".

        Newton steps, which are slow, end once it is `late`.
        """
        self._late = late
        self._gram, self._batch, self._plan, self._rule = gram, batch, plan, rule
        self._grant = functools.partial(budget.grant, least=0)
        self.gradient = gram.backend.gradient(batch)
        # What shrinking could have saved of the last update, and what it would cost now.
        self.update_cost = 0.0
        self.restart_cost = restart_cost(gram, batch)

    def solve(
        self,
        members: Members,
        levels: Floats,
        goals: Floats,
        limits: Ints,
        lag: Floats | None = None,
    ) -> Proposal:
        """Solve each set to its goal. Whole problems may have outputs that `lag` behind β."""
        batch, count, whole = self._batch, len(members.variables), members.kind == "whole"
        table, positions = np.empty((FIELDS, count)), np.empty(count, np.int64)
        by_problem(
            passes.tabulate,
            6.0,
            members.spans,
            members.variables,
            batch.state,
            levels,
            table,
            positions,
        )
        if lag is not None:
            table[CHANGE] = lag.take(positions) * (positions == members.variables)
        blocks = np.arange(len(goals))
        if whole and len(goals) > 1:
            blocks = starts_block(batch.segments[members.owners]).cumsum() - 1
        sets = WorkingSets(
            *(batch.rows.take(positions), members.offsets, table, goals, limits, blocks),
            groups=1 + batch.grouped,
            second_order=self._rule == "second_order",
            whole=whole,
        )
        if self._rule == "newton":
            steps = self._newton(sets)
        else:
            cached = None if whole else self._cached(members, sets.rows)
            steps = self._gram.solve_sets(sets, self._plan.block_bytes, cached)
        by_problem(passes.balance_moves, 2.0, members.offsets, table)
        return Proposal(members, positions, table, steps)

    def update(self, proposal: Proposal) -> tuple[Ints, Floats]:
        """Take the moves. Returns each problem's number of them, and its step's length."""
        (members, positions, table, _), batch = proposal, self._batch
        assert batch.outputs is not None
        moved = (table[MOVE] != 0).nonzero()[0]
        sources = Lists(batch.rows.take(positions.take(moved)), moved.searchsorted(members.spans))
        lengths, change = np.ones(len(batch)), batch.outputs
        if members.kind == "whole":
            batch.outputs[positions] += table[CHANGE]
        else:
            self._add(sources, table[MOVE].take(moved))
        if members.kind == "local":
            lengths[np.bincount(members.owners, minlength=len(batch)) > 1] = np.nan
            change = self._gram.backend.fetch(self.gradient.change)
        by_problem(
            passes.take_moves,
            4.0,
            members.spans,
            members.variables,
            batch.state,
            table,
            change,
            lengths,
        )
        if members.kind != "whole":
            self.gradient.advance(lengths)
        return sources.sizes, lengths

    def gains(self, proposal: Proposal, lengths: Floats) -> Floats:
        """What an update has added to each objective: its moves times their mean gradient."""
        (members, positions, table, _), batch = proposal, self._batch
        assert batch.outputs is not None
        slopes = table[ERROR] + batch.outputs.take(positions) + batch.linear.take(members.variables)
        sums = np.add.reduceat(table[MOVE] * slopes, members.offsets[:-1])
        return lengths / 2 * np.bincount(members.owners, sums, len(batch))

    def needs_matrix(self, kkt: Optimality) -> bool:
        """Whether the cache is set to hold so much of the matrix that symmetry would save more."""
        if self._gram.cache is None:
            return False
        rows = kkt.movable.sum() / len(self._batch.beta)
        support, active = kkt.support.sum() / rows, kkt.active.sum() / rows
        return bool(_TELLING < support < 3 * _TELLING and active > _MATRIX_SHARE)

    def follow(self, lag: Floats) -> None:
        """Add K·lag to the outputs."""
        sources = lag != 0
        self._add(self._batch.lists(sources), lag[sources])
        self.gradient.advance(np.ones(len(self._batch)))

    def _cached(self, members: Members, rows: Ints) -> CachedRows | None:
        batch, cache = self._batch, self._cache
        if cache is None or not cache.directory.filled:
            return None
        segments = batch.segments.repeat(np.diff(members.spans), axis=0)
        own = batch.bounds.searchsorted(rows, "right") - 1
        starts, sides = cache.directory.find(rows[:, None], segments), segments == own[:, None]
        return CachedRows(cache.values, starts, sides.argmax(axis=1), rows - batch.bounds[own])

    def _newton(self, sets: WorkingSets) -> Ints:
        steps = []
        for k, (first, stop) in enumerate(zip(sets.offsets[:-1], sets.offsets[1:], strict=True)):
            block, table = self._gram.block(sets.rows[first:stop]), sets.table[:, first:stop]
            interrupts.poll()
            task = sets.goals[k], sets.limits[k], self._plan.largest_set > 0, self._late
            steps.append(newton_steps(block, table, *task))
        return np.array(steps)

    @functools.cached_property
    def _targets(self) -> Lists:
        return self._gram.lists(Lists(self._batch.rows, self._batch.offsets))

    @functools.cached_property
    def _spans(self) -> Lists:
        """The same rows, with a list for each problem's part of each segment."""
        return Lists(self._targets.rows, offsets_of(self._batch.spans.ravel()))

    @functools.cached_property
    def _columns(self) -> Lists:
        """The same again, by their places in their segments' cached rows."""
        widths = self._batch.spans.ravel()
        return Lists(ranges(0 * widths, widths), self._spans.offsets)

    @functools.cached_property
    def _segments(self) -> Lists:
        return self._gram.lists(Lists(np.arange(self._gram.size), self._batch.bounds))

    @functools.cached_property
    def _cache(self) -> RowCache | None:
        """It is the operator's, so later descents over the same segments find it warm."""
        gram, batch, budget = self._gram, self._batch, self._plan.cache_bytes
        if gram.cache and gram.cache.directory.covers(batch.bounds, batch.segments):
            return gram.cache
        gram.release()
        if not budget:
            return None
        directory = Directory(gram.size, batch.bounds, batch.segments, budget, gram.itemsize)
        gram.cache = RowCache(directory, gram.backend.empty(directory.size, gram.precision))
        return gram.cache

    def _add(self, sources: Lists, weights: Floats) -> None:
        """change += K[:, sources]·weights, with a list of sources a problem.

        With a cache, each source makes a request for each of its problem's spans.
        """
        gram, batch, cache, values = self._gram, self._batch, self._cache, self._gram.values
        if cache is None:
            values.add(self._targets, gram.lists(sources), weights, self.gradient.change)
            self.update_cost = values.costs.summed * float(sources.sizes @ batch.sizes)
            return
        directory, widths, each = cache.directory, batch.spans.ravel(), batch.segments.shape[1]
        asked = sources.sizes.repeat(each)
        order = ranges(sources.offsets[:-1].repeat(each), asked)
        requests = Lists(sources.rows[order], offsets_of(asked))
        spans = np.arange(len(widths)).repeat(asked)
        rows, weights, segments = requests.rows, weights[order], batch.segments.take(spans)
        directory.ration(len(rows), self._grant)
        places, missing = directory.assign(rows, segments)
        if len(missing):
            sizes = np.bincount(segments[missing], minlength=len(batch.bounds) - 1)
            new = Lists(gram.mapped(rows[missing]), offsets_of(sizes))
            values.write(self._segments, new, places[missing], cache.values)
        lost = widths[spans[missing]].sum() if directory.filled > 0.9 * directory.size else 0
        if len(unheld := (places < 0).nonzero()[0]):
            rest = gram.lists(requests.at(unheld))
            values.add(self._spans, rest, weights[unheld], self.gradient.change)
            lost = lost + rest.sizes @ widths
        held = (places >= 0).nonzero()[0]
        starts = requests.at(held, places[held])
        stored = gram.backend.stored(cache.values, 1, gram.precision)
        stored.add(self._columns, starts, weights[held], self.gradient.change)
        # Shrinking would save reads, and the values that the cache has no room to keep. It would
        # cost what the cache holds.
        reading = gram.backend.costs.read * gram.itemsize * float(asked @ widths)
        self.update_cost = reading + values.costs.stored * float(lost)
        self.restart_cost = restart_cost(gram, batch) + values.costs.stored * directory.filled
