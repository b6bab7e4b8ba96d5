"""Sums under a narrow radial kernel, without the terms that are too small to count.

With rows in k-d order, a run of targets has a small box, and the distance from a source to the box
bounds its term at every one of them. What is left out of a sum adds up to less than one rounding of
its largest weight, so the accuracy rule covers it. The device computes the rest as usual.
"""

import copy
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpusmo.kernels.arrays import namespace, prepared, to_host
from gpusmo.kernels.host import boxes, threads
from gpusmo.kernels.problem import (
    Array,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    offsets_of,
    ranges,
    runs,
)
from gpusmo.kernels.protocol import Values

# With fewer rows, or more features, boxes save too little.
_LEAST_ROWS, _MOST_FEATURES = 8000, 128
# Rows whose distances say whether to try boxes.
_SAMPLE = 64
# A term typically counts while its kernel value is above 2 to the minus this.
_TYPICAL_BITS = 36
# The share of terms that may count. Boxes let through two or three times as many.
_MOST_SHARE = 0.2
# Nanoseconds to test a source against a box.
_TEST_COST = 3.0
# A tile of targets takes so many times as long as its test. It is at least a CPU's panel.
_TESTS_A_TILE, _LEAST_TILE = 20, 128
# Tiles in a tile of the level above.
_FAN = 4
# Sources that the tiles in hand may keep, in all.
_MOST_KEPT = 1 << 21


def _coordinates(points: Points) -> Array:
    """The centred rows, dense and on the host. One that float32 cannot hold stands at its limit."""
    parts = (points.take(slice(top, top + 65536)) for top in range(0, len(points.rows), 65536))
    rows = [to_host(prepared(part, dense=True)).clip(-1e18, 1e18) for part in parts]
    return np.ascontiguousarray(np.concatenate(rows, dtype=np.float32))


def _counted_share(points: Points, kernel: Kernel) -> float:
    """The share of kernel values that count, by a sample; 1 unless it is small enough to gain."""
    if not kernel.radial or len(points.rows) < _LEAST_ROWS or points.data.shape[1] > _MOST_FEATURES:
        return 1.0
    # Neighbours in the sample would be neighbours in space, if the rows are in k-d order.
    drawn = np.random.default_rng(0).integers(len(points.rows), size=2 * _SAMPLE)
    left, right = np.split(_coordinates(points.take(drawn)), 2)
    apart = np.abs(left[::2, None] - right)
    distances = np.einsum("ijk->ij", apart if kernel.taxicab else apart * apart)
    share = np.count_nonzero(distances < _TYPICAL_BITS / kernel.rate) / distances.size
    return float(share) if share <= _MOST_SHARE else 1.0


def localised(values: Values, points: Points, kernel: Kernel) -> Values:
    """The points' values, with sums that skip terms if that pays."""
    share = _counted_share(points, kernel)
    return (
        values if share == 1 else LocalValues(values, kernel, share, points, _coordinates(points))
    )


def local_order(points: Points, kernel: Kernel, bounds: Ints) -> Ints | None:
    """The order in which those sums skip the most, if they pay. Each segment keeps its place."""
    return (
        None
        if _counted_share(points, kernel) == 1
        else _spatial_order(_coordinates(points), bounds)
    )


def _spatial_order(points: Array, bounds: Ints) -> Ints:
    order = np.arange(len(points))

    def work(queue: Ints) -> None:
        stack = np.empty((boxes.DEPTH, 2), np.int64)
        box = np.empty((2, points.shape[1]), np.float32)
        boxes.sort_rows(queue, bounds, points, order, stack, box)

    threads.share(work, len(bounds) - 1, 100.0 * len(points))
    return order


class _Level(NamedTuple):
    """Tiles of one size, over some lists of targets. The top level's tiles are the lists."""

    offsets: Ints  # (T + 1,) each tile's first target
    boxes: Array  # (T, 2, features)


