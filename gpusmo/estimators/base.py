"""What all the estimators share: the course of a fit, the fitted attributes and prediction."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from gpusmo.data import inputs
from gpusmo.data.cluster import on_cluster
from gpusmo.data.gamma import scale_gammas
from gpusmo.data.inputs import Targets, is_dask
from gpusmo.estimators.lazy import map_rows
from gpusmo.estimators.parameters import (
    ModelParameters,
    SolverParameters,
    check_parameters,
    device_names,
)
from gpusmo.kernels.arrays import RemoteRows, is_sparse, row_count
from gpusmo.kernels.problem import FORMULAS, GAMMA_KERNELS, Array, Floats, Ints, Kernel
from gpusmo.model.fitted import Model, extract, to_positions, with_idle_classes
from gpusmo.model.libsvm import kind_of, to_libsvm
from gpusmo.model.report import Convergence, fit_report
from gpusmo.model.samples import Samples, Training
from gpusmo.model.sklearn_private import SHARED_ATTRIBUTES, write_svm
from gpusmo.solver import Settings
from gpusmo.solver.formulations import Formulation, Start
from gpusmo.training.checkpoints import check_checkpoint, resumed
from gpusmo.training.jobs import Cell, Job, Outcome
from gpusmo.training.scheduling import Engine, run


class KernelMachine(SolverParameters, BaseEstimator):
    """What models and searches have in common."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A fitted model that is loaded is quiet, however it was trained."""
        super().__setstate__(state)
        if self.verbose and self.__sklearn_is_fitted__():
            self.verbose = False

    @contextmanager
    def _refitting(self) -> Iterator[None]:
        """Check the parameters and forget the last fit. If this one fails, bring that back."""
        check_parameters(self)
        before = dict(vars(self))
        try:
            for name in before:
                if name.endswith("_") and not name.startswith("_"):
                    delattr(self, name)
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _engine(self) -> Engine:
        settings = Settings(
            cache_size=self.cache_size,
            shrinking=self.shrinking,
            selection=self.selection,
            working_set_size=self.working_set_size,
            max_iter=self.max_iter,
            max_time=self.max_time,
        )
        title = type(self).__name__ if self.verbose else None
        return Engine(settings, device_names(self.device), getattr(self, "n_jobs", 1), title)


