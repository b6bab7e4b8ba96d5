"""Fits that stop early, go on from an earlier one, or have no solution."""

import numpy as np
import pytest
import sklearn.svm
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import gpusmo
from gpusmo import SVC, SVR, NuSVR
from tests.estimators.support import (
    MODELS,
    X3,
    X,
    gram,
    target_for,
    true_gap,
    values,
    weights,
    y,
    y3,
    z,
)


@pytest.mark.parametrize("name", MODELS)
def test_max_iter_warns_and_leaves_a_usable_model(name, device):
    model = getattr(gpusmo, name)(max_iter=3, device=device)
    with pytest.warns(ConvergenceWarning, match=r"max_iter=3.*KKT gap") as caught:
        model.fit(X, target_for(name))
    assert f"{model.fit_report_.kkt_gap:.3g}" in str(caught[0].message)
    assert (model.fit_status_, model.fit_report_.converged, np.sum(model.n_iter_)) == (1, False, 3)
    assert np.isfinite(values(model, X)).all()


def test_max_iter_covers_the_further_solves_of_a_narrow_margin(device):
    random = np.random.default_rng(0)
    rows = random.normal(size=(300, 4))
    classes = rows[:, 0] + random.normal(size=300) > 0
    model = gpusmo.NuSVC(nu=0.3, device=device)
    limit = int(0.9 * model.fit(rows, classes).n_iter_[0])
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert model.set_params(max_iter=limit).fit(rows, classes).n_iter_[0] == limit


def test_the_warning_gives_the_true_gap_and_points_at_the_caller():
    with pytest.warns(ConvergenceWarning) as caught:
        model = SVC(gamma=0.5, max_iter=10).fit(X, y)
    assert f"{true_gap(model, gram(X, X, 'rbf', 0.5), y, np.ones(60)):.3g}" in str(
        caught[0].message
    )
    assert caught[0].filename == __file__


def test_a_tol_beyond_float64_stops_with_a_warning():
    with pytest.warns(ConvergenceWarning, match="limit of float64.*gap"):
        assert SVC(tol=1e-20).fit(X, y).fit_report_.kkt_gap < 1e-12


@pytest.mark.parametrize("limit", [{"max_time": 1e-9}, {"max_iter": 20}])
def test_a_fit_that_stopped_early_can_go_on(limit):
    model = SVC(C=10, gamma=0.5, warm_start=True, working_set_size=2, **limit)
    with pytest.warns(ConvergenceWarning, match=next(iter(limit))):
        model.fit(X, y)
    assert model.predict(X).shape == (60,)
    model.set_params(max_time=None, max_iter=-1).fit(X, y)
    assert true_gap(model, gram(X, X, "rbf", 0.5), y, np.ones(60)) <= 1.1e-3


@pytest.mark.parametrize(("kind", "target"), [(SVC, y), (SVC, y3), (SVR, z)])
def test_a_warm_start_saves_steps(kind, target, device):
    model = kind(C=5, warm_start=True, device=device).fit(X[:36], target[:36])
    cold = model.fit_report_.steps
    assert model.fit(X[:36], target[:36]).fit_report_.steps == 0
    assert model.set_params(C=5.2).fit(X[:36], target[:36]).fit_report_.steps < 0.8 * cold


@pytest.mark.parametrize("name", ["SVC", "SVR"])
@pytest.mark.parametrize(
    "change",
    [
        {"C": 0.1},
        {"C": 50},
        {"C": np.inf, "gamma": 2},
        {"tol": 1e-8},
        {"kernel": "linear"},
        {"X": X3},
        {"X": X[:, :2]},
        {"X": X[:40], "y": y[:40]},
        {"y": ~y},
        {"y": y3},
        {"sample_weight": weights * (np.arange(60) > 20)},
    ],
)
def test_a_warm_start_is_right_whatever_changed(name, change):
    data = {"X": X, "y": y, "sample_weight": None}
    model = getattr(gpusmo, name)(C=2, gamma=0.5, tol=1e-6, warm_start=True).fit(**data)
    data |= {key: value for key, value in change.items() if key in data}
    parameters = {key: value for key, value in change.items() if key not in data}
    model.set_params(**parameters).fit(**data)
    cold = getattr(sklearn.svm, name)(**({"C": 2, "gamma": 0.5} | parameters | {"tol": 1e-8}))
    assert_allclose(values(model, data["X"]), values(cold.fit(**data), data["X"]), atol=1e-3)


def test_an_infinite_c_gives_the_hard_margin(device):
    model = SVC(C=np.inf, kernel="linear", device=device)
    model.fit([[0, 0], [-1, 3], [2, 0], [5, 1]], [0, 0, 1, 1])
    assert_allclose(np.append(model.coef_, model.intercept_), [1, 0, -1], atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "target", "cause"),
    [(SVC, y, "cannot be separated"), (SVR, z, "within epsilon"), (NuSVR, z, "multiple of C")],
)
def test_an_infinite_c_without_a_solution_is_refused(kind, target, cause):
    with pytest.raises(ValueError, match=f"{cause}.*finite C"):
        kind(C=np.inf, kernel="linear").fit(X, target)