class LocalValues(Values):
    """`Values` whose sums skip what is too small. Only the time depends on the rows' order."""

    def __init__(
        self, values: Values, kernel: Kernel, share: float, points: Points, sources: Array
    ) -> None:
        """`share` of the terms count, and `sources` are the points' coordinates."""
        self._values, self._kernel, self._centre = values, kernel, points.centre
        self._sources = self._targets = sources
        self.precision, self.norms = values.precision, values.norms
        summed = values.costs.summed
        self._tile = max(_LEAST_TILE, 1 << int(_TESTS_A_TILE * _TEST_COST / summed).bit_length())
        counted = min(1.0, 2 * share + 4 * self._tile / len(sources))
        self.costs = values.costs._replace(summed=counted * summed)
        self._levels: weakref.WeakKeyDictionary[Lists, list[_Level]] = weakref.WeakKeyDictionary()

    def sketch(self) -> Array:
        return self._sources

    def write(self, targets: Lists, sources: Lists, places: Ints, out: Array) -> None:
        self._values.write(targets, sources, places, out)

    def against(self, X: Array) -> "LocalValues":
        other = copy.copy(self)
        other._values = self._values.against(X)
        other.norms, other._levels = other._values.norms, weakref.WeakKeyDictionary()
        other._targets = _coordinates(Points(X, np.arange(X.shape[0]), self._centre))
        return other

    def sourced(self, X: Array) -> "LocalValues":
        other = copy.copy(self)
        other._values = self._values.sourced(X)
        other._sources = _coordinates(Points(X, np.arange(X.shape[0]), self._centre))
        return other

    def matmul(self, weights: csr_array, out: Array) -> None:
        """The targets are put in order, and each output is a sum over them."""
        outputs, count = out.shape
        if (
            count < _LEAST_ROWS
            or weights.nnz * self.costs.summed > weights.shape[1] * self._values.costs.summed
        ):
            self._values.matmul(weights, out)
            return
        order = _spatial_order(self._targets, np.array([0, count]))
        sums = namespace(out).zeros(out.size)
        targets = Lists(np.tile(order, outputs), np.arange(outputs + 1) * count)
        self.add(
            targets,
            Lists(weights.indices.astype(np.int64), weights.indptr.astype(np.int64)),
            weights.data,
            sums,
        )
        out[:, namespace(out).asarray(order)] = sums.reshape(out.shape)

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Array) -> None:
        if not len(weights) or targets.sizes.max() <= self._tile:
            self._values.add(targets, sources, weights, sums)
            return
        if targets not in self._levels:
            self._levels[targets] = self._tiled(targets)
        points, sizes = self._sources[sources.rows], np.abs(weights)
        least = np.finfo(self.precision).eps / 2 * sizes.max() / sources.sizes.max()
        with np.errstate(divide="ignore", invalid="ignore"):
            reaches = np.fmax(np.log2(sizes / least), 0.0) / self._kernel.rate
        # Allow for the rounding of the coordinates.
        taxicab = self._kernel.taxicab
        blur = 2.0**-22 * np.einsum("ij->i", np.abs(points))
        reaches = reaches + blur if taxicab else (np.sqrt(reaches) + blur) ** 2
        everything = Lists(np.arange(len(weights)), sources.offsets)
        for edges, kept in _leaves(
            self._levels[targets], (points, reaches, taxicab), 0, everything
        ):
            own, moved = slice(edges[0], edges[-1]), Lists(sources.rows[kept.rows], kept.offsets)
            self._values.add(
                Lists(targets.rows[own], edges - edges[0]), moved, weights[kept.rows], sums[own]
            )

    def _tiled(self, targets: Lists) -> list[_Level]:
        """Every level, from the top. A box of one is the box around those of its children."""
        counts = -(-targets.sizes // self._tile)
        places = ranges(np.zeros_like(counts), counts)
        offsets = np.append(
            targets.offsets[:-1].repeat(counts) + places * self._tile, len(targets.rows)
        )
        corners = np.empty((len(places), 2, self._targets.shape[1]), np.float32)
        threads.by_problem(boxes.enclose, 3.0, offsets, self._targets, targets.rows, corners)
        levels = [_Level(offsets, corners)]
        while places.max() >= _FAN:
            firsts = (places % _FAN == 0).nonzero()[0]
            lows = np.minimum.reduceat(corners[:, 0], firsts)
            highs = np.maximum.reduceat(corners[:, 1], firsts)
            places, corners = places[firsts] // _FAN, np.stack([lows, highs], axis=1)
            levels.append(_Level(np.append(levels[-1].offsets[firsts], offsets[-1]), corners))
        return [_Level(targets.offsets, None), *reversed(levels)]


def _leaves(
    levels: list[_Level], reach: tuple[Array, Floats, bool], first: int, kept: Lists
) -> Iterator[tuple[Ints, Lists]]:
    """Runs of the smallest tiles, as their targets' offsets and the sources that reach each.

    They lie under the first level's tiles from `first` on, whose sources are `kept`.
    """
    edges = levels[0].offsets[first : first + len(kept.offsets)]
    if len(levels) == 1:
        yield edges, kept
        return
    children = levels[1].offsets.searchsorted(edges)
    starts, stops = (
        ends.repeat(np.diff(children)) for ends in (kept.offsets[:-1], kept.offsets[1:])
    )
    for top, end in runs(stops - starts, _MOST_KEPT):
        tiles = levels[1].boxes[children[0] + top : children[0] + end]
        near = _within_reach(tiles, reach, kept.rows, starts[top:end], stops[top:end])
        yield from _leaves(levels[1:], reach, children[0] + top, near)


def _within_reach(
    tiles: Array, reach: tuple[Array, Floats, bool], numbers: Ints, starts: Ints, stops: Ints
) -> Lists:
    """For each box, those of the sources numbers[start:stop] that can reach it."""
    places, counts = offsets_of(stops - starts), np.empty(len(tiles), np.int64)
    found = np.empty(places[-1], np.int64), places, counts
    threads.share(
        lambda queue: boxes.within_reach(queue, tiles, reach, (numbers, starts, stops), found),
        len(tiles),
        _TEST_COST * places[-1],
    )
    return Lists(found[0][ranges(places[:-1], counts)], offsets_of(counts))
