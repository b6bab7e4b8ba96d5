"""Each of the CPU's strategies reaches a true gap, and the checks around them do their job."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import gpusmo
from gpusmo.kernels.cpu import blocks, values
from gpusmo.kernels.cpu.backend import CpuBackend
from gpusmo.kernels.host import threads
from gpusmo.solver import centre_of, descent, memory_budget, rounds
from gpusmo.solver.memory import Budget
from gpusmo.solver.working_sets import Selector
from tests.campaign import checker
from tests.estimators import support

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def noisy(rows, width, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, width))
    return X, X[:, 0] * X[:, 1] + 0.3 * random.normal(size=rows) > 0


def gap_of(model, X, y):
    K = support.gram(X, X, "rbf", model.gamma)
    return support.true_gap(model, K, y, np.ones(len(X)))


@pytest.fixture(autouse=True)
def no_byte_products(monkeypatch):
    """A CPU that multiplies bytes would screen wide rows, which test_screening.py covers."""
    monkeypatch.setattr(values, "HAS_BYTE_PRODUCTS", False)


def calls_to(monkeypatch, owner, name):
    """Record the results of a method."""
    results, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a: results.append(original(*a)) or results[-1])
    return results


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_drift_is_found_and_mended(dtype):
    X, y = noisy(3000, 3)
    X = X.astype(dtype)
    model = gpusmo.SVC(C=1000, gamma=1.0).fit(X, y)
    assert "refresh" in model.fit_report_.counts.phases
    assert gap_of(model, X.astype(float), y) <= 1.1e-3


def test_shrinking_saves_kernel_values_and_reaches_the_same_optimum():
    X, y = noisy(12_000, 3)
    y = X[:, 0] * X[:, 1] > 0
    shrunk, plain = (gpusmo.SVC(C=30, gamma=1.0, shrinking=s).fit(X, y) for s in (True, False))
    assert "reconstruct" in shrunk.fit_report_.counts.phases
    assert "reconstruct" not in plain.fit_report_.counts.phases
    assert shrunk.fit_report_.objective == pytest.approx(plain.fit_report_.objective, rel=1e-5)
    margins = np.where(y, 1, -1) * shrunk.decision_function(X)
    assert np.delete(margins, shrunk.support_).min() >= 1 - 2e-3


@pytest.mark.parametrize("kernel", ["rbf", "precomputed"])
@pytest.mark.parametrize("name", support.MODELS)
def test_local_sets_reach_the_optimum_in_few_serial_steps(name, kernel, monkeypatch):
    monkeypatch.setattr(CpuBackend, "costs", CpuBackend.costs._replace(largest_sets={4: 256}))
    chosen = calls_to(monkeypatch, Selector, "choose")
    X, y = noisy(3000, 6)
    y, K = X[:, 0] * X[:, 1] if "SVR" in name else y, support.gram(X, X, "rbf")
    model = getattr(gpusmo, name)(gamma=1.0, kernel=kernel).fit(X if kernel == "rbf" else K, y)
    assert max(len(members.owners) for members in chosen if members.kind == "local") > 3
    assert support.true_gap(model, K, y, np.ones(3000)) <= 1.1e-3
    assert model.fit_report_.counts.serial_steps < 0.8 * model.fit_report_.steps


@pytest.mark.parametrize(
    ("name", "options"),
    [("SVC", {}), ("SVR", {"epsilon": 0.02}), ("NuSVC", {"nu": 0.2}), ("NuSVR", {"nu": 0.1})],
)
def test_sets_of_all_the_active_variables_reach_the_optimum(name, options, monkeypatch):
    X, _ = noisy(2600, 4)
    y = np.sin(X[:, 0]) + 0.1 * X[:, 1:4].prod(axis=1)
    y = y if name.endswith("R") else y > 0
    chosen = calls_to(monkeypatch, Selector, "choose")
    model = getattr(gpusmo, name)(gamma=0.5, tol=1e-4, shrinking=False, **options).fit(X, y)
    assert "active" in {members.kind for members in chosen}
    assert gap_of(model, X, y) <= 1.1e-4


@pytest.mark.parametrize("megabytes", [2, 6, 200])
def test_a_cache_of_any_size_gives_a_true_gap(megabytes, monkeypatch):
    caches = calls_to(monkeypatch, descent, "RowCache")
    X, y = noisy(2200, 200)
    model = gpusmo.SVC(gamma=0.005, cache_size=megabytes).fit(X, y)
    sizes = [cache.values.nbytes for cache in caches]
    assert 0 < max(sizes) <= megabytes * 2**20
    assert gap_of(model, X, y) <= 1.1e-3


def test_the_blocks_of_many_threads_stay_within_the_budget(monkeypatch):
    X, _ = noisy(2500, 100)
    labels = X[:, :24] + 0.5 * noisy(2500, 24, seed=1)[0] > 0
    arrays = calls_to(monkeypatch, blocks, "aligned")
    monkeypatch.setattr(threads, "thread_count", lambda: 16)
    with ThreadPoolExecutor(16) as pool:
        monkeypatch.setattr(threads, "_pool", lambda: pool)
        gpusmo.OneVsRestSVC(gamma=0.01, cache_size=200).fit(X, labels)
    assert 10 << 20 < max(array.nbytes for array in arrays) < 64 << 20


def test_a_cached_row_is_computed_once():
    X, y = noisy(2200, 200)
    model = gpusmo.SVC(gamma=0.005, working_set_size=16, shrinking=False).fit(X, y)
    report = model.fit_report_
    assert report.steps > len(X)
    assert report.kernel_values <= len(X) ** 2 + report.rounds * 16**2


@pytest.mark.parametrize("classes", [2, 3])
def test_blocks_that_are_read_from_the_cache_give_a_true_gap(classes, monkeypatch):
    reads, (X, _) = calls_to(monkeypatch, blocks, "_read"), noisy(3600, 400)
    X[:, :40] += (
        np.random.default_rng(1).normal(size=(classes, 40))[y := np.arange(3600) % classes] / 2
    )
    model = gpusmo.SVC(gamma=0.002, C=10, tol=1e-5, cache_size=60).fit(X, y)
    assert any(reads) and not checker.faults(model, X, y)


def test_running_out_of_memory_goes_on_with_a_smaller_cache(monkeypatch):
    refused = []

    def scarce(size, precision):
        if size > 1 << 20:
            refused.append(size)
            raise MemoryError
        return np.empty(size, precision)

    monkeypatch.setattr(CpuBackend, "empty", staticmethod(scarce))
    X, y = noisy(2200, 200)
    assert gap_of(gpusmo.SVC(gamma=0.005).fit(X, y), X, y) <= 1.1e-3
    assert refused


def test_folds_that_run_out_of_memory_after_shrinking_give_the_same_probabilities(monkeypatch):
    X, _ = noisy(6000, 4)
    y = X[:, 0] + 0.15 * np.random.default_rng(1).normal(size=6000) > 0
    model = gpusmo.SVC(probability=True, random_state=0)
    expected, shrink, failures = model.fit(X, y).predict_proba(X), rounds._descend_shrunk, []

    def failing_once(operator, batch, *rest):
        shrink(operator, batch, *rest)
        if len(batch) > 1 and not failures:
            failures.append(batch)
            raise MemoryError

    monkeypatch.setattr(rounds, "_descend_shrunk", failing_once)
    np.testing.assert_allclose(model.fit(X, y).predict_proba(X), expected, atol=2e-3)
    assert failures


@pytest.mark.parametrize("classes", [2, 6])
def test_the_number_of_threads_changes_no_bit(classes):
    X, _ = noisy(5000, 10)
    y = np.digitize(X[:, 0] + X[:, 1] ** 2, np.linspace(-1, 3, classes + 1)[1:-1])
    with threadpool_limits(1):
        alone = gpusmo.SVC().fit(X, y)
        decisions = alone.decision_function(X)
    together = gpusmo.SVC().fit(X, y)
    np.testing.assert_array_equal(together.dual_coef_, alone.dual_coef_)
    np.testing.assert_array_equal(together.decision_function(X), decisions)


def test_the_audit_catches_a_faulty_kernel(monkeypatch):
    start = values.FeatureValues.__init__

    def faulty(self, *arguments):
        start(self, *arguments)
        kind, gamma, *rest = self._formula
        self._formula = (kind, gamma * 1.01, *rest)

    monkeypatch.setattr(values.FeatureValues, "__init__", faulty)
    with pytest.raises(RuntimeError, match="plain float64 computation differ"):
        gpusmo.SVC(C=10).fit(*noisy(400, 4))


def test_b_is_the_midpoint_when_no_variable_is_free():
    X, y = support.X, np.arange(60) % 5 < 2
    model = gpusmo.SVC(C=0.003, gamma=0.1, class_weight="balanced", tol=1e-9).fit(X, y)
    assert len(model.support_) == 60
    errors = support.gram(X, X, "rbf", 0.1) @ support.coefficients(model, 60) - np.where(y, 1, -1)
    assert model.intercept_[0] == pytest.approx(-(errors[y].max() + errors[~y].min()) / 2)


def test_the_history_ends_at_the_report():
    report = gpusmo.SVC(working_set_size=32).fit(*noisy(500, 4)).fit_report_
    objectives = [entry.objective for entry in report.history]
    assert len(objectives) == report.rounds + 1
    assert (np.diff(objectives) <= 1e-9).all()
    assert objectives[-1] == pytest.approx(report.objective)


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
def test_only_columns_that_gain_are_centred(form):
    random = np.random.default_rng(0)
    shifted, rare = 1e6 + random.normal(size=200), random.random(200) < 0.1
    pixels = random.random(200) * (random.random(200) < 0.7)
    centre = centre_of(form(np.column_stack([shifted, rare, rare - 1.0, pixels])), np.arange(200))
    assert abs(centre[0] - 1e6) < 1
    assert centre[1:].tolist() == [0, -1, 0]


def test_the_number_of_threads_leaves_the_budget_alone(monkeypatch):
    alone = memory_budget(CpuBackend(), None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert memory_budget(CpuBackend(), None) == alone
    assert memory_budget(CpuBackend(), 100) == 100 << 20


def test_fits_that_run_at_once_stay_within_the_memory_together(monkeypatch):
    held = []
    monkeypatch.setattr(CpuBackend, "memory", lambda _: 4 << 30)
    monkeypatch.setattr(CpuBackend, "spare_memory", lambda _: (3 << 30) - sum(held))
    budgets = [Budget(CpuBackend(), None) for _ in range(8)]
    for _ in range(200):
        held += [budget.grant(budget.total, least=0) for budget in budgets]
    assert 2 << 30 < sum(held) < 3.001 * 2**30


def test_few_support_vectors_take_few_kernel_values():
    X = noisy(6000, 200)[0]
    y = X[:, 0] > 0
    X[:, :20] += y[:, None]
    assert gpusmo.SVC(gamma=0.005).fit(X, y).fit_report_.kernel_values < 0.4 * len(X) ** 2


@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_regression_on_very_sparse_rows_has_a_true_gap(name):
    X = sp.random_array((400, 700), density=0.02, rng=0).toarray()
    y = X @ np.cos(np.arange(700))
    model = getattr(gpusmo, name)(gamma=0.1).fit(sp.csr_array(X), y)
    assert gap_of(model, X, y) <= 1.1e-3


@pytest.mark.parametrize("megabytes", [0.5, None])
@pytest.mark.parametrize(("rows", "width"), [(300, 5), (3000, 5), (2200, 200)])
def test_a_warm_start_at_another_c_brings_its_outputs_up_to_date(rows, width, megabytes):
    X, y = noisy(rows, width)
    model = gpusmo.SVC(gamma=1 / width, warm_start=True, cache_size=megabytes).fit(X, y)
    with pytest.warns(ConvergenceWarning):
        model.set_params(C=0.3, max_iter=0).fit(X, y)
    assert model.fit_report_.kkt_gap == pytest.approx(gap_of(model, X, y), abs=1e-3)
    assert gap_of(model.set_params(C=3, max_iter=-1).fit(X, y), X, y) <= 1.1e-3
