"""The running totals of a solve: its limits, its progress, its journal and its profile."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import Batch, Counts, Flags, Floats, Ints, summed
from gpusmo.solver.gram import Gram
from gpusmo.solver.journal import Journal
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.records import Progress, Pulse, Settings

T = TypeVar("T")

# Once time is up, work that would make the outputs true may go on for this share of the limit
# and these seconds more.
_GRACE_SHARE, _GRACE = 0.05, 0.3
# A long product is taken in pieces of at least so many nanoseconds, and so many for each position.
# Shorter ones show progress and reach a checkpoint sooner, but each takes passes over the batch.
_PIECE, _PIECE_A_POSITION = 0.5e9, 500
# The fewest positions in a piece, for each shard. Fewer would not keep all its threads busy.
_PIECE_POSITIONS = 8192
# Shards get turns of so many positions, so that every piece has work for them all.
_TURN = 1024


class OutOfTimeError(Exception):
    """Ends a computation midway. β is feasible, but its outputs are no longer known."""


class Statistics:
    """Lasts as long as a Solver. Its arrays have an entry for each problem of the batch in hand.

    `problems` indexes those that are being worked on. Methods take and give entries for them alone.
    """

    def __init__(self, settings: Settings, counts: Counts) -> None:
        self.counts, self._observer = counts, settings.observer
        self._max_steps = settings.max_iter if settings.max_iter >= 0 else np.iinfo(np.int64).max
        limit = math.inf if settings.max_time is None else settings.max_time
        self._deadline = time.perf_counter() + limit
        self._cutoff = (
            math.inf if settings.scores_held_out else self._deadline + _GRACE_SHARE * limit + _GRACE
        )
        self._solved = self._earlier_support = 0
        self._earlier_objective = 0.0
        self.problems: Ints | slice = slice(None)
        self._watcher, self._phase, self._share, self._active = settings.watcher, "", 0.0, math.inf
        self.gap = self._support = np.zeros(0)
        self.journal: Journal | None = None
        # With a journal: the part of the batch that is being worked on, and its positions.
        self._part: tuple[Batch, Ints] | None = None
        # Time cannot run out before a checkpoint has gained something, or a fit might never end.
        self._gained = settings.checkpoint is None

    def open(self, objective: Floats, support: Floats, floor: Floats, spent: Ints | int) -> None:
        """Start on a batch. A problem whose objective falls below `floor` is unbounded."""
        self.objective, self._support, self._floor = objective, support, floor
        self.gap = np.zeros(len(objective))
        self.steps = np.zeros(len(objective), np.int64)
        self._allowed = np.full(len(objective), self._max_steps) - spent
        self._active = math.inf
        self.forgive()

    def follow(self, journal: Journal, batch: Batch) -> None:
        self.journal, self._part = journal, (batch, np.arange(batch.beta.shape[1]))

    def restate(self, kkt: Optimality) -> None:
        """The whole batch has moved, and not by rounds."""
        self.objective, self._support = kkt.objective, kkt.support

    def forgive(self) -> None:
        """Forget the stalls, for a fresh attempt."""
        self.stalled = np.zeros(len(self.steps), np.bool_)
        self.capped = np.zeros(len(self.steps), np.int64)

    def close(self, objective: Floats, support: Floats, gap: Floats) -> None:
        self.objective, self._support, self.gap = objective, support, gap
        self._solved += len(self.gap)
        self.counts.steps += int(self.steps.sum())
        self._publish()
        self._earlier_objective += float(self.objective.sum())
        self._earlier_support += int(self._support.sum())

    @contextlib.contextmanager
    def narrowed(self, problems: Ints, part: Batch, positions: Ints | slice) -> Iterator[None]:
        """Work on a part of what is being worked on: some of its problems, and of its positions."""
        before, whole = self.problems, self._part
        self._part = whole and (part, whole[1][positions])
        chosen = np.arange(len(self.steps))[before][problems]
        self.problems = slice(None) if len(chosen) == len(self.steps) else chosen
        try:
            yield
        finally:
            self.problems, self._part = before, whole

    def measure(self, kkt: Optimality, before: Optimality | None) -> None:
        """Enter how things stand. These may be only some rows, so their changes are added."""
        self.gap[self.problems] = kkt.gap
        if self._watcher:
            self._active = float(kkt.active.sum())
        if before is not None:
            self._support[self.problems] += kkt.support - before.support

    def count_round(self, steps: np.ndarray, serial_steps: int) -> None:
        self._publish()
        self.steps[self.problems] += steps.astype(np.int64)
        self.counts.rounds += 1
        self.counts.serial_steps += serial_steps
        self.note_part()
        self._gained = True

    def note_part(self) -> None:
        """Every output of the part in hand is true."""
        if self.journal and self._part:
            self.journal.note_part(*self._part)

    def reconstruct(
        self, phase: str, gram: Gram, batch: Batch, targets: Flags, moves: Floats
    ) -> None:
        """Add K·moves to some outputs, which makes them true."""
        assert batch.outputs is not None
        for piece in self.pieces(gram, batch, targets, int(np.count_nonzero(moves))):
            batch.outputs[piece] += self.timed(phase, gram.product, batch, piece, moves)
            self._note(piece, exact=False)

    def recompute(self, gram: Gram, batch: Batch, targets: Flags) -> None:
        """Compute some outputs afresh from β, with an operator in float64."""
        assert batch.outputs is not None
        beta = summed(batch.beta)
        if self.journal:
            targets = targets & ~self.journal.exact(batch)
        for piece in self.pieces(gram, batch, targets, int(np.count_nonzero(beta))):
            batch.outputs[piece] = gram.product(batch, piece, beta)
            self._note(piece, exact=True)

    def pieces(self, gram: Gram, batch: Batch, chosen: Flags, others: int) -> Iterator[Flags]:
        """The chosen positions, in parts if their product with so many others is long."""
        size, shards = np.count_nonzero(chosen), gram.backend.costs.shards
        cost = gram.values.costs.summed * size * others / len(batch)
        most = cost / (_PIECE + _PIECE_A_POSITION * len(chosen))
        if (count := int(min(most, size / _PIECE_POSITIONS / (1 + shards)))) <= 1:
            yield chosen
            return
        ranks = chosen.cumsum() - 1
        numbers = ranks // _TURN % count if shards else ranks * count // size
        try:
            for number in range(count):
                self._share = number / count
                interrupts.poll()
                yield chosen & (numbers == number)
        finally:
            self._share = 0.0

    def reach(self, share: float) -> None:
        """This share of a long phase is done. 0 says that it has ended."""
        self._share = share and max(share, self._share)
        self._pulse()

    def _note(self, true: Flags, exact: bool) -> None:
        if self.journal and self._part and true.any():
            self.journal.note_outputs(*self._part, true, exact)
            self._gained = True

    def _pulse(self) -> None:
        if self._watcher:
            support = float(self._support.sum())
            settled = support / (support + self._active or 1.0)
            self._watcher(Pulse(self._phase, self._share, settled, len(self.gap)))

    def _publish(self) -> None:
        if self._observer:
            objective = self._earlier_objective + float(np.add.reduce(self.objective))
            support = self._earlier_support + int(np.add.reduce(self._support))
            gap = float(np.maximum.reduce(self.gap))
            self._observer(Progress(self.counts.rounds, gap, objective, support, self._solved))

    def steps_left(self) -> Ints:
        return self._allowed[self.problems] - self.steps[self.problems]

    def out_of_time(self) -> bool:
        return time.perf_counter() > self._deadline

    def is_late(self) -> bool:
        return self.out_of_time() and self._gained

    def overdue(self) -> bool:
        return time.perf_counter() > self._cutoff and self._gained

    def check_time(self) -> None:
        self._pulse()
        if self.overdue():
            raise OutOfTimeError

    def unbounded(self) -> Flags:
        return self.objective < self._floor

    def may_go_on(self) -> Flags:
        # One unbounded problem is an error for them all.
        stopped = self.stalled[self.problems] | (self.objective < self._floor).any()
        if self.out_of_time():
            # Each problem's first round runs regardless, so that there is a model to return.
            stopped |= self.steps[self.problems] > 0
        return (self.steps_left() > 0) & ~stopped

    def timed(self, phase: str, function: Callable[..., T], *arguments: Any) -> T:
        started, self._phase = time.perf_counter(), phase
        self._pulse()
        result = function(*arguments)
        phases = self.counts.phases
        phases[phase] = phases.get(phase, 0.0) + time.perf_counter() - started
        return result
