"""Rows of one byte a feature, whose products take a quarter of the instructions of float32's.

Pixels, counts and fingerprints lose nothing by it. Other rows are rounded, each to its own step.
A row is a run of 32-bit words: its bytes u, four to a word, and then the `TRAILER`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from gpusmo.kernels.arrays import prepared, sample_of
from gpusmo.kernels.cpu.byte_products import PAIRED_BYTES
from gpusmo.kernels.cpu.packing import NO_COLUMNS, Rows, in_chunks
from gpusmo.kernels.host.compiler import kernel
from gpusmo.kernels.host.simd import (
    count_of,
    greatest,
    load_some,
    store_some,
    total,
    zeros,
)
from gpusmo.kernels.maths import fabs, fmax, fmin
from gpusmo.kernels.problem import Array, Points

# x·z = (Σ u_x·(u_z − 128) + SOURCE_TERM of x + TARGET_TERM of z) × both STEPs.
# ROUNDING is twice the most by which a value was moved: the step, unless the row was on its levels.
STEP, SOURCE_TERM, TARGET_TERM, ROUNDING, TRAILER = range(5)
# Beyond this many features, a sum could overflow 32 bits.
WIDEST = 1 << 16
# The highest level of a row that loses nothing, and the farthest from 128 of one that is rounded.
# With PAIRED_BYTES, twice the greatest |u_x·(u_z − 128)| must stay below 2¹⁵.
TOP, REACH = (127, 79) if PAIRED_BYTES else (255, 127)
# How far a value may lie from its level, in steps. float32's own rounding is 2e-5 at level 255.
_ON_LEVEL = 6e-5


class OffLevelError(Exception):
    """Some value is not one of the levels that a sample showed."""


def words_for(width: int) -> int:
    return -(-width // 4) + TRAILER


def terms_for(width: int) -> int:
    """How many features of a float32 product take as long."""
    return words_for(width) * (1 + PAIRED_BYTES)


def roundings(values: Array, words: int) -> Array:
    return values[words - TRAILER + ROUNDING :: words]


def on_levels(points: Points, shiftable: bool) -> tuple[Points, float] | None:
    """The points measured from their lowest level, and the step, if a sample has few enough."""
    plain = replace(points, centre=None) if shiftable else points
    sample = prepared(plain.take(sample_of(np.arange(len(points.rows)))), dense=True)
    if len(np.unique(sample[:2])) > TOP + 1:
        return None
    levels = np.unique(sample).astype(np.float64)
    lowest = levels[0] if shiftable else 0.0
    if not 1 < len(levels) <= TOP + 1 or levels[0] < lowest:
        return None
    span = levels[-1] - lowest
    centre = np.full(sample.shape[1], lowest) if lowest else plain.centre
    steps = round(span / np.diff(levels).min())
    return (replace(points, centre=centre), span / steps) if steps <= TOP else None


def quantise(points: Points, step: float) -> Rows:
    """Rows that are whole numbers of this step or, if it is 0, rounded to steps of their own."""
    count, words = len(points.rows), words_for(points.data.shape[1])
    out, norms, errors = np.empty((count, words), np.float32), np.empty(count), [0.0]

    def consume(first: int, chunk: Array) -> None:
        errors.append(
            _quantise(chunk, step, out[first:], out[first:].view(np.uint8), norms[first:])
        )

    in_chunks(points, np.float32, consume)
    if step and not np.max(errors) <= _ON_LEVEL:
        raise OffLevelError
    norms[~(norms <= np.finfo(np.float32).max / 4)] = np.inf
    return Rows(out.reshape(-1), NO_COLUMNS, np.arange(count + 1) * words, norms)


@kernel
def _quantise(chunk: Any, step: float, words: Any, octets: Any, norms: Any) -> float:
    """Returns the most by which a value was moved, in steps. A rounded row's zero is level 128."""
    zero, width, origin = zeros(chunk, 1), chunk.shape[1], 0.0 if step else 128.0
    lowest, highest = (0, TOP) if step else (-REACH, REACH)
    worst, padded = zero, 4 * (words.shape[1] - TRAILER)
    for row in range(len(chunk)):
        first, largest, sums, squares, moved = row * width, zero, zero, zero, zero
        for k in range(0, 0 if step else width, count_of(zero)):
            largest = fmax(fabs(load_some(chunk, first + k, width - k, zero)), largest)
        unit = step or greatest(largest) / REACH or 1.0
        for k in range(0, padded, count_of(zero)):
            value = load_some(chunk, first + k, width - k, zero) * (1 / unit)
            # Adding 1.5 × 2²³ leaves no fraction.
            level = (fmin(fmax(value, lowest), highest) + 12582912.0) - 12582912.0
            moved = fmax(fabs(level - value), moved)
            sums = sums + level
            squares = squares + level * level
            store_some(octets, row * octets.shape[1] + k, padded - k, level + origin)
        trailer = words[row, words.shape[1] - TRAILER :]
        trailer[STEP], norms[row] = unit, total(squares) * unit * unit
        trailer[SOURCE_TERM] = (128 - origin) * total(sums)
        trailer[TARGET_TERM] = -origin * total(sums)
        trailer[ROUNDING], worst = 2 * unit * greatest(moved), fmax(moved, worst)
    return greatest(worst)
