"""Rough kernel values on wide rows save work in fits and labels, and change no answer."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpusmo
from gpusmo.kernels.cpu import quantised
from gpusmo.model.sums import Evaluator
from gpusmo.solver import sub_batches
from tests.campaign import checker
from tests.solver.spying import spy

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

ROWS, WIDTH = 3000, 257
HAS_BYTE_PRODUCTS = "gpusmo.kernels.cpu.values.HAS_BYTE_PRODUCTS"


@pytest.fixture(autouse=True)
def byte_products(monkeypatch):
    """A CPU without the instruction gets the same integers from plain arithmetic."""
    monkeypatch.setattr(HAS_BYTE_PRODUCTS, True)
    monkeypatch.setattr("gpusmo.kernels.cpu.values._ROUGH_GAIN", 1.5)
    monkeypatch.setattr("gpusmo.model.sums._LEAST_WORK", 0)


def embeddings(count=ROWS, seed=0):
    """Rows near a subspace, with an offset, copies, and spikes that make their rounding coarse."""
    basis, random = np.random.default_rng(9).normal(size=(5, WIDTH)), np.random.default_rng(seed)
    hidden = random.normal(size=(count, 5))
    X = hidden @ basis / 5**0.5 + 0.1 * random.normal(size=(count, WIDTH))
    X[::97, 7] += 15
    X[-40:], hidden[-40:] = X[0], hidden[0]
    return X + 100, hidden[:, 0] + 0.3 * hidden[:, 1] ** 2 + 0.05 * random.normal(size=count)


def problem(name):
    X, z = embeddings()
    y = {"SVC": z > 0, "NuSVC": z > 0, "OneClassSVM": None}.get(name, z)
    options = {"SVC": {"C": 5}, "SVR": {"epsilon": 0.2}}.get(name, {"nu": 0.1})
    return getattr(gpusmo, name)(gamma=0.3 / WIDTH, device="cpu", **options), X, y


def screened_out(calls):
    """The share of rows whose outputs the first screening left rough."""
    return np.mean(calls[0].result > 0) if calls else 0


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_a_screened_fit_has_a_true_gap(name, monkeypatch):
    calls, (model, X, y) = spy(monkeypatch, sub_batches, "screen"), problem(name)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 3], ROWS, p=[0.02, 0.3, 0.6, 0.08])
    model.fit(X, y, sample_weight=weights)
    assert screened_out(calls) > 0.3
    assert not checker.faults(model, X, y, weights)


def test_each_pair_of_classes_is_screened(monkeypatch):
    calls, (X, z) = spy(monkeypatch, sub_batches, "screen"), embeddings(4000)
    y = np.digitize(z, [-0.2, 0.8])
    model = gpusmo.SVC(C=5, gamma=0.3 / WIDTH).fit(X, y)
    assert screened_out(calls) > 0.3
    assert not checker.faults(model, X, y)


def test_rows_that_rounding_makes_alike_are_told_apart(monkeypatch):
    """One large feature sets a row's step, and the class lies in what is rounded away."""
    calls, (X, z) = spy(monkeypatch, sub_batches, "screen"), embeddings()
    X = (X - 100) / 200
    X[:, 0] = np.arange(ROWS) % 3 * 2 - 2
    model = gpusmo.SVC(kernel="poly", degree=2, gamma=0.5, coef0=1, C=100).fit(X, z > 0)
    assert calls and not checker.faults(model, X, z > 0)


def test_pixels_are_packed_and_need_no_screening(monkeypatch):
    calls, packed = spy(monkeypatch, sub_batches, "screen"), spy(monkeypatch, quantised, "quantise")
    (X, z), new = embeddings(), embeddings(700, seed=1)[0]
    X, new = (
        (quantised.TOP / 255 * (60 * rows - 5900)).clip(0, quantised.TOP) for rows in (X, new)
    )
    X, new[:350] = X.round(), new[:350].round()
    model = gpusmo.SVC(C=5).fit(X, z > 0)
    assert not calls and {call.arguments[1] for call in packed} == {1.0}
    assert not checker.faults(model, X, z > 0, new=new)


def true_values(model, rows):
    K = checker.kernel_values(rows, model.support_vectors_, "rbf", model.gamma)
    return K @ model.dual_coef_[0] + model.intercept_[0]


def near_the_boundary(model, rows, count=100):
    """Rows of the two sides, bisected until their decision values are a few times tol."""
    above = true_values(model, rows) > 0
    high, low = np.resize(rows[above], (count, rows.shape[1])), rows[~above][:count]
    for _ in range(9):
        middle = (high + low) / 2
        above = true_values(model, middle)[:, None] > 0
        high, low = np.where(above, middle, high), np.where(above, low, middle)
    return np.vstack([high, low])


@functools.cache
def fitted(name):
    """A model, new rows, and rows near its boundary."""
    (model, X, y), new = problem(name), embeddings(1200, seed=1)[0]
    model.fit(X[:1500], None if y is None else y[:1500])
    return model, new, near_the_boundary(model, new)


@pytest.mark.parametrize("filler", ["ordinary", "blank", "far"])
@pytest.mark.parametrize("name", ["SVC", "OneClassSVM"])
def test_labels_from_rough_sums_are_those_of_float64(name, filler, monkeypatch):
    """Rows that show no error must not vouch for those that have one."""
    model, new, near = fitted(name)
    others = {"ordinary": new, "blank": np.full_like(new, 100), "far": new * 1e4}[filler]
    rows = np.vstack([others, near])
    values = true_values(model, rows)
    clear = np.abs(values) > model.tol

    rough, sums = spy(monkeypatch, Evaluator, "_screened_sums"), spy(monkeypatch, Evaluator, "sums")
    np.testing.assert_array_equal(model.predict(rows)[clear] > 0, values[clear] > 0)
    (((evaluator, _, thresholds), _),) = rough
    wrong = (evaluator._rough_sums(rows)[0][0] + thresholds > 0) != (values > 0)
    assert wrong[clear].any(), "the rough sums alone would not have done"
    if filler == "ordinary":
        assert sum(len(call.arguments[1]) for call in sums[:-1]) < len(rows) / 2


