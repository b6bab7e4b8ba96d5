"""SMO on working sets' Gram blocks, a thread a set.

The pair is chosen by the second-order rule of Fan, Chen and Lin (2005), or as the worst violators.
"""

from typing import Any

import numpy as np

from gpusmo.kernels.host.compiler import claims, inlined, kernel
from gpusmo.kernels.host.simd import (
    at,
    count_of,
    greatest,
    least,
    load,
    load_some,
    ramp,
    store,
    store_some,
    where_less,
    zeros,
)
from gpusmo.kernels.maths import (
    advanced,
    curvature,
    fmax,
    fmin,
    least_curvature,
    pair_score,
    pair_step,
)
from gpusmo.kernels.problem import CHANGE, ERROR, GROUP, LEAST, MOST, MOVE

# Registers a loop iteration. A block's stride is a whole number of these.
WIDTH = 2
# Rows of the scratch array, which has the block's precision. The masks are 0 or infinity, and
# group 1's follow group 0's.
_ERRORS, _DIAGONAL, _NO_RISE, _NO_FALL, VECTORS = 0, 1, 2, 4, 6
# Relative to a step, a difference between rooms that is only float64's rounding.
_ROUNDING = 1e-13


@inlined
def _set_masks(k: int, group: int, vectors: Any, table: Any) -> None:
    vectors[_NO_RISE + group, k] = 0.0 if table[MOVE, k] < table[MOST, k] else np.inf
    vectors[_NO_FALL + group, k] = 0.0 if table[MOVE, k] > table[LEAST, k] else np.inf


@inlined
def _take_steps(
    block: Any, stride: int, sets: Any, item: int, epsilon: float, vectors: Any, table: Any
) -> int:
    """Step until each group's gap is at most the goal. The groups take turns."""
    goal, limit = sets.goals[item], sets.limits[item]
    groups, second_order = sets.groups, sets.second_order
    zero, size, pitch = zeros(vectors, WIDTH), table.shape[1], vectors.shape[1]
    lanes = count_of(zero)
    steps = rested = group = i = j = 0
    step = 0.0
    while True:
        # Apply the last step to the errors, and find the least among those that can rise.
        group = 0 if group + 1 == groups else group + 1
        index = holder = ramp(zero)
        lowest = zero + np.inf
        for k in range(0, size, lanes):
            change = load(block, i * stride + k, zero) - load(block, j * stride + k, zero)
            errors = load(vectors, k, zero) + step * change
            store(vectors, k, errors)
            errors = errors + load(vectors, (_NO_RISE + group) * pitch + k, zero)
            holder = where_less(errors, lowest, index, holder)
            lowest = fmin(errors, lowest)
            index = index + lanes
        if steps >= limit:
            return steps
        e_i = least(lowest)
        i = int(least(where_less(e_i, lowest, np.inf, holder)))

        # Find its partner among those that can fall.
        k_ii = at(vectors, _DIAGONAL * pitch + i)
        tau = least_curvature(k_ii, epsilon)
        index = holder = ramp(zero)
        widest = best = zero
        for k in range(0, size, lanes):
            masks = load(vectors, (_NO_FALL + group) * pitch + k, zero)
            score = excess = load(vectors, k, zero) - e_i - masks
            if second_order:
                diagonal = load(vectors, _DIAGONAL * pitch + k, zero)
                eta = curvature(k_ii, diagonal, load(block, i * stride + k, zero), tau)
                score = pair_score(excess, eta)
            holder = where_less(best, score, index, holder)
            best = fmax(score, best)
            widest = fmax(excess, widest)
            index = index + lanes
        top = greatest(best)
        if not (greatest(widest) > goal and top > 0):
            step = 0.0
            rested += 1
            if rested == groups:
                return steps
            continue
        j = int(least(where_less(best, top, np.inf, holder)))

        eta = curvature(k_ii, vectors[_DIAGONAL, j], at(block, i * stride + j), tau)
        room_i, room_j = table[MOST, i] - table[MOVE, i], table[MOVE, j] - table[LEAST, j]
        step = pair_step(vectors[_ERRORS, j] - e_i, eta, room_i, room_j)
        table[MOVE, i] = advanced(table[MOVE, i], step, table[MOST, i], _ROUNDING)
        table[MOVE, j] = advanced(table[MOVE, j], -step, table[LEAST, j], _ROUNDING)
        _set_masks(i, group, vectors, table)
        _set_masks(j, group, vectors, table)
        steps += 1
        rested = 0


@inlined
def _add_product(block: Any, stride: int, weights: Any, sums: Any) -> None:
    """sums += weights·block, in float64."""
    zero = zeros(sums, 2)
    for row in range(len(weights)):
        for k in range(0, len(sums) if weights[row] else 0, count_of(zero)):
            term = weights[row] * load_some(block, row * stride + k, len(sums) - k, zero)
            store_some(sums, k, len(sums) - k, load_some(sums, k, len(sums) - k, zero) + term)


@kernel
def solve_blocks(
    queue: Any, sets: Any, blocks: Any, epsilon: float, steps: Any, scratch: Any
) -> None:
    """An item is one of the `WorkingSets`.

    `blocks` is a flat array, and where each numbered block starts in it and its stride.
    """
    (values, corners, strides), (vectors, sums) = blocks, scratch
    lanes = count_of(zeros(vectors, WIDTH))
    for item in claims(queue):
        first, stop = sets.offsets[item], sets.offsets[item + 1]
        block, stride = values[corners[sets.blocks[item]] :], strides[sets.blocks[item]]
        table, size, change = sets.table[:, first:stop], stop - first, sums[: stop - first]
        padded = (size + lanes - 1) // lanes * lanes
        for k in range(padded):
            sums[k] = 0.0
            for row in range(VECTORS):
                vectors[row, k] = 0.0 if row < _NO_RISE else np.inf
        if sets.whole:
            _add_product(block, stride, table[CHANGE], change)
        for k in range(size):
            vectors[_ERRORS, k] = table[ERROR, k] + change[k]
            vectors[_DIAGONAL, k] = at(block, k * stride + k)
            _set_masks(k, int(table[GROUP, k]), vectors, table)
            store_some(block, k * stride + size, padded - size, zeros(vectors, WIDTH))

        steps[item] = _take_steps(block, stride, sets, item, epsilon, vectors, table)
        if sets.whole:
            _add_product(block, stride, table[MOVE], change)
            for k in range(size):
                table[CHANGE, k] = change[k]
