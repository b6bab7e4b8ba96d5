"""A job is everything that one solver does over one Gram operator.

Its problems are pairs × variants. The pairs are those of one-vs-one, or else there is one. A
variant has its own targets and weights: it is a plain fit, a fold, a permutation or one of many
outputs. A pair's variants are neighbours, so that they can share its kernel values. Each problem
is solved for every model on a path, starting from the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpusmo.kernels.problem import (
    FORMULAS,
    Array,
    Counts,
    Floats,
    Ints,
    Kernel,
    Points,
    offsets_of,
    ranges,
    runs,
)
from gpusmo.kernels.protocol import Backend
from gpusmo.solver import Progress, Settings, Solution, Solver, centre_of
from gpusmo.solver.centring import narrowed, used_columns
from gpusmo.solver.formulations import Formulation, Problems, Start, solve_or_refuse
from gpusmo.training.calibration import FOLDS, calibrate, sharpened
from gpusmo.training.progress import History


@dataclass(frozen=True)
class Classes:
    """How a classifier's problems read their targets, which are then class numbers."""

    pairs: Ints  # (Q, 2) each pair's positive and negative class; other rows are held out
    weights: Floats  # (V, k) class weights
    # (k + 1,) where each class starts, if the rows are sorted so. A pair then covers no others.
    bounds: Ints | None = None
    folds: Ints | None = None  # (V, n) for probabilities
    row_weights: Floats | None = None  # (n,) the weights of classes that the targets do not show


class Cell(NamedTuple):
    """The part of a job that makes one model. It indexes the arrays of a path's `Solution`."""

    model: int  # its index on the path
    problems: slice

    @property
    def variant(self) -> int:
        return self.problems.start


@dataclass(frozen=True)
class Job:
    kernel: Kernel
    path: Sequence[Formulation]
    tol: float
    rows: Ints  # (n,) the rows of X, in the solver's order
    targets: np.ndarray  # (V, n)
    weights: Floats  # (V, n) zero where a row is held out
    classes: Classes | None = None
    start: Start = field(default_factory=Start)  # over all positions
    keep_decisions: bool = False
    # (V,) each variant's γ, if not the kernel's. Each γ gets a scaled copy of the rows.
    gammas: Floats | None = None

    def __len__(self) -> int:
        return len(self.weights) * len(self.layout[1])

    @cached_property
    def layout(self) -> tuple[Ints, Ints]:
        """The bounds of the segments, and (Q, 1 or 2) each pair's segments."""
        if self.classes is not None and self.classes.bounds is not None:
            return self.classes.bounds, self.classes.pairs
        pairs = 1 if self.classes is None else len(self.classes.pairs)
        return np.array([0, len(self.rows)]), np.zeros((pairs, 1), np.int64)

    @cached_property
    def spans(self) -> Ints:
        """(Q, 1 or 2) the number of rows in each of a pair's segments."""
        bounds, segments = self.layout
        return bounds[segments + 1] - bounds[segments]

    def rows_of(self, pairs: Ints | slice) -> Ints:
        """The places in `rows` that these pairs cover, end to end."""
        bounds, segments = self.layout
        return ranges(bounds[segments[pairs]].ravel(), self.spans[pairs].ravel())

    @cached_property
    def offsets(self) -> Ints:
        """(P + 1,) each problem's first position. Problem q·V + v is pair q of variant v."""
        return offsets_of(self.spans.sum(axis=1).repeat(len(self.weights)))

    def cell(self, model: int, variant: int) -> Cell:
        return Cell(model, slice(variant, len(self), len(self.weights)))

    def positions(self, problems: slice) -> slice | Ints:
        starts, stops = self.offsets[:-1][problems], self.offsets[1:][problems]
        if len(starts) == 1 or problems.step in (None, 1):
            return slice(starts[0], stops[-1])
        return ranges(starts, stops - starts)

    def problems(self, first: int, last: int) -> tuple[Problems, Ints | None]:
        """Some consecutive problems, and each position's probability fold."""
        bounds, segments = self.layout
        pair, variant = np.divmod(np.arange(first, last), len(self.weights))
        segments = segments[pair]
        if self.gammas is not None:
            gammas, copies = np.unique(self.gammas, return_inverse=True)
            segments = segments + copies[variant, None] * (len(bounds) - 1)
            bounds = offsets_of(np.tile(np.diff(bounds), len(gammas)))
        offsets = self.offsets[first : last + 1] - self.offsets[first]
        sizes = offsets[1:] - offsets[:-1]
        cells = variant.repeat(sizes), self.rows_of(pair)
        targets, weights, folds = self.targets[cells], self.weights[cells], None
        if self.classes is None:
            class_weights = np.ones(len(weights))
        else:
            class_weights = self.classes.weights[cells[0], targets]
            if self.classes.row_weights is not None:
                class_weights *= self.classes.row_weights[cells[1]]
            positive, negative = self.classes.pairs[pair].T.repeat(sizes, axis=1) == targets
            targets, weights = 2.0 * positive - 1.0, weights * (positive | negative)
            folds = None if self.classes.folds is None else self.classes.folds[cells]
        return Problems(bounds, segments, sizes, offsets, targets, weights, class_weights), folds


