"""The CPU's kernel values against SciPy's, by every product, at sizes that leave ragged edges."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

from gpusmo.kernels.cpu import products
from gpusmo.kernels.cpu.backend import CpuBackend
from gpusmo.kernels.cpu.stored import StoredValues
from gpusmo.kernels.problem import FORMULAS, Kernel, Points
from gpusmo.solver.gram import load_gram
from tests.estimators.support import gram
from tests.kernels.support import blocks, lists, predictions

FORMS = {
    products.DENSE: (37, 1.0),
    products.SPARSE: (90, 0.15),
    products.BANDS: (260, 0.2),
}


def data(form, rows=211):
    width, density = FORMS[form]
    random = np.random.default_rng(form)
    X = random.normal(size=(rows, width)) * (random.random((rows, width)) < density)
    X[5] = X[6] = 0
    return X


def operator(X, kernel, precision):
    return load_gram(CpuBackend(), kernel, 0, Points(X, np.arange(X.shape[0])), precision)


@pytest.mark.parametrize(("precision", "error"), [(np.float32, 2e-5), (np.float64, 1e-13)])
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("form", FORMS)
def test_blocks_products_and_predictions_are_right(form, name, precision, error):
    X, kernel = data(form), Kernel(name, 0.03, 0.5, 3)
    K = gram(X, X, name, 0.03, 0.5)
    close = {"atol": error * np.abs(K).max(), "rtol": 0}
    ours = operator(sp.csr_array(X) if form else X, kernel, precision)
    assert ours.values._form == form or (form, name) == (products.BANDS, "laplacian")

    order = np.random.default_rng(0).permutation(len(X))
    sets = [order[:131], order[:0], order[200:]]
    for block, rows in zip(blocks(ours, *sets), sets, strict=True):
        np.testing.assert_allclose(block, K[np.ix_(rows, rows)], **close)

    weights = np.cos(np.arange(len(X))) / 8
    apart = [order[:1], order[:70], order[3:]], [order[:0], order[50:], order[:25]]
    overlapping = [order[k:] for k in range(4)], [order[k:] for k in range(4)]
    for targets, sources in apart, overlapping:
        sums = ours.multiply(lists(*targets), lists(*sources), weights[np.concatenate(sources)])
        expected = [K[np.ix_(t, s)] @ weights[s] for t, s in zip(targets, sources, strict=True)]
        np.testing.assert_allclose(sums, np.concatenate(expected), **close)

    for outputs in 1, 3:
        mixing = np.vstack([weights * (order % 3 >= k) for k in range(outputs)])[:, :100]
        support = operator(X[:100], kernel, precision)
        for rows in slice(100, 101), slice(None):
            np.testing.assert_allclose(
                predictions(support, mixing, X[rows]), mixing @ K[:100, rows], **close
            )


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("form", FORMS)
def test_a_few_rows_against_many_are_right_and_stay_in_their_places(form, precision):
    X = data(form, 4211)
    values = operator(X, Kernel("rbf", 0.01), precision).values
    targets = np.arange(3, 4000), np.arange(4000, 4211)
    sources = np.arange(19) * 200, np.array([7, 4100, 9])
    out = np.full((22, 4000), -1, precision)
    values.write(lists(*targets), lists(*sources), np.arange(22) * 4000, out.ravel())
    for block, across, down in zip(np.split(out, [19]), targets, sources, strict=True):
        expected = gram(X[down], X[across], "rbf", 0.01)
        np.testing.assert_allclose(block[:, : len(across)], expected, atol=2e-5)
        assert (block[:, len(across) :] == -1).all()

    sums = np.zeros(3997)
    values.add(lists(targets[0]), lists(sources[0]), np.ones(19), sums)
    np.testing.assert_allclose(sums, out[:19, :3997].sum(axis=0), atol=1e-4)


def test_sparse_rows_that_share_no_feature_fill_a_panel_even_if_the_models_are_shorter():
    X = sp.csr_array(sp.kron(sp.eye(300), np.ones((1, 40))))
    short = sp.csr_array(X.multiply(np.arange(X.shape[1]) % 40 == 0))
    ours = operator(short, Kernel("poly", 1.0, 1.0, 2), np.float64)
    assert ours.values._form == products.SPARSE
    np.testing.assert_allclose(predictions(ours, np.eye(300), X), 1 + 3 * np.eye(300))


@pytest.mark.parametrize("form", FORMS)
def test_a_list_may_repeat_its_rows(form):
    # A regression's block has a line for each of a row's two variables.
    X = data(form)
    rows = np.tile(np.arange(len(X)), 3)
    block = operator(X, Kernel("rbf", 0.03), np.float64).block(rows)
    np.testing.assert_allclose(block, gram(X[rows], X[rows], "rbf", 0.03), atol=1e-13)


def test_far_apart_clusters_keep_their_small_distances():
    X = np.random.default_rng(0).normal(size=(50, 3)) + 1e7 * (np.arange(50) % 2)[:, None]
    block = operator(X, Kernel("rbf"), np.float64).block(np.arange(50))
    np.testing.assert_allclose(block, gram(X, X, "rbf"), atol=1e-14)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_matrix_is_read_through_its_rows(dtype, order):
    X = data(products.DENSE)
    K = np.array(X @ X.T, dtype, order=order)
    rows = np.r_[100:200, 7, 3, 20:90]
    ours = load_gram(CpuBackend(), Kernel("precomputed"), 0, Points(K, rows), np.float64)
    every, K = lists(np.arange(len(rows))), K[np.ix_(rows, rows)].astype(float)
    np.testing.assert_array_equal(ours.block(every.rows), K)
    np.testing.assert_allclose(ours.multiply(every, every, np.ones(len(rows))), K.sum(axis=0))
    scattered = np.arange(0, 170, 2), rows[:0], np.array([9, 4, 150]), np.arange(1, 97, 3)
    for block, own in zip(blocks(ours, *scattered), scattered, strict=True):
        np.testing.assert_array_equal(block, K[np.ix_(own, own)])


def test_values_beyond_two_to_the_31_are_reached(tmp_path):
    # A sparse file: only the pages that are touched take room.
    size = 47_000
    K = np.memmap(tmp_path / "matrix", np.float32, "w+", shape=(size, size))
    K[-1, -100:] = np.arange(100)
    stored = StoredValues(np.asarray(K).ravel(), size, np.float32)
    sums = np.zeros(100)
    stored.add(lists(np.arange(size - 100, size)), lists(np.array([size - 1])), np.ones(1), sums)
    np.testing.assert_array_equal(sums, np.arange(100))

    X = data(products.DENSE)
    out, last = np.asarray(K).ravel(), np.array([size * size - len(X)])
    ours = operator(X, Kernel("linear"), np.float32)
    ours.values.write(lists(np.arange(len(X))), lists(np.array([0])), last, out)
    np.testing.assert_allclose(K[-1, -len(X) :], X @ X[0], atol=1e-4)


def run_fit(prelude, **environment):
    script = f"""{prelude}
import numpy, gpusmo
X = numpy.random.default_rng(0).normal(size=(1500, 30))
X.flat[numpy.arange(X.size) % 7 > 0] = 0
model = gpusmo.SVC().fit(X, X.sum(axis=1) > 0)
print(model.fit_report_.converged, model.score(X, X.sum(axis=1) > 0) > 0.9)"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True"], result.stderr


@pytest.mark.slow
def test_the_other_register_width_works(tmp_path):
    prelude = "from gpusmo.kernels.host import simd; simd.REGISTER_BYTES ^= 96"
    run_fit(prelude, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
def test_a_fit_works_with_nowhere_to_cache_compiled_code():
    prelude = """import tempfile
def refuse(*arguments, **options):
    raise PermissionError
tempfile.TemporaryFile = refuse"""
    run_fit(prelude)
