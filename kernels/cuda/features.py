"""Kernel values from a formula over rows on the device."""

import copy
from typing import Any

import cupy
import numpy as np

from gpusmo.kernels.arrays import cancels, centred, is_sparse, sample_of, take_rows
from gpusmo.kernels.cuda import costs, linear, products, sparse, tiles
from gpusmo.kernels.cuda.dialect import THREADS, WARP, WARPS
from gpusmo.kernels.cuda.entries import entry_kernel, stored_value
from gpusmo.kernels.cuda.loading import load_rows, loader_of, shaped
from gpusmo.kernels.cuda.program import Launchable, compile_together
from gpusmo.kernels.cuda.rows import sketch_kernel
from gpusmo.kernels.cuda.runtime import Queue, pieces
from gpusmo.kernels.cuda.values import DeviceValues
from gpusmo.kernels.maths import SKETCH_WIDTH
from gpusmo.kernels.problem import Array, Floats, Ints, Kernel, Lists, Points, Precision
from gpusmo.kernels.protocol import ValueCosts

# The share of the device that sparse input may take up once dense, for the faster product.
_DENSE_SHARE = 1 / 16
# Rough values must save this share of the time.
_LEAST_SAVING = 0.45
# float16's step, relative to a row's length.
_HALF_STEP = 2.0**-11