class BaseSVM(ModelParameters, KernelMachine):
    """One model over one kernel. A subclass gives its formulation, and reads its targets.

    The steps of `fit` take several training sets at once, for cross-validation. Their `members` is
    (V, n): how often each of V training sets has each row.
    """

    # Whether a model may have several decision functions, so that `n_iter_` is an array.
    _many_functions: ClassVar[bool] = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the rows of X.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The training rows, on the host or a GPU. A Dask array stays on the current client's
            workers, which share the fit. For a precomputed kernel, the square matrix of their
            kernel values. For a callable kernel, it may be a list of any objects.
        y : array-like of shape (n_samples,)
            The labels or values. `OneVsRestSVC` and `MultiOutputSVR` take a column for each target.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on each row's C, so whole weights act as repeated rows. A row whose weight is
            zero or negative is left out.

        Returns
        -------
        self
            The fitted estimator. A fit that fails or is interrupted leaves it as it was.
        """
        began = time.perf_counter()
        with self._refitting():
            if self.checkpoint is not None:
                check_checkpoint(self.checkpoint)
            if is_dask(X) and self.kernel in tuple(FORMULAS):
                X = on_cluster(self, X) or X
            samples = self._samples(X, y, sample_weight)
            everyone = np.ones((1, len(samples.weights)))
            kernel = self._kernel(self._gammas(samples.X, everyone)[0])
            training = self._warmed(self._training(samples, everyone, kernel), samples)
            with inputs.located(samples.X), self._solved(training.job, samples.X) as outcome:
                self._adopt(samples, training, outcome, Cell(0, slice(0, len(training.job))))
            self.fit_report_.seconds = time.perf_counter() - began
            convergence = Convergence()
            convergence.add(outcome)
            convergence.warn(self)
        return self

    def _solved(self, job: Job, X: Array) -> AbstractContextManager[Outcome]:
        if self.checkpoint is None:
            return nullcontext(run([job], X, self._engine())[0])
        return resumed(job, X, self._engine(), self.checkpoint, self.checkpoint_every)

    def _formulation(self) -> Formulation:
        raise NotImplementedError

    def _targets(self, y: Any, rows: int) -> Targets:
        return Targets(inputs.check_values(y, rows))

    def _rows(self, X: Any) -> Array:
        """Check X, and note its width and column names."""
        if isinstance(X, RemoteRows):
            return X
        if self.kernel == "precomputed" and is_sparse(X):
            raise TypeError("Sparse precomputed kernels are not supported: pass X.toarray().")
        check = inputs.check_objects if callable(self.kernel) else inputs.check_features
        X = check(self, X, reset=True)
        inputs.check_rows(X)
        with inputs.located(X):
            return X if callable(self.kernel) else inputs.as_floats(X)

    def _samples(self, X: Any, y: Any, sample_weight: Any) -> Samples:
        X = self._rows(X)
        rows = row_count(X)
        targets, classes = self._targets(y, rows)
        weights = inputs.check_weights(sample_weight, rows)
        if self.kernel == "precomputed" and X.shape[1] != rows:
            raise ValueError(
                f"Precomputed matrix must be a square matrix, but X has shape {X.shape}. Pass the "
                "kernel values between all the training rows."
            )
        return Samples(X, targets, weights, classes)

    def _gammas(self, X: Array, members: np.ndarray) -> Floats:
        """(V,) γ for each training set."""
        if self.kernel not in GAMMA_KERNELS:
            return np.ones(len(members))
        if self.gamma == "scale":
            return scale_gammas(X, members)
        return np.full(len(members), 1 / X.shape[1] if self.gamma == "auto" else self.gamma)

    def _kernels(self, samples: Samples, members: np.ndarray) -> list[tuple[Kernel, list[int]]]:
        """The training sets in groups that can be one job, each with its kernel."""
        gammas, flags = self._gammas(samples.X, members), self._class_flags(samples, members)
        groups = defaultdict(list)
        for number, key in enumerate(zip(gammas.tolist(), map(bytes, flags), strict=True)):
            groups[key].append(number)
        return [(self._kernel(gamma), group) for (gamma, _), group in groups.items()]

    def _class_flags(self, samples: Samples, members: np.ndarray) -> np.ndarray:
        """(V, …) what training sets must have in common, beside γ, to be one job."""
        return np.empty((len(members), 0))

    def _kernel(self, gamma: float) -> Kernel:
        if callable(self.kernel):
            return Kernel("callable", function=self.kernel)
        return Kernel(self.kernel, float(gamma), float(self.coef0), int(self.degree))

    def _training(self, samples: Samples, members: np.ndarray, kernel: Kernel) -> Training:
        """The job with a variant for each training set, or for each of several targets."""
        rows = ((samples.weights > 0) | samples.shuffled).nonzero()[0]
        weights = (members * samples.weights)[:, rows]
        inputs.check_some_weight(weights)
        targets, weights = np.broadcast_arrays(samples.targets[..., rows], weights)
        job = Job(kernel, [self._formulation()], self.tol, rows, targets, weights)
        return Training(job, np.array([len(rows)]))

    def _warmed(self, training: Training, samples: Samples) -> Training:
        """With `warm_start`, begin at the last fit's coefficients, if their shape still suits."""
        job, rows = training.job, len(samples.weights)
        last = vars(self).get("_model") if getattr(self, "warm_start", False) else None
        if last is None or len(last.class_sizes) != len(training.class_sizes):
            return training
        if last.support.max(initial=0) >= rows:
            return training
        dual = np.zeros((len(last.dual), rows))
        dual[:, last.support] = last.dual
        beta = to_positions(dual[:, job.rows], training.class_sizes)
        if len(beta) != job.offsets[-1]:
            return training
        return replace(training, job=replace(job, start=Start(beta, self._fitted_C)))

    def _adopt(self, samples: Samples, training: Training, outcome: Outcome, cell: Cell) -> None:
        """Become the model in one cell of the outcome."""
        model = extract(samples.X, training.job, outcome, cell, training.class_sizes)
        shape = tuple(getattr(samples.X, "shape", None) or [len(samples.X)])
        steps = outcome.solution.steps[cell]
        if training.weighted is not None and not training.weighted.all():
            model, steps = with_idle_classes(model, steps, training.weighted)
        self._become(model, shape, steps)
        if training.seen is not None:
            self.classes_ = samples.labels(training.seen)
        if training.class_weights is not None:
            self.class_weight_ = training.class_weights[cell.variant]
        self.fit_report_ = fit_report(outcome, cell)
        self.fit_status_ = int(not self.fit_report_.converged)

    def _become(self, model: Model, shape: tuple[int, ...], steps: Ints | None = None) -> None:
        """Take on a model of training data of this shape."""
        self._model = model
        self._fitted_C = self._formulation().C
        self.shape_fit_ = shape
        self.fit_status_ = 0
        steps = np.zeros(len(model.thresholds), np.int64) if steps is None else steps
        self.n_iter_: Any = steps.copy() if self._many_functions else int(steps.sum())

    def _check_state(self) -> None:
        """Raise unless attributes that came from a file make a model that is safe to run."""
        self._model.check(self.n_features_in_)
        if not self._suits(self._model):
            raise ValueError("The model's decision functions do not match its classes or targets.")

    def _suits(self, model: Model) -> bool:
        """Whether a model has the decision functions that this estimator's attributes call for."""
        return len(model.class_sizes) == 1 and (self._many_functions or len(model.dual) == 1)

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    @property
    def _fitted(self) -> Model:
        if "_model" not in vars(self):
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call fit first."
            )
        if "intercept_" in vars(self):
            self._follow_intercept()
        return self._model

    def _follow_intercept(self) -> None:
        """Move the model to `intercept_`, which the user may have set or changed in place."""
        model, known = self._model, self._model.expansion.intercepts
        if np.array_equal(self.intercept_, known):
            return
        wanted = np.array(self.intercept_, np.float64, ndmin=1)
        if wanted.shape != known.shape or not np.isfinite(wanted).all():
            raise ValueError(
                f"intercept_ must be {len(known)} finite number(s), one for each decision "
                f"function, but was set to {self.intercept_!r}."
            )
        if (wanted != known).any():
            self._model = replace(model, thresholds=model.thresholds - known + wanted)
            self._model.expansion.intercepts = wanted  # to the last bit, or it would move again

    @property
    def gamma_(self) -> float:
        """The γ that the fit used, or 0 if the kernel has none."""
        kernel = self._fitted.kernel
        return kernel.gamma if kernel.name in GAMMA_KERNELS else 0.0

    _gamma = gamma_  # scikit-learn's name, which converters such as skl2onnx read

    @property
    def support_(self) -> np.ndarray:
        """The support vectors' numbers among the training rows."""
        return read_only(self._fitted.support.astype(np.int32))

    @property
    def support_vectors_(self) -> Any:
        """Those rows, on the host. It is empty for a precomputed kernel."""
        return read_only(self._fitted.vectors)

    @property
    def n_support_(self) -> np.ndarray:
        """The number of support vectors in each class, or in all."""
        return read_only(self._fitted.class_sizes.astype(np.int32))

    @property
    def dual_coef_(self) -> Array:
        """The support vectors' coefficients; sparse if they are."""
        return self._in_form(self._fitted.dual)

    @cached_property
    def intercept_(self) -> Floats:
        """The constant of each decision function. Predictions follow a change to it."""
        return self._fitted.expansion.intercepts.copy()

    @property
    def coef_(self) -> Array:
        """The linear kernel's weights, a row for each decision function."""
        if self._fitted.kernel.name != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        return self._in_form(self._fitted.expansion.normals)

    def _in_form(self, values: Array) -> Array:
        vectors = self._fitted.vectors
        if is_sparse(vectors):
            values = type(vectors)(values).sorted_indices()
        return read_only(values)

    def to_sklearn(self) -> Any:
        """Convert to the equal fitted estimator of `sklearn.svm`, which needs no gpusmo.

        Where large offsets would cost scikit-learn its digits, a linear model gets each decision
        function's weights as its only support vector.

        Returns
        -------
        SVC, NuSVC, SVR, NuSVR or OneClassSVM
            scikit-learn's estimator of the same name.

        Raises
        ------
        ValueError
            If scikit-learn lacks the kernel.
        """
        from gpusmo.model.originals import ORIGINALS  # sklearn.svm is slow to import

        if len(getattr(self, "classes_", ())) == 1:
            raise ValueError("scikit-learn has no classifier of one class. Keep it in gpusmo.")
        twin = ORIGINALS[kind_of(self, "gpusmo")]()
        arrays = to_libsvm(self._fitted, self.tol)
        write_svm(twin, arrays, probability=hasattr(self, "predict_proba"))
        shared = (twin.get_params().keys() & vars(self).keys()) - {"probability"}
        twin.set_params(**{name: getattr(self, name) for name in shared})
        twin.set_params(cache_size=self.cache_size or 200, kernel=arrays.kernel.name)
        twin.set_params(coef0=arrays.kernel.coef0, degree=arrays.kernel.degree)
        for name in SHARED_ATTRIBUTES & vars(self).keys():
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def predict(self, X: Any) -> Array:
        """Predict each row of X.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows. For a precomputed kernel, their kernel values against the training rows. Rows
            on a GPU give a CuPy array, and a Dask array gives a Dask array.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            A classifier's labels, a regressor's values, or for `OneClassSVM` 1 for an inlier and -1
            for an outlier.
        """
        return self._evaluate(X, self._predict)

    def _decide(self, values: Array, classes: Any) -> Array:
        """`decision_function` of (functions, m) decision values. `_predict` is the like."""
        return values[0]

    def _predict(self, values: Array, classes: Any) -> Array:
        return self._decide(values, classes)

    def _evaluate(self, X: Any, response: Callable[..., Array]) -> Array:
        """Check X, and return what one of this estimator's methods makes of its decision values."""
        model = self._fitted
        if is_dask(X):
            frozen = copy.copy(self)
            response = getattr(frozen, response.__name__)
            return map_rows(partial(frozen._evaluate, response=response), X)
        if model.kernel.name == "callable":
            X = inputs.check_objects(self, X, reset=False, like=model.vectors)
        else:
            X = inputs.check_features(self, X, reset=False)
            X = X.toarray() if model.kernel.name == "precomputed" and is_sparse(X) else X
        finish = partial(response, classes=vars(self).get("classes_"))
        signs = (
            response.__name__ == "_predict"
            and len(model.thresholds) == 1
            and not isinstance(self, RegressorMixin)
        )
        return model.expansion.evaluate(
            X, finish, device_names(self.device), bool(self.verbose), signs
        )


class BaseRegressor(RegressorMixin, BaseSVM):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of the predictions for X.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The rows to test on.
        y : array-like of shape (n_samples,)
            The true labels or values.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight in the score.

        Returns
        -------
        float
            1 is perfect, and 0 is no better than the mean.
        """
        from sklearn.metrics import r2_score  # slow to import, and a plain fit does without

        y, predictions, weights = map(inputs.on_host, (y, self.predict(X), sample_weight))
        return r2_score(y, predictions, sample_weight=weights)


def read_only(values: Any) -> Any:
    """A view of an array or CSR matrix that refuses changes, which predictions would not follow."""
    if is_sparse(values):
        values = copy.copy(values)
        for name in ("data", "indices", "indptr"):
            setattr(values, name, read_only(getattr(values, name)))
    elif isinstance(values, np.ndarray):
        values = values.view()
        values.flags.writeable = False
    return values
