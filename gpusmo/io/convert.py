"""Estimators from the models of scikit-learn and LIBSVM, and whole models for scikit-learn."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted

from gpusmo.estimators import estimator_class
from gpusmo.estimators.base import BaseSVM
from gpusmo.estimators.parameters import check_parameters
from gpusmo.kernels.problem import Ints
from gpusmo.model.fitted import Model
from gpusmo.model.libsvm import from_libsvm, kind_of
from gpusmo.model.sklearn_private import SHARED_ATTRIBUTES, read_svm


def estimator_of(
    kind: str, arrays: Model, labels: Any, features: int, **parameters: Any
) -> BaseSVM:
    """A fitted estimator of LIBSVM's arrays, with these further parameters."""
    kernel = arrays.kernel
    known = {
        "kernel": kernel.name,
        "gamma": kernel.gamma,
        "coef0": kernel.coef0,
        "degree": kernel.degree,
    }
    if labels is not None:
        known["probability"] = len(arrays.sigmoids) > 0
    estimator = estimator_class(kind)(**known | parameters)
    check_parameters(estimator)
    model = from_libsvm(arrays, labels, features)
    estimator._become(model, (int(model.support.max(initial=-1)) + 1, features))
    estimator.n_features_in_ = features
    if labels is not None:
        estimator.classes_, estimator.class_weight_ = np.sort(labels), np.ones(len(labels))
    return estimator


def from_sklearn(model: Any, **parameters: Any) -> BaseSVM:
    """Convert a fitted estimator of `sklearn.svm` to the equal one of gpusmo.

    Parameters
    ----------
    model : SVC, NuSVC, SVR, NuSVR or OneClassSVM
        scikit-learn's estimator, with any kernel but a callable.
    **parameters
        Further parameters of the result, such as `device="cuda"`.

    Returns
    -------
    estimator
        gpusmo's estimator of the same name, fitted. It has no `fit_report_`.
    """
    kind = kind_of(model, "sklearn")
    check_is_fitted(model)
    if callable(model.kernel):
        raise ValueError(
            "A scikit-learn model with a callable kernel keeps no support vectors to convert. Fit "
            f"gpusmo.{kind} with the same callable."
        )
    theirs = {k: v for k, v in model.get_params().items() if k not in ("cache_size", "probability")}
    labels, features = getattr(model, "classes_", None), model.n_features_in_
    estimator = estimator_of(kind, read_svm(model), labels, features, **theirs | parameters)
    for name in SHARED_ATTRIBUTES & vars(model).keys():
        setattr(estimator, name, copy.copy(getattr(model, name)))
    return estimator


def to_sklearn(model: Any) -> Any:
    """Convert a fitted model to an equal one of scikit-learn's, which needs no gpusmo.

    Parameters
    ----------
    model : estimator
        Any of gpusmo's, or a `Pipeline` or a search such as `GridSearchCV` that ends in one. It is
        left as it is.

    Returns
    -------
    estimator
        What the estimator's own `to_sklearn` gives. A pipeline gives a pipeline, with copies of its
        other steps, and a search gives its best estimator.

    Raises
    ------
    ValueError
        If the model does not end in an estimator of gpusmo's, or scikit-learn lacks its kernel.
    """
    if hasattr(model, "to_sklearn"):
        return model.to_sklearn()
    if hasattr(model, "best_estimator_"):
        return to_sklearn(model.best_estimator_)
    if hasattr(model, "steps"):
        last = model.steps[-1][1]
        return copy.deepcopy(model, {id(last): to_sklearn(last)})
    raise ValueError(
        f"to_sklearn needs an estimator of gpusmo's, or a fitted pipeline or search that ends in "
        f"one, not {type(model).__module__}.{type(model).__name__}."
    )


def widen(estimator: BaseSVM, X: Any) -> Any:
    """X with one column in place of those past the model's, and the model widened to take it.

    As in LIBSVM, every support vector is zero there, so only their norm reaches the kernel.
    """
    width, fitted, X = estimator.n_features_in_, estimator._fitted, sp.csr_array(X)
    norms = sp.linalg.norm(X[:, width:], 1 if fitted.kernel.taxicab else 2, axis=1)
    vectors = sp.csr_array(fitted.vectors)
    vectors.resize(vectors.shape[0], width + 1)
    vectors = vectors if sp.issparse(fitted.vectors) else vectors.toarray()
    centre = None if fitted.centre is None else np.append(fitted.centre, 0.0)
    estimator._model = replace(fitted, vectors=vectors, centre=centre)
    estimator.n_features_in_ += 1
    return sp.hstack([X[:, :width], sp.csr_array(norms[:, None])], format="csr")


def renumber(estimator: BaseSVM, serials: Ints, width: int) -> None:
    """Make a precomputed model read training row i's kernel value in column serials[i] of more."""
    estimator._model = replace(estimator._fitted, support=serials[estimator.support_])
    estimator.n_features_in_ = width
