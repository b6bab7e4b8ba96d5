"""Cross-validate a grid of parameters, solving as many of its fits at once as memory allows.

The folds that share a kernel are the variants of one job, and the cells of the grid that share it
are that job's path. Scores come from the held-out rows' decision values.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from sklearn.base import clone, is_outlier_detector
from sklearn.utils import gen_batches

from gpusmo.data.devices import backend_for
from gpusmo.data.inputs import located
from gpusmo.kernels.arrays import take_rows
from gpusmo.kernels.problem import Floats
from gpusmo.model.report import Convergence
from gpusmo.model.samples import Samples
from gpusmo.solver import memory_budget
from gpusmo.training.scheduling import Engine, run
from gpusmo.validation.folds import Folds, joined
from gpusmo.validation.held_out import Solved
from gpusmo.validation.narrowing import narrowed
from gpusmo.validation.scoring import Scorer, Scores, Tables
from gpusmo.validation.views import Transformation, View, alike

# The share of the memory budget for fits that wait to be scored. More lets more of them share
# kernel values. It leaves less for the solver, and for the copies that scoring makes.
HELD_SHARE = 1 / 8
# The bytes that a fit holds for each position: a coefficient and a decision value.
POSITION_BYTES = 16
# The bytes that a job holds for each row of each fold: its members, targets and weights.
ROW_BYTES = 32


class CrossValidation:
    """The fits of one estimator on folds of one data set.

    A `transformer` is fitted on each fold's training rows, and applied to all its rows. A fit or a
    scorer that fails gets `error_score` and joins `failures`, unless that is "raise".

    The estimator supplies the steps of a fit, which `BaseSVM` describes: `_samples`, `_kernels`,
    `_training`, `_formulation` and `_engine`; then `_predict` and `_decide`, or `_adopt`.
    """

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        transformer: Any = None,
        error_score: Any = "raise",
    ) -> None:
        self.estimator = type(estimator)(**estimator.get_params(deep=False))
        self.engine: Engine = estimator._engine()
        self._error_score, self._train_scores = error_score, False
        self._transformation = None
        if transformer is not None:
            self._transformation = Transformation(transformer, X, y)
            transformer = clone(transformer)
            X = transformer.fit_transform(X, y)
        # These have seen every row. So with a transformer they serve only to choose a grid, to draw
        # the folds, and for a last fit on all the rows.
        self.transformer, self.X = transformer, X
        self.samples = self.estimator._samples(X, y, sample_weight)
        if is_outlier_detector(estimator) and y is not None:  # it is only scored against y
            self.samples = replace(self.samples, targets=y)
        # Whether many fits have the same rows. They then share the transformer, which must not read
        # y, and wide data is narrowed for them.
        self.repeats = False
        self.views: Callable[[Folds], Iterator[tuple[Folds, View]]] | None = None  # a quicker way
        self.budget = memory_budget(backend_for("cpu", None, 0), estimator.cache_size)
        self.held_bytes = HELD_SHARE * self.budget
        self.convergence = Convergence()
        self.failures: list[Exception] = []

    def scores(
        self,
        grid: list[dict[str, Any]],
        folds: Iterable[Folds],
        scorers: dict[str, Scorer],
        train: bool = False,
    ) -> Tables:
        """The scores on the held-out rows, and with `train` on the training rows too."""
        if all(scorer.metric for scorer in scorers.values()):
            grid = [cell | {"probability": False} for cell in grid]
        self._train_scores = train
        held_out: list[Scores] = []
        trained: list[Scores] = []

        def score(solved: Solved) -> None:
            again = solved.on_training_rows() if train else None
            for scorer in scorers.values():
                held_out.extend(scorer.score(solved, self._note))
                trained.extend(scorer.score(again, self._note) if again else ())

        count = self._each(grid, folds, score)
        if not held_out:
            raise self.failures[0]
        missing = np.nan if self._error_score == "raise" else float(self._error_score)
        names = [*(scorers if len(scorers) > 1 else ()), *(r.metric for r in held_out + trained)]

        def tables_of(results: list[Scores]) -> dict[str, Floats]:
            tables = {name: np.full((len(grid), count), missing) for name in dict.fromkeys(names)}
            for result in results:
                tables[result.metric][result.cells, result.folds] = result.values
            return tables

        return Tables(tables_of(held_out), tables_of(trained) if train else {})

    def predictions(self, folds: Iterable[Folds]) -> np.ndarray:
        """(n,) each row's prediction by the one fold that holds it out."""
        predicted = np.empty(self.samples.targets.T.shape)

        def note(solved: Solved) -> None:
            rows, test = solved.view.rows, solved.folds.test
            predicted[test if rows is None else rows[test]] = solved.response("predict")[0]

        self._each([{"probability": False}], folds, note)
        classes = self.samples.classes
        return predicted if classes is None else classes[predicted.astype(int)]

    def _views(self, folds: Folds) -> Iterator[tuple[Folds, View]]:
        """The folds in groups that see the same data."""
        if self._transformation is None:
            yield folds, self._plain_view
            return
        for group in alike(folds):
            try:
                own, view = self._transformation.view(
                    group, self.samples, self.estimator, self._train_scores
                )
            except Exception as error:
                self._note(error)
            else:
                yield own, self._narrowed(view)

    @cached_property
    def _plain_view(self) -> View:
        given = self.X if hasattr(self.X, "columns") else self.samples.X  # a frame keeps its names
        return self._narrowed(View(self.samples, self.samples.X, partial(take_rows, given)))

    def _narrowed(self, view: View) -> View:
        if not self.repeats:
            return view
        return replace(view, X=narrowed(view.X, self.estimator.kernel, self.engine, self.budget))

    def _each(
        self, grid: list[dict[str, Any]], folds: Iterable[Folds], visit: Callable[[Solved], None]
    ) -> int:
        """Solve every cell on every fold, show `visit` each job, and count the folds."""
        self._grid, count = grid, 0
        most = self.held_bytes / _fold_bytes(self.samples, [[0]], shuffled=False)
        for batch in joined(folds, 1 if self._transformation and not self.repeats else most):
            for part, view in (self.views or self._views)(batch):
                with located(view.samples.X):
                    for solved in self._solve(_paths(grid), part, view):
                        self.convergence.add(solved.outcome)
                        visit(solved)
                        del solved  # or its outcome would be held while the next part is solved
            count += len(batch)
        return count

    def _solve(self, paths: list[list[int]], folds: Folds, view: View) -> Iterator[Solved]:
        """Solve these together, or in parts if they are too large or if one of them fails.

        The values of γ are parted first, since they share nothing; then folds; then a path.
        """
        samples = view.samples
        shuffled = samples.shuffled or bool((folds.targets != folds.targets[0]).any())
        held = len(folds) * _fold_bytes(samples, paths, shuffled)
        parts = held / self.held_bytes
        single = len(paths) == len(paths[0]) == len(folds) == 1
        if parts <= 1 or single:
            try:
                yield from self._run(paths, folds, replace(samples, shuffled=shuffled), view, held)
                return
            except ValueError as error:
                if single or self._error_score == "raise":
                    self._note(error)
                    return
                parts = math.inf
        count = next(len(axis) for axis in (paths, folds, paths[0]) if len(axis) > 1)
        for part in gen_batches(count, max(1, int(count / parts))):
            if len(paths) > 1:
                yield from self._solve(paths[part], folds, view)
            elif len(folds) > 1:
                yield from self._solve(paths, folds.take(part), view)
            else:
                yield from self._solve([paths[0][part]], folds, view)

    def _run(
        self, paths: list[list[int]], folds: Folds, samples: Samples, view: View, held: float
    ) -> list[Solved]:
        """A job for each path and each group of folds that share a kernel, all in one call."""
        jobs = [solved for cells in paths for solved in self._plan(cells, folds, samples, view)]
        engine, size = self.engine, self.engine.settings.cache_size
        if size:
            left = size - min(held, self.held_bytes) // 2**20
            engine = replace(engine, settings=replace(engine.settings, cache_size=left))
        posed = [view.job_for(solved.training.job, solved.folds) for solved in jobs]
        for solved, outcome in zip(jobs, run(posed, view.X, engine), strict=True):
            solved.outcome = outcome
        return jobs

    def _plan(
        self, cells: list[int], folds: Folds, samples: Samples, view: View
    ) -> Iterator[Solved]:
        """The jobs of one path, before they have an outcome."""
        estimators = [copy.copy(self.estimator) for _ in cells]
        for estimator, cell in zip(estimators, cells, strict=True):
            vars(estimator).update(self._grid[cell])
        path = [estimator._formulation() for estimator in estimators]
        groups = estimator._kernels(replace(samples, targets=folds.targets), folds.members)
        for kernel, group in groups:
            own = folds.take(group) if len(groups) > 1 else folds
            targets = own.targets if samples.shuffled else own.targets[0]
            data = trained = replace(samples, X=view.X, targets=targets)
            if view.transformer is not None:  # the rows to score are no part of its job
                trained = replace(data, weights=data.weights * own.members[0])
            training = estimator._training(trained, own.members, kernel)
            # Where each problem covers every row, the solver has the held-out values too.
            whole = training.job.spans[0].sum() == len(samples.weights)
            training = replace(training, job=replace(training.job, path=path, keep_decisions=whole))
            yield Solved(cells, estimators, own, data, view, training, self.budget)

    def _note(self, error: Exception) -> None:
        """A traceback holds its fit's arrays, so only the first, which may be raised, is kept."""
        if self._error_score == "raise":
            raise error
        self.failures.append(error.with_traceback(None) if self.failures else error)


def _paths(grid: list[dict[str, Any]]) -> list[list[int]]:
    """The cells of each γ, from the quickest to solve to the slowest."""
    paths = defaultdict(list)
    effort = [(cell.get("C", 0), -cell.get("epsilon", 0), -cell.get("nu", 0)) for cell in grid]
    for number in sorted(range(len(grid)), key=effort.__getitem__):
        paths[grid[number].get("gamma")].append(number)
    return list(paths.values())


def _fold_bytes(samples: Samples, paths: list[list[int]], shuffled: bool) -> int:
    """The most that one fold's fits hold until they are scored."""
    classes = 2 if samples.classes is None else len(samples.classes)
    positions_a_row = (
        math.comb(classes, 2) if shuffled else classes - 1 + (samples.targets.ndim > 1)
    )
    a_row = sum(ROW_BYTES + POSITION_BYTES * positions_a_row * len(path) for path in paths)
    return len(samples.weights) * a_row
