"""The back end as a guest in the process: memory, devices, streams and interrupts."""

import gc

import numpy as np
import pytest
import scipy.sparse

import gpusmo
from gpusmo.data.devices import GpuUnavailableError, backend_for
from gpusmo.kernels.problem import Kernel, Points
from gpusmo.solver.gram import load_gram
from gpusmo.solver.memory import Budget
from gpusmo.solver.plan import plan_for
from tests.kernels.support import (
    as_if_large,
    force_route,
    one_vs_one,
    rows_of,
    to_device,
)

ROWS = rows_of("wide", 120)
LABELS = ROWS[:, :9].sum(axis=1) > 0.4


def fit(rows=ROWS, labels=LABELS, **options):
    return gpusmo.SVC(**{"device": "cuda", "working_set_size": 32, **options}).fit(rows, labels)


def assert_optimal(model, rows=ROWS, labels=LABELS):
    expected = gpusmo.SVC(device="cpu").fit(rows, labels).fit_report_.objective
    assert model.fit_report_.objective == pytest.approx(expected, rel=1e-5)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("route", ["direct", "cached", "resident"])
def test_a_fit_gives_all_its_memory_back(route, cuda, monkeypatch, no_collector):
    force_route(monkeypatch, route)
    before = cuda.get_default_memory_pool().used_bytes()
    fit().predict(ROWS)
    assert cuda.get_default_memory_pool().used_bytes() == before


def test_an_interrupt_gives_the_memory_back(cuda, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    as_if_large(monkeypatch)
    monkeypatch.setattr("gpusmo.kernels.cuda.products._multiply", interrupt)
    gc.collect()
    before, stream = cuda.get_default_memory_pool().used_bytes(), cuda.cuda.get_current_stream()
    try:
        fit()
    except KeyboardInterrupt:
        assert cuda.cuda.get_current_stream() == stream
    else:
        pytest.fail("the fit made no product")
    assert cuda.get_default_memory_pool().used_bytes() == before


def test_the_peak_stays_within_the_budget(emulator, monkeypatch):
    as_if_large(monkeypatch)
    rows = rows_of("wide", 400)
    labels = rows[:, :9].sum(axis=1) > 0.4
    assert_optimal(fit(rows, labels, cache_size=0.4, working_set_size=None), rows, labels)
    assert "gemm" in emulator.machine.names
    assert emulator.machine.meter.peak_bytes <= 0.4 * 2**20 + 2.5 * rows.nbytes


def test_a_crowded_device_gets_a_smaller_cache(emulator, monkeypatch):
    as_if_large(monkeypatch)
    rows = rows_of("wide", 600)
    labels = rows[:, :9].sum(axis=1) > 0.4
    emulator.machine.taken = emulator.machine.memory - (2 << 20)  # the Gram matrix takes 2.7 MB
    assert_optimal(fit(rows, labels, working_set_size=None), rows, labels)


def test_a_matrix_that_does_not_fit_is_refused_with_the_sizes(emulator):
    rows = np.eye(550)
    emulator.machine.taken = emulator.machine.memory - (1 << 20)
    with pytest.raises(MemoryError, match=r"550 rows of 550 columns take 2.3 MB .* [01].. MB of"):
        fit(rows, np.arange(550) % 2, kernel="precomputed", tol=1e-9)


def test_a_limit_on_the_callers_pool_bounds_the_budget(cuda):
    pool = cuda.get_default_memory_pool()
    pool.set_limit(size=1 << 30)
    try:
        assert backend_for("cuda", None, 0).memory() == 1 << 30
    finally:
        pool.set_limit(size=0)


def test_a_fit_leaves_nothing_large_in_the_pool(cuda, monkeypatch):
    monkeypatch.setattr("gpusmo.kernels.cuda.backend._KEPT_BYTES", 10_000)
    pool = cuda.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    fit(scipy.sparse.csr_array(ROWS))
    assert pool.total_bytes() <= before + 10_000


def test_a_gpu_that_is_too_old_for_the_compiler_is_told_what_to_install(emulator):
    from gpusmo.kernels.cuda import backend

    backend._check.cache_clear()
    emulator.machine.capability = "70"
    with pytest.raises(GpuUnavailableError, match=r"capability is 7.0.*gpusmo\[cuda12\]"):
        fit()


def test_a_few_rows_are_predicted_on_the_host(emulator, monkeypatch):
    model = fit()
    monkeypatch.setattr("gpusmo.model.prediction.gpu_gains", gpusmo.data.devices.gpu_gains)
    emulator.machine.launched.clear()
    assert model.score(ROWS, LABELS) > 0.9 and not emulator.machine.launched


def test_a_very_wide_sparse_matrix_takes_little_memory(emulator, monkeypatch):
    as_if_large(monkeypatch)
    places = (np.arange(90), np.arange(90) % 30 * 400_000)
    rows = scipy.sparse.csr_array((np.ones(90), places), shape=(90, 14_000_000))
    model = fit(rows, np.arange(90) % 2, gamma=1.0)
    assert model.score(rows, np.arange(90) % 2) == 1
    assert emulator.machine.meter.peak_bytes < 1 << 20


def test_work_goes_to_the_named_device_and_the_current_one_is_restored(emulator, monkeypatch):
    force_route(monkeypatch, "cached")
    model = fit(device="cuda:1")
    model.predict(ROWS)
    assert {launch.device for launch in emulator.machine.launched} == {1}
    assert (model.fit_report_.device, emulator.cuda.runtime.getDevice()) == ("cuda:1", 0)


def test_device_data_is_used_on_its_own_device_and_never_copied_back(emulator):
    with emulator.cuda.Device(1):
        rows = to_device(rows_of("wide", 500))
    points, backend = Points(rows, np.arange(500)), backend_for("auto", rows, 0)
    with backend.activate():
        backend.values(points, Kernel("rbf"), np.float32, 0)
    assert backend.name == "cuda:1" and emulator.machine.meter.bytes_to_host < rows.nbytes / 40


def test_a_fit_runs_on_the_callers_stream(cuda, monkeypatch):
    force_route(monkeypatch, "cached")
    with cuda.cuda.Stream(non_blocking=True) as stream:
        model = fit(to_device(ROWS) + 0)
        assert cuda.cuda.get_current_stream() == stream
    assert_optimal(model)


@pytest.mark.parametrize(
    ("width", "sizes", "budget", "route"),
    [
        (22, [25_000] * 2, 32 << 30, "direct"),
        (784, [6000] * 10, 8 << 30, "cached"),
        (54, [290_000] * 2, 32 << 30, "direct"),
        (784, [30_000] * 2, 200 << 20, "cached"),
    ],
)
def test_the_plan_suits_the_shape_of_large_data(width, sizes, budget, route, cuda):
    points, backend = Points(np.ones((1, width)), np.arange(1)), backend_for("cuda", None, 0)
    gram = load_gram(backend, Kernel("rbf"), 0, points, np.float32)
    gram.size, memory = sum(sizes), Budget(backend, None)
    memory.total = budget
    plan = plan_for(gram, one_vs_one(sizes), None, memory, False, False)
    assert ("resident" if plan.resident else "cached" if plan.cache_bytes else "direct") == route
    assert plan.cache_bytes <= budget and plan.first_set >= 512
