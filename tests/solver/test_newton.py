"""Newton steps that change many variables at once, and a ν that leaves no margin."""

import re

import numpy as np
import pytest
import sklearn.svm
from sklearn.exceptions import ConvergenceWarning

import gpusmo
from gpusmo.kernels.problem import CHANGE, ERROR, FIELDS, GROUP, LEAST, MOST, MOVE
from gpusmo.solver import Solver, descent, newton
from gpusmo.solver.statistics import Statistics
from tests.campaign import checker
from tests.solver.spying import spy

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def noisy(count, width=4):
    """Some rows are copies, with targets of their own, so that the Gram matrix is singular."""
    random = np.random.default_rng(0)
    X = random.normal(size=(count, width))
    X[-30:] = X[:30]
    return X, X[:, 0] + 2 * random.normal(size=count)


def working_set(K, y, groups, C=100.0):
    """C-SVC from a point inside the box. A few variables cannot move."""
    table, signs = np.zeros((FIELDS, len(y))), np.where(y, 1.0, -1.0)
    beta = signs * C * 100 / np.where(y, y.sum(), (~y).sum())
    table[LEAST], table[MOST] = np.minimum(signs, 0) * C - beta, np.maximum(signs, 0) * C - beta
    table[ERROR], table[GROUP] = K @ beta - signs, y * (groups - 1)
    table[LEAST, ::50] = table[MOST, ::50] = 0
    return table


def judged(K, start, table):
    """The gap, once it is checked that the moves are feasible and lower the objective."""
    moves, gaps = table[MOVE], []
    assert (start[LEAST] <= moves).all() and (moves <= start[MOST]).all()
    assert moves @ (start[ERROR] + K @ moves / 2) < 0
    np.testing.assert_allclose(table[CHANGE], K @ moves, atol=1e-8)
    for group in np.unique(start[GROUP]):
        own, errors = start[GROUP] == group, start[ERROR] + K @ moves
        assert abs(moves[own].sum()) < 1e-8
        falling, rising = own & (moves > start[LEAST]), own & (moves < start[MOST])
        gaps.append(errors[falling].max() - errors[rising].min())
    return max(gaps)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_few_bulk_steps_solve_a_set_of_hundreds_of_free_variables(groups, monkeypatch):
    single, (X, z) = spy(monkeypatch, newton, "active_set_steps"), noisy(600)
    K = checker.kernel_values(X, X, "rbf", 1.0)
    table = (start := working_set(K, z > 0, groups)).copy()
    steps = newton.newton_steps(K, table, 1e-3, 10_000, True)
    bound = (table[MOVE] == start[LEAST]) | (table[MOVE] == start[MOST])
    assert not single and bound.sum() > 3 * steps
    assert judged(K, start, table) <= 1e-3


def test_a_search_takes_no_newton_step_once_its_time_is_up(monkeypatch):
    (X, z), steps = noisy(1500), spy(monkeypatch, newton, "_step")
    monkeypatch.setattr(Statistics, "out_of_time", lambda _: bool(steps))
    search = gpusmo.SVCCV(Cs=[1e5], gammas=[1], cv=3, max_time=1e3, refit=False, device="cpu")
    with pytest.warns(ConvergenceWarning, match="max_time"):
        search.fit(X, z > 0)
    assert len(steps) == 1 and np.isfinite(search.cv_results_["mean_test_score"]).all()


def test_an_indefinite_block_falls_back_to_single_steps(monkeypatch):
    bulk, single = (spy(monkeypatch, newton, name) for name in ("_bulk_steps", "active_set_steps"))
    X, z = noisy(400)
    K = checker.kernel_values(X, X, "sigmoid", 1.0, 1.0)
    table = (start := working_set(K, z > 0, 1)).copy()
    newton.newton_steps(K, table, 1e-3, 10_000, True)
    assert bulk and single and judged(K, start, table) <= 1e-3


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SVC", {"C": 1e4}),
        ("SVR", {"C": 1e3}),
        pytest.param("NuSVR", {"C": 1e3}, marks=pytest.mark.slow),
        pytest.param("NuSVC", {"nu": 0.45}, marks=pytest.mark.slow),
    ],
)
def test_a_large_c_on_noise_is_finished_in_bulk(name, options, monkeypatch):
    bulk, (X, z) = spy(monkeypatch, newton, "_bulk_steps"), noisy(1200 if "SVR" in name else 1600)
    y = z if "SVR" in name else z > 0
    model = getattr(gpusmo, name)(gamma=0.5, **options).fit(X, y)
    assert any(np.count_nonzero(call.arguments[1][MOVE]) > newton.FEW_FREE for call in bulk)
    assert not checker.faults(model, X, y)


def test_a_nu_without_margin_is_given_up_early_and_the_advised_one_works(monkeypatch):
    """A margin of zero could be chased down to float64's last digit, by Newton steps."""
    solves, steps = spy(monkeypatch, Solver, "solve"), spy(monkeypatch, descent, "newton_steps")
    X, z = noisy(6000)
    with pytest.warns(ConvergenceWarning, match=r"nu=0\.5 leaves no margin") as caught:
        model = gpusmo.NuSVC().fit(X, z > 0)
    assert not model.fit_report_.converged and not model.decision_function(X[:50]).any()
    assert not steps and min(call.arguments[1].tol.min() for call in solves) > 1e-5

    nu = float(re.search(r"nu=([\d.]+) leaves one", str(caught[0].message))[1])
    model.set_params(nu=nu).fit(X, z > 0)
    assert model.fit_report_.converged and not checker.faults(model, X, z > 0)
    # The best rule there is gets 0.648 of the rows right.
    assert model.score(X, z > 0) > 0.63


def test_a_narrow_margin_that_is_real_is_kept():
    X, z = noisy(1200)
    model = gpusmo.NuSVC(nu=0.6).fit(X, z > 0)
    expected = sklearn.svm.NuSVC(nu=0.6, tol=1e-7).fit(X, z > 0)
    assert np.abs(expected.dual_coef_).max() > 30, "the C that this ν stands for"
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=0.02)


def test_classes_of_the_same_rows_have_no_usable_nu():
    X = np.tile(noisy(600)[0], (2, 1))
    with pytest.warns(ConvergenceWarning, match="No nu does"):
        model = gpusmo.NuSVC().fit(X, np.arange(1200) < 600)
    assert not model.decision_function(X).any()


@pytest.mark.parametrize("C", [1e-3, 1.0])
def test_a_kernel_of_low_rank_moves_many_variables_a_round(C):
    random = np.random.default_rng(0)
    X = random.normal(size=(30_000, 6)) * [300, 30, 1, 1, 0.1, 0.1]
    y = X[:, 0] / 300 + X[:, 1] / 30 + X[:, 2] + random.normal(size=len(X)) > 1
    model = gpusmo.SVC(kernel="linear", C=C).fit(X, y)
    assert model.fit_report_.converged
    assert model.fit_report_.rounds < len(model.support_) / 25
