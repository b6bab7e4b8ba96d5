"""The CPU as a `Backend`."""

import contextlib

import numpy as np

from gpusmo.kernels.callable_values import CallableValues
from gpusmo.kernels.cpu import memory
from gpusmo.kernels.cpu.blocks import BlockSolver
from gpusmo.kernels.cpu.gradient import HostGradient
from gpusmo.kernels.cpu.stored import READ_COST, StoredValues
from gpusmo.kernels.cpu.values import FeatureValues
from gpusmo.kernels.host.simd import aligned
from gpusmo.kernels.problem import Array, Counts, Kernel, Points, Precision
from gpusmo.kernels.protocol import DeviceCosts, Values


class CpuBackend:
    """Its costs are those of one core, so that no choice depends on the number of threads."""

    name = "cpu"
    costs = DeviceCosts(
        read=READ_COST / 4,
        keep=1.5,
        step=400.0,
        restart=400e3,
        first_set=128,
        largest_sets={4: 10240, 8: 10240},
        side_by_side=1 << 17,
        least_length=0.4,
    )
    empty, zeros, gradient = staticmethod(aligned), staticmethod(np.zeros), HostGradient
    stored = StoredValues

    def __init__(self) -> None:
        self.counts, self.solve_sets = Counts(), BlockSolver()

    def anew(self) -> "CpuBackend":
        return CpuBackend()

    def activate(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def memory(self) -> int:
        return memory.total()

    def spare_memory(self) -> float:
        return memory.spare()

    def fetch(self, array: Array) -> Array:
        return array

    def values(
        self, points: Points, kernel: Kernel, precision: Precision, room: int, solving: bool = False
    ) -> Values:
        if kernel.name == "precomputed":
            matrix = points.data  # it is symmetric, so either memory order will do
            return StoredValues(matrix.ravel("A"), len(matrix), precision)
        if kernel.name == "callable":
            return CallableValues(self, points, kernel, precision, room)
        return FeatureValues.of(points, kernel, precision, self.counts)
