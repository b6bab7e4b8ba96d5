"""The cost model: the sizes of working sets and sub-batches, and whether to keep kernel values.

It reads a back end's costs and the budget, and never a clock or the number of threads.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpusmo.kernels.problem import Batch, Flags, Ints
from gpusmo.solver.gram import Gram
from gpusmo.solver.memory import Budget

# The largest set that is one of many, or that a scan chooses. Larger sets take fewer rounds, but
# each step and each block costs more.
_USUAL_SET = 1024
# A first set has this many variables for the square root of a problem's.
_FIRST_SET = 6
# Its block costs at most its share of a round: that of a restart, and these nanoseconds a variable.
_ROUND_COST = 20.0
# The largest lone set whose block is computed, and not read from memory.
_COMPUTED_SET = 2048
# The largest where the whole matrix is in memory, and small sets are cheap too.
_READ_SET = 6144
# The largest set where each round costs an exchange with shards. Its block may cost as much again.
_EXCHANGED_SET = 4096
# Problems are taken whole from the start up to this size, times the number that share a block.
TINY_PROBLEM = 320
# Or if this share of their variables is not zero.
_WARM = 0.2
# Or if they have a lag, which a block applies in passing, and a row of one costs at most so many
# pair steps.
_CHEAP_ROW = 5
# How often a row that is needed once is needed in all, by each problem that has it.
_USES = 3
# The share of a problem's rows that its cache should hold: about the support's, when it matters.
_CACHED_SHARE = 0.25
# Rows are sparingly used if one costs more than so many pair steps.
_EXPENSIVE_ROW = 10
# Screening is for problems whose whole matrices cost more than so many restarts.
_SCREENED = 50
# Bytes of state a variable: its box, β, outputs, sketch, and the copies that shrinking makes.
_VARIABLE_BYTES = 200
# Arrays up to this size get memory that the allocator has used before.
_RECYCLED_BYTES = 32 << 20


@dataclass(frozen=True)
class Plan:
    """How to run some problems within a memory budget. Sizes of sets count variables."""

    first_set: int  # a problem no larger than this is taken whole
    usual_set: int  # what the first may grow to, and the size of a local set
    largest_set: int  # for a lone set of all the active variables; 0 where sets are only scanned
    sub_batch: int  # problems that run side by side
    block_bytes: int
    cache_bytes: int = 0  # 0 where kernel values are better computed again than kept
    resident: bool = False  # whether to compute the whole Gram matrix first
    completable: bool = False  # whether that may yet turn out to pay
    sparing: bool = False  # whether a row is so expensive that only the worst violators may move
    screens: bool = False  # whether rough values, if there are any, would repay a second descent


def plan_for(
    gram: Gram,
    batch: Batch,
    working_set: int | None,
    memory: Budget,
    lags: bool,
    needs_matrix: bool,
) -> Plan:
    """`working_set` is the user's size, and `lags` says that the outputs lag behind β.

    `needs_matrix` says that most rows' kernel values will be needed.
    """
    device, costs, itemsize = gram.backend.costs, gram.values.costs, gram.itemsize
    size, budget = int(batch.sizes.max()), memory.total
    variables, read = size * len(batch.beta), device.read * itemsize
    kept = costs.stored + device.keep * itemsize
    in_memory = costs.in_memory
    expensive = _USES * (costs.summed - read) > kept
    if working_set is None:
        widest = min(budget // 16, variables**2 * itemsize) if expensive or in_memory else 0
        largest = math.isqrt(memory.grant(widest) // itemsize)
        largest = max(16, largest, min(_COMPUTED_SET, math.isqrt(budget // 4 // itemsize)))
        largest = min(largest, device.largest_sets[itemsize], _READ_SET if in_memory else largest)
        usual = min(largest, _USUAL_SET)
        affordable = (device.restart / len(batch) + _ROUND_COST * variables) / costs.block
        first = int(min(_FIRST_SET**2 * variables, affordable) ** 0.5)
        first = min(usual, max(device.first_set, first))
        if device.exchange > usual**2 * costs.block:
            first = math.isqrt(int(min(device.exchange / costs.block, budget / 4 / itemsize)))
            first = max(usual, min(first, _EXCHANGED_SET))
            usual = min(first, device.largest_sets[itemsize])
            largest = max(largest, usual)
        cheap = lags and variables * costs.stored <= _CHEAP_ROW * device.step
        if variables <= min(largest, _COMPUTED_SET) and (cheap or _starts_whole(batch, variables)):
            first = variables
    else:
        first = usual = min(working_set, device.largest_sets[itemsize])
        largest = 0
    whole, problem_bytes = variables <= first, _VARIABLE_BYTES * variables
    cached = expensive and not whole
    count = _sub_batch(gram, batch, budget, problem_bytes, cached)
    block_bytes = memory.grant(
        min(budget // (8 if cached else 4), count * (variables + 64) ** 2 * itemsize)
    )
    spare = int(0.97 * budget) - count * problem_bytes - block_bytes if cached else 0

    # Whole problems over the same rows share a block. The others take a few each.
    blocks = int(starts_block(batch.segments).sum()) if whole else 4 * len(batch)
    grown = max(first, min(usual, _FIRST_SET * variables**0.5))
    saving = blocks * min(grown, variables) ** 2 * (costs.block * 2 - 1.5 * read)
    matrix_bytes = gram.size**2 * itemsize
    price = gram.size**2 * (kept if matrix_bytes > _RECYCLED_BYTES else costs.stored)
    fits = (whole or expensive) and not in_memory and matrix_bytes <= 0.75 * budget
    completable = fits and cached and float(batch.sizes @ batch.sizes) >= gram.size**2
    resident = (fits and saving > price) or (completable and needs_matrix)
    sparing = size * costs.stored > _EXPENSIVE_ROW * device.step
    screens = (
        working_set is None
        and not whole
        and float(batch.sizes @ batch.sizes) * costs.stored > _SCREENED * device.restart
    )
    return Plan(
        first,
        usual,
        largest,
        count,
        block_bytes,
        max(spare, 0),
        resident,
        completable and not needs_matrix,
        sparing,
        screens,
    )


def _starts_whole(batch: Batch, variables: int) -> bool:
    if variables * int(starts_block(batch.segments).sum()) <= TINY_PROBLEM * len(batch):
        return True
    return int(np.count_nonzero(batch.beta != 0)) >= _WARM * batch.beta.size


def _sub_batch(gram: Gram, batch: Batch, budget: int, problem_bytes: int, cached: bool) -> int:
    """Problems to run side by side: with a cache, as many as it can serve."""
    size, count = int(batch.sizes.max()), budget // 4 // problem_bytes
    if not cached:
        count = min(count, gram.backend.costs.side_by_side // (size * len(batch.beta)))
    elif not holds_all(batch, budget / 2, gram.itemsize):
        count = int(budget / 2 / (problem_bytes + _CACHED_SHARE * size * size * gram.itemsize))
    return max(1, min(len(batch), count))


def starts_block(segments: Ints) -> Flags:
    """Which whole problems cover other rows than the one before. The rest share its block."""
    own = np.ones(len(segments), np.bool_)
    own[1:] = (segments[1:] != segments[:-1]).any(axis=1)
    return own


def holds_all(batch: Batch, budget: float, itemsize: int) -> bool:
    """Whether a cache can serve all the segments at once."""
    rows, segments = int(batch.bounds[-1]), len(batch.bounds) - 1
    return rows * (_CACHED_SHARE * rows * itemsize + 4 * segments) <= budget
