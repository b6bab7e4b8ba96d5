"""One GPU as a `Backend`."""

import contextlib
import functools
from collections.abc import Iterator

import cupy
import numpy as np

from gpusmo.kernels.arrays import is_sparse, on_device
from gpusmo.kernels.callable_values import CallableValues
from gpusmo.kernels.cuda import block_smo, costs, gradient
from gpusmo.kernels.cuda.entries import entry_kernel, stored_value
from gpusmo.kernels.cuda.features import FeatureValues
from gpusmo.kernels.cuda.loading import CHUNK
from gpusmo.kernels.cuda.program import Launchable, compile_together
from gpusmo.kernels.cuda.rows import sketch_kernel
from gpusmo.kernels.cuda.runtime import Queue
from gpusmo.kernels.cuda.values import DeviceValues
from gpusmo.kernels.problem import (
    Array,
    Batch,
    Counts,
    Ints,
    Kernel,
    Points,
    Precision,
    WorkingSets,
)
from gpusmo.kernels.protocol import CachedRows, GpuUnavailableError, Gradient, Values

# Scratch for staged blocks. More saves launches, up to a point.
_MOST_SCRATCH = 1 << 30
# Bytes by which a job may leave CuPy's pool larger. Giving them back costs a millisecond or so.
_KEPT_BYTES = 1 << 26
# The oldest compute capability that CUDA 13 compiles for.
_OLDEST_FOR_CUDA_13 = 75


class CudaBackend:
    """Works on the caller's current stream for its device, with the caller's allocator."""

    costs = costs.DEVICE

    def __init__(self, index: int) -> None:
        self.name, self.counts = f"cuda:{index}", Counts()
        self._queue = Queue(index, self.counts)
        _check(index)

    def anew(self) -> "CudaBackend":
        return CudaBackend(self._queue.device)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """CuPy's pool would keep a job's large arrays out of other libraries' reach."""
        with cupy.cuda.Device(self._queue.device):
            pool = cupy.get_default_memory_pool()
            before = pool.total_bytes()
            try:
                yield
            finally:
                if pool.total_bytes() > before + _KEPT_BYTES:
                    pool.free_all_blocks()

    def memory(self) -> int:
        """What the device has, not what is free now, so that a fit's path never varies."""
        total = cupy.cuda.runtime.memGetInfo()[1]
        return min(total, cupy.get_default_memory_pool().get_limit() or total)

    def spare_memory(self) -> float:
        return np.inf

    def empty(self, size: int, precision: Precision) -> Array:
        return cupy.empty(size, precision)

    def zeros(self, size: int) -> Array:
        return cupy.zeros(size, np.float64)

    def fetch(self, array: Array) -> Array:
        return self._queue.fetch(array)

    def values(
        self, points: Points, kernel: Kernel, precision: Precision, room: int, solving: bool = False
    ) -> Values:
        room, others = self._scratch(room), _solver_kernels(precision) if solving else []
        with self._naming_sizes(points, precision):
            if kernel.name == "precomputed":
                values = self._precomputed(points.data, precision)
            elif kernel.name == "callable":
                values = CallableValues(self, points, kernel, precision, room)
            else:
                others += [sketch_kernel(precision)] * bool(others)
                return FeatureValues(
                    self._queue, points, kernel, precision, room, self.memory(), others
                )
        compile_together(others, self._queue.device)
        return values

    def stored(self, values: Array, stride: int, precision: Precision) -> Values:
        return DeviceValues(self._queue, precision, 0, values, stride)

    def solve_sets(
        self, values: Values, sets: WorkingSets, room: int, cached: CachedRows | None = None
    ) -> Ints:
        return block_smo.solve_sets(self._queue, values, sets, room)

    def gradient(self, batch: Batch) -> Gradient:
        return gradient.DeviceGradient(self._queue, batch)

    def _scratch(self, room: int) -> int:
        """Bytes for staged blocks. They are fewer on a crowded device."""
        pool = cupy.get_default_memory_pool()
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.total_bytes() - pool.used_bytes()
        return min(room, _MOST_SCRATCH, free // 4)

    def _precomputed(self, data: Array, precision: Precision) -> Values:
        """A matrix on the device is read where it lies. It is symmetric, so any order will do."""
        size, data = len(data), data.T if data.flags.f_contiguous else data
        if on_device(data):
            flat = data.ravel()
        else:
            flat, height = cupy.empty(size * size, precision), max(1, CHUNK // size)
            for top in range(0, size, height):
                with np.errstate(over="ignore"):  # the solver sees it, and goes to float64
                    part = np.ascontiguousarray(data[top : top + height], precision)
                flat[top * size : top * size + part.size].set(part.ravel())
        return self.stored(flat, size, precision)

    @contextlib.contextmanager
    def _naming_sizes(self, points: Points, precision: Precision) -> Iterator[None]:
        try:
            yield
        except cupy.cuda.memory.OutOfMemoryError as error:
            data, rows, itemsize = points.data, len(points.rows), np.dtype(precision).itemsize
            width = data.shape[1] if len(getattr(data, "shape", ())) == 2 else 0
            size = data.nnz * (8 + itemsize) if is_sparse(data) else rows * width * itemsize
            free = cupy.cuda.runtime.memGetInfo()[0]
            raise MemoryError(
                f"The data does not fit on {self.name}: {rows:,} rows of {width:,} columns take "
                f"{size / 2**20:,.1f} MB as {precision.__name__}, and {free / 2**20:,.1f} MB of "
                f'{self.memory() / 2**20:,.1f} MB are free. Free some, or pass device="cpu".'
            ) from error


def _solver_kernels(real: Precision) -> list[Launchable]:
    stored = [entry_kernel(real, real, stored_value, summing) for summing in (False, True)]
    return [block_smo.smo_kernel(real), gradient.scan, gradient.advance, *stored]


@functools.cache
def _check(index: int) -> None:
    """Raise unless the compiler knows this GPU, and cuBLAS loads."""
    with cupy.cuda.Device(index) as device:
        capability, major = int(device.compute_capability), cupy.cuda.nvrtc.getVersion()[0]
        if major >= 13 and capability < _OLDEST_FOR_CUDA_13:
            raise GpuUnavailableError(
                f"CUDA {major} cannot compile for this GPU, whose compute capability is "
                f"{capability / 10}. Uninstall cupy-cuda{major}x, and install "
                '"gpusmo[cuda12]". Or pass device="cpu".'
            )
        cupy.cuda.get_cublas_handle()
