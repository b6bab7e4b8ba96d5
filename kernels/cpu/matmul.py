"""Several weighted sums over the same kernel values, each value computed once."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array

from gpusmo.kernels.cpu.tiles import TILE
from gpusmo.kernels.host import threads
from gpusmo.kernels.host.compiler import kernel
from gpusmo.kernels.host.simd import add_to, aligned, at, count_of, load, store, zeros
from gpusmo.kernels.problem import Floats, Lists

if TYPE_CHECKING:
    from gpusmo.kernels.cpu.values import FeatureValues

# Nanoseconds to add a float32 value to one sum.
_MIX_COST = 0.12
# Values a thread holds at a time, unless one panel has more. More spreads Python's cost.
_PIECE_VALUES = 1 << 18


def mix(values: "FeatureValues", weights: csr_array, out: Floats) -> None:
    """`Values.matmul`."""
    count, sources, across = out.shape[1], weights.shape[1], values.lanes
    across *= max(1, min(count // across, _PIECE_VALUES // across // max(1, sources)))
    pieces = -(-count // across)
    sums = np.empty((len(out), pieces * across))
    down, places = Lists.single(np.arange(sources)), np.arange(sources) * across
    parts = (
        weights.data.astype(values.precision),
        np.int64(weights.indices),
        np.int64(weights.indptr),
    )

    def work(piece: int) -> None:
        rows = np.arange(piece * across, min((piece + 1) * across, count))
        block = aligned(sources * across, values.precision)
        values.write(Lists.single(rows), down, places, block)
        _mix_rows(parts, block.reshape(sources, across), piece * across, len(rows), sums)

    threads.each(work, pieces, count * (sources * values.costs.stored + _MIX_COST * weights.nnz))
    out[:] = sums[:, :count]


@kernel
def _mix_rows(weights: Any, values: Any, first: int, count: int, out: Any) -> None:
    """out[:, first:first + count] = weights @ values.

    As in a tile, a few terms at a time are summed in the values' precision, and those sums in
    float64. `values` is a whole number of vectors wide. What lies past `count` is never used.
    """
    data, indices, starts = weights
    zero, stride = zeros(values, 4), values.shape[1]
    for lane in range(0, count, count_of(zero)):
        for output in range(out.shape[0]):
            place, stop = output * out.shape[1] + first + lane, at(starts, output + 1)
            store(out, place, zero)
            for begin in range(at(starts, output), stop, TILE):
                partial = zero
                for entry in range(begin, min(begin + TILE, stop)):
                    row = load(values, at(indices, entry) * stride + lane, zero)
                    partial = partial + at(data, entry) * row
                add_to(out, place, partial)
