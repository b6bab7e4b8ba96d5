"""The running totals of a solve: its limits, its progress and its profile."""

import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gpusmo.kernels.problem import Counts, Flags, Floats, Ints
from gpusmo.solver.records import Progress, Settings

T = TypeVar("T")


class Ledger:
    """Lasts as long as a Solver. Its arrays have an entry for each problem of the batch in hand."""

    def __init__(self, settings: Settings) -> None:
        self.counts = Counts()
        self._observer = settings.observer
        self._max_steps = settings.max_iter if settings.max_iter >= 0 else np.iinfo(np.int64).max
        limit = math.inf if settings.max_time is None else settings.max_time
        self._deadline = time.perf_counter() + limit
        self._solved = self._support = 0
        self._earlier_objective = 0.0

    def open(self, objective: Floats, support: int, floor: Floats, spent: Ints | int) -> None:
        """Start on a batch. A problem whose objective falls below `floor` is unbounded."""
        self.objective, self._floor = objective, floor
        self._support += support
        self.gap = np.zeros(len(objective))
        self.steps = np.zeros(len(objective), np.int64)
        self._allowed = np.full(len(objective), self._max_steps) - spent
        self.forgive()

    def forgive(self) -> None:
        """Forget the stalls, for a fresh attempt."""
        self.stalled = np.zeros(len(self.steps), np.bool_)
        self.capped = np.zeros(len(self.steps), np.int64)

    def close(self, objective: Floats, gap: Floats) -> None:
        self.objective, self.gap = objective, gap
        self._solved += len(gap)
        self.counts.steps += int(self.steps.sum())
        self._publish()
        self._earlier_objective += float(objective.sum())

    def index(self, problems: Ints) -> Ints | slice:
        """The quickest index for these distinct, ordered problems."""
        return slice(None) if len(problems) == len(self.steps) else problems

    def enter(self, problems: Ints | slice, steps: Floats, gain: Floats, support: Floats) -> None:
        """Add one round's changes."""
        self.steps[problems] += steps.astype(np.int64)
        self.objective[problems] -= gain
        self._support += int(np.add.reduce(support))

    def count_round(self) -> None:
        self._publish()
        self.counts.rounds += 1

    def _publish(self) -> None:
        objective = self._earlier_objective + float(np.add.reduce(self.objective))
        gap = max(0.0, float(np.maximum.reduce(self.gap)))
        if self._observer:
            rounds = self.counts.rounds
            self._observer(Progress(rounds, gap, objective, self._support, self._solved))

    def steps_left(self, problems: Ints | slice) -> Ints:
        return self._allowed[problems] - self.steps[problems]

    def out_of_time(self) -> bool:
        return time.perf_counter() > self._deadline

    def unbounded(self, problems: Ints | slice) -> Flags:
        return self.objective[problems] < self._floor[problems]

    def may_go_on(self, problems: Ints | slice) -> Flags:
        stopped = self.stalled[problems] | self.unbounded(problems)
        if self.out_of_time():
            # Each problem's first round runs regardless, so that there is a model to return.
            stopped |= self.steps[problems] > 0
        return (self.steps_left(problems) > 0) & ~stopped

    def timed(self, phase: str, function: Callable[..., T], *arguments: Any) -> T:
        started = time.perf_counter()
        result = function(*arguments)
        self.charge(phase, started)
        return result

    def charge(self, phase: str, started: float) -> None:
        phases = self.counts.phases
        phases[phase] = phases.get(phase, 0.0) + time.perf_counter() - started
