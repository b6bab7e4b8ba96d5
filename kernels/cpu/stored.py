"""Kernel values that are already in memory: the row cache, or a whole Gram matrix.

Source s's value at a target is values[places[s] + columns[target]]. Consecutive columns, the
usual case, are read as vectors. An item of the queue is one stretch of one task's targets.
"""

from typing import Any

import numpy as np

from gpusmo.kernels.cpu.tiles import pieces, store_transposed, task_of
from gpusmo.kernels.host import threads
from gpusmo.kernels.host.compiler import claims, inlined, kernel
from gpusmo.kernels.host.simd import add_to, at, count_of, load, prefetch, store, zeros
from gpusmo.kernels.problem import Array, Floats, Ints, Lists, Precision
from gpusmo.kernels.protocol import CachedRows, ValueCosts, Values

# Nanoseconds on one core to read a stored float32 value from memory.
READ_COST = 0.25
# Targets an item: long enough for the prefetcher, short enough that their sums stay in L1.
_STRETCH = 2048
# Rows read side by side. More save passes over the sums, until the prefetcher loses track.
_STREAMS = 8
# Rows of a symmetric block an item: their mirror images fill whole cache lines.
_BAND = 16


def scattered_cost(spacing: float) -> float:
    """Nanoseconds to read a value that lies this many values after the last."""
    return min(6.0, 1.5 + 0.15 * spacing)


class StoredValues(Values):
    """K[s, t] is values[s·stride + t], read in place."""

    costs = ValueCosts(READ_COST, 3 * READ_COST, 3 * READ_COST, in_memory=True)

    def __init__(self, values: Array, stride: int, precision: Precision) -> None:
        self._values, self._stride, self.precision = values.view(), stride, precision
        self._values.flags.writeable = False  # so that one compilation serves both kinds

    def write(self, targets: Lists, sources: Lists, places: Ints, out: Array) -> None:
        if targets is sources and 2 * np.count_nonzero(np.diff(targets.rows) == 1) < len(places):
            starts, sides = targets.rows[:, None] * self._stride, 0 * targets.rows
            read_blocks(CachedRows(self._values, starts, sides, targets.rows), targets, places, out)
        else:
            self._run(_copy, targets, sources, places, out)

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Floats) -> None:
        self._run(_sum, targets, sources, weights.astype(self.precision), sums)

    def _run(self, function: Any, targets: Lists, sources: Lists, *ends: Array) -> None:
        items, count = pieces(targets, sources, _STRETCH)
        job = (items, targets.rows, targets.offsets, sources.rows * self._stride, sources.offsets)

        def work(queue: Ints) -> None:
            function(queue, self._values, job, *ends, np.empty(_STRETCH, np.int32))

        threads.share(work, int(items[-1]), count * READ_COST * self._values.itemsize / 4)


def read_blocks(held: CachedRows, members: Lists, places: Ints, out: Array) -> None:
    """Write each list's block, from reading half of it. A row that is not held is there already."""
    bands, count = pieces(members, members, _BAND)
    threads.share(
        lambda queue: _copy_symmetric(queue, held, bands, members.offsets, places, out),
        int(bands[-1]),
        scattered_cost(1) * count,
    )


@inlined
def _stretch(item: int, work: Any, runs: Any) -> tuple[int, int, int]:
    """An item's task and targets. runs[k] counts the consecutive columns from its k-th on."""
    stretches, columns, target_offsets, _, _ = work
    task = task_of(item, stretches)
    first = target_offsets[task] + (item - stretches[task]) * _STRETCH
    count = min(_STRETCH, target_offsets[task + 1] - first)
    runs[count - 1] = 1
    for k in range(count - 2, -1, -1):
        joined = at(columns, first + k + 1) == at(columns, first + k) + 1
        store(runs, k, at(runs, k + 1) + 1 if joined else 1)
    return task, first, count


@kernel
def _sum(queue: Any, values: Any, work: Any, weights: Any, sums: Any, runs: Any) -> None:
    """sums[target] += Σ weights[s]·value, in the precision of the weights."""
    _, columns, _, places, source_offsets = work
    zero = zeros(weights, 4)
    for item in claims(queue):
        task, first, count = _stretch(item, work, runs)
        stop = source_offsets[task + 1]
        for begin in range(source_offsets[task], stop, _STREAMS):
            k, end = 0, min(begin + _STREAMS, stop)
            while k < count:
                column, partial, single = at(columns, first + k), zero, 0.0
                if at(runs, k) >= count_of(zero):
                    for s in range(begin, end):
                        row = load(values, at(places, s) + column, zero)
                        partial = partial + at(weights, s) * row
                    add_to(sums, first + k, partial)
                    k += count_of(zero)
                else:
                    for s in range(begin, end):
                        single += at(weights, s) * at(values, at(places, s) + column)
                    add_to(sums, first + k, single)
                    k += 1


@kernel
def _copy(queue: Any, values: Any, work: Any, out_places: Any, out: Any, runs: Any) -> None:
    """Copy source s's values at its task's targets to out[out_places[s]:]."""
    _, columns, target_offsets, places, source_offsets = work
    zero = zeros(out, 2)
    for item in claims(queue):
        task, first, count = _stretch(item, work, runs)
        for source in range(source_offsets[task], source_offsets[task + 1]):
            row, place = places[source], out_places[source] + first - target_offsets[task]
            k = 0
            while k < count:
                if at(runs, k) >= count_of(zero):
                    store(out, place + k, load(values, row + at(columns, first + k), zero))
                    k += count_of(zero)
                else:
                    store(out, place + k, at(values, row + at(columns, first + k)))
                    k += 1


@kernel
def _copy_symmetric(
    queue: Any, held: Any, bands: Any, offsets: Any, out_places: Any, out: Any
) -> None:
    """An item is a band of a task's rows. A block's rows are evenly spaced in `out`."""
    values, starts, sides, columns = held
    for item in claims(queue):
        task = task_of(item, bands)
        first, stop = offsets[task], offsets[task + 1]
        top = first + (item - bands[task]) * _BAND
        bottom = min(top + _BAND, stop)
        for i in range(top, bottom):
            own, row = i * starts.shape[1], at(out_places, i) - first
            below = min(i + 1, stop - 1) * starts.shape[1]
            for j in range(top, stop if at(starts, own) >= 0 else top):
                prefetch(values, at(starts, below + at(sides, j)) + at(columns, j))
                store(out, row + j, at(values, at(starts, own + at(sides, j)) + at(columns, j)))
        corner = at(out_places, top) + bottom - first
        stride = at(out_places, min(top + 1, stop - 1)) - at(out_places, top)
        shape = (bottom - top, stop - bottom)
        store_transposed(out, corner, stride, shape, out, out_places, bottom, top - first)
