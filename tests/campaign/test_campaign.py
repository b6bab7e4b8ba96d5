"""A quick slice of the campaign, and proof that its checker can find fault."""

import copy

import numpy as np
import pytest

import gpusmo
from gpusmo.cli import options
from gpusmo.kernels.problem import FORMULAS
from tests.campaign import checker
from tests.campaign.cases import KERNELS, KINDS, Case, paths_taken, report
from tests.estimators.support import MODELS, X, target_for

# Quick cases of every kind, kernel, form and flaw.
QUICK = [
    *(60, 36, 85, 97, 38, 218, 147, 195, 40, 184, 65, 185),
    *(162, 210, 103, 127, 200, 224, 81, 190, 118, 202, 35, 107),
]
THROUGH_A_PATH = [(124, "skipped terms"), (111, "bulk Newton steps")]


def test_the_slice_has_every_kind():
    assert {seed % len(KINDS) for seed in QUICK} == set(range(len(KINDS)))


def test_the_campaign_and_the_command_know_every_kernel():
    assert set(KERNELS) == set(FORMULAS) == set(options.KERNELS) - {"precomputed"}


@pytest.mark.parametrize("rows", [60, 1500])
@pytest.mark.parametrize("name", [name for name in FORMULAS if FORMULAS[name].reads_norms])
def test_a_kernel_that_reads_norms_is_right_on_clusters_far_from_zero(name, rows):
    data = np.random.default_rng(0).normal(size=(rows, 3))
    labels = data[:, 0] * data[:, 1] > 0
    data[:, 2] += 1e7 * (1 + np.arange(rows) % 2)
    model = gpusmo.SVC(kernel=name, C=10, gamma=0.5).fit(data, labels)
    assert not checker.faults(model, data, labels)


@pytest.mark.parametrize("seed", QUICK)
def test_a_case_is_right(seed):
    case = Case(seed)
    assert not case.faults(), case.title


@pytest.mark.parametrize(("seed", "path"), THROUGH_A_PATH)
def test_a_case_that_takes_a_fast_path_is_right(seed, path):
    case = Case(seed)
    with paths_taken() as taken:
        assert not case.faults(), case.title
    assert path in taken


@pytest.mark.parametrize("seed", [168, 195, 40, 218, 202])
def test_a_case_is_right_through_cuda(seed, cuda):
    case = Case(seed, rows=1050, device="cuda")
    assert not case.faults(), case.title


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(240))
def test_a_case_is_right_or_says_why_not(seed):
    line = report(seed, max_time=20.0)
    assert line.endswith("| right") or "ConvergenceWarning" in line or "overflow" in line, line


@pytest.mark.parametrize("name", MODELS)
def test_the_checker_finds_a_false_gap_and_a_false_value(name):
    y = None if name == "OneClassSVM" else target_for(name)
    model = getattr(gpusmo, name)(gamma=0.5).fit(X, y)
    assert not checker.faults(model, X, y)

    early = getattr(gpusmo, name)(gamma=0.5, tol=0.1).fit(X, y).set_params(tol=1e-3)
    assert any("true gap" in fault for fault in checker.faults(early, X, y))

    skewed, method = copy.copy(model), "predict" if "SVR" in name else "decision_function"
    setattr(skewed, method, lambda rows: np.add(getattr(model, method)(rows), 0.002))
    assert any("decision value" in fault for fault in checker.faults(skewed, X, y))
