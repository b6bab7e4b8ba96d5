"""Which variables a round solves for: the selection rules, the same on every device.

- A scanned set has the worst violator of each strided bucket, and the last set's free variables,
  as in the decomposition methods of Joachims (1999) and of Wen et al.'s ThunderSVM (2018).
- Local sets split all the active variables into neighbourhoods, which are solved side by side and
  joined by a line search: the parallel block minimisation of Hsieh, Si and Dhillon (2017). Each
  keeps its own sum, so they alternate with a lone set, which carries mass between them.
- Once the active variables nearly fit in one set, that set takes them all.
"""

import functools
from typing import NamedTuple

import numpy as np

from gpusmo.kernels import maths
from gpusmo.kernels.host import clusters, sets, threads
from gpusmo.kernels.problem import Batch, Flags, Floats, Ints, Lists, offsets_of, ranges
from gpusmo.kernels.protocol import Gradient
from gpusmo.solver.gram import Gram
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.plan import Plan

# Sets of all the active variables take this share more: those nearest to joining them.
_EXTRA = 0.2
# And so many more.
_LEAST_EXTRA = 64
# The lone set is taken while the active variables are at most this many times what it holds.
_NEARLY = 1.1
# The active variables have settled once they are at most this many times the support. Sooner, a
# set of them all draws in rows that are dropped again.
_SETTLED = 1.25
# Even so, with no cache to waste and rows coupled less than this, local sets hardly disturb each
# other.
_LOOSE = 0.08
# The same with no linear term, where Σ|β| is fixed, so that few of the violators can join.
_LOOSE_AT_FIXED_SUM = 0.025
# Active variables that compete for each place in a scanned set. The very worst resemble each
# other, so a few steps satisfy them all; among too few, the set wastes places on mild ones.
_CANDIDATES_PER_SLOT = 3.5
# The most by which that thins the buckets out, since all of them come to the host.
_MOST_THINNING = 16
# Under a kernel of low rank, scanned sets may move less than this share of their members.
_IDLE = 1 / 32
# After so many such rounds in a row, the sets become a fair sample of the violators.
_IDLE_ROUNDS = 4
# They then have so many candidates for each place.
_SAMPLED_PER_SLOT = 0.7
# The most offers that such a scan makes. A GPU's grid holds no more than about four million.
_MOST_SAMPLED = 1 << 21
# A scanned set grows by this factor when more than half of it moves.
_GROWTH = 1.4
# A problem that fits in a set is taken whole once this share of its variables is active.
_WHOLE_SHARE = 0.3


class Members(NamedTuple):
    """The working sets of one round."""

    variables: Ints  # (M,)
    offsets: Ints  # (S + 1,) each set's first member
    owners: Ints  # (S,) each set's problem, rising
    spans: Ints  # (P + 1,) each problem's first member
    kind: str  # "whole", "scanned", "active" or "local"


def whole_problems(batch: Batch, live: Flags) -> Members:
    owners = live.nonzero()[0]
    starts = batch.offsets[owners, None] + np.arange(len(batch.beta)) * batch.beta.shape[1]
    variables = ranges(starts.ravel(), batch.sizes[owners].repeat(len(batch.beta)))
    return _one_each(variables, offsets_of(batch.sizes * live * len(batch.beta)), "whole")


