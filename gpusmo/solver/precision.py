"""The Gram operator of a solve, in float32 while that can hold its magnitudes, and then float64."""

from functools import partial

import numpy as np

from gpusmo.kernels.problem import Kernel, Points, Precision
from gpusmo.kernels.protocol import Backend
from gpusmo.solver.gram import Gram, load_gram
from gpusmo.solver.statistics import Statistics

# Up to this many rows float64 costs little, and is used throughout.
_SMALL = 1024
# float32 is tried only for magnitudes within this factor of 1.
SINGLE_RANGE = 1e12
# And only for a tol from this up.
_SINGLE_TOL = 1e-6
# Where kernel values are larger than this, a problem that pair steps cannot solve is refused.
HOPELESS = float(np.finfo(np.float32).max)


class Operator:
    """`gram` is the operator in hand, and `magnitude` bounds its |K|."""

    def __init__(
        self,
        backend: Backend,
        points: Points,
        kernel: Kernel,
        room: int,
        tol: float,
        statistics: Statistics,
    ) -> None:
        """Its products take at most `room` bytes of scratch."""
        self.points, self.kernel, self._statistics = points, kernel, statistics
        self.load = partial(load_gram, backend, kernel, room)
        # A callable's values cost no more in float64, and nothing tells how they would round.
        single = len(points.rows) > _SMALL and kernel.name != "callable" and tol >= _SINGLE_TOL
        self._take(np.float32 if single else np.float64)

    def go_double(self) -> None:
        if self.is_single:
            self.close()
            self._take(np.float64)

    def close(self) -> None:
        """Give back the operator's memory."""
        vars(self).pop("gram", None)

    def overflow(self) -> ValueError:
        remedy = ", or lower gamma or degree" if self.kernel.name == "poly" else ""
        return ValueError(
            f"The values of the {self.kernel.name} kernel overflow on this data: they are too "
            "large for the dual coefficients to be finite and accurate. "
            f"Scale the features down{remedy}."
        )

    def _take(self, precision: Precision) -> None:
        self.gram: Gram = self._statistics.timed("prepare", self.load, self.points, precision, True)
        self.is_single: bool = precision is np.float32
        largest_norm = float(self.gram.norms.max())
        self.magnitude = self.kernel.largest_value(largest_norm)
        scales = (self.magnitude, largest_norm, self.kernel.gamma or 1.0)
        if not (self.is_single or (self.magnitude < 1e150 and largest_norm < 1e300)):
            raise self.overflow()
        if not all(1 / SINGLE_RANGE < scale < SINGLE_RANGE for scale in scales):
            self.go_double()
