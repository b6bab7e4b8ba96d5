"""Whole fits on the CUDA back end, against LIBSVM, the CPU and a float64 KKT check."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

import gpusmo
from gpusmo.data.devices import backend_for
from gpusmo.data.gamma import scale_gammas
from gpusmo.solver import Settings, Solver, Stop
from tests.estimators.support import MODELS, X, gram, true_gap, values, y
from tests.kernels.support import (
    FORMULAS,
    ROUTES,
    as_if_large,
    case_of,
    force_route,
    free_restarts,
    one_vs_one,
    rows_of,
    to_device,
    true_gaps,
)

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.fixture
def in_float32(monkeypatch):
    """Small data gets float64 by default."""
    monkeypatch.setattr("gpusmo.solver.precision._SMALL", 0)


def solve(case, batch, **settings):
    backend = backend_for("cuda", None, 0)
    with Solver(backend, case.points, case.kernel, Settings(**settings)) as solver:
        solution = solver.solve(batch)
    assert (solution.stop == Stop.CONVERGED).all()
    assert true_gaps(case.matrix, batch, solution.beta[None]).max() <= 1.1e-3
    return solution, solver


def libsvm_objectives(matrix, batch):
    found = []
    for first, stop in zip(batch.offsets[:-1], batch.offsets[1:], strict=True):
        K, sign = matrix[np.ix_(*[batch.rows[first:stop]] * 2)], -batch.linear[0, first:stop]
        model = sklearn.svm.SVC(C=2, kernel="precomputed", tol=1e-6).fit(K, sign)
        beta, K = model.dual_coef_[0], K[np.ix_(model.support_, model.support_)]
        found.append(beta @ K @ beta / 2 - np.abs(beta).sum())
    return found


@pytest.mark.parametrize("sizes", [(58, 43), (30, 45, 26)])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("shape", "name"),
    [("narrow", "rbf"), ("wide", "rbf"), ("sparse", "rbf"), ("narrow", "callable")],
)
def test_every_route_reaches_the_optimum(shape, name, route, sizes, monkeypatch, in_float32):
    force_route(monkeypatch, route, cache_bytes=25_000)
    case, batch = case_of(shape, name, 101), one_vs_one(sizes)
    solution, solver = solve(case, batch, working_set_size=24)
    np.testing.assert_allclose(solution.objective, libsvm_objectives(case.matrix, batch), rtol=1e-5)
    assert (solver.float32_limit > 0) == (name != "callable") and solver.counts.rounds > 3


@pytest.mark.parametrize("name", [*FORMULAS, "precomputed"])
def test_every_kernel_reaches_its_gap(name, monkeypatch, in_float32):
    as_if_large(monkeypatch)
    solve(case_of("wide", name), one_vs_one([41, 34]), working_set_size=40)


@pytest.mark.parametrize("selection", ["second_order", "max_violation"])
@pytest.mark.parametrize("size", [2, 33, 5000])
def test_every_selection_rule_and_set_size_reaches_the_optimum(size, selection):
    case, batch = case_of("narrow", count=45), one_vs_one([21, 24])
    solution, _ = solve(case, batch, working_set_size=size, selection=selection)
    np.testing.assert_allclose(solution.objective, libsvm_objectives(case.matrix, batch), rtol=1e-5)


@pytest.mark.parametrize(("shape", "route"), [("narrow", "direct"), ("sparse", "cached")])
def test_shrinking_reaches_the_optimum(shape, route, monkeypatch, in_float32):
    as_if_large(monkeypatch)
    force_route(monkeypatch, route)
    free_restarts(monkeypatch)
    monkeypatch.setattr("gpusmo.solver.rounds._LEAST_SHRUNK", 100)
    case = case_of(shape, count=300)
    order = case.rows.sum(axis=1).argsort()  # nearly separable, so few rows stay active
    case.points, case.matrix = case.points.take(order), case.matrix[np.ix_(order, order)]
    _, solver = solve(case, one_vs_one([30, 270], C=20), working_set_size=16)
    assert "shrink" in solver.counts.phases


def test_a_warm_start_is_shrunk_at_once(monkeypatch, in_float32):
    monkeypatch.setattr("gpusmo.solver.rounds._LEAST_SHRUNK", 100)
    free_restarts(monkeypatch)
    rows = rows_of("narrow", 400)
    labels = rows[:, 0] > 0.3
    options = {"C": 20, "gamma": 1.0, "working_set_size": 24, "warm_start": True}
    model = gpusmo.SVC(device="cuda", **options).fit(rows, labels)
    model.set_params(C=30).fit(rows, labels)
    assert "shrink" in model.fit_report_.counts.phases
    assert true_gap(model, gram(rows, rows, "rbf"), labels, np.ones(400)) <= 1.1e-3


def test_a_small_budget_runs_the_problems_in_sub_batches(monkeypatch):
    as_if_large(monkeypatch)
    case, batch = case_of("wide", count=150), one_vs_one([40, 30, 45, 35])
    solution, _ = solve(case, batch, working_set_size=16, cache_size=0.08)
    np.testing.assert_allclose(solution.objective, libsvm_objectives(case.matrix, batch), rtol=1e-5)


def test_a_default_fit_with_more_rows_than_a_block_has_threads():
    rows = rows_of("narrow", 1100)
    labels = rows[:, 0] + 0.2 * np.sin(np.arange(1100)) > 0.1
    ours = gpusmo.SVC(gamma=1.0, device="cuda").fit(rows, labels)
    assert true_gap(ours, gram(rows, rows, "rbf"), labels, np.ones(1100)) <= 1.1e-3
    theirs = sklearn.svm.SVC(gamma=1.0).fit(rows, labels)
    np.testing.assert_allclose(values(ours, rows), values(theirs, rows), atol=5e-3)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", MODELS)
def test_the_five_models_match_libsvm_in_float32(name, route, monkeypatch, in_float32):
    force_route(monkeypatch, route)
    rows, weights = rows_of("wide", 70), np.linspace(0.5, 2, 70)
    target = rows[:, :9].sum(axis=1) + 0.3 * np.sin(np.arange(70))
    target = target if "SVR" in name else target > 0.4
    ours = getattr(gpusmo, name)(gamma=0.7, tol=1e-4, working_set_size=20, device="cuda")
    ours.fit(rows, target, weights)
    assert true_gap(ours, gram(rows, rows, "rbf", 0.7), target, weights) <= 1.1e-4
    theirs = getattr(sklearn.svm, name)(gamma=0.7, tol=1e-7).fit(rows, target, weights)
    np.testing.assert_allclose(values(ours, rows), values(theirs, rows), atol=3e-3)


@pytest.mark.parametrize("shape", ["wide", "sparse"])
def test_device_data_gives_the_cpus_probabilities_and_stays_put(shape, cuda):
    rows, labels = rows_of(shape, 66), np.arange(66) % 3
    rows[:, 0] += labels
    data = scipy.sparse.csr_array(rows) if shape == "sparse" else rows
    options = {"probability": True, "random_state": 0, "tol": 1e-6}
    expected = gpusmo.SVC(device="cpu", **options).fit(data, labels)
    there = to_device(data)
    model = gpusmo.SVC(**options).fit(there, to_device(labels))
    found = model.predict_proba(there)
    assert isinstance(found, cuda.ndarray) and model.fit_report_.device == "cuda:0"
    np.testing.assert_allclose(found.get(), expected.predict_proba(data), atol=1e-4)
    np.testing.assert_array_equal(model.predict(there).get(), expected.predict(data))


@pytest.mark.parametrize("density", [0, 0.02, 0.3, 1])
def test_gamma_of_sparse_device_data_is_right_and_repeats_bit_for_bit(density):
    random = np.random.default_rng(0)
    rows = random.normal(1, size=(60, 65)) * (random.random((60, 65)) < density)
    there, members = to_device(scipy.sparse.csr_array(rows)), random.integers(3, size=(30, 60))
    expected = [1 / (65 * rows.repeat(counts, axis=0).var() or 1) for counts in members]
    np.testing.assert_allclose(scale_gammas(there, members), expected, rtol=1e-12)
    np.testing.assert_array_equal(scale_gammas(there, members), scale_gammas(there, members))


@pytest.mark.parametrize(
    ("name", "target", "options"),
    [
        ("SVC", y, {}),
        ("SVR", X[:, 0], {}),
        ("OneVsRestSVC", np.arange(60) % 3, {}),
        ("MultiOutputSVR", X[:, :2], {}),
        ("SVCCV", y, {"Cs": [1], "gammas": [0.3], "cv": 2, "scoring": "roc_auc"}),
    ],
)
def test_device_data_is_scored_like_host_data(name, target, options):
    data = (X, target, np.linspace(0.5, 2, 60))
    model = getattr(gpusmo, name)(**options).fit(*data)
    assert model.score(*map(to_device, data)) == pytest.approx(model.score(*data))


IRIS = load_iris().data[50:, :2]
HARD = {
    "large C": (X, y, {"kernel": "rbf", "gamma": 1e-3}, 1e5),
    "one huge column": (X * [1, 1e5, 1, 1], y, {"kernel": "linear"}, 1.0),
    "steep polynomial": (
        (IRIS - IRIS.mean(axis=0)) / IRIS.std(axis=0),
        np.arange(100) >= 50,
        {"kernel": "poly", "gamma": 10.0},
        10.0,
    ),
    "opposite twins": (np.vstack([X, X]), np.r_[y, ~y], {"kernel": "rbf", "gamma": 1.0}, 1.0),
}


@pytest.fixture(params=["float64", "float32"])
def either_precision(request):
    if request.param == "float32":
        request.getfixturevalue("in_float32")


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("either_precision")
class TestHardInputs:
    @pytest.mark.parametrize("name", HARD)
    def test_it_converges(self, name):
        rows, labels, kernel, C = HARD[name]
        model = gpusmo.SVC(C=C, device="cuda", **kernel).fit(rows, labels)
        assert true_gap(model, gram(rows, rows, **kernel), labels, np.ones(len(rows))) <= 1.1e-3

    def test_a_shift_changes_nothing(self):
        model = gpusmo.SVC(gamma=0.25, device="cuda").fit(X + 1e8, y)
        expected = sklearn.svm.SVC(gamma=0.25, tol=1e-6).fit(X, y).decision_function(X)
        np.testing.assert_allclose(model.decision_function(X + 1e8), expected, atol=3e-3)

    def test_an_infinite_c_gives_the_hard_margin(self):
        model = gpusmo.SVC(C=np.inf, kernel="linear", device="cuda").fit(X, X[:, 0] > 0)
        expected = sklearn.svm.SVC(C=1e9, kernel="linear", tol=1e-6).fit(X, X[:, 0] > 0)
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=0.02)

    def test_a_hard_margin_that_does_not_exist_is_refused(self):
        with pytest.raises(ValueError, match="finite"):
            gpusmo.SVC(C=np.inf, kernel="linear", device="cuda").fit(X, y)

    def test_a_tol_beyond_float64_warns(self):
        with pytest.warns(ConvergenceWarning, match="gap"):
            model = gpusmo.SVC(tol=1e-20, gamma=0.25, device="cuda").fit(X, y)
        assert true_gap(model, gram(X, X, "rbf", 0.25), y, np.ones(60)) < 1e-12

    def test_overflow_is_named(self):
        with pytest.raises(ValueError, match="overflow"):
            gpusmo.SVC(kernel="poly", degree=30, gamma=1, device="cuda").fit(X * 10, y)

    def test_a_tiny_nu_leaves_few_outliers(self):
        rows = np.random.default_rng(0).uniform(size=(500, 2))
        model = gpusmo.OneClassSVM(nu=1e-6, device="cuda").fit(rows)
        assert (model.predict(rows) < 0).mean() < 0.05

    def test_a_nu_of_one_is_finite(self):
        model = gpusmo.OneClassSVM(nu=1, device="cuda").fit(X)
        assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "width", "density", "classes", "cache_size"),
    [
        (60_000, 22, 1, 2, None),
        (40_000, 123, 1, 2, None),
        (40_000, 123, 1, 2, 400),
        (20_000, 784, 1, 10, None),
        (20_000, 784, 1, 10, 1000),
        (20_000, 50_000, 0.001, 2, None),
        (20_000, 50_000, 0.001, 2, 400),
        (13_000, 512, 1, 200, None),
    ],
)
def test_large_fits_match_the_cpu_and_repeat_bit_for_bit(
    count, width, density, classes, cache_size, gpu
):
    random = np.random.default_rng(0)
    if density < 1:
        rows = scipy.sparse.random_array((count, width), density=density, format="csr", rng=random)
    else:
        rows = random.normal(size=(count, width)).astype(np.float32)
    scores = rows @ random.normal(size=(width, classes))
    labels = (scores + 0.3 * scores.std() * random.normal(size=scores.shape)).argmax(axis=1)
    cpu, first, second = (
        gpusmo.SVC(device=device, cache_size=cache_size).fit(rows, labels)
        for device in ("cpu", "cuda", "cuda")
    )
    assert first.fit_report_.converged
    assert first.fit_report_.objective == pytest.approx(cpu.fit_report_.objective, rel=1e-5)
    assert (first.predict(rows[:2000]) == cpu.predict(rows[:2000])).mean() > 0.995
    np.testing.assert_array_equal(first.intercept_, second.intercept_)