def test_decision_values_and_regressions_are_never_rough(monkeypatch):
    rough = spy(monkeypatch, Evaluator, "_screened_sums")
    (model, new, _), (regressor, X, z) = fitted("SVC"), problem("SVR")
    regressor.fit(X[:1500], z[:1500])
    for each, method in (model, model.decision_function), (regressor, regressor.predict):
        np.testing.assert_allclose(method(new), true_values(each, new), atol=each.tol)
    assert not rough


@pytest.fixture
def float16_products(cuda, monkeypatch):
    """The costs that would keep data of the emulator's size away from them are set to zero."""
    monkeypatch.setattr("gpusmo.model.prediction.PREDICTION_LATENCY", -np.inf)
    monkeypatch.setattr("gpusmo.kernels.cuda.costs.STAGING", 0.0)
    monkeypatch.setattr("gpusmo.kernels.cuda.features._LEAST_SAVING", 0.0)
    monkeypatch.setattr("gpusmo.solver.plan._SCREENED", 0)


@pytest.mark.slow
def test_a_gpu_screens_a_fit_by_one_float16_product(float16_products, monkeypatch):
    calls, (X, z) = spy(monkeypatch, sub_batches, "screen"), embeddings(1600)
    model = gpusmo.SVC(C=5, gamma=0.004, device="cuda", cache_size=12).fit(X[:, :80], z > 0)
    assert screened_out(calls) > 0.3
    assert not checker.faults(model.set_params(device="cpu"), X[:, :80], z > 0)


def test_a_gpu_takes_labels_from_one_float16_product(float16_products, monkeypatch):
    rough, (X, z) = spy(monkeypatch, Evaluator, "_screened_sums"), embeddings(1100)
    X, new = X[:, :80], embeddings(450, seed=1)[0][:, :80]
    model = gpusmo.SVC(C=5, gamma=0.004, device="cpu").fit(X, z > 0)
    rows = np.vstack([new, near_the_boundary(model, new)])
    values, labels = true_values(model, rows), model.set_params(device="cuda").predict(rows)
    assert rough[0].arguments[0]._backend.name.startswith("cuda")
    assert (labels == (values > 0))[np.abs(values) > model.tol].all()


@pytest.mark.parametrize("offset", [0, 1e5])
def test_labels_of_a_model_that_needs_float64_come_from_float32_where_that_is_sure(
    offset, monkeypatch
):
    random = np.random.default_rng(0)
    X, new = random.normal(size=(2, 2500, 3)) + offset * (random.random((2, 2500, 1)) < 0.1)
    model = gpusmo.SVC(C=300, gamma=0.5).fit(X, X[:, 0] - X[:, 1] + random.normal(size=2500) > 0)
    rows = np.vstack([new, new[:50] * 1e30, near_the_boundary(model, new)])
    exact, values = spy(monkeypatch, Evaluator, "_double_sums"), true_values(model, rows)
    assert (model.predict(rows) == (values > 0))[np.abs(values) > 1e-5].all()
    spent = sum(len(call.arguments[1]) for call in exact)
    assert model._model.expansion._evaluators["cpu"]._reach < 0
    assert spent > 0 and (offset or spent < len(rows) / 3)


def test_a_gpu_takes_labels_from_float32_where_that_is_sure(cuda, monkeypatch):
    monkeypatch.setattr("gpusmo.model.prediction.PREDICTION_LATENCY", -np.inf)
    random = np.random.default_rng(0)
    X, new = random.standard_t(3, size=(2, 1200, 3))
    y = X[:, 0] - X[:, 1] + random.normal(size=1200) > 0
    model = gpusmo.SVC(C=300, gamma=0.5, device="cpu").fit(X, y)
    rows = np.vstack([new[:700], new[:20] * 1e30, near_the_boundary(model, new)])
    rough, values = spy(monkeypatch, Evaluator, "_screened_sums"), true_values(model, rows)
    labels = model.set_params(device="cuda").predict(rows)
    assert rough[0].arguments[0]._backend.name.startswith("cuda")
    assert (labels == (values > 0))[np.abs(values) > 1e-5].all()


def test_without_the_instruction_nothing_is_packed(monkeypatch):
    monkeypatch.setattr(HAS_BYTE_PRODUCTS, False)
    packed, (model, X, y) = spy(monkeypatch, quantised, "quantise"), problem("SVC")
    assert not checker.faults(model.fit(X, y), X, y) and not packed


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for another x86 CPU")
def test_a_cpu_with_avx2_alone_gives_true_answers(tmp_path):
    """This file's other tests, compiled without AVX-512 and VNNI."""
    features = "+64bit,+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
    settings = {"CPU_NAME": "haswell", "CPU_FEATURES": features, "CACHE_DIR": str(tmp_path)}
    script = f"""import sys, pytest
from gpusmo.kernels.cpu import quantised
assert (quantised.TOP, quantised.PAIRED_BYTES) == (127, True)
sys.exit(pytest.main(["-q", "-m", "not slow and not gpu", {__file__!r}]))"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {f"NUMBA_{name}": value for name, value in settings.items()},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