@dataclass(frozen=True)
class Outcome:
    """What a solver made of a job, or of a range of its problems."""

    solution: Solution  # along the path; it has no outputs unless the job keeps decisions
    centre: Floats | None
    float32_limit: float  # as `Model` has it
    device: str
    counts: Counts
    history: list[Progress]

    def coefficients(self, job: Job, models: int | slice, problems: slice) -> Floats:
        """scale·β at the positions of some problems."""
        beta = self.solution.beta[models][..., job.positions(problems)]
        scale = self.solution.scale[models, problems]
        return (
            beta
            if (scale == 1).all()
            else beta * scale.repeat(np.diff(job.offsets)[problems], axis=-1)
        )

    @cached_property
    def thresholds(self) -> Floats:
        """(models, problems) scale·b."""
        return self.solution.threshold * self.solution.scale

    @staticmethod
    def join(parts: Sequence["Outcome"]) -> "Outcome":
        """The outcome of consecutive ranges of one job."""
        if len(parts) == 1:
            return parts[0]
        counts = Counts()
        for part in parts:
            counts.add(part.counts)
        return Outcome(
            _joined([part.solution for part in parts]),
            parts[0].centre,
            min(part.float32_limit for part in parts),
            ", ".join(dict.fromkeys(part.device for part in parts)),
            counts,
            max((part.history for part in parts), key=len),
        )


def points_for(X: Array, rows: Ints, kernel: Kernel, balanced: bool) -> Points:
    """The rows, centred where that leaves the model as it is."""
    shiftable = kernel.radial or (kernel.name == "linear" and balanced)
    return Points(X, rows, centre_of(X, rows) if shiftable else None)


def solve(
    job: Job, span: tuple[int, int], X: Array, settings: Settings, backend: Backend
) -> Outcome:
    """Solve a range of the job's problems on one back end."""
    width = getattr(X, "shape", (0,))[-1]
    columns = used_columns(X) if job.kernel.name in FORMULAS else None
    X = X if columns is None else narrowed(X, columns, taxicab=False)
    points = points_for(X, job.rows, job.kernel, job.path[0].balanced)
    centre = points.centre
    if columns is not None and points.centre is not None:
        centre = np.zeros(width)
        centre[columns] = points.centre[:-1]
    if job.gammas is not None:
        scales = (np.unique(job.gammas) / job.kernel.gamma) ** (1 if job.kernel.taxicab else 0.5)
        points = Points(
            X, np.tile(job.rows, len(scales)), points.centre, scales.repeat(len(job.rows))
        )
    history = History(settings.observer)
    # Each problem's probability folds are solved together.
    copies = FOLDS if job.classes is not None and job.classes.folds is not None else 1
    screens = len(job.path) == copies == 1 and not job.keep_decisions
    screens &= settings.checkpoint is None  # rough outputs are nothing to resume from
    settings = replace(
        settings, observer=history.add, scores_held_out=job.keep_decisions, screens=screens
    )
    with Solver(backend, points, job.kernel, settings) as solver:
        sizes = np.diff(job.offsets[span[0] : span[1] + 1]) * copies
        batches = [
            (span[0] + first, span[0] + stop)
            for first, stop in runs(sizes, solver.batch_limit(sizes.sum()))
        ]
        for model in job.path:
            model.check(job.problems(*batch)[0] for batch in batches)
        solution = _joined([_follow_path(job, *batch, solver, history) for batch in batches])
        return Outcome(
            solution, centre, solver.float32_limit, backend.name, solver.counts, history.states
        )


def _follow_path(job: Job, first: int, last: int, solver: Solver, history: History) -> Solution:
    """Some problems' solutions for every model on the path, each starting from the one before."""
    (problems, folds), start, tables = job.problems(first, last), job.start, None
    if start.beta is not None:
        start = Start(start.beta[job.positions(slice(first, last))], start.C)
    for index, model in enumerate(job.path):
        solution = solve_or_refuse(model, solver, problems, job.tol, start)
        if folds is not None:
            solution = sharpened(model, solver, problems, job.tol, solution)
            with history.aside():
                solution = calibrate(model, solver, problems, job.tol, solution, folds)
        start = Start(solution.beta, model.C, solution.outputs)
        if not job.keep_decisions:
            solution = replace(solution, outputs=np.empty(0))
        if len(job.path) == 1:
            return Solution.of(lambda array: array[None], solution)
        tables = tables or Solution.of(
            lambda x: np.empty((len(job.path), *x.shape), x.dtype), solution
        )
        for table, array in zip(vars(tables).values(), vars(solution).values(), strict=True):
            table[index] = array
    assert tables is not None
    return tables


def _joined(parts: Sequence[Solution]) -> Solution:
    """The solutions of consecutive ranges of problems."""
    return parts[0] if len(parts) == 1 else Solution.of(lambda *x: np.concatenate(x, -1), *parts)