class Selector:
    """Chooses the sets of one descent, round after round."""

    def __init__(self, gram: Gram, batch: Batch, plan: Plan, second_order: bool) -> None:
        self._gram, self._batch, self._plan, self._second_order = gram, batch, plan, second_order
        self._variables = int(batch.sizes.max()) * len(batch.beta)
        self._size = min(plan.first_set, self._variables)
        self._round, self._next_local, self._pause = 0, 1, 2
        self._must_scan, self._idle = False, 0

    @property
    def whole(self) -> bool:
        """Whether each problem is its own working set, as it is from then on."""
        return self._variables <= self._size

    def choose(self, kkt: Optimality, live: Flags, gradient: Gradient) -> Members:
        plan, turn, count = self._plan, self._round, np.count_nonzero(live)
        self._round += 1
        active, support = float(kkt.active @ live) / count, float(kkt.support @ live) / count
        fits = self._variables <= min(plan.largest_set, 2 * plan.usual_set)
        if fits and turn and active >= _WHOLE_SHARE * self._variables:
            self._size = self._variables
        if self.whole:
            return whole_problems(self._batch, live)
        if (
            plan.largest_set
            and support
            and not self._must_scan
            and self._all_may_move(active / support)
        ):
            most = plan.largest_set if active <= _SETTLED * support else plan.usual_set
            counts = (kkt.active * (1 + _EXTRA) + _LEAST_EXTRA) * live
            if active * (1 + _EXTRA) > most and turn >= self._next_local:
                return self._local(*kkt.nearest_variables(counts))
            if active <= _NEARLY * most:
                return _one_each(*kkt.nearest_variables(np.minimum(counts, most)), "active")
        thinning = min(active / (_CANDIDATES_PER_SLOT * self._size), _MOST_THINNING)
        if self._idle >= _IDLE_ROUNDS:
            thinning = min(active / _SAMPLED_PER_SLOT, _MOST_SAMPLED) / self._size
        elif plan.sparing and plan.cache_bytes:
            thinning = 1  # a mild violator is likelier to end at zero, and waste its cached row
        return self._scanned(gradient, live, max(int(thinning), 1))

    def _all_may_move(self, ratio: float) -> bool:
        """Whether a round should take every active variable, given their ratio to the support."""
        if ratio <= _SETTLED or not self._plan.sparing:
            return True
        loose = _LOOSE if self._batch.linear.any() else _LOOSE_AT_FIXED_SUM
        return not self._plan.cache_bytes and self._gram.coupling < loose

    def learn(self, members: Members, moved: Ints, lengths: Floats) -> None:
        """Hear how the round went: by problem, the variables that moved and the step's length."""
        owners = members.owners
        self._must_scan = members.kind != "scanned" and not moved[owners].all()
        if self._idle < _IDLE_ROUNDS:
            idle = members.kind == "scanned" and moved.sum() < _IDLE * len(members.variables)
            self._idle = self._idle + 1 if idle else 0
        if members.kind == "local":
            # A full step does not undo this, since full and short ones alternate in a zigzag.
            self._pause *= (
                2 if lengths[owners].mean() < self._gram.backend.costs.least_length else 1
            )
            self._next_local = self._round - 1 + self._pause
        elif members.kind == "scanned" and 2 * moved.sum() > self._size * len(owners):
            self._size = max(self._size, min(self._plan.usual_set, int(_GROWTH * self._size)))

    @functools.cached_property
    def _scanned_sets(self) -> tuple[Ints, Ints, Flags]:
        """Each problem's last scanned set, its size, and a flag a variable for `compose`."""
        count, room = len(self._batch), max(self._size, self._plan.usual_set)
        chosen = np.zeros(self._batch.beta.size, np.bool_)
        return np.empty((count, room), np.int64), np.zeros(count, np.int64), chosen

    def _scanned(self, gradient: Gradient, live: Flags, thinning: int) -> Members:
        batch, owners, (table, sizes, _) = self._batch, live.nonzero()[0], self._scanned_sets
        offers = gradient.scan(max(1, self._size // (2 + 2 * batch.grouped)) * thinning)
        draw = sets.Draw(self._size, thinning, self._round)

        def work(queue: Ints) -> None:
            kept = np.empty(table.shape[1] + 4, np.int64)
            sets.compose(queue, owners, batch.state, offers, draw, self._scanned_sets, kept)

        threads.share(work, len(owners), 5.0 * offers.size)
        variables = table.take(ranges(owners * table.shape[1], sizes[owners]))
        if self._size == 2 and self._second_order:
            variables[1::2] = self._partners(owners, variables[::2])
        elif len(owners) == 1:
            variables.sort()  # stored values are read fastest in the order of the rows
        return _one_each(variables, offsets_of(sizes * live), "scanned")

    def _local(self, variables: Ints, spans: Ints) -> Members:
        gram, starts = self._gram, np.zeros(len(variables), np.bool_)
        points = gram.sketched(self._batch.rows.take(variables, mode="wrap"))
        most, spare = self._plan.usual_set, np.empty((2, len(variables)), np.int64)

        def work(queue: Ints) -> None:
            stack = np.empty((clusters.DEPTH, 2), np.int64)
            sample = np.empty(clusters.SAMPLE, np.int64)
            normal, keys = np.empty((2, clusters.SAMPLE + 2 * maths.SKETCH_WIDTH), np.float32)
            scratch = stack, sample, normal, keys, spare
            clusters.split(queue, spans, variables, points, most, self._round, starts, scratch)

        threads.share(work, len(spans) - 1, 30.0 * len(variables))
        firsts = starts.nonzero()[0]
        owners = spans.searchsorted(firsts, "right") - 1
        return Members(variables, np.append(firsts, len(variables)), owners, spans, "local")

    def _partners(self, owners: Ints, firsts: Ints) -> Ints:
        """Textbook SMO's second choice, among all of a problem's variables, for its first."""
        batch, diagonal = self._batch, self._diagonal
        assert batch.outputs is not None
        sources = Lists(
            batch.rows.take(firsts, mode="wrap"), owners.searchsorted(np.arange(len(batch) + 1))
        )
        row = self._gram.multiply(Lists(batch.rows, batch.offsets), sources, np.ones(len(firsts)))
        gradient, partners = batch.outputs + batch.linear, []
        for problem, i in zip(owners.tolist(), firsts.tolist(), strict=True):
            own, k_ii = slice(*batch.offsets[problem : problem + 2]), diagonal.take(i, mode="wrap")
            eta = maths.curvature(k_ii, diagonal[own], row[own], maths.least_curvature(k_ii, 1e-12))
            scores = maths.pair_score(gradient[:, own] - gradient.take(i), eta)
            falls = batch.beta[:, own] > batch.lower[:, own]
            if batch.grouped:
                falls &= (batch.lower[:, own] < 0) == (batch.lower.take(i) < 0)
            copy, k = divmod(int(np.where(falls, scores, -np.inf).argmax()), len(eta))
            partners.append(copy * len(diagonal) + own.start + k)
        return np.array(partners)

    @functools.cached_property
    def _diagonal(self) -> Floats:
        singles = Lists(self._batch.rows, np.arange(len(self._batch.rows) + 1))
        return self._gram.multiply(singles, singles, np.ones(len(singles.rows)))


def _one_each(variables: Ints, spans: Ints, kind: str) -> Members:
    """One set for each problem that has members."""
    if len(spans) == 2:
        return Members(variables, spans, np.zeros(1, np.int64), spans, kind)
    owners = (spans[1:] > spans[:-1]).nonzero()[0]
    return Members(variables, np.append(spans[owners], spans[-1]), owners, spans, kind)