class FeatureValues(DeviceValues):
    """Sources are the points' rows, and so are targets, unless `against` gives others.

    Dense rows go directly through tiles, or are staged by a cuBLAS product. Sparse ones go directly
    through merges, or are staged against a dense panel. The direct routes sum distances themselves,
    so they alone serve rows that are so far from the centre that a product would cancel.
    """

    entry = sparse.merged_value
    _rough = False

    def __init__(
        self,
        queue: Queue,
        points: Points,
        kernel: Kernel,
        precision: Precision,
        room: int,
        memory: int,
        others: list[Launchable],
    ) -> None:
        """`memory` is the device's, and `others` are kernels to compile in the same program."""
        super().__init__(queue, precision, room)
        self._kernel, self._centre, self._width = kernel, points.centre, points.data.shape[1]
        self._sparse = not self._suits_dense(points, memory)
        self._multiplies = self._sparse or self._dense_costs()[1] < np.inf
        points = shaped(points, self._sparse)
        compile_together(
            [loader_of(points.data, precision), *self.kernels(), *others], queue.device
        )
        self._left = self._right = rows = load_rows(
            queue, points, precision, self._sparse, kernel.taxicab
        )
        self.norms = rows.norms
        self.tile = WARP if self._sparse else tiles.TILE
        self.flops = 2 * rows.entries + costs.FORMULA
        self.direct_cost, self.staging_cost = (
            self._sparse_costs(rows.entries) if self._sparse else self._dense_costs()
        )
        self._multiplies &= not cancels(kernel, float(rows.norms.max()), precision)
        self._multiplies &= (
            not self._sparse or WARP * (self._width + 1) * self.itemsize <= room // 2
        )
        if not self._multiplies:
            self.staging_cost = self.direct_cost + self.itemsize * costs.BYTE
        self._bind()

    def _bind(self) -> None:
        with np.errstate(over="ignore"):  # the solver sees the same sizes, and goes to float64
            kind, rate, coef0, degree = self._kernel.arguments
            self._formula = kind, self.precision(rate), self.precision(coef0), degree
        self.arguments = (*self._left[:2], *self._right[:2], self._width, *self._formula)

    def _dense_costs(self) -> tuple[float, float]:
        """Nanoseconds a value by tiles, and to stage one by a product."""
        instructions = self._width * (1 + self._kernel.radial) + costs.FORMULA
        direct = instructions * costs.INSTRUCTION * self.itemsize / 4
        if self._width <= tiles.DEPTH or self._kernel.taxicab:
            return direct, np.inf
        product = 3 * costs.HALF_PRODUCT if self.itemsize == 4 else costs.DOUBLE_PRODUCT
        return direct, self._width * product + self.itemsize * costs.BYTE

    def _sparse_costs(self, entries: float) -> tuple[float, float]:
        """The same by merges, and against a panel, at so many entries a row."""
        staging = (entries + 2) * costs.PANEL_ENTRY * self.itemsize / 4 + self.itemsize * costs.BYTE
        return (2 * entries + 2) * costs.MERGED_ENTRY, staging

    def _suits_dense(self, points: Points, memory: int) -> bool:
        """Whether the dense product is the faster on a sample of the rows, whatever their form."""
        if (
            is_sparse(points.data)
            and len(points.rows) * self._width * self.itemsize > _DENSE_SHARE * memory
        ):
            return False
        sample = centred(take_rows(points.data, sample_of(points.rows)), points.centre)
        entries = int(((sample.data if is_sparse(sample) else sample) != 0).sum()) / sample.shape[0]
        return min(self._dense_costs()) <= min(self._sparse_costs(entries))

    def against(self, X: Array) -> "FeatureValues":
        rows = np.arange(X.shape[0])
        other, points = copy.copy(self), shaped(Points(X, rows, self._centre), self._sparse)
        other._right = load_rows(
            self.queue, points, self.precision, self._sparse, self._kernel.taxicab
        )
        other.norms = other._right.norms
        other.steps = _HALF_STEP * np.sqrt(other.norms)
        other._bind()
        return other

    def sourced(self, X: Array) -> "FeatureValues":
        other = self.against(X)
        other._left, other._right = other._right, other._left
        other._bind()
        return other

    def rough(self) -> "FeatureValues | None":
        """One float16 product in place of three."""
        saving = 2 * self._width * costs.HALF_PRODUCT
        split = self._multiplies and not self._sparse and self.precision is np.float32
        if not split or self._kernel.name == "linear" or saving < _LEAST_SAVING * self.costs.summed:
            return None
        other = copy.copy(self)
        other._rough, other.staging_cost = True, self.staging_cost - saving
        other.steps = _HALF_STEP * np.sqrt(self.norms)
        return other

    @property
    def costs(self) -> ValueCosts:  # type: ignore[override]
        own = super().costs
        return own._replace(summed=own.summed / 8) if self._kernel.name == "linear" else own

    def kernels(self) -> list[Launchable]:
        real, found = self.precision, super().kernels()
        if self._multiplies:
            entry = stored_value if self._sparse else products.product_value
            found += [entry_kernel(real, real, entry, summing) for summing in (False, True)]
            found += sparse.kernels(real) if self._sparse else [products.pack_kernel(real)]
        return found + linear.kernels(real) * (self._kernel.name == "linear")

    def direct_kernel(self, summing: bool) -> Any:
        if self._sparse:
            return entry_kernel(self.precision, self.precision, sparse.merged_value, summing)
        return tiles.tile_kernel(
            self.precision, tiles.measure_of(self._kernel.formula.code), summing
        )

    def sketch(self) -> Array:
        rows, coordinates = self._left, min(self._width, SKETCH_WIDTH)
        out = cupy.empty(len(rows.norms) * coordinates, np.float32)
        grid = (pieces(len(rows.norms), WARPS),)
        self.queue.launch(sketch_kernel(self.precision), grid, THREADS, *rows[:3], out, coordinates)
        return self.queue.fetch(out).reshape(-1, coordinates)

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Array) -> None:
        if self._kernel.name == "linear" and 16 * self._width <= self.room:
            sides = self._left, self._right
            linear.add_through_w(self.queue, *sides, targets, sources, weights, sums, self.room)
        else:
            super().add(targets, sources, weights, sums)

    def block_shape(self, sources: int) -> tuple[int, int]:
        """Half the room is for the block, and half for the operands of its product."""
        height, across = super().block_shape(sources)
        if not self._multiplies:
            return height, across
        operands = self.room // 2 // ((self._width + 8) * (self.itemsize if self._sparse else 8))
        height = max(1, min(height, operands if self._sparse else operands // 2))
        across = self.room // 2 // self.itemsize // height
        return height, max(1, across if self._sparse else min(across, operands - height))

    def stage(self, sources: Ints, targets: Ints) -> DeviceValues:
        if not self._multiplies:
            return super().stage(sources, targets)
        self.count(len(sources) * len(targets), stored=True)
        block = self.queue, self._left, self._right, sources, targets, self._formula
        return sparse.stage(*block) if self._sparse else products.stage(*block, self._rough)
