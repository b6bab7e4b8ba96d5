"""The CPU's cost model: the size of working sets and waves, and whether to keep kernel values.

It does not read the number of threads, so for a given budget results do not depend on that.
"""

import math

import numpy as np

from gpusmo.kernels.cpu.values import READ_COST, FeatureValues, MatrixValues, Values
from gpusmo.kernels.problem import Batch, Flags, Ints
from gpusmo.kernels.protocol import Plan

# Nanoseconds to keep a float32 value: in memory that is touched for the first time, and in other.
_KEEP_FRESH, _KEEP_AGAIN = 6.0, 1.5
# Arrays up to this size get memory that the allocator has used before.
_RECYCLED_BYTES = 32 << 20
# A row that is needed once is likely to be needed this many times.
_LEAST_USES = 2
# The share of a problem's rows that its cache should hold: about the support's, when it matters.
_CACHED_SHARE = 0.25
# If this share of the rows is still in play once the cache holds a share in this range, then well
# over half will be needed. Earlier is too soon to tell, and later too much would be thrown away.
_MOSTLY_IN_PLAY, _TELLING = 0.935, (0.07, 0.25)
# Nanoseconds a value above which symmetry then saves more than the extra memory costs.
_WORTH_COMPLETING = 2.5
# Bytes of state a variable: its box, β, outputs, and the copies that shrinking makes.
_VARIABLE_BYTES = 160
# The share of the budget to plan with. A shrunk problem does not see the state of those above it.
_USABLE = 0.97
# Variables a wave without a cache. More spreads Python's cost; fewer stay in the CPU's cache.
_WAVE_VARIABLES = 1 << 17

# Problems are taken whole from the start up to this size, times the number that share a block.
_TINY_PROBLEM = 320
# The largest problem to take whole, and the largest set of any other. Larger sets take fewer
# rounds, but each step and each block costs more.
_LARGEST_SET, LARGEST_PART = 2048, 1024
# Where rows are read from memory, a set of all the variables in play may be this large, if its
# block takes no more than this share of the budget.
_WIDEST_SET, _WIDE_BUDGET = 10240, 1 / 16
# It is taken once they are at most so many times the support: sooner, it draws in rows that are
# dropped again. They must leave room in it for those that are about to join them.
_SETTLED, _IN_PLAY_SHARE = 1.25, 0.8
# A set grows when more than this share of it moves.
_BUSY = 0.5
# A problem that fits in a set is taken whole once this share of its variables is in play, or from
# the start if the second share is not zero.
_CROWDED, _WARM = 0.3, 0.2
# Or if its outputs have to catch up, which a block does for free, and a row of one costs no more
# than these nanoseconds.
_CHEAP_ROW = 2000


