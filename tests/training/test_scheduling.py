"""Batches over several GPUs or joblib's workers give the results of one device."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

from gpusmo import SVC, SVCCV, SVR, SVRCV
from gpusmo.kernels.host import interrupts, threads
from gpusmo.solver import Solver
from gpusmo.training import scheduling
from tests.estimators.support import (
    X3,
    X,
    y,
    y3,
)
from tests.solver.spying import spy
from tests.training.support import GRID, assert_same, results


def test_worker_processes_give_the_serial_results():
    assert_same(results(n_jobs=2), results())


def test_a_list_of_devices_gives_the_serial_results():
    assert_same(results(device=["cpu", "cpu", "cpu"]), results())


def test_a_job_larger_than_a_batch_gives_the_same_results(monkeypatch):
    expected = results()
    monkeypatch.setattr(Solver, "batch_limit", lambda *_: 130)
    assert_same(results(), expected)


@pytest.mark.parametrize(("megabytes", "abreast"), [(90, True), (9, False)])
def test_a_search_runs_its_gammas_side_by_side_if_the_budget_allows(
    megabytes, abreast, monkeypatch
):
    monkeypatch.setattr(scheduling, "_STACKED_VALUES", 0)
    rows = np.random.default_rng(0).normal(size=(1200, 4))
    seen, solve = [], scheduling.solve

    def watched(job, span, X, settings, backend):
        seen.append((threading.get_ident(), settings.cache_size / settings.sharers))
        return solve(job, span, X, settings, backend)

    def scores():
        search = SVCCV(**GRID, cache_size=megabytes, scoring="roc_auc")
        return search.fit(rows, rows[:, 0] * rows[:, 1] > rows[:, 2]).cv_results_["mean_test_score"]

    monkeypatch.setattr(scheduling, "solve", watched)
    together = scores()
    assert {budget for _, budget in seen} == {megabytes / 3 if abreast else megabytes}
    assert all((thread != threading.get_ident()) == abreast for thread, _ in seen)
    with threadpool_limits(1):
        assert_array_equal(scores(), together)
    monkeypatch.setattr(scheduling, "_ABREAST", 1)
    assert_allclose(scores(), together, atol=1e-4)


@pytest.mark.parametrize("flaw", ["timestamp", "far cluster", "heavy tail"])
@pytest.mark.parametrize("gammas", [[0.05, 0.3, 2], ["scale"]], ids=str)
def test_a_small_search_is_one_job_with_the_scores_of_separate_fits(gammas, flaw, monkeypatch):
    random = np.random.default_rng(0)
    rows = random.normal(size=(600, 4))
    targets = np.sin(rows[:, 0]) + rows[:, 1] + 0.1 * random.normal(size=600)
    rows[:, 3] += {
        "timestamp": 1.7e9,
        "far cluster": 1e6 * (np.arange(600) % 3 == 0),
        "heavy tail": random.standard_cauchy(600) ** 2,
    }[flaw]
    solves = spy(monkeypatch, scheduling, "solve")
    found = SVRCV(Cs=[1, 30], gammas=gammas, epsilons=[0.1], refit=False)
    found.fit(rows, targets)
    assert len(solves) == 1 < len(set(solves[0].arguments[0].gammas))
    expected = GridSearchCV(SVR(tol=1e-5), {"C": [1, 30], "gamma": gammas}, refit=False)
    scores = (each.cv_results_["mean_test_score"] for each in (found, expected.fit(rows, targets)))
    assert_allclose(*scores, atol=3e-4)


@pytest.mark.parametrize(
    "options",
    [{"Cs": [np.inf]}, {"max_time": 100}, {"gammas": [0.01, 10]}],
    ids=["hard margin", "time limit", "far magnitudes"],
)
def test_gammas_that_would_hinder_each_other_are_solved_apart(options, device, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(90, 5))
    rows[:, 0] += np.sign(rows[:, 0])
    solves, grid = spy(monkeypatch, scheduling, "solve"), {"Cs": [1e7], "gammas": [0.01, 0.1]}
    search = SVCCV(kernel="poly", cv=3, refit=False, error_score="raise", device=device)
    search.set_params(**grid | options).fit(rows, rows[:, 0] > 0)
    assert [call.arguments[0].gammas for call in solves] == [None, None]
    assert (search.cv_results_["mean_test_score"] > 0.9).all()


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly"])
@pytest.mark.parametrize(("rows", "labels"), [(X, y), (csr_array(X3), y3)], ids=["two", "three"])
def test_a_gpu_solves_the_gammas_of_a_search_as_one_job(rows, labels, kernel, cuda, monkeypatch):
    options = GRID | {"kernel": kernel, "scoring": "neg_log_loss", "probability": True}
    expected = SVCCV(**options, random_state=0, device="cpu").fit(rows, labels).cv_results_
    seen, solve = [], scheduling.solve

    def watched(job, *rest):
        seen.append(sorted(set(job.gammas)))
        return solve(job, *rest)

    monkeypatch.setattr(scheduling, "solve", watched)
    found = SVCCV(**options, random_state=0, device="cuda").fit(rows, labels).cv_results_
    assert seen == [GRID["gammas"]]
    assert_allclose(found["mean_test_score"], expected["mean_test_score"], atol=1e-4)


def test_a_crew_divides_the_threads_of_its_caller(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 8)
    crew, both = threads.Crew(), threading.Barrier(2)

    def member():
        with crew.joined():
            both.wait()
            count = threads.available()
            both.wait()
        return count

    assert scheduling.in_threads([member, member]) == [4, 4]
    with crew.joined():
        assert threads.available() == 8


def test_two_gpus_share_the_pairs_and_the_prediction(cuda):
    if cuda.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    model = SVC(tol=1e-6, device=["cuda:0", "cuda:1"]).fit(X3[:30], y3[:30])
    expected = SVC(tol=1e-6).fit(X3[:30], y3[:30]).decision_function(X)
    assert_allclose(model.decision_function(X), expected, atol=1e-4)
    assert model.fit_report_.device == "cuda:0, cuda:1"
    assert set(model._model.expansion._evaluators) == {"cuda:0", "cuda:1"}


def test_a_failure_on_one_device_stops_the_others():
    def fail():
        raise MemoryError("the cause")

    def work():
        for _ in range(3000):
            interrupts.poll()
            time.sleep(0.01)
        finished.append(True)

    finished = []
    with pytest.raises(MemoryError, match="the cause"):
        scheduling.in_threads([work, fail])
    assert not finished


@pytest.mark.parametrize("method", ["predict", "decision_function", "predict_proba"])
def test_a_dask_array_is_predicted_lazily_by_the_model_as_it_was(method):
    dask_array = pytest.importorskip("dask.array")
    calls = []

    def function(A, B):
        calls.append(len(A))
        return A @ B.T

    model = SVC(kernel=function, probability=True).fit(X3, y3 + 1)
    expected = getattr(model, method)(X)
    calls.clear()
    lazy = getattr(model, method)(dask_array.from_array(X, chunks=((25, 0, 35), (1, 3))))
    assert (lazy.shape, lazy.dtype, sum(calls)) == (expected.shape, expected.dtype, 1)
    model.fit(X, y)
    assert_allclose(lazy.compute(), expected)
