"""The data that passes between the solver and a back end. All of it lives on the host.

With β = y·α, every model is

    minimise ½ βᵀKβ + pᵀβ   subject to   lower ≤ β ≤ upper,   Σβ fixed.

The outputs are Kβ, and the gradient is Kβ + p. Platt's error E is the gradient plus the threshold
b. In Keerthi's terms, b_up is the least gradient among the variables that can rise, b_low is the
greatest among those that can fall, and the KKT gap is b_low − b_up.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpusmo.kernels import maths

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Precision = type[np.float32] | type[np.float64]
# A NumPy or CuPy array, or a SciPy or cupyx CSR matrix.
Array = Any

EPSILON = float(np.finfo(np.float64).eps)


class Formula(NamedTuple):
    """What the rest of the code knows of a kernel function. The defaults are those of none."""

    code: int = -1  # its branch of `maths.kernel_value`
    parameters: tuple[str, ...] = ()  # those of a `Kernel` that it reads
    reads_norms: bool = False  # beside x·z
    radial: bool = False  # whether it is exp(−γ·distance)
    taxicab: bool = False  # whether its norms and distances are L1, and not squared L2


FORMULAS = {
    "linear": Formula(maths.LINEAR),
    "poly": Formula(maths.POLY, ("degree", "gamma", "coef0")),
    "rbf": Formula(maths.RBF, ("gamma",), reads_norms=True, radial=True),
    "sigmoid": Formula(maths.SIGMOID, ("gamma", "coef0")),
    "laplacian": Formula(maths.LAPLACIAN, ("gamma",), reads_norms=True, radial=True, taxicab=True),
    "tanimoto": Formula(maths.TANIMOTO, reads_norms=True),
}
GAMMA_KERNELS = tuple(name for name in FORMULAS if "gamma" in FORMULAS[name].parameters)


def offsets_of(sizes: Ints) -> Ints:
    """Where each of some consecutive runs starts, and where the last one ends."""
    if len(sizes) == 1:
        return np.array((0, sizes[0]), np.int64)
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:])
    return offsets


def summed(values: Floats) -> Floats:
    """(1 or 2, N) → (N,): each position's sum over its variables. It may be a view."""
    return values[0] if len(values) == 1 else values[0] + values[1]


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """The concatenation of arange(start, start + size) over the pairs."""
    if len(sizes) == 1:
        return np.arange(starts[0], starts[0] + sizes[0])
    offsets = offsets_of(sizes)
    result = (starts - offsets[:-1]).repeat(sizes)
    result += np.arange(offsets[-1])
    return result


def runs(costs: Array, limit: float) -> list[tuple[int, int]]:
    """Cut items into consecutive ranges that each cost at most `limit`, or hold one item."""
    totals, edges = np.add.accumulate(costs), [0]
    while edges[-1] < len(costs):
        first = edges[-1]
        fitting = int(totals.searchsorted(totals[first] - costs[first] + limit, "right"))
        edges.append(max(fitting, first + 1))
    return list(itertools.pairwise(edges))


def distinct(rows: Ints) -> tuple[Ints, Ints]:
    """The rows that occur, and by row its place among them."""
    present = np.zeros(rows.max(initial=0) + 1, np.bool_)
    present[rows] = True
    return present.nonzero()[0], present.cumsum() - 1


@dataclass(frozen=True)
class Kernel:
    """A kernel function. `name` is a key of FORMULAS, "precomputed" or "callable"."""

    name: str
    gamma: float = 1.0
    coef0: float = 0.0
    degree: int = 3
    function: Callable[[Any, Any], Any] | None = None

    @property
    def formula(self) -> Formula:
        return FORMULAS.get(self.name) or Formula()

    @property
    def radial(self) -> bool:
        return self.formula.radial

    @property
    def taxicab(self) -> bool:
        return self.formula.taxicab

    @property
    def arguments(self) -> tuple[int, float, float, int]:
        """What `maths.kernel_value` takes of it."""
        return self.formula.code, float(self.rate), float(self.coef0), int(self.degree)

    @property
    def rate(self) -> float:
        """γ as `maths.kernel_value` takes it."""
        return self.gamma * math.log2(math.e) if self.radial else self.gamma

    def largest_value(self, largest_norm: float) -> float:
        """A bound on |K|, given the largest of `Values.norms`."""
        if self.name == "poly":
            return maths.polynomial(largest_norm, self.gamma, abs(self.coef0), self.degree)
        return 1.0 if self.name in FORMULAS and self.name != "linear" else largest_norm


