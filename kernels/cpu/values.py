"""Kernel values from a formula over the rows, on the CPU."""

import contextlib
import copy
import functools
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpusmo.kernels.arrays import cancels
from gpusmo.kernels.cpu import linear, packing, products, quantised, tiles
from gpusmo.kernels.cpu.byte_products import HAS_BYTE_PRODUCTS, PAIRED_BYTES
from gpusmo.kernels.cpu.matmul import mix
from gpusmo.kernels.cpu.quantised import OffLevelError
from gpusmo.kernels.host import threads
from gpusmo.kernels.host.simd import REGISTER_BYTES, aligned
from gpusmo.kernels.problem import (
    Array,
    Counts,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
)
from gpusmo.kernels.protocol import ValueCosts, Values

# Nanoseconds a float32 value: for each feature of a dense product, and for the formula.
_TERM_COST, _FORMULA_COST = 0.02, 0.5
# Nanoseconds to copy an entry into a panel, by form, and the sources that share that in a round.
_PACK_COSTS, _SOURCES = (0.6, 3.0, 1.2), 400
# Short sources that stream past this many panels are first copied side by side, up to this many
# entries: scattered, they take several times the room in the CPU's cache.
_COMPACTING_PANELS, _COMPACTED_ENTRIES = 16, 1 << 19
# Above this cost, copying half of a symmetric block beats computing it.
_WORTH_MIRRORING = 0.6
# How many times cheaper bytes must make a value where they lose nothing.
_LOSSLESS_GAIN = 1.15
# The same to screen with. Paired bytes come near their limit of 2 only where products are most of
# the time.
_ROUGH_GAIN = 1.8 if PAIRED_BYTES else 2.5
_NO_INTS, _NO_FLOATS = np.empty(0, np.int64), np.empty(0)


def _bytes_gain(points: Points, kernel: Kernel, precision: Precision) -> float:
    """How many times cheaper a value would be from rows of bytes."""
    width = points.data.shape[1]
    suits = precision is np.float32 and kernel.name != "linear" and not kernel.taxicab
    if not (
        HAS_BYTE_PRODUCTS and suits and 32 < width < quantised.WIDEST and points.scales is None
    ):
        return 0.0
    terms = min(packing.product_terms(points))
    return (_FORMULA_COST + _TERM_COST * terms) / (
        _FORMULA_COST + _TERM_COST * quantised.terms_for(width)
    )


