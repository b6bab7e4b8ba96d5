"""What a back end supplies. The CPU and CUDA differ behind these classes and nowhere else.

Arguments and results are host arrays unless a docstring says otherwise. Costs are modelled
nanoseconds, never measured ones, so that a fit takes the same path every time.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from scipy.sparse import csr_array

from gpusmo.kernels.problem import (
    Array,
    Batch,
    Counts,
    Flags,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
    Status,
)


@dataclass(frozen=True)
class Plan:
    """How a back end means to run some problems within a memory budget."""

    working_set: int  # variables a problem in a round
    wave: int  # problems that run side by side
    cache_bytes: int  # 0 where kernel values are better computed again than kept
    resident: bool  # whether to compute the whole Gram matrix first
    largest_set: int = 0  # if not 0, the back end may resize the set as it goes, up to this
    block_bytes: int = 0  # on the CPU, what threads may hold in Gram blocks between them
    cached: bool = True  # whether the cache serves from the first round, and so is worth keeping
    widest_set: int = 0  # on the CPU, the limit for a set that holds every variable in play


class Descent(Protocol):
    """The state of one wave of problems, and the four phases of a round.

    On a GPU, `select` is the only phase that waits for the device.
    """

    # The cost of the last round's update, and of starting again on a subset of the rows.
    update_cost: float
    restart_cost: float

    def select(self) -> Status:
        """Measure each problem, and choose its working set.

        The set keeps up to half its size in free variables of the last one, newest first. The
        rest are the worst violators, on each side, of strided groups of variables. So it holds
        the worst pair. A problem that is no larger than the set is taken whole. With a set of
        two, the pair is the one that the selection rule picks from the whole problem.
        """

    def gather(self, live: Flags) -> None:
        """Form the Gram blocks of the live problems' sets. The others rest this round."""

    def step(self, goals: Floats, limits: Ints) -> None:
        """Take pair steps on each live block until its gap is at most its goal, or `limits` times.

        Variables that reach a bound equal it exactly, and sums hold to float64's precision.
        """

    def update(self) -> None:
        """Add K[:, moved]·Δβ to the outputs of the live problems."""

    def result(self) -> tuple[Floats, Floats]:
        """β and the outputs, in the batch's shapes."""


class Gram(Protocol):
    """The kernel values of n points, computed on demand in one precision."""

    precision: Precision
    # The largest ‖x‖² of a centred point (‖x‖₁ for the Laplacian); for a matrix or a callable,
    # the largest |K_ii|. It may be infinite where the precision cannot hold it.
    largest_norm: float

    def subset(self, rows: Ints) -> "Gram":
        """The operator of these rows, which may repeat."""

    def resident(self) -> "Gram":
        """The same operator, with every value computed now and kept."""

    def multiply(self, targets: Lists, sources: Lists, weights: Floats) -> Floats:
        """K[targets[t], sources[t]] @ weights[t] for each t, end to end. Lists may be empty."""

    def blocks(self, sets: Lists, stride: int) -> Array:
        """(len(sets), stride, stride) on the host, with K[set, set] in each top left corner."""

    def plan(self, batch: Batch, working_set: int | None, budget: int) -> Plan:
        """Choose a strategy from the cost model. `budget` is in bytes."""

    def descent(self, batch: Batch, plan: Plan, second_order: bool) -> Descent:
        """Start on a wave whose `outputs` are known, if only for its `base`. It is left as it is.

        The row cache belongs to the operator, so later waves over the same segments find it warm.
        """

    def release(self) -> None:
        """Free the row cache."""


def product(gram: Gram, batch: Batch, targets: Flags, weights: Floats) -> Floats:
    """Each problem's K·weights at the chosen positions. `weights` is given by position."""
    sources = weights != 0
    return gram.multiply(batch.lists(targets), batch.lists(sources), weights[sources])


class Predictor(Protocol):
    """A weighted sum of kernel values against fixed support vectors."""

    def __call__(self, X: Array) -> Array:
        """(outputs, len(X)) float64, as an array of the back end's `xp`.

        X is like `Points.data`, not yet centred. For a precomputed kernel its columns are the
        training rows, of which the support's `rows` are read.
        """


class Backend(Protocol):
    """One device. Every call to it, and to what it returns, is made inside `activate()`."""

    name: str  # "cpu" or "cuda:N"

    def activate(self) -> AbstractContextManager[object]:
        """Make this device current, and restore the caller's afterwards."""

    def memory(self) -> int:
        """Bytes that the device, or the container, can give."""

    def gram(self, points: Points, kernel: Kernel, precision: Precision, counts: Counts) -> Gram:
        """Prepare the points. Out of memory, this and everything else raises MemoryError."""

    def predictor(
        self, support: Points, kernel: Kernel, weights: csr_array, precision: Precision
    ) -> Predictor:
        """`weights` is (outputs, support vectors). The result may be called from many threads."""
