"""Kernel values by every route, against plain float64 arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gpusmo.data.devices import backend_for
from gpusmo.kernels.problem import Kernel, Lists, Points, offsets_of
from gpusmo.solver.gram import load_gram
from tests.kernels.support import (
    FORMULAS,
    as_if_large,
    blocks,
    case_of,
    predictions,
    resident,
    rows_of,
    to_device,
)

pytestmark = pytest.mark.usefixtures("cuda")

KINDS = [(shape, name) for shape in ("narrow", "wide", "sparse") for name in FORMULAS]
KINDS += [("narrow", "precomputed"), ("narrow", "callable")]
PRECISIONS = [np.float32, np.float64]


def assert_close(found, expected, precision, terms=1):
    scale = max(1.0, np.abs(expected).max())
    atol = 40 * np.finfo(precision).eps * scale * np.sqrt(terms)
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def lists_of(sizes, count, seed):
    rows = np.random.default_rng(seed).integers(count, size=sum(sizes))
    return Lists(rows, offsets_of(np.array(sizes))), np.split(rows, np.cumsum(sizes)[:-1])


def assert_multiplies(gram, matrix, across=(70, 0, 3, 33), down=(65, 4, 0, 1)):
    (targets, by_task), (sources, of_task) = (
        lists_of(sizes, len(matrix), seed) for seed, sizes in enumerate((across, down))
    )
    weights = np.random.default_rng(2).normal(size=len(sources.rows))
    parts = zip(by_task, of_task, np.split(weights, sources.offsets[1:-1]), strict=True)
    expected = np.concatenate([matrix[np.ix_(t, s)] @ w for t, s, w in parts])
    assert_close(gram.multiply(targets, sources, weights), expected, gram.precision, max(down))


def linear_gram(points, precision):
    return load_gram(backend_for("cuda", None, 0), Kernel("linear"), 1 << 26, points, precision)


def whole_matrix(gram, count):
    return gram.block(np.arange(count))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("shape", "name"), KINDS)
def test_products_and_blocks_are_right_by_the_direct_route(shape, name, precision):
    case = case_of(shape, name)
    gram = case.gram(precision)
    assert_multiplies(gram, case.matrix)
    _, members = lists_of((67, 0, 2), 75, 3)
    for block, rows in zip(blocks(gram, *members)[::2], members[::2], strict=True):
        assert_close(block, case.matrix[np.ix_(rows, rows)], precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("shape", "name"), KINDS)
def test_the_routes_for_large_data_agree(shape, name, precision, monkeypatch):
    as_if_large(monkeypatch)
    case = case_of(shape, name)
    gram = case.gram(precision)
    assert_multiplies(gram, case.matrix)
    assert_close(whole_matrix(gram, 75), case.matrix, precision)
    rows = np.array([5, 70, 5, 0, *range(20, 60)])
    gram = gram if name == "precomputed" else resident(gram)
    assert_multiplies(gram.subset(rows), case.matrix[np.ix_(rows, rows)])


@pytest.mark.parametrize(
    ("shape", "room"), [("wide", 9000), ("sparse", 200_000), ("sparse", 9000), ("narrow", 9000)]
)
def test_little_scratch_only_takes_more_pieces(shape, room, monkeypatch):
    as_if_large(monkeypatch)
    monkeypatch.setattr("gpusmo.kernels.cuda.backend._MOST_SCRATCH", room)
    monkeypatch.setattr("gpusmo.kernels.cuda.values.MOST_SOURCES", 40)
    monkeypatch.setattr("gpusmo.kernels.cuda.loading.CHUNK", 1000)
    case = case_of(shape)
    gram = case.gram(np.float32)
    assert_close(whole_matrix(resident(gram), 75), case.matrix, np.float32)
    assert_multiplies(gram, case.matrix)


@pytest.mark.parametrize(("shape", "name"), [("narrow", "rbf"), ("narrow", "precomputed")])
def test_long_sums_pass_through_float64(shape, name):
    case = case_of(shape, name)
    assert_multiplies(case.gram(np.float32), case.matrix, across=(5,), down=(2300,))
    # K[0, 0] is 1, and float32 could not add 1 to the first weight.
    sources, weights = Lists.single(np.zeros(2300, np.int64)), np.zeros(2300)
    weights[[0, 1024, 2048]] = 2**30, 1, 1
    found = case.gram(np.float32).multiply(Lists.single(sources.rows[:1]), sources, weights)
    assert found[0] == 2**30 + 2


FORMS = {
    "Fortran order": np.asfortranarray,
    "strided": lambda rows: rows.repeat(2, axis=1)[:, ::2],
    "dense": lambda rows: rows,
    "CSR": scipy.sparse.csr_array,
    "on the device": to_device,
    "Fortran order on the device": lambda rows: to_device(np.asfortranarray(rows)),
    "CSR on the device": lambda rows: to_device(scipy.sparse.csr_array(rows)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", ["wide", "sparse"])
def test_density_chooses_the_layout_whatever_the_form(shape, form):
    case = case_of(shape, form=FORMS[form])
    gram = case.gram(np.float32)
    assert gram.values._sparse == (shape == "sparse")
    assert_close(whole_matrix(gram, 75), case.matrix, np.float32)


@pytest.mark.parametrize("form", ["dense", "CSR", "on the device"])
def test_a_few_rows_of_float32_data_can_be_chosen(form):
    rows, chosen = rows_of("wide", 75).astype(np.float32), np.array([70, 2, 33])
    points = Points(FORMS[form](rows), chosen)
    gram = linear_gram(points, np.float64)
    exact = rows[chosen].astype(np.float64)
    assert_close(whole_matrix(gram, 3), exact @ exact.T, np.float64)
    assert gram.norms == pytest.approx((exact**2).sum(axis=1))


@pytest.mark.parametrize("form", ["dense", "CSR"])
@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("shape", ["narrow", "sparse"])
def test_a_shifted_column_keeps_its_digits(shape, name, form):
    case = case_of(shape, name)
    shifted, centre = case.rows.copy(), np.zeros(case.rows.shape[1])
    shifted[:, 3] += 1e8
    centre[3], shifted[7, 3] = 1e8, 1e8
    case.points = Points(FORMS[form](shifted), np.arange(75), centre)
    expected = case.values(shifted - centre, shifted - centre)
    assert_close(whole_matrix(case.gram(np.float32), 75), expected, np.float32)


def test_a_callable_is_asked_for_blocks_even_when_every_value_is_kept():
    case, shapes = case_of("narrow", "callable", 300), []

    def function(A, B):
        shapes.append((len(A), len(B)))
        return case.values(A, B)

    case.kernel = replace(case.kernel, function=function)
    gram = case.gram(np.float64)
    assert_multiplies(gram, case.matrix, (5,), (290,))
    assert_close(whole_matrix(resident(gram), 300), case.matrix, np.float64)
    assert (300, 300) not in shapes


def test_a_matrix_on_the_device_is_read_where_it_lies(cuda):
    case = case_of("narrow", "precomputed", form=FORMS["Fortran order on the device"])
    gram = case.gram(np.float32)
    assert gram.values.arguments[0].data.ptr == case.points.data.data.ptr
    assert_multiplies(gram, case.matrix)


@pytest.mark.parametrize("shape", ["narrow", "wide", "sparse"])
def test_values_can_be_stored_and_read_beyond_two_to_the_31(shape, cuda):
    if hasattr(cuda, "machine"):
        cuda.machine.memory = 16 << 30  # the pages in between are never touched
    case, pitch, everything = case_of(shape), 2**31 // 70, Lists.single(np.arange(75))
    gram = case.gram(np.float32)
    try:
        values = cuda.empty(75 * pitch, np.float32)
    except MemoryError:
        pytest.skip("this needs 9 GB of device memory")
    gram.values.write(everything, everything, everything.rows * pitch, values)
    gram.values = gram.backend.stored(values, pitch, np.float32)
    assert_close(whole_matrix(gram, 75), case.matrix, np.float32)


@pytest.mark.parametrize(
    ("shape", "name"), [("narrow", "rbf"), ("sparse", "rbf"), ("narrow", "precomputed")]
)
def test_long_work_is_cut_into_short_launches(shape, name, monkeypatch):
    monkeypatch.setattr("gpusmo.kernels.cuda.costs.FULL_CARD", 1)
    case, launches = case_of(shape, name), []
    for longest in 1e9, 0.5:
        monkeypatch.setattr("gpusmo.kernels.cuda.costs.LONGEST_LAUNCH", longest)
        gram = case.gram(np.float32)
        assert_multiplies(gram, case.matrix)
        assert_close(whole_matrix(gram, 75), case.matrix, np.float32)
        launches.append(gram.backend.counts.launches)
    assert launches[1] > launches[0] + 4


@pytest.mark.parametrize("shape", ["wide", "sparse"])
def test_linear_sums_form_no_kernel_value(shape):
    case = case_of(shape, "linear")
    gram = case.gram(np.float64, room=30_000)
    assert_multiplies(gram, case.matrix, (70, 5, 3, 33), (650, 4, 9, 1))
    assert gram.backend.counts.kernel_values == 0


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(("shape", "name"), [kind for kind in KINDS[:-2] if kind[1] != "sigmoid"])
def test_predictions_are_weighted_sums(shape, name, large, monkeypatch):
    if large:
        as_if_large(monkeypatch)
        monkeypatch.setattr("gpusmo.kernels.cuda.backend._MOST_SCRATCH", 20_000)
        monkeypatch.setattr("gpusmo.kernels.cuda.values.MOST_SOURCES", 64)
    case, others = case_of(shape, name), rows_of(shape, 70, seed=5)
    dense = np.random.default_rng(3).normal(size=(4, 75)) * (np.arange(75) % 4 < np.c_[:4])
    found = predictions(case.gram(np.float32), dense, others)
    assert found.dtype == np.float64
    assert_close(found, dense @ case.values(case.rows, others), np.float32, 75)


@pytest.mark.parametrize("form", ["CSR", "on the device", "CSR on the device"])
@pytest.mark.parametrize("shape", ["wide", "sparse"])
def test_rows_to_predict_need_not_have_the_form_of_the_support(shape, form):
    case, others = case_of(shape), rows_of(shape, 9, seed=5)
    weights = scipy.sparse.csr_array(np.ones((1, 75)))
    found = predictions(case.gram(np.float64), weights, FORMS[form](others))
    assert_close(found[0], case.values(case.rows, others).sum(axis=0), np.float64, 75)


@pytest.mark.parametrize("width", [203, 784])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_split_float16_products_are_as_good_as_float32(width, scale, monkeypatch):
    """Positive rows are the worst case: every truncation of the running sum then errs one way."""
    as_if_large(monkeypatch)
    random = np.random.default_rng(0)
    rows = random.uniform(size=(40, width)) * scale * 10.0 ** random.uniform(-4, 0, size=(40, 1))
    rows[:10] *= 10.0 ** random.uniform(-6, 0, size=width)
    exact = rows.astype(np.float32).astype(np.float64)
    gram = linear_gram(Points(exact, np.arange(40)), np.float32)
    errors = np.abs(whole_matrix(gram, 40) / (exact @ exact.T) - 1)
    assert gram.backend.counts.launches == 4  # load, pack, multiply, store
    # A large term loses up to 2⁻²⁵ of the sum, and each 16 another 2⁻²³. Plain float32 may lose
    # 2⁻²⁴ a term, and float16 alone would err by 2⁻¹¹.
    assert errors.max() < (5 * width / 16 + 4) * 2.0**-23
