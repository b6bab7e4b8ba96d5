"""Three ways to form a tile of products, tile[source, target], from `packing.Rows`.

Each first copies a panel of target rows, transposed, and then streams source rows past it from
where they lie. Both sides are lists of row numbers, so nothing is compacted beforehand.

- dense: SIMD lanes run over targets, and six sources share each load.
- sparse: a source's nonzeros pick lines of a dense panel.
- bands: the same for long rows over few features. Every feature has a line, so none is looked up,
  and a narrow part of the panel is taken at a time, so that more of it stays in L1.

`scratch` is (panel, tile, line_of, features). `sparse` gives each feature of the panel a line from
1 up: `line_of` maps features to lines, is all zero between panels, and `features` lists the entries
to reset.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpusmo.kernels.cpu.byte_products import add_byte_products, from_integers
from gpusmo.kernels.cpu.quantised import SOURCE_TERM, STEP, TARGET_TERM, TRAILER
from gpusmo.kernels.host.compiler import inlined
from gpusmo.kernels.host.simd import (
    REGISTER_BYTES,
    at,
    count_of,
    least,
    load,
    store,
    where_less,
    zeros,
)
from gpusmo.kernels.maths import fabs, overlap

# Registers across a dense or sparse panel. The sparse product keeps this many sums in flight.
PANEL = 8
# Registers across a strip of a dense panel. Six sources by a strip fill the register file.
STRIP = 2
# Registers across a band. At 128 bytes a line, those of the commoner features fit in L1.
BAND = 128 // REGISTER_BYTES
# Features of a strip that are transposed at a time, so that their lines stay in L1.
_PACKED_FEATURES = 128

DENSE, SPARSE, BANDS = range(3)
# What a feature adds to a pair's product. BYTES is for `quantised` rows. The last two are for dense
# rows, and give minus half the squared or the L1 distance, with no cancellation.
PRODUCT, OVERLAP, BYTES, SQUARE, ABSOLUTE = range(5)
# A sparse pair's distance comes from differences if rounding would put more than so many units in
# the last place of 1 into their kernel value.
_LOST_UNITS = 16.0


class Layout(NamedTuple):
    form: int
    term: int
    width: int  # features
    lanes: int  # targets a panel
    # The precision's, if sparse rows lie so far from the centre as to need `to_distances`; else 0.
    epsilon: float


@inlined
def _add_term(term: int, partial: Any, x: Any, z: Any) -> Any:
    if term == PRODUCT:
        return partial + x * z
    if term == BYTES:
        return add_byte_products(partial, x, z)
    if term == SQUARE:
        return partial + (z - x) * (z - x)
    if term == ABSOLUTE:
        return partial + fabs(z - x)
    return partial + overlap(x, z)


@inlined
def pack_panel(layout: Any, rows: Any, targets: Any, first: int, count: int, scratch: Any) -> int:
    """Copy targets[first:first + count]. Returns the number of lines used."""
    form, width = layout.form, layout.width
    if form == DENSE:
        _pack_dense(rows, width, targets, first, count, scratch[0])
        return 0
    if form == BANDS:
        _pack_bands(rows, width, targets, first, count, scratch[0])
        return 0
    return _pack_sparse(rows, targets, first, count, scratch)


@inlined
def fill_tile(layout: Any, rows: Any, sources: Any, span: Any, count: int, scratch: Any) -> None:
    """The products of sources[span[0]:span[1]] with the panel's `count` targets."""
    form, term, width = layout.form, layout.term, layout.width
    # Each branch names its constants, so that its inner loop is compiled without tests.
    wide = zeros(scratch[0], STRIP)
    if form == DENSE and term == PRODUCT:
        _dense(PRODUCT, wide, rows, width, sources, span, count, scratch)
    elif form == DENSE and term == BYTES:
        _dense(BYTES, wide, rows, width, sources, span, count, scratch)
    elif form == DENSE and term == SQUARE:
        _dense(SQUARE, wide, rows, width, sources, span, count, scratch)
    elif form == DENSE:
        _dense(ABSOLUTE, wide, rows, width, sources, span, count, scratch)
    elif form == SPARSE and term == PRODUCT:
        _sparse(PRODUCT, rows, sources, span, scratch)
    elif form == SPARSE:
        _sparse(OVERLAP, rows, sources, span, scratch)
    else:
        _bands(rows, width, sources, span, count, scratch)