def plan(
    values: Values, rows: int, itemsize: int, batch: Batch, working_set: int | None, budget: int
) -> Plan:
    size = int(batch.sizes.max())
    variables, largest_set = size * len(batch.beta), 0
    if working_set is None:
        largest_set = max(16, min(_LARGEST_SET, math.isqrt(budget // 4 // itemsize)))
        if variables <= largest_set and _starts_whole(values, batch, variables):
            working_set = max(2, variables)
        else:
            working_set = min(_first_set(variables), largest_set)
    whole, in_memory = variables <= working_set, isinstance(values, MatrixValues)
    dear = not in_memory and worth_keeping(values, itemsize, uses=0, fresh=True)
    resident = (whole or dear) and not in_memory and rows * rows * itemsize <= 0.75 * budget
    resident = resident and _matrix_pays(values, rows, itemsize, batch, working_set)

    problem_bytes = _VARIABLE_BYTES * variables + 16 * min(variables, max(largest_set, working_set))
    wave = _wave(batch, itemsize, budget, problem_bytes, cached=dear and not whole)
    block_bytes = min(budget // 4, wave * (largest_set or working_set) ** 2 * itemsize)
    widest_set = largest_set
    if (dear or in_memory) and largest_set:
        affordable = math.isqrt(int(_WIDE_BUDGET * budget) // itemsize)
        widest_set = min(variables, _WIDEST_SET, affordable)
        block_bytes = max(block_bytes, min(budget // 8, wave * widest_set**2 * itemsize))
    spare = int(_USABLE * budget) - wave * problem_bytes - block_bytes
    too_small = not dear and variables <= largest_set and batch.beta.size <= 8 * largest_set
    if whole or in_memory or too_small or spare <= 0:
        return Plan(working_set, wave, 0, resident, largest_set, budget // 4, False, widest_set)
    return Plan(working_set, wave, spare, resident, largest_set, block_bytes, dear, widest_set)


def _starts_whole(values: Values, batch: Batch, variables: int) -> bool:
    """Whether problems that fit in a set should be taken whole at once."""
    if batch.base is not None and variables * values.cost <= _CHEAP_ROW:
        return True
    if variables * int(needs_own_block(batch.segments).sum()) <= _TINY_PROBLEM * len(batch):
        return True
    return int(np.count_nonzero(batch.beta != 0)) >= _WARM * batch.beta.size


def _matrix_pays(values: Values, rows: int, itemsize: int, batch: Batch, working_set: int) -> bool:
    """Whether the blocks alone would cost more than the whole matrix does."""
    variables = int(batch.sizes.max()) * len(batch.beta)
    # Whole problems over the same rows share a block. The others take a few each.
    whole = variables <= working_set
    blocks = int(needs_own_block(batch.segments).sum()) if whole else 4 * len(batch)
    saving = blocks * min(working_set, variables) ** 2 * (values.cost - 1.5 * READ_COST)
    fresh = rows * rows * itemsize > _RECYCLED_BYTES
    return saving > rows * rows * (values.cost + fresh * _KEEP_FRESH)


def _wave(batch: Batch, itemsize: int, budget: int, problem_bytes: int, cached: bool) -> int:
    """Problems to run side by side: with a cache, as many as it can serve."""
    size, wave = int(batch.sizes.max()), budget // 4 // problem_bytes
    if not cached:
        wave = min(wave, _WAVE_VARIABLES // (size * len(batch.beta)))
    elif not _holds_all(batch, budget / 2, itemsize):
        wave = int(budget / 2 / (problem_bytes + _CACHED_SHARE * size * size * itemsize))
    return max(1, min(len(batch), wave))


def _first_set(variables: int) -> int:
    if variables <= _TINY_PROBLEM:
        return max(2, variables)
    return 128 if variables <= 4096 else 256 if variables <= 16384 else 512


def resized(capacity: int, largest: int, variables: int, moved: float, candidates: float) -> int:
    """The next round's working-set size, from how the last one went for the average problem."""
    if variables <= largest and candidates >= _CROWDED * variables:
        return variables
    if moved > _BUSY * capacity:
        return min(largest, LARGEST_PART, int(1.4 * capacity))
    return capacity


def takes_margin(capacity: int, widest: int, candidates: float, support: float) -> bool:
    """Whether the average problem's variables in play should all go into one set.

    If they are few, the usual set holds them already.
    """
    return capacity / 2 < candidates <= min(_SETTLED * support, _IN_PLAY_SHARE * widest)


def worth_keeping(values: Values, itemsize: int, uses: float, fresh: bool) -> bool:
    """Whether to cache rows that have been needed this many times, and so may be again."""
    scale = itemsize / 4
    return (
        max(uses, _LEAST_USES) * (values.sum_cost - READ_COST * scale)
        > (_KEEP_FRESH if fresh else _KEEP_AGAIN) * scale
    )


def worth_completing(values: Values, cached: float, in_play: float) -> bool:
    """Whether to compute the whole matrix, given the shares of the rows cached and in play."""
    dear = isinstance(values, FeatureValues) and values.cost > _WORTH_COMPLETING
    return dear and _TELLING[0] <= cached <= _TELLING[1] and in_play >= _MOSTLY_IN_PLAY


def needs_own_block(segments: Ints) -> Flags:
    """Which of some whole problems cover other rows than the one before. The rest share."""
    own = np.ones(len(segments), np.bool_)
    own[1:] = (segments[1:] != segments[:-1]).any(axis=1)
    return own


def cached_segments(batch: Batch, plan: Plan, itemsize: int) -> Ints:
    """All the segments if the cache can serve them, and so later waves; else this wave's."""
    everything = _holds_all(batch, plan.cache_bytes, itemsize)
    return np.arange(len(batch.bounds) - 1) if everything else batch.segments


def _holds_all(batch: Batch, budget: float, itemsize: int) -> bool:
    rows, segments = int(batch.bounds[-1]), len(batch.bounds) - 1
    return rows * (_CACHED_SHARE * rows * itemsize + 4 * segments) <= budget
