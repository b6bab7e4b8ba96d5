"""Form working sets' Gram blocks and solve them, while each is still in the CPU's cache."""

import numpy as np

from gpusmo.kernels.callable_values import CallableValues
from gpusmo.kernels.cpu import block_smo
from gpusmo.kernels.cpu.stored import read_blocks, scattered_cost
from gpusmo.kernels.host import threads
from gpusmo.kernels.host.simd import REGISTER_BYTES, aligned
from gpusmo.kernels.problem import Array, Ints, Lists, WorkingSets, offsets_of, runs
from gpusmo.kernels.protocol import CachedRows, Values

# Nanoseconds for a member to take part in one pair step.
MEMBER_STEP_COST = 0.3
# Bytes of blocks that a thread forms before it solves them. More spreads Python's cost.
_PIECE_BYTES = 1 << 20


class BlockSolver:
    """A lone block is formed by all the threads. Of several, each by the thread that solves it."""

    def __init__(self) -> None:
        # Fresh pages are expensive, so the same memory serves every round.
        self._memory: Array = np.empty(0)

    def __call__(
        self, values: Values, sets: WorkingSets, room: int, cached: CachedRows | None = None
    ) -> Ints:
        precision, rows = values.precision, sets.block_rows()
        sizes, itemsize = rows.sizes, np.dtype(precision).itemsize
        # An odd number of vectors keeps a block's rows out of each other's cache sets.
        lanes = block_smo.WIDTH * REGISTER_BYTES // itemsize
        strides = (-(-sizes // lanes) | 1) * lanes
        areas, pitch = sizes * strides, int(strides.max())
        corners, pieces = offsets_of(areas), runs(areas, _PIECE_BYTES // itemsize)
        share = max(int(corners[stop] - corners[first]) for first, stop in pieces)
        # A user's function need not be safe to call from several threads.
        seats = 1 if isinstance(values, CallableValues) else max(1, room // (share * itemsize))
        seats = min(seats, len(pieces), threads.available()) if len(pieces) > 1 else 1
        if len(self._memory) < seats * share or self._memory.dtype != precision:
            self._memory = np.empty(0)
            self._memory = aligned(seats * (share + share // 4), precision)
        share = len(self._memory) // seats // lanes * lanes
        steps, epsilon = np.empty(len(sets.goals), np.int64), float(np.finfo(precision).eps)
        # A typical set takes about two steps a member.
        step_cost = 2 * MEMBER_STEP_COST * float(areas.sum()) / len(areas)

        def work(piece: int) -> None:
            first, stop = pieces[piece]
            out = self._memory[(threads.seat() or 0) * share :]
            own, starts = rows.part(first, stop), corners - corners[first]
            places = own.places(starts[first:stop], strides[first:stop])
            members = slice(rows.offsets[first], rows.offsets[stop])
            if not (
                cached and stop - first == 1 and _read(values, cached, members, own, places, out)
            ):
                values.write(own, own, places, out)
            top, end = sets.blocks.searchsorted((first, stop))

            def solve(queue: Ints) -> None:
                scratch = (np.empty((block_smo.VECTORS, pitch), precision), np.empty(pitch))
                block_smo.solve_blocks(queue, sets, (out, starts, strides), epsilon, steps, scratch)

            threads.share(solve, end - top, (end - top) * step_cost, first=top)

        cost = float(areas.sum()) * values.costs.block + len(steps) * step_cost
        threads.each(work, len(pieces), cost, seats)
        return steps


def _read(
    values: Values, cached: CachedRows, members: slice, rows: Lists, places: Ints, out: Array
) -> bool:
    """Form one block from the rows that are cached, unless computing it all is cheaper."""
    starts, sides, columns = (part[members] for part in cached[1:])
    missing, spacing = starts.min(axis=1) < 0, starts.shape[1] * columns.max() / len(columns)
    reading = scattered_cost(spacing) / 2
    if np.where(missing, values.costs.stored, reading).mean() > values.costs.block:
        return False
    starts[missing] = -1
    values.write(rows, Lists.single(rows.rows[missing]), places[missing], out)
    read_blocks(CachedRows(cached.values, starts, sides, columns), rows, places, out)
    return True
