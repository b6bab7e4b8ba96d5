"""The process survives: memory, threads, forks, interrupts, and machines without a GPU."""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from gpusmo import SVC, SVCCV
from tests.estimators.support import (
    X3,
    X,
    y,
    y3,
)

LARGE = np.random.default_rng(0).normal(size=(2000, 8))


@pytest.fixture
def traced():
    """Bytes held now, with the garbage collector off."""
    SVC().fit(X3, y3).predict(X)
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


@pytest.mark.parametrize("fits", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_is_flat_without_the_garbage_collector(traced, fits):
    for done in range(2 * fits):
        if done == fits:
            settled = traced()
        SVC().fit(X3, y3).predict(X)
    # The interpreter's free lists fill by a few hundred bytes a fit; X3 alone is more than this.
    assert traced() - settled < 1500 * fits


def test_device_memory_is_given_back_without_the_garbage_collector(cuda, traced):
    used = []
    for _ in range(4):
        SVC(device="cuda").fit(X[:20], y[:20]).predict(X[:5])
        used.append(cuda.get_default_memory_pool().used_bytes())
    assert used[1:] == used[:-1]


def test_a_model_from_a_gpu_predicts_where_there_is_no_cupy(cuda, tmp_path):
    model = SVC(device="cuda").fit(X3[:30], y3[:30])
    (tmp_path / "model").write_bytes(pickle.dumps((model, X, model.decision_function(X))))
    script = (
        "import pickle, sys, numpy; sys.modules['cupy'] = None\n"
        "model, X, expected = pickle.load(open(sys.argv[1], 'rb'))\n"
        "numpy.testing.assert_allclose(model.decision_function(X), expected, atol=1e-9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], check=True)


def decisions(C):
    return SVC(C=C).fit(LARGE, LARGE[:, 0] * LARGE[:, 1] > 0).decision_function(LARGE)


def test_fits_and_predictions_in_threads_give_the_serial_bits():
    costs, model = [0.5, 1, 2, 4], SVC().fit(X3, y3)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(decisions, costs)), [decisions(C) for C in costs])
        for result in pool.map(model.decision_function, [X] * 8):
            assert_array_equal(result, model.decision_function(X))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fit_after_a_fork_gives_the_serial_bits():
    expected, context = decisions(1), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: assert_array_equal(decisions(1), expected), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_grid_search_in_worker_processes_gives_the_serial_scores():
    serial, parallel = (
        GridSearchCV(SVC(), {"C": [0.1, 10]}, n_jobs=n_jobs)
        .fit(X, y)
        .cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    )
    assert_array_equal(parallel, serial)


def test_ctrl_c_ends_a_long_fit_and_frees_its_memory(traced):
    random = np.random.default_rng(0)
    rows, labels = random.normal(size=(60_000, 20)), random.integers(2, size=60_000)
    model = SVC(C=1000, device="cpu").fit(LARGE, labels[:2000])
    expected, before = model.support_, traced()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            model.fit(rows, labels)
    finally:
        timer.cancel()
    assert traced() - before < 1e6
    assert_array_equal(model.support_, expected)


@pytest.mark.parametrize("model", [SVC(), SVCCV(Cs=[1], cv=2)], ids=["SVC", "SVCCV"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failed_fit_leaves_the_estimator_as_it_was(model, error):
    def function(A, B):
        if A.shape[1] == 2:
            raise error
        return A @ B.T

    model, frame = clone(model).set_params(kernel=function), pd.DataFrame(X3, columns=list("abcd"))
    with pytest.raises(error):
        model.fit(X[:, :2], y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert not hasattr(model, "n_features_in_")
    expected, before = model.fit(frame, y3).decision_function(frame), dict(vars(model))
    with pytest.raises(error):
        model.fit(X[:, :2], y)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())
    assert_allclose(model.decision_function(frame), expected)
