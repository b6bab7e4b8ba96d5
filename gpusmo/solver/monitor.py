"""Follows one descent: which problems go on, how far each round goes, and when one has stalled."""

import numpy as np

from gpusmo.kernels.problem import Batch, Flags, Floats, Ints
from gpusmo.solver.gram import Gram
from gpusmo.solver.newton import FEW_FREE
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.statistics import Statistics
from gpusmo.solver.working_sets import Members

# A set is solved until its gap is this share of its problem's least so far. Less takes fewer
# rounds, and more pair steps that later rounds undo.
_SHARES = {"scanned": 0.12, "local": 0.115}
# For a set of all the active variables, it is this times the nanoseconds that a step takes.
_ACTIVE_SHARE = 7.5e-5
# Below so many positions a round's fixed cost outweighs those steps, and the share falls with the
# square of their number.
_FEW_POSITIONS = 6000
# A part of a problem must go this far past the problem's goal, for the rest to follow.
_DEPTH = 0.6
# A whole problem goes only far enough past it to allow for rounding.
_WHOLE_DEPTH = 0.95
# Pair steps in one round, for each variable of a set. Fewer keep one slow set from holding up all
# the others. A set counts as having at least the second number of variables.
_CAPS = {"scanned": (5, 512), "active": (8, 512), "local": (6, 64), "whole": (16, 64)}
# Steps a variable, in rounds that met their cap in a row and left the gap not halved, after which a
# problem counts as ill-conditioned, and pair steps are given up.
_CAPPED_STEPS = 48
# With a active variables of full rank, this times a³ steps without halving the gap take an eighth
# as long as Newton steps would.
_BULK_STEPS = 2e-5
# Bringing the active variables down to this share counts as progress too.
_FEWER = 0.92
# How many times the average variable may move before the gap has to halve.
_PATIENCE = 100
# Steps for a problem whose turn comes after time has run out. More give a better model, later.
_OVERDUE_STEPS = 32


class Monitor:
    def __init__(
        self, gram: Gram, batch: Batch, goals: Floats, statistics: Statistics, pairs: bool
    ) -> None:
        """`pairs` says that the steps are pair steps, so that Newton steps are in reserve."""
        self._goals, self._statistics, self._pairs = goals, statistics, pairs
        self._damping = min(1.0, batch.beta.shape[1] / _FEW_POSITIONS) ** 2
        self._patience = _PATIENCE * np.maximum(batch.sizes * len(batch.beta), 100.0)
        self._least = np.full(len(batch), np.inf)
        self._mark = self._least.copy()  # half the gap when it last halved
        self._due = self._patience.copy()  # moves left in which to halve it again
        self._gram, self._gained_at = gram, statistics.steps_left()
        self._active = np.full(len(batch), np.inf)
        self._last: Optimality | None = None
        self._caps, self._capped = np.zeros((2, len(batch)), np.int64)
        self._stuck = np.zeros(len(batch), np.bool_)

    def measure(self, kkt: Optimality, complete: bool) -> None:
        """`complete` says that the batch has all its rows and true outputs, so a true objective."""
        self._statistics.measure(kkt, self._last)
        if complete:
            self._statistics.objective[self._statistics.problems] = kkt.objective
        self._last = kkt

    def review(self, kkt: Optimality) -> Flags:
        """The problems that need another round."""
        statistics, gap, own = self._statistics, kkt.gap, self._statistics.problems
        self._least, unfinished = np.minimum(self._least, gap), gap > self._goals
        if not unfinished.any():
            return unfinished
        halved = gap <= self._mark
        np.copyto(self._due, self._patience, where=halved)
        np.copyto(self._mark, gap / 2, where=halved)
        stalled = self._stuck | (self._due < 0)
        if self._pairs:
            statistics.capped[own] = (statistics.capped[own] + self._capped * ~halved) * (
                self._capped > 0
            )
            left = statistics.steps_left()
            # Pair steps also pay by leaving fewer active variables for Newton steps.
            gained = halved | (kkt.active < _FEWER * self._active)
            np.copyto(self._gained_at, left, where=gained)
            np.minimum(self._active, kkt.active, where=gained, out=self._active)
            crawling = statistics.capped[own] >= _CAPPED_STEPS
            costly = self._gained_at - left > kkt.active * np.maximum(
                _CAPPED_STEPS, _BULK_STEPS * kkt.active**2
            )
            if (
                many := (crawling | costly) & (kkt.active > FEW_FREE)
            ).any() and self._gram.is_full_rank:
                crawling = np.where(many, costly, crawling)
            stalled |= crawling
        statistics.stalled[own] |= stalled & unfinished
        return unfinished & statistics.may_go_on()

    def goals_and_limits(self, members: Members) -> tuple[Floats, Ints]:
        """Each set's goal for its gap, and its limit on steps."""
        owners, sizes = members.owners, members.offsets[1:] - members.offsets[:-1]
        if members.kind == "whole" or (members.kind == "active" and not self._pairs):
            goals = (_WHOLE_DEPTH if members.kind == "whole" else _DEPTH) * self._goals
        else:
            share = _SHARES.get(members.kind, _ACTIVE_SHARE * self._gram.backend.costs.step)
            goals = np.maximum(share * self._damping * self._least, _DEPTH * self._goals)
        each, least = _CAPS[members.kind]
        self._caps = each * np.maximum(sizes, least)
        left = self._statistics.steps_left()
        if self._statistics.overdue():
            left = np.minimum(left, _OVERDUE_STEPS)
        if members.kind == "local":
            left = left // np.maximum(np.bincount(owners, minlength=len(left)), 1)
        if members.kind == "scanned" and len(members.variables) == 2 * len(owners):
            # Textbook SMO's pair may be nearer than the goal, and takes its one step all the same.
            return np.zeros(len(owners)), np.ones(len(owners), np.int64)
        return goals[owners], np.minimum(self._caps, left[owners])

    def record_round(self, members: Members, steps: Ints, moved: Ints, measured: bool) -> None:
        """Count a round, given its sets' steps and its problems' moves.

        Only a set that has the worst pair of a `measured` problem shows a stall by not moving.
        """
        count, owners = len(moved), members.owners
        self._statistics.count_round(np.bincount(owners, steps, count), int(steps.max()))
        self._due -= moved
        self._capped, self._stuck = np.zeros(count, np.int64), np.zeros(count, np.bool_)
        self._capped[owners[steps >= self._caps]] = _CAPS[members.kind][0]
        if measured and members.kind in ("scanned", "whole"):
            self._stuck[owners] = moved[owners] == 0