@inlined
def _pack_dense(rows: Any, width: int, targets: Any, first: int, count: int, panel: Any) -> None:
    """panel[strip, feature, lane]. Spare lanes of the last strip repeat the last target."""
    values, _, starts, _ = rows
    lanes = count_of(zeros(panel, STRIP))
    for strip in range(0, count, lanes):
        for left in range(0, width, _PACKED_FEATURES):
            for lane in range(lanes):
                start = at(starts, at(targets, first + min(strip + lane, count - 1)))
                for feature in range(left, min(left + _PACKED_FEATURES, width)):
                    store(
                        panel, strip * width + feature * lanes + lane, at(values, start + feature)
                    )


@inlined
def _finished(term: int, sums: Any, values: Any, trailer: int, panel: Any, trailers: int) -> Any:
    """A source's line of a tile. Rows of bytes have their trailers at these places."""
    if term != BYTES:
        return sums * (-0.5 if term >= SQUARE else 1.0)
    terms = load(panel, trailers + TARGET_TERM * count_of(sums), sums) + at(
        values, trailer + SOURCE_TERM
    )
    steps = load(panel, trailers + STEP * count_of(sums), sums) * at(values, trailer + STEP)
    return (from_integers(sums) + terms) * steps


@inlined
def _dense(
    term: int, zero: Any, rows: Any, width: int, sources: Any, span: Any, count: int, scratch: Any
) -> None:
    """Six sources by `zero`'s lanes at a time. Spare sources repeat the last one."""
    values, _, starts, _ = rows
    begin, end = span
    panel, tile, _, _ = scratch
    strip, across = count_of(zeros(panel, STRIP)), count_of(zeros(panel, PANEL))
    depth = width - TRAILER * (term == BYTES)
    for source in range(begin, end, 6):
        x0 = at(starts, at(sources, source))
        x1 = at(starts, at(sources, min(source + 1, end - 1)))
        x2 = at(starts, at(sources, min(source + 2, end - 1)))
        x3 = at(starts, at(sources, min(source + 3, end - 1)))
        x4 = at(starts, at(sources, min(source + 4, end - 1)))
        x5 = at(starts, at(sources, min(source + 5, end - 1)))
        for lane in range(0, count, count_of(zero)):
            column = (lane & -strip) * width + (lane & (strip - 1))
            p0 = p1 = p2 = p3 = p4 = p5 = zero
            for feature in range(depth):
                z = load(panel, column + feature * strip, zero)
                p0 = _add_term(term, p0, at(values, x0 + feature), z)
                p1 = _add_term(term, p1, at(values, x1 + feature), z)
                p2 = _add_term(term, p2, at(values, x2 + feature), z)
                p3 = _add_term(term, p3, at(values, x3 + feature), z)
                p4 = _add_term(term, p4, at(values, x4 + feature), z)
                p5 = _add_term(term, p5, at(values, x5 + feature), z)
            place, trailers = (source - begin) * across + lane, column + depth * strip
            for sums, x in (p0, x0), (p1, x1), (p2, x2), (p3, x3), (p4, x4), (p5, x5):
                store(tile, place, _finished(term, sums, values, x + depth, panel, trailers))
                place += across


@inlined
def _pack_sparse(rows: Any, targets: Any, first: int, count: int, scratch: Any) -> int:
    """panel[line, lane], with line 0 all zero."""
    values, columns, starts, _ = rows
    panel, _, line_of, features = scratch
    zero = zeros(panel, PANEL)
    store(panel, 0, zero)
    used = 0
    for lane in range(count):
        row = at(targets, first + lane)
        for entry in range(at(starts, row), at(starts, row + 1)):
            feature = at(columns, entry)
            if at(line_of, feature) == 0:
                store(features, used, feature)
                used += 1
                store(line_of, feature, used)
                store(panel, used * count_of(zero), zero)
            store(panel, at(line_of, feature) * count_of(zero) + lane, at(values, entry))
    return used


