"""Kernel values from features, a tile at a time, stored or summed while the tile is in cache."""

from typing import Any

import numpy as np

from gpusmo.kernels.cpu import products
from gpusmo.kernels.host.compiler import claims, inlined, kernel
from gpusmo.kernels.host.simd import (
    REGISTER_BYTES,
    SQUARE,
    add_to,
    at,
    count_of,
    load,
    prefetch,
    store,
    store_some,
    transpose,
    zeros,
)
from gpusmo.kernels.maths import RBF, kernel_value
from gpusmo.kernels.problem import Ints, Lists, offsets_of

# Sources a tile: a multiple of six. More amortises the loops, and sums more terms in float32.
TILE = 24
# Registers of values that go through the formula together. Fewer wait for each other's results.
_IN_FLIGHT = 256 // REGISTER_BYTES

# What becomes of a tile. MIRROR computes half of a symmetric block and stores both halves.
SUM, STORE, MIRROR = range(3)


def pieces(targets: Lists, sources: Lists, length: int) -> tuple[Ints, int]:
    """Each task's first piece of `length` targets, and the number of values in all."""
    if len(targets.offsets) == 2:
        # One task, as in most fits, is several times quicker without arrays.
        wide, tall = len(targets.rows), len(sources.rows)
        return np.array((0, -(-wide // length) * (tall > 0))), wide * tall
    across, down = targets.sizes, sources.sizes
    return offsets_of(-(-across // length) * (down > 0)), int(across @ down)


@inlined
def _finish_tile(formula: Any, sink: int, job: Any, span: Any, panel: Any, scratch: Any) -> None:
    """Turn the tile's products into kernel values, and put them where `sink` says."""
    kind, gamma, coef0, degree = formula
    norms, sources, weights, places, out = job
    column, count, across = panel
    (_, tile, _, _), target_norms, subtotals = scratch
    zero = zeros(tile, _IN_FLIGHT)
    lanes = count_of(zero)
    for lane in range(0, count, lanes):
        target_norm, partial = load(target_norms, lane, zero), zero
        for source in range(span[0], span[1]):
            place = (source - span[0]) * across + lane
            both = target_norm + at(norms, at(sources, source)) if len(norms) else zero
            value = kernel_value(kind, load(tile, place, zero), both, gamma, coef0, degree)
            if sink == SUM:
                partial = partial + at(weights, source) * value
                continue
            store(tile, place, value)
            ahead = at(places, min(source + TILE, len(places) - 1)) + column + lane
            for line in range(0, lanes, lanes // 4):
                prefetch(out, ahead + line)
            store_some(out, at(places, source) + column + lane, count - lane, value)
        if sink == SUM:
            add_to(subtotals, lane, partial)


@inlined
def store_transposed(
    source: Any, index: int, stride: int, shape: Any, out: Any, places: Any, first: int, shift: int
) -> None:
    """`simd.transpose` for a block of any shape."""
    height, width = shape
    for left in range(0, width, SQUARE):
        squared = height - height % SQUARE if left + SQUARE <= width else 0
        for i in range(0, squared, SQUARE):
            transpose(
                source, index + i * stride + left, stride, out, places, first + left, shift + i
            )
        for j in range(left, min(left + SQUARE, width) if squared < height else left):
            for i in range(squared, height):
                store(out, at(places, first + j) + shift + i, at(source, index + i * stride + j))


@inlined
def task_of(item: int, firsts: Any) -> int:
    """The t for which firsts[t] ≤ item < firsts[t + 1]."""
    low, high = 0, len(firsts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if at(firsts, middle) <= item:
            low = middle
        else:
            high = middle
    return low


@kernel
def run_tiles(
    queue: Any, left: Any, right: Any, layout: Any, formula: Any, work: Any, ends: Any, scratch: Any
) -> None:
    """For each task t, the values of its sources (rows of `left`) by its targets (of `right`).

    An item of the queue is one panel of one task. With SUM, sums[k] gains Σ weights[s]·K for the
    target in place k of `targets`. Otherwise source s's values go to out[places[s]:].
    """
    items, targets, target_offsets, sources, source_offsets = work
    sink, weights, sums, places, out = ends
    buffers, target_norms, subtotals = scratch
    _, tile, line_of, features = buffers
    # A tile of distances needs no norms.
    norms = left.norms[: 0 if layout.term >= products.SQUARE or layout.epsilon else len(left.norms)]
    job, across = (norms, sources, weights, places, out), layout.lanes
    for item in claims(queue):
        task = task_of(item, items)
        column = (item - items[task]) * across
        first = target_offsets[task] + column
        count = min(across, target_offsets[task + 1] - first)
        for lane in range(count):
            store(target_norms, lane, at(right.norms, at(targets, first + lane)))
            store(subtotals, lane, 0.0)
        lines = products.pack_panel(layout, right, targets, first, count, buffers)
        panel = (column, count, across)
        top, stop = source_offsets[task], source_offsets[task + 1]
        for begin in range(top + column if sink == MIRROR else top, stop, TILE):
            span = (begin, min(begin + TILE, stop))
            products.fill_tile(layout, left, sources, span, count, buffers)
            for source in range(begin, span[1] if layout.epsilon else begin):
                line, own = tile[(source - begin) * across :], targets[first : first + count]
                products.to_distances(
                    layout, formula[1], left, sources[source], right, own, line, target_norms
                )
            # The commonest case names its constants, so that it is compiled without tests.
            if formula[0] == RBF and sink == SUM:
                radial = (RBF, formula[1], formula[2], formula[3])
                _finish_tile(radial, SUM, job, span, panel, scratch)
            else:
                _finish_tile(formula, sink, job, span, panel, scratch)
            if sink == MIRROR:
                shape = (span[1] - begin, count)
                store_transposed(tile, 0, across, shape, out, places, first, begin - top)
        # Once a panel, because the ends of its sums share cache lines with other threads'.
        for lane in range(count if sink == SUM else 0):
            add_to(sums, first + lane, at(subtotals, lane))
        for line in range(lines):
            store(line_of, at(features, line), 0)