@dataclass(frozen=True)
class Points:
    """Some rows of the caller's data, in the solver's order. The data is never written to.

    `data` is a finite float32 or float64 array in any memory order, or canonical CSR, on the host
    or a GPU. For a precomputed kernel it is the dense square matrix, and `rows` picks its columns
    too. For a callable it may also be a list of objects. `centre` is subtracted from each row in
    float64, before any cast; most of it is zero where the data is sparse. Each row is then
    multiplied by its entry of `scales`, which lets copies of the rows stand for other values of γ.
    """

    data: Array
    rows: Ints
    centre: Floats | None = None
    scales: Floats | None = None

    def take(self, rows: Ints | slice) -> "Points":
        scales = None if self.scales is None else self.scales[rows]
        return Points(self.data, self.rows[rows], self.centre, scales)


class State(NamedTuple):
    """A batch's arrays, as compiled code takes them. Variable c·N + k is copy c at position k."""

    beta: Floats
    lower: Floats
    upper: Floats
    linear: Floats
    outputs: Floats
    grouped: bool


@dataclass
class Batch:
    """P problems over one Gram operator, whose rows `bounds` cuts into segments.

    Problem p covers the rows of `segments[p]`, one segment after another. Laid end to end, the
    problems' rows are the batch's N positions. A position has one variable, or two in regression,
    which share its kernel values and its output. A held-out row has lower = upper = 0. The start
    is feasible, and sets the sums that stay fixed. Where `grouped` is set, the variables with
    lower < 0 keep their own sum and threshold (group 1), and so do the others (group 0).
    """

    bounds: Ints  # (S + 1,)
    segments: Ints  # (P, segments a problem)
    lower: Floats  # (1 or 2, N), C order, like the next three
    upper: Floats
    linear: Floats
    beta: Floats
    tol: Floats  # (P,)
    grouped: bool = False
    outputs: Floats | None = None  # (N,) Kβ, if it is known

    def __len__(self) -> int:
        return len(self.segments)

    @cached_property
    def spans(self) -> Ints:
        """The number of rows in each of `segments`."""
        return (self.bounds[1:] - self.bounds[:-1])[self.segments]

    @cached_property
    def sizes(self) -> Ints:
        """(P,) positions a problem."""
        return self.spans.sum(axis=1)

    @cached_property
    def offsets(self) -> Ints:
        """(P + 1,) each problem's first position."""
        return offsets_of(self.sizes)

    @cached_property
    def rows(self) -> Ints:
        """(N,) each position's row of the Gram operator."""
        return ranges(self.bounds[self.segments].ravel(), self.spans.ravel())

    @property
    def state(self) -> "State":
        assert self.outputs is not None
        return State(self.beta, self.lower, self.upper, self.linear, self.outputs, self.grouped)

    def take(self, problems: Ints) -> tuple["Batch", Ints | slice]:
        """Some of the problems, and their positions in this batch."""
        positions: Ints | slice = slice(self.offsets[problems[0]], self.offsets[problems[-1] + 1])
        if (problems[1:] - problems[:-1] != 1).any():
            positions = ranges(self.offsets[problems], self.sizes[problems])
        return self.restrict(positions, self.bounds, self.segments[problems], problems), positions

    def restrict(
        self, positions: Ints | slice, bounds: Ints, segments: Ints, problems: Ints
    ) -> "Batch":
        """Some positions of some problems, laid out over the given segments."""
        arrays = (self.lower, self.upper, self.linear, self.beta)
        lower, upper, linear, beta = (
            np.ascontiguousarray(array[:, positions])
            if isinstance(positions, slice)
            else array.take(positions, axis=1)
            for array in arrays
        )
        outputs = None if self.outputs is None else self.outputs[positions]
        tol = self.tol[problems]
        return Batch(bounds, segments, lower, upper, linear, beta, tol, self.grouped, outputs)

    def total(self, values: Array) -> Array:
        """(P,) each problem's sum of values that are given by variable or by position."""
        totals = np.add.reduceat(values, self.offsets[:-1], axis=-1, dtype=np.float64)
        return summed(totals.reshape(-1, len(self)))

    def lists(self, chosen: Flags) -> "Lists":
        """The rows of the chosen positions, a list a problem."""
        positions = chosen.nonzero()[0]
        return Lists(self.rows[positions], positions.searchsorted(self.offsets))


