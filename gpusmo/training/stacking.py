"""Jobs that differ in γ, as one. That fills a GPU, and spares small jobs their fixed costs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpusmo.kernels.problem import Ints, ranges
from gpusmo.solver import Solution
from gpusmo.training.jobs import Job, Outcome

# The most by which a stack's values of γ, or a polynomial's powers of them, differ. Its problems
# share one precision and one bound on |K|.
_WIDEST_RATIO = 1e6


def stacks(jobs: dict[int, Job], most_rows: float, most_positions: int) -> Iterator[list[int]]:
    """The jobs' numbers in groups that can be stacked, within these limits unless alone."""
    group: list[int] = []
    positions = 0
    for number, job in jobs.items():
        positions += job.offsets[-1]
        small = (len(group) + 1) * len(job.rows) <= most_rows and positions <= most_positions
        if group and not (small and _alike(job, jobs[group[0]])):
            yield group
            group, positions = [], job.offsets[-1]
        group.append(number)
    yield group


def stacked(jobs: Sequence[Job]) -> Job:
    """One job with the variants of them all."""
    if len(jobs) == 1:
        return jobs[0]
    classes = jobs[0].classes
    if classes is not None:
        parts = [job.classes for job in jobs if job.classes]
        folds = None if classes.folds is None else np.concatenate([part.folds for part in parts])
        classes = replace(
            classes, weights=np.concatenate([part.weights for part in parts]), folds=folds
        )
    return replace(
        jobs[0],
        targets=np.concatenate([job.targets for job in jobs]),
        weights=np.concatenate([job.weights for job in jobs]),
        classes=classes,
        gammas=np.concatenate([np.full(len(job.weights), job.kernel.gamma) for job in jobs]),
    )


def unstacked(outcome: Outcome, whole: Job, jobs: Sequence[Job]) -> Iterator[Outcome]:
    """Each job's part of their stack's outcome."""
    numbers, first = np.arange(len(whole)).reshape(-1, len(whole.weights)), 0
    for job in jobs:
        problems = numbers[:, first : first + len(job.weights)].ravel()
        positions = ranges(whole.offsets[problems], np.diff(job.offsets))
        first = first + len(job.weights)
        index = {0: problems[:0], len(whole): problems, whole.offsets[-1]: positions}
        yield replace(outcome, solution=Solution.of(partial(_taken, index), outcome.solution))


def _taken(index: dict[int, Ints], array: np.ndarray) -> np.ndarray:
    """Part of an array over problems or positions, told apart by their number."""
    return array[..., index[array.shape[-1]]]


def _alike(one: Job, other: Job) -> bool:
    gammas = sorted((one.kernel.gamma, other.kernel.gamma))
    power = max(one.kernel.degree, 1) if one.kernel.name == "poly" else 1
    return (
        0 < gammas[1] <= _WIDEST_RATIO ** (1 / power) * gammas[0]
        and all(np.inf > model.C for model in one.path)  # which the bound on |K| stands in for
        and one.path == other.path
        and one.keep_decisions == other.keep_decisions
        and np.array_equal(one.rows, other.rows)
        and all(map(np.array_equal, one.layout, other.layout))
        and np.array_equal(getattr(one.classes, "pairs", 0), getattr(other.classes, "pairs", 0))
    )
