"""Split variables into sets of neighbours, by recursive 2-means on a sketch of their rows."""

from typing import Any

import numpy as np

from gpusmo.kernels.host.compiler import claims, inlined, kernel
from gpusmo.kernels.host.simd import at, count_of, load, load_some, prefetch, store, total, zeros

# Rows from which a split is learnt, and its rounds of 2-means. More give better splits, but splits
# that differ from round to round matter more.
SAMPLE, _ITERATIONS = 128, 3
# The share of a set's limit to fill on average. The rest lets a cut follow the data.
_FILL = 0.85
# Splits that may be waiting at once. It is the most depth, beyond which sets are simply halved.
DEPTH = 64
# Rows by which fetching runs ahead of projecting.
_AHEAD = 16


@inlined
def _project(sketch: Any, row: int, normal: Any) -> float:
    zero, width = zeros(sketch, 1), sketch.shape[1]
    partial = zero
    for k in range(0, width, count_of(zero)):
        along = load(normal, k, zero)
        partial = partial + load_some(sketch, row * width + k, width - k, zero) * along
    return total(partial)


@inlined
def _find_normal(sketch: Any, sample: Any, normal: Any, keys: Any) -> float:
    """Run 2-means on the sample, and leave its projections in `keys`. Returns the first share."""
    zero, width = zeros(sketch, 1), sketch.shape[1]
    size, firsts = 2, 1  # at first, the sample's first two rows are a cluster each
    keys[0], keys[1], middle = -1.0, 1.0, 0.0
    for _ in range(_ITERATIONS + 1):
        middle_next = zero
        for k in range(0, width, count_of(zero)):
            one = other = zero
            for s in range(size):
                row = load_some(sketch, sample[s] * width + k, width - k, zero)
                share = 1.0 if keys[s] < middle else 0.0
                one, other = one + share * row, other + (1 - share) * row
            one, other = one / firsts, other / (size - firsts)
            store(normal, k, other - one)
            middle_next = middle_next + (other - one) * (other + one)
        size, firsts, middle = SAMPLE, 0, total(middle_next) / 2
        for s in range(SAMPLE):
            keys[s] = _project(sketch, sample[s], normal)
            firsts += keys[s] < middle
        if firsts == 0 or firsts == SAMPLE:
            return 0.5
    return firsts / SAMPLE


@inlined
def _ranked(keys: Any, rank: int) -> float:
    """The key with this rank among the sample's."""
    for s in range(SAMPLE):
        below = equal = 0
        for other in range(SAMPLE):
            below, equal = below + (keys[other] < keys[s]), equal + (keys[other] == keys[s])
        if below <= rank < below + equal:
            return keys[s]
    return 0.0


@kernel
def split(
    queue: Any,
    spans: Any,
    variables: Any,
    points: Any,
    most: int,
    seed: int,
    starts: Any,
    scratch: Any,
) -> None:
    """Reorder variables[spans[p]:spans[p + 1]] into sets, and mark each one's first in `starts`.

    `points` is the sketch and each variable's row of it, in step with `variables`. A set has at
    most `most` variables, and keeps their order.
    """
    sketch, rows = points
    stack, sample, normal, keys, spare = scratch
    for problem in claims(queue):
        stack[0, 0], stack[0, 1], waiting = spans[problem], spans[problem + 1], 1
        random = np.uint64(seed * 7919 + problem)
        while waiting:
            waiting -= 1
            first, stop = stack[waiting, 0], stack[waiting, 1]
            if stop - first <= most:
                if first < stop:
                    starts[first] = True
                continue
            for s in range(SAMPLE):
                random = random * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                sample[s] = rows[first + np.int64(random >> np.uint64(33)) % (stop - first)]
            share = _find_normal(sketch, sample, normal, keys)
            sets = (stop - first) / (_FILL * most)
            sets = max(2.0, np.ceil(sets))
            bar = _ranked(
                keys,
                int(
                    SAMPLE
                    * min(max(np.rint(share * sets), 1, sets / 4), sets - 1, 0.75 * sets)
                    / sets
                ),
            )

            cut, later = first, first
            for k in range(first, stop):
                variable, row = at(variables, k), at(rows, k)
                ahead = at(rows, min(k + _AHEAD, stop - 1)) * sketch.shape[1]
                for line in range(0, sketch.shape[1], 16):
                    prefetch(sketch, ahead + line)
                before = _project(sketch, row, normal) < bar
                store(variables, cut, variable)
                store(rows, cut, row)
                spare[0, later], spare[1, later] = variable, row
                cut, later = cut + before, later + (not before)
            for k in range(cut, stop):
                variables[k], rows[k] = spare[0, first + k - cut], spare[1, first + k - cut]
            # Equal rows leave one side nearly empty, and are as well split by their order.
            if 16 * min(cut - first, stop - cut) < stop - first or 2 * waiting > DEPTH:
                cut = (first + stop) // 2
            stack[waiting, 0], stack[waiting, 1] = cut, stop
            stack[waiting + 1, 0], stack[waiting + 1, 1] = first, cut
            waiting += 2