@inlined
def _sparse(term: int, rows: Any, sources: Any, span: Any, scratch: Any) -> None:
    values, columns, starts, _ = rows
    panel, tile, line_of, _ = scratch
    zero = zeros(panel, PANEL)
    for source in range(span[0], span[1]):
        row = at(sources, source)
        products = zero
        for entry in range(at(starts, row), at(starts, row + 1)):
            line = load(panel, at(line_of, at(columns, entry)) * count_of(zero), zero)
            products = _add_term(term, products, at(values, entry), line)
        store(tile, (source - span[0]) * count_of(zero), products)


@inlined
def _pack_bands(rows: Any, width: int, targets: Any, first: int, count: int, panel: Any) -> None:
    """panel[band, feature, lane]."""
    values, columns, starts, _ = rows
    zero = zeros(panel, BAND)
    lanes = count_of(zero)
    for band in range(0, count, lanes):
        for feature in range(width):
            store(panel, band * width + feature * lanes, zero)
        for lane in range(min(lanes, count - band)):
            row = at(targets, first + band + lane)
            for entry in range(at(starts, row), at(starts, row + 1)):
                store(panel, band * width + at(columns, entry) * lanes + lane, at(values, entry))


@inlined
def _line(rows: Any, entry: int, lines: Any, zero: Any) -> Any:
    """A nonzero times its feature's line of a band."""
    return at(rows[0], entry) * load(lines, at(rows[1], entry) * count_of(zero), zero)


@inlined
def _bands(rows: Any, width: int, sources: Any, span: Any, count: int, scratch: Any) -> None:
    """Four nonzeros at a time, in two sums, so that few additions wait for each other."""
    starts = rows[2]
    panel, tile, _, _ = scratch
    zero, across = zeros(panel, BAND), count_of(zeros(panel, PANEL))
    lanes = count_of(zero)
    for band in range(0, count, lanes):
        lines = panel[band * width :]
        for source in range(span[0], span[1]):
            row = at(sources, source)
            entry, stop = at(starts, row), at(starts, row + 1)
            even = odd = zero
            while entry + 3 < stop:
                even = even + (
                    _line(rows, entry, lines, zero) + _line(rows, entry + 1, lines, zero)
                )
                odd = odd + (
                    _line(rows, entry + 2, lines, zero) + _line(rows, entry + 3, lines, zero)
                )
                entry += 4
            for rest in range(entry, stop):
                even = even + _line(rows, rest, lines, zero)
            store(tile, (source - span[0]) * across + band, even + odd)


@inlined
def to_distances(
    layout: Any,
    rate: float,
    left: Any,
    source: int,
    right: Any,
    targets: Any,
    line: Any,
    norms: Any,
) -> None:
    """Turn a sparse source's products with some targets into minus half the distances.

    Where both rows are far from the centre and near each other, that takes a merge of the two.
    `norms` are the targets'.
    """
    zero, own = zeros(line, 1), left.norms[source]
    # A near target has much the same norm, so rounding moves the exponent by 2·rate·own·ε. That
    # moves the value by more than _LOST_UNITS·ε while lost·2^(−rate·distance) > 1: within `near`.
    lost = 2 * rate * own / _LOST_UNITS
    near = min(math.log2(lost), 100.0) / rate + 32 * layout.epsilon * own if lost > 1 else -np.inf
    for first in range(0, len(targets), count_of(zero)):
        halves = load(line, first, zero) - 0.5 * (load(norms, first, zero) + own)
        store(line, first, halves)
        if least(where_less(halves, -near / 2, 1.0, 0.0)) > 0 or lost <= 1:
            continue
        for lane in range(first, min(first + count_of(zero), len(targets))):
            if not line[lane] < -near / 2:
                line[lane] = -_distance(layout.term, left, source, right, targets[lane]) / 2


@inlined
def _distance(term: int, left: Any, source: int, right: Any, target: int) -> float:
    k, m, distance = left.starts[source], right.starts[target], 0.0
    k_end, m_end = left.starts[source + 1], right.starts[target + 1]
    while k < k_end or m < m_end:
        has_x = m == m_end or (k < k_end and left.columns[k] <= right.columns[m])
        has_z = k == k_end or (m < m_end and right.columns[m] <= left.columns[k])
        apart = (left.values[k] if has_x else 0.0) - (right.values[m] if has_z else 0.0)
        distance += abs(apart) if term == OVERLAP else apart * apart
        k, m = k + has_x, m + has_z
    return distance