@dataclass(frozen=True, eq=False)
class Lists:
    """Several lists of rows: list t is rows[offsets[t]:offsets[t + 1]]."""

    rows: Ints
    offsets: Ints
    # A GPU keeps its copy of the rows here, since the same lists serve round after round.
    uploaded: list[Array] = field(default_factory=list, init=False)

    @staticmethod
    def single(rows: Ints) -> "Lists":
        return Lists(np.ascontiguousarray(rows), np.array([0, len(rows)]))

    @property
    def sizes(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def places(self, corners: Ints, pitches: Ints) -> Ints:
        """Where each row starts, if each list is a block with this corner and this pitch."""
        if len(corners) == 1:
            return np.arange(corners[0], corners[0] + len(self.rows) * pitches[0], pitches[0])
        sizes = self.sizes
        return np.arange(len(self.rows)) * pitches.repeat(sizes) + (
            corners - self.offsets[:-1] * pitches
        ).repeat(sizes)

    def part(self, first: int, stop: int) -> "Lists":
        """Some consecutive lists."""
        offsets = self.offsets[first : stop + 1]
        return Lists(self.rows[offsets[0] : offsets[-1]], offsets - offsets[0])

    def at(self, places: Ints, rows: Ints | None = None) -> "Lists":
        """Every list, with only the entries at these rising places, or `rows` in their stead."""
        return Lists(self.rows[places] if rows is None else rows, places.searchsorted(self.offsets))


# Rows of a `WorkingSets.table`. LEAST ≤ 0 ≤ MOST bound a member's move, and ERROR is its E.
LEAST, MOST, ERROR, GROUP, CHANGE, MOVE, FIELDS = range(7)


class WorkingSets(NamedTuple):
    """S working sets with M members in all, each to be solved on its own Gram block.

    A block solver fills the table's MOVE. A move that reaches a limit equals it exactly, and each
    group's moves sum to zero, to the block's precision. For `whole` sets, CHANGE comes in as moves
    that ERROR does not yet reflect, and goes out as the block times those and the new ones.
    """

    rows: Ints  # (M,) each member's row of the kernel values
    offsets: Ints  # (S + 1,) each set's first member
    table: Floats  # (FIELDS, M)
    goals: Floats  # (S,) the gap at which to stop
    limits: Ints  # (S,) the most steps
    blocks: Ints  # (S,) rising from 0. Neighbours with the same number have the same rows.
    groups: int
    second_order: bool
    whole: bool

    def block_rows(self) -> Lists:
        """The rows of each distinct block."""
        if self.blocks[-1] + 1 == len(self.blocks):
            return Lists(self.rows, self.offsets)
        firsts = self.blocks.searchsorted(np.arange(self.blocks[-1] + 1))
        starts = self.offsets[firsts]
        sizes = self.offsets[firsts + 1] - starts
        return Lists(self.rows[ranges(starts, sizes)], offsets_of(sizes))

    def part(self, first: int, stop: int) -> "WorkingSets":
        """Some consecutive sets, with a copy of their part of the table."""
        own, members = slice(first, stop), slice(self.offsets[first], self.offsets[stop])
        return self._replace(
            rows=self.rows[members],
            offsets=self.offsets[first : stop + 1] - self.offsets[first],
            table=self.table[:, members].copy(),
            goals=self.goals[own],
            limits=self.limits[own],
            blocks=self.blocks[own] - self.blocks[first],
        )


@dataclass
class Counts:
    """The work done so far, which unlike time is free of noise. From `launches` on, a GPU's."""

    rounds: int = 0
    steps: int = 0
    serial_steps: int = 0  # the sum over rounds of the most steps that any one set took
    kernel_values: int = 0  # computed or asked of a callable; reading a stored one is not counted
    launches: int = 0
    synchronisations: int = 0
    bytes: int = 0
    flops: int = 0
    # Seconds by phase of the solver, for profiles. No decision reads them.
    phases: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Counts") -> None:
        for name, value in vars(other).items():
            if name != "phases":
                setattr(self, name, getattr(self, name) + value)
        for phase, seconds in other.phases.items():
            self.phases[phase] = self.phases.get(phase, 0.0) + seconds
