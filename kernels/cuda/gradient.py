"""A batch's outputs on the device: their update, and selection by argmax reductions."""

import functools

import cupy
import numpy as np
from cupyx import jit
from numpy import inf

from gpusmo.kernels.cuda.dialect import (
    THREADS,
    WARP,
    WARPS,
    Doubles,
    Int,
    Ints,
    float64,
    int64,
    rawkernel,
    thread_index,
)
from gpusmo.kernels.cuda.runtime import Queue, pieces, upload
from gpusmo.kernels.problem import Array, Batch, Floats


@rawkernel(32)
def scan(
    offsets: Ints,
    beta: Doubles,
    lower: Doubles,
    upper: Doubles,
    linear: Doubles,
    outputs: Doubles,
    offers: Ints,
    buckets: Int,
) -> None:
    """Fill `offers`, as `Gradient.scan` gives them.

    The grid is (problems, buckets / 32, groups). A lane has a bucket, and the warps share out its
    positions. The barrier publishes the warps' finds, and the first two warps take a side each.
    """
    worsts = jit.shared_memory(float64, None, 16)
    holders = jit.shared_memory(int64, None, 16) + 2 * THREADS
    problem, group, groups = int64(jit.blockIdx.x), int64(jit.blockIdx.z), int64(jit.gridDim.z)
    t, bucket = thread_index(), int64(jit.blockIdx.y) * WARP + (thread_index() & 31)
    rise, fall, riser, faller = float64(-inf), float64(-inf), int64(-1), int64(-1)
    stop = offsets[problem + 1] if bucket < buckets else offsets[problem]
    for position in range(offsets[problem] + bucket + (t >> 5) * buckets, stop, WARPS * buckets):
        for k in range(position, beta.size, outputs.size):
            gradient = outputs[position] + linear[k]
            own = groups == 1 or int64(lower[k] < 0.0) == group
            if own and beta[k] < upper[k] and -gradient > rise:
                rise, riser = -gradient, k
            if own and beta[k] > lower[k] and gradient > fall:
                fall, faller = gradient, k
    worsts[t], holders[t], worsts[THREADS + t], holders[THREADS + t] = rise, riser, fall, faller
    jit.syncthreads()
    if t < 2 * WARP and bucket < buckets:
        first = (t >> 5) * THREADS + (t & 31)
        best = first
        for place in range(first + WARP, first + THREADS, WARP):
            best = place if worsts[place] > worsts[best] else best
        offers[((problem * groups + group) * 2 + (t >> 5)) * buckets + bucket] = holders[best]


@rawkernel()
def advance(offsets: Ints, lengths: Doubles, change: Doubles, outputs: Doubles) -> None:
    """outputs += length·change, and change = 0. The grid is (problems, shares)."""
    problem = int64(jit.blockIdx.x)
    first = offsets[problem] + int64(jit.blockIdx.y) * THREADS + thread_index()
    for k in range(first, offsets[problem + 1], int64(jit.gridDim.y) * THREADS):
        outputs[k] += lengths[problem] * change[k]
        change[k] = 0.0


class DeviceGradient:
    """Implements `Gradient`. Nothing goes to the device before it is needed."""

    def __init__(self, queue: Queue, batch: Batch) -> None:
        self._queue, self._batch = queue, batch

    @functools.cached_property
    def change(self) -> Array:
        return cupy.zeros(self._batch.beta.shape[1], np.float64)

    @functools.cached_property
    def _outputs(self) -> tuple[Array, Array]:
        """Each problem's first position, and the outputs."""
        return upload(self._batch.offsets), upload(self._batch.outputs)

    @functools.cached_property
    def _problem(self) -> list[Array]:
        return [
            upload(array.ravel())
            for array in (self._batch.lower, self._batch.upper, self._batch.linear)
        ]

    def scan(self, buckets: int) -> Array:
        batch, (offsets, outputs) = self._batch, self._outputs
        shape = (len(batch), 1 + batch.grouped, 2, buckets)
        offers = cupy.empty(len(batch) * shape[1] * 2 * buckets, np.int64)
        grid = (len(batch), pieces(buckets, WARP), shape[1])
        self._queue.launch(
            scan,
            grid,
            THREADS,
            offsets,
            upload(batch.beta.ravel()),
            *self._problem,
            outputs,
            offers,
            buckets,
        )
        self._queue.counts.bytes += 5 * batch.beta.nbytes
        return self._queue.fetch(offers).reshape(shape)

    def advance(self, lengths: Floats) -> None:
        batch, (offsets, outputs) = self._batch, self._outputs
        grid = (len(batch), min(pieces(len(outputs), 4 * THREADS * len(batch)), 1024))
        self._queue.launch(advance, grid, THREADS, offsets, upload(lengths), self.change, outputs)
        self._queue.fetch(outputs, batch.outputs)
