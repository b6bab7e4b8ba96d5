"""What a back end supplies. The CPU and CUDA differ behind these classes and nowhere else.

A back end says what things cost, and does them. What to do is decided in `gpusmo.solver`.
Arguments and results are host arrays, unless they are said to be the device's. Costs are modelled
nanoseconds, never measured ones, so that a fit takes the same path every time.
"""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from scipy.sparse import csr_array

from gpusmo.kernels.problem import (
    Array,
    Batch,
    Counts,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
    WorkingSets,
)

INSTALL = 'Install it with pip install "gpusmo[cuda13]", or "gpusmo[cuda12]" for a CUDA 12 driver'


class GpuUnavailableError(RuntimeError):
    """CUDA cannot be used. `present` says whether there is a GPU all the same."""

    def __init__(self, message: str, present: bool = True) -> None:
        super().__init__(message)
        self.present = present

    @classmethod
    def broken(cls, cause: Exception) -> "GpuUnavailableError":
        return cls(
            f"A GPU is present but cannot run kernels ({type(cause).__name__}: {cause}). "
            f'Check nvidia-smi and CuPy\'s CUDA libraries. {INSTALL}, or pass device="cpu".'
        )


class ValueCosts(NamedTuple):
    """The cost of one kernel value, on one core or on a whole GPU."""

    summed: float  # to add it into a sum
    stored: float  # to write it, among many
    block: float  # to write it in a working set's block
    in_memory: bool = False  # whether the values are only read


class DeviceCosts(NamedTuple):
    """A device's costs that no kernel changes, and its limits."""

    read: float  # a byte of stored values
    keep: float  # a byte of memory that is used for the first time
    step: float  # one pair step
    restart: float  # to start a descent on a subset of the rows, beside the host's work on them
    first_set: int  # variables below which a smaller working set is no quicker
    largest_sets: dict[int, int]  # the most variables in a set, by the bytes in a value
    side_by_side: int  # variables of a sub-batch beyond which more gain nothing
    least_length: float  # the share of their moves that local sets must keep to be worth a round
    shards: int = 0  # where the rows are in shards, their number
    exchange: float = 0.0  # to send them tasks, and hear the results


class CachedRows(NamedTuple):
    """What the row cache has of some sets. K[i, j] is values[starts[i, sides[j]] + columns[j]]."""

    values: Array  # flat, on the device
    starts: Ints  # (M, segments a problem) each member's cached rows, or −1
    sides: Ints  # (M,) which of its problem's segments a member is in
    columns: Ints  # (M,) its place there


class Values:
    """The kernel values among some rows, on demand, in one precision."""

    precision: Precision
    costs: ValueCosts
    # Each centred row's ‖x‖² (‖x‖₁ for the Laplacian), or infinity if the precision cannot hold
    # it. For a matrix it is |K_ii|, and for a callable the largest |K_ii| in a sample.
    norms: Floats
    steps: Floats  # for `rough` values, the step to which each row is rounded, or 0 if exact

    def write(self, targets: Lists, sources: Lists, places: Ints, out: Array) -> None:
        """Put source s's values at its list's targets in the device's flat out[places[s]:].

        `targets is sources` says that the blocks are symmetric.
        """
        raise NotImplementedError

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Array) -> None:
        """sums[k] += Σ weights[s]·K(s, targets.rows[k]) over the sources of k's list.

        `sums` is the device's, and float64. Lists may be empty.
        """
        raise NotImplementedError

    def against(self, X: Array) -> "Values":
        """For a formula, the same sources against other targets, whose `norms` it then has.

        X is like `Points.data`, not yet centred. This may be called from many threads.
        """
        raise NotImplementedError

    def sourced(self, X: Array) -> "Values":
        """The like of `against`: the same targets, and the rows of X as the sources."""
        raise NotImplementedError

    def matmul(self, weights: csr_array, out: Array) -> None:
        """Fill the device's (outputs, targets) float64 zeros with weights @ K, over all rows."""
        raise NotImplementedError

    def rough(self) -> "Values | None":
        """The values of coarsely rounded rows, if those are much cheaper."""
        return None

    def sketch(self) -> Array | None:
        """(rows, width) float32 points whose distances are roughly the rows', if those have any."""
        return None

    def sketch_of(self, rows: Ints) -> Array | None:
        """The sketch of these rows alone, where one of them all is not to be kept."""
        return None


class Gradient(Protocol):
    """A batch's outputs Kβ on the device, kept in step with the batch's own."""

    @property
    def change(self) -> Array:
        """(N,) the device's float64 sums of the update under way. It is zero between updates."""

    def scan(self, buckets: int) -> Ints:
        """(P, groups, 2, buckets) the worst variable in each strided bucket of positions, or −1.

        Side 0 has the least gradient among the variables that can rise, and side 1 the greatest
        among those that can fall. A problem's k-th position is in bucket k mod `buckets`.
        """

    def advance(self, lengths: Floats) -> None:
        """Add each problem's change, times its length, to the outputs."""


class Backend(Protocol):
    """One device, for one job. Every call to it, and to what it returns, is inside `activate()`.

    Out of memory, anything may raise MemoryError.
    """

    name: str  # "cpu" or "cuda:N"
    costs: DeviceCosts
    counts: Counts

    def anew(self) -> "Backend":
        """The same device, for another job."""

    def activate(self) -> AbstractContextManager[object]:
        """Make this device current, and restore the caller's afterwards."""

    def memory(self) -> int:
        """Bytes that the device, or the container, can give."""

    def spare_memory(self) -> float:
        """Bytes that can be used now without harm. Infinite if claiming too many only fails."""

    def empty(self, size: int, precision: Precision) -> Array:
        """A flat array on the device."""

    def zeros(self, size: int) -> Array:
        """A flat float64 array on the device."""

    def fetch(self, array: Array) -> Array:
        """A device's array on the host. It may be the same memory."""

    def values(
        self, points: Points, kernel: Kernel, precision: Precision, room: int, solving: bool = False
    ) -> Values:
        """Prepare the points. Calls to the result use at most `room` bytes of scratch.

        A precomputed matrix keeps all its rows, in their own order. `solving` says that sets of
        these rows will be solved, so that all that needs can be compiled at once.
        """

    def stored(self, values: Array, stride: int, precision: Precision) -> Values:
        """The values that a flat array on the device holds: K[s, t] is values[s·stride + t]."""

    def solve_sets(
        self, values: Values, sets: WorkingSets, room: int, cached: CachedRows | None = None
    ) -> Ints:
        """Take pair steps on each set, and return their numbers. Blocks may take `room` bytes."""

    def gradient(self, batch: Batch) -> Gradient:
        """Start on a batch whose outputs are known."""
