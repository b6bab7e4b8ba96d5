"""The directory of the row cache, whose values lie on the device."""

from collections.abc import Callable

import numpy as np

from gpusmo.kernels.problem import Ints, offsets_of


class Directory:
    """Which rows are cached against which segments, least recently used first out.

    A slot holds one row's values against one segment. Each of `segments` gets the same number of
    slots, laid one after another in a flat array of `size` values. They are handed out in order,
    so memory that is never needed is never touched. `budget` covers the values and the tables.
    """

    def __init__(self, rows: int, bounds: Ints, segments: Ints, budget: int, itemsize: int) -> None:
        held = np.unique(segments)
        self.bounds = bounds
        self._rows = rows
        self._shelf = np.full(len(bounds) - 1, -1)
        self._shelf[held] = np.arange(len(held))
        self._widths = np.diff(bounds)[held]
        slot_bytes = int(self._widths.sum()) * itemsize + 16 * len(held)
        self.slots = int(np.clip((budget - 4 * rows * len(held)) // slot_bytes, 0, rows))
        self._slot_bytes, self._open = slot_bytes, self.slots
        self._starts = offsets_of(self._widths * self.slots)
        self.size = int(self._starts[-1])
        self.filled = 0  # values now held
        # Keys are shelf·rows + row, and map to 1 + the slot, or to 0.
        self._slot_of = np.zeros(len(held) * rows if self.slots else 0, np.int32)
        self._key_in = np.empty((len(held), self.slots), np.int64)
        self._used_at = np.zeros((len(held), self.slots), np.int64)
        self._taken = np.zeros(len(held), np.int64)
        self._clock = 0

    def covers(self, bounds: Ints, segments: Ints) -> bool:
        """Whether a sub-batch over these segments can use this directory."""
        return np.array_equal(bounds, self.bounds) and bool((self._shelf[segments] >= 0).all())

    def ration(self, requests: int, grant: Callable[[float], int]) -> None:
        """Let the next requests take only as much fresh memory as is granted them."""
        taken, shelves = int(self._taken.max()), len(self._taken)
        wanted = min(-(-requests // shelves), self.slots - taken) * self._slot_bytes
        granted = grant(wanted)
        self._open = self.slots if granted >= wanted else taken + granted // self._slot_bytes

    def find(self, rows: Ints, segments: Ints) -> Ints:
        """The offset of each (row, segment), or −1. It does not count as a use."""
        shelves = self._shelf[segments]
        slots = self._slot_of[shelves * self._rows + rows] - 1
        return np.where(slots < 0, -1, self._starts[shelves] + slots * self._widths[shelves])

    def assign(self, rows: Ints, segments: Ints) -> tuple[Ints, Ints]:
        """Find or make room for each (row, segment).

        Returns each request's offset in the flat array, which is −1 if it does not fit beside the
        others, and the indices of the requests to compute now: one a key, ordered by segment.
        """
        if not self.slots:
            return np.full(len(rows), -1), np.empty(0, np.int64)
        self._clock += 1
        shelves = self._shelf[segments]
        keys = shelves * self._rows + rows
        slots = self._slot_of[keys] - 1
        found = slots >= 0
        self._used_at[shelves[found], slots[found]] = self._clock
        missing = np.flatnonzero(~found)
        if len(missing):
            missing = missing[np.unique(keys[missing], return_index=True)[1]]
            self._admit(keys[missing], shelves[missing])
            slots = self._slot_of[keys] - 1
            missing = missing[slots[missing] >= 0]
        offsets = self._starts[shelves] + slots * self._widths[shelves]
        offsets[slots < 0] = -1
        return offsets, missing

    def _admit(self, keys: Ints, shelves: Ints) -> None:
        """Give slots to as many as fit of these distinct, sorted keys."""
        wanted = np.bincount(shelves, minlength=len(self._taken))
        firsts = offsets_of(wanted)
        slots = np.arange(len(keys)) + (self._taken - firsts[:-1])[shelves]
        for shelf in np.flatnonzero(self._taken + wanted > self._open):
            late = slots[firsts[shelf] + self._open - self._taken[shelf] : firsts[shelf + 1]]
            used_at = self._used_at[shelf, : self._taken[shelf]]
            victims = np.argsort(used_at, kind="stable")[: len(late)]
            victims = victims[used_at[victims] < self._clock]
            self._slot_of[self._key_in[shelf, victims]] = 0
            late[:] = -1
            late[: len(victims)] = victims
        self._taken = np.minimum(self._taken + wanted, self._open)
        self.filled = int(self._taken @ self._widths)
        fits = slots >= 0
        keys, shelves, slots = keys[fits], shelves[fits], slots[fits]
        self._slot_of[keys] = slots + 1
        self._key_in[shelves, slots] = keys
        self._used_at[shelves, slots] = self._clock
