"""Kernel values that are asked of the user's function, a block at a time, on either device."""

import math
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from gpusmo.kernels.arrays import call_kernel, namespace, sample_of, take_rows, to_host
from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import Array, Floats, Ints, Kernel, Lists, Points, Precision
from gpusmo.kernels.protocol import Backend, ValueCosts, Values

# The most values asked for at once: 32 MB. More save calls.
_CALL_VALUES = 1 << 22


class CallableValues(Values):
    """A block has at most half the rows as its sources, so it is never the whole matrix."""

    # Unknown, so taken to be expensive.
    costs = ValueCosts(30.0, 30.0, 30.0)

    def __init__(
        self, backend: Backend, points: Points, kernel: Kernel, precision: Precision, room: int
    ) -> None:
        self._most = min(_CALL_VALUES, room // 16)  # a block is made while the last is still held
        self._backend, self._points, self._kernel = backend, points, kernel
        self.precision, self._height = precision, math.ceil(len(points.rows) / 2)
        sample = sample_of(np.arange(len(points.rows)))[: self._height]
        diagonal = to_host(self._call(sample, sample)).diagonal()
        self.norms = np.full(len(points.rows), np.abs(diagonal).max())

    def write(self, targets: Lists, sources: Lists, places: Ints, out: Array) -> None:
        for _, down, block in self._blocks(targets, sources, namespace(out)):
            rows, columns = (Lists.single(np.arange(size)) for size in block.shape)
            stored = self._backend.stored(block.ravel(), block.shape[1], self.precision)
            stored.write(columns, rows, places[down], out)

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Array) -> None:
        xp = namespace(sums)
        for across, down, block in self._blocks(targets, sources, xp):
            sums[across] += xp.asarray(weights[down]) @ block

    def _blocks(
        self, targets: Lists, sources: Lists, xp: ModuleType
    ) -> Iterator[tuple[slice, slice, Array]]:
        """Each block's places among the targets and the sources, and its values as `xp`'s."""
        for task in np.flatnonzero(targets.sizes * sources.sizes):
            across = slice(*targets.offsets[task : task + 2])
            height = max(1, min(self._height, self._most // (across.stop - across.start)))
            first, stop = sources.offsets[task : task + 2]
            for top in range(first, stop, height):
                down = slice(top, min(top + height, stop))
                interrupts.poll()
                block = self._call(sources.rows[down], targets.rows[across])
                yield across, down, to_host(block) if xp is np else xp.asarray(block)

    def _call(self, left: Ints, right: Ints) -> Array:
        data, rows = self._points.data, self._points.rows
        self._backend.counts.kernel_values += len(left) * len(right)
        return call_kernel(self._kernel, take_rows(data, rows[left]), take_rows(data, rows[right]))