class FeatureValues(Values):
    """Values from a formula over packed rows. The targets are those too, or others."""

    def __init__(
        self,
        points: Points,
        kernel: Kernel,
        precision: Precision,
        counts: Counts,
        step: float | None = None,
    ) -> None:
        """With a `step` the rows are bytes: whole numbers of it, or rounded if it is 0.

        Raises OffLevelError if they are not.
        """
        self.precision, self._counts, self._step = precision, counts, step
        self._points, self._kernel, self._width = points, kernel, points.data.shape[1]
        self._l1, self._linear = kernel.taxicab, kernel.name == "linear"
        self._sparse = step is None and packing.prefers_sparse(points)
        self._formula = kernel.arguments
        self._rows = self._targets = self._pack(points)
        values, _, starts, self.norms = self._rows
        self._longest = np.diff(starts).max(initial=0)  # of the rows on either side
        far = cancels(kernel, float(self.norms.max(initial=0)), precision)
        term = products.OVERLAP if self._l1 else products.PRODUCT
        if step is not None:
            term, self._width = products.BYTES, quantised.words_for(self._width)
            self.steps = quantised.roundings(values, self._width)
        elif not self._sparse and (far or self._l1):
            term = products.ABSOLUTE if self._l1 else products.SQUARE
        self._nonzeros = len(values) / max(1, len(self.norms))
        self._form, terms = products.DENSE, float(self._width)
        if self._sparse:
            banded = not self._l1 and packing.suits_bands(self._nonzeros, self._width)
            self._form = products.BANDS if banded else products.SPARSE
            terms = packing.sparse_terms(self._nonzeros, banded)
        if step is not None:
            terms = quantised.terms_for(points.data.shape[1])
        elif term != products.PRODUCT:
            terms *= 2
        self._cost = cost = (_FORMULA_COST + _TERM_COST * terms) * values.itemsize / 4
        self._pack_cost = _PACK_COSTS[self._form] * self._nonzeros
        self._mirrors = cost > _WORTH_MIRRORING
        packed = cost + self._pack_cost / _SOURCES
        # Through w, a sum costs a few values a target however many sources there are.
        summed = cost / 8 if self._linear else packed
        self.costs = ValueCosts(summed, cost, cost / 2 if self._mirrors else packed)
        self.lanes = products.PANEL * REGISTER_BYTES // values.itemsize
        epsilon = float(np.finfo(precision).eps) * (far and self._sparse)
        self._layout = products.Layout(self._form, term, self._width, self.lanes, epsilon)

    @staticmethod
    def of(points: Points, kernel: Kernel, precision: Precision, counts: Counts) -> "FeatureValues":
        """The cheapest form that loses nothing: in bytes, if the data has few enough levels."""
        if _bytes_gain(points, kernel, precision) > _LOSSLESS_GAIN and (
            found := quantised.on_levels(points, kernel.radial)
        ):
            with contextlib.suppress(OffLevelError):
                values = FeatureValues(found[0], kernel, precision, counts, found[1])
                if not cancels(kernel, float(values.norms.max()), precision):
                    return values
        return FeatureValues(points, kernel, precision, counts)

    def rough(self) -> "FeatureValues | None":
        if (
            self._step is not None
            or _bytes_gain(self._points, self._kernel, self.precision) < _ROUGH_GAIN
        ):
            return None
        if cancels(self._kernel, float(self.norms.max()), self.precision):
            return None
        rough = FeatureValues(self._points, self._kernel, self.precision, self._counts, 0.0)
        rough._in_floats = self
        return rough

    def against(self, X: Array) -> "FeatureValues":
        other = copy.copy(self)
        try:
            other._targets = self._pack(Points(X, np.arange(X.shape[0]), self._points.centre))
        except OffLevelError:
            return self._in_floats.against(X)
        other.norms = other._targets.norms
        other._longest = np.diff(other._targets.starts).max(initial=self._longest)
        other.steps = quantised.roundings(other._targets.values, self._width)
        return other

    def sourced(self, X: Array) -> "FeatureValues":
        other = self.against(X)
        other._rows, other._targets = other._targets, other._rows
        return other

    @functools.cached_property
    def _in_floats(self) -> "FeatureValues":
        return FeatureValues(self._points, self._kernel, self.precision, self._counts)

    def _pack(self, points: Points) -> packing.Rows:
        if self._step is None:
            return packing.pack(points, self.precision, self._sparse, self._l1)
        return quantised.quantise(points, self._step)

    def sketch(self) -> Array:
        values, columns, starts, norms = rows = self._rows
        if self._step == 0:
            return self._in_floats.sketch()
        if self._step is not None:
            rows = packing.Rows(values.view(np.uint8), columns, 4 * starts, norms)
        return packing.sketch(rows, self._points.data.shape[1])

    def write(self, targets: Lists, sources: Lists, places: Ints, out: Array) -> None:
        sink = tiles.MIRROR if targets is sources and self._mirrors else tiles.STORE
        self._run(targets, sources, (sink, out[:0], _NO_FLOATS, places, out))

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Floats) -> None:
        if self._linear:
            sides = self._rows, self._targets
            linear.add_through_w(*sides, self._width, targets, sources, weights, sums)
        else:
            cast = weights.astype(self.precision)
            self._run(targets, sources, (tiles.SUM, cast, sums, _NO_INTS, cast[:0]))

    def matmul(self, weights: csr_array, out: Floats) -> None:
        """One output is summed tile by tile. Several share one panel of values at a time."""
        if len(out) == 1:
            targets, columns = np.arange(out.shape[1]), weights.indices.astype(np.int64)
            self.add(Lists.single(targets), Lists.single(columns), weights.data, out[0])
        else:
            mix(self, weights, out)

    def _run(self, targets: Lists, sources: Lists, ends: Any) -> None:
        left, right = self._rows, self._targets
        items, count = tiles.pieces(targets, sources, self.lanes)
        count = (count + len(sources.rows)) // 2 if ends[0] == tiles.MIRROR else count
        self._counts.kernel_values += count
        streamed = sources.rows
        reread = count > _COMPACTING_PANELS * self.lanes * len(streamed)
        if reread and len(streamed) * self._nonzeros < _COMPACTED_ENTRIES:
            left, streamed = packing.take(left, streamed), np.arange(len(streamed))
        job = (items, targets.rows, targets.offsets, streamed, sources.offsets)

        def work(queue: Ints) -> None:
            scratch = self._scratch()
            tiles.run_tiles(queue, left, right, self._layout, self._formula, job, ends, scratch)

        threads.share(
            work, int(items[-1]), count * self._cost + len(targets.rows) * self._pack_cost
        )

    def _scratch(self) -> tuple[Array, ...]:
        """One thread's buffers, as `tiles.run_tiles` takes them."""
        sparse, front = self._form == products.SPARSE, (tiles.TILE + 1) * self.lanes
        lines = min(self._width, self._longest * self.lanes) + 1 if sparse else self._width
        buffer = aligned(front + lines * self.lanes, self.precision)
        buffer[:front] = 0
        line_of, features = np.zeros(self._width * sparse, np.int32), np.empty(lines, np.int32)
        buffers = buffer[front:], buffer[self.lanes : front], line_of, features
        return buffers, buffer[: self.lanes], np.zeros(self.lanes + 16)[8:]
