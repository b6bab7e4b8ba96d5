"""A fit that was stopped goes on from where it was, and a checkpoint never does harm."""

import os
import pickle
import signal
import subprocess
import sys
import warnings

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV

import gpusmo
from gpusmo import SVC, SVR
from gpusmo.kernels.problem import Kernel, Points
from gpusmo.solver import descent, locality, rounds, statistics, verification
from gpusmo.solver.descent import Descent
from gpusmo.solver.gram import Gram
from gpusmo.training import checkpoints
from gpusmo.training.checkpoints import Checkpoint
from tests.estimators.support import MODELS, X3, X, gram, y, y3, z
from tests.training.support import assert_solved, calls_of, noisy, text, wide

GAMMA = 25.0


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.checkpoint"


@pytest.fixture
def short_pieces(monkeypatch):
    for name, value in {"_PIECE": 1e4, "_PIECE_A_POSITION": 0, "_PIECE_POSITIONS": 300}.items():
        monkeypatch.setattr(statistics, name, value)


def stopped(model, *data, steps=10):
    with pytest.warns(ConvergenceWarning, match="max_iter.*Fit again to go on from the checkpoint"):
        model.set_params(max_iter=steps).fit(*data)
    return model.set_params(max_iter=-1)


def fail_at(monkeypatch, owner, name, count, error=KeyboardInterrupt):
    """Raise once, just after so many calls of a method."""
    calls, method = [], getattr(owner, name)

    def failing(*arguments):
        calls.append(method(*arguments))
        if len(calls) == count:
            raise error
        return calls[-1]

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("name", MODELS)
def test_the_same_call_goes_on_after_max_time_until_it_converges(name, path, short_pieces):
    data, targets = noisy(name, 1500)
    model, calls = getattr(gpusmo, name)(max_time=1e-9, checkpoint=path), 1
    model.set_params(working_set_size=512)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        while model.fit(data, targets).fit_status_:
            calls += 1
            assert path.exists() and calls < 300
    assert calls > 1 and not os.listdir(path.parent)
    assert_solved(model, data, targets)


@pytest.mark.parametrize("name", ["SVC", "OneClassSVM", "SVR"])
def test_every_checkpoint_is_feasible_and_has_true_outputs(name, path, short_pieces, monkeypatch):
    """With shrinking, rows in another order, and an attempt that runs out of memory."""
    monkeypatch.setattr(locality, "_LEAST_ROWS", 1000)
    data, targets = noisy(name, 4000, 3)
    data, targets = (part[targets.argsort(kind="stable")] for part in (data, targets))
    assert locality._counted_share(Points(data, np.arange(4000)), Kernel("rbf", GAMMA)) < 1
    seen = []
    monkeypatch.setattr(Checkpoint, "write", lambda self: seen.extend(self.snapshots.values()))
    fail_at(monkeypatch, Descent, "update", 8, MemoryError)
    options = {"SVC": {"C": 9}, "OneClassSVM": {"nu": 0.1}, "SVR": {"epsilon": 1.5}}[name]
    model = getattr(gpusmo, name)(checkpoint=path, checkpoint_every=0, gamma=GAMMA, **options)
    model.set_params(working_set_size=256).fit(data, targets)
    K, total = gram(data, data, "rbf", GAMMA), 400 * (name == "OneClassSVM")
    assert len(seen) > 9 and (name != "SVR" or max(len(each.past) for each in seen) > 1)
    for each in seen[:: len(seen) // 20 + 1]:
        assert each.beta.sum() == pytest.approx(total, abs=1e-7)
        assert_allclose(each.outputs, (each.past @ K)[each.ages, np.arange(4000)], atol=1e-3)


@pytest.mark.parametrize(("owner", "name", "count"), [(Descent, "update", 5), (Gram, "product", 4)])
def test_ctrl_c_loses_next_to_nothing(owner, name, count, path, short_pieces, monkeypatch):
    data, labels = noisy("SVC", 8000)
    data[:, 2] += labels
    model, counts = SVC(checkpoint=path, C=3), []
    whole = model.fit(data, labels).fit_report_
    init = statistics.Statistics.__init__
    monkeypatch.setattr(
        statistics.Statistics, "__init__", lambda *a: counts.append(a[2]) or init(*a)
    )
    fail_at(monkeypatch, owner, name, count)
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, labels)
    assert model.fit_report_ is whole and path.exists()
    report = model.fit(data, labels).fit_report_
    assert counts[0].kernel_values > 0.4 * whole.kernel_values
    assert counts[0].kernel_values + report.kernel_values < 1.2 * whole.kernel_values
    assert report.objective == pytest.approx(whole.objective, rel=1e-6) and not path.exists()


def test_the_last_check_in_float64_is_resumed_too(path, short_pieces, monkeypatch):
    monkeypatch.setattr(verification, "_BAND", 1e9)
    data, labels = noisy("SVC", 1500)
    model, sizes, product = SVC(C=300, checkpoint=path), [], Gram.product

    def watched(self, batch, targets, weights):
        if self.precision is np.float64:
            sizes.append(targets.sum())
            if len(sizes) == 3:
                raise KeyboardInterrupt
        return product(self, batch, targets, weights)

    monkeypatch.setattr(Gram, "product", watched)
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, labels)
    assert_solved(model.fit(data, labels), data, labels)
    assert sum(sizes[:2]) + sum(sizes[3:6]) == 1500 and sizes[:2] == [300, 300]


def test_sweeps_that_were_interrupted_start_again(path, monkeypatch):
    (data, labels), model = text(), SVC(kernel="linear", checkpoint=path)
    sweeps = calls_of(monkeypatch, rounds, "swept")
    fail_at(monkeypatch, statistics.Statistics, "reach", 2)
    with pytest.raises(KeyboardInterrupt):
        model.fit(data, labels)
    assert path.exists()
    assert_solved(model.fit(data, labels), data.toarray(), labels)
    assert len(sweeps) == 2 and not path.exists()


def test_pair_steps_go_on_from_sweeps_that_ran_out_of_time(path, monkeypatch):
    (data, labels), model = text(), SVC(kernel="linear", checkpoint=path, max_time=1e-9)
    sweeps = calls_of(monkeypatch, rounds, "swept")
    with pytest.warns(ConvergenceWarning, match="max_time"):
        reached = model.fit(data, labels).fit_report_.objective
    model.set_params(max_time=None).fit(data, labels)
    assert len(sweeps) == 1 and model.fit_report_.history[0].objective == pytest.approx(reached)
    assert_solved(model, data.toarray(), labels)


def test_newton_steps_are_resumed_as_newton_steps(path, monkeypatch):
    data, labels = noisy("SVC", 700, 3)
    model = SVC(C=1e7, gamma=0.5, checkpoint=path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, descent, "newton_steps", 1)
        model.fit(data, labels)
    pairs, newton = (
        calls_of(monkeypatch, *at) for at in ((Gram, "solve_sets"), (descent, "newton_steps"))
    )
    assert_solved(model.fit(data, labels), data, labels)
    assert newton and not pairs


def test_no_rough_output_reaches_a_checkpoint(path, monkeypatch):
    data, labels = wide()
    screenings = calls_of(monkeypatch, Gram, "rough")
    SVC().fit(data, labels)
    assert screenings
    screenings.clear()
    model = stopped(SVC(checkpoint=path), data, labels, steps=300)
    assert_solved(model.fit(data, labels), data, labels)
    assert not screenings


KILLED = """
import os, pickle, signal, sys
from gpusmo.training.checkpoints import Checkpoint
write, writes = Checkpoint.write, []
def deadly(self):
    writes.append(write(self))
    if len(writes) == 15:
        os.kill(os.getpid(), signal.SIGKILL)
Checkpoint.write = deadly
model, data, labels = pickle.load(sys.stdin.buffer)
model.fit(data, labels)
"""


def test_a_process_that_was_killed_resumes(path):
    data, labels = noisy("SVC", 4000)
    model = SVC(checkpoint=path, checkpoint_every=0, working_set_size=256)
    job = pickle.dumps((model, data, labels))
    whole = model.fit(data, labels).fit_report_.rounds
    child = subprocess.run([sys.executable, "-c", KILLED], input=job, timeout=300)
    assert child.returncode == -signal.SIGKILL and path.exists()
    assert model.fit(data, labels).fit_report_.rounds <= whole - 10
    assert_solved(model, data, labels)


def test_a_fit_resumes_on_another_device_from_another_form(path, cuda):
    model = stopped(SVR(checkpoint=path, tol=1e-6, device="cuda"), X, z, steps=120)
    model.set_params(device="cpu").fit(csr_array(X), z)
    assert model.n_iter_ < SVR(tol=1e-6).fit(X, z).n_iter_ - 60 and not os.listdir(path.parent)
    assert_solved(model, X, z)


def test_a_fit_resumes_with_a_finer_tol(path, monkeypatch):
    data, labels = noisy("SVC", 1500)
    model = SVC(checkpoint=path, tol=0.1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, SVC, "_adopt", 1)
        model.fit(data, labels)
    assert_solved(model.set_params(tol=1e-7).fit(data, labels), data, labels)
    assert model.fit_report_.history[0].objective < 0 and not os.listdir(path.parent)


@pytest.mark.parametrize("where", [{}, {"n_jobs": 2}, {"device": ["cpu", "cpu"]}])
def test_pairs_and_probability_folds_are_not_solved_twice(where, path, monkeypatch):
    options = {"probability": True, "tol": 1e-6}
    model = SVC(checkpoint=path, **options, **where)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_at(patch, SVC, "_adopt", 1)
        model.fit(X3, y3)
    assert model.fit(X3, y3).fit_report_.steps == 0 and not path.exists()
    expected = SVC(**options, random_state=0).fit(X3, y3).predict_proba(X)
    assert_allclose(model.predict_proba(X), expected, atol=1e-4)


def test_equal_problems_in_one_batch(path):
    model = stopped(gpusmo.MultiOutputSVR(checkpoint=path, tol=1e-6), X, np.c_[z, z])
    expected = SVR(tol=1e-6).fit(X, z).predict(X)
    assert_allclose(model.fit(X, np.c_[z, z]).predict(X), np.c_[expected, expected], atol=1e-4)


CHANGES = {
    "one value": ({}, np.where(X[31, 2] == X, 0.5, X), y, None),
    "two columns": ({}, X[:, [1, 0, 2, 3]], y, None),
    "labels": ({}, X, ~y, None),
    "weights": ({}, X, y, 1 + y),
    "C": ({"C": 0.5}, X, y, None),
    "gamma": ({"gamma": 2}, X, y, None),
    "kernel": ({"kernel": "laplacian"}, X, y, None),
    "class_weight": ({"class_weight": {True: 2}}, X, y, None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_fits_checkpoint_is_neither_used_nor_lost(change, path):
    stopped(SVC(gamma=0.5, checkpoint=path), X, y)
    before, (options, *data) = path.read_bytes(), CHANGES[change]
    paths = path, path.with_name("unused")
    other, plain = (SVC(**{"gamma": 0.5} | options, checkpoint=name) for name in paths)
    assert_array_equal(other.fit(*data).dual_coef_, plain.fit(*data).dual_coef_)
    stopped(other, *data, steps=plain.n_iter_[0] - 5)
    assert len(os.listdir(path.parent)) == 2
    assert other.fit(*data).n_iter_[0] < plain.n_iter_[0] / 2
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == before


def test_a_callable_that_has_changed_gives_its_own_model(path):
    stopped(SVC(kernel=lambda A, B: gram(A, B, "rbf", 3.0), checkpoint=path), X, y, steps=40)
    model = SVC(kernel=lambda A, B: gram(A, B, "rbf", 0.1), checkpoint=path, tol=1e-6).fit(X, y)
    expected = SVC(gamma=0.1, tol=1e-6).fit(X, y).decision_function(X)
    assert_allclose(model.decision_function(X), expected, atol=1e-4)
    assert not path.exists()


def test_clones_in_a_search_share_a_path(path):
    def scores(**options):
        search = GridSearchCV(SVC(**options), {"C": [0.1, 1, 1, 10]}, cv=3, n_jobs=4)
        with joblib.parallel_config(backend="threading"):
            return search.fit(X3, y3).cv_results_["mean_test_score"]

    assert_array_equal(scores(checkpoint=path, checkpoint_every=0), scores())
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("kind", ["text", "empty", "model", "arrays", "cut short", "folder"])
def test_a_file_that_is_no_checkpoint_is_refused_and_kept(kind, path):
    if kind == "folder":
        path.mkdir()
    elif kind == "model":
        gpusmo.save(SVC().fit(X, y), path)
    elif kind == "arrays":
        with path.open("wb") as file:
            np.savez(file, X=X)
    else:
        stopped(SVC(checkpoint=path), X, y)
        path.write_bytes(
            {"text": b"notes", "empty": b"", "cut short": path.read_bytes()[:-99]}[kind]
        )
    before = kind == "folder" or path.read_bytes()
    with pytest.raises(ValueError, match="checkpoint is not a gpusmo checkpoint"):
        SVC(checkpoint=path, checkpoint_every=0).fit(X, y)
    assert before == (path.is_dir() or path.read_bytes())


def test_a_file_that_appears_in_mid_fit_is_kept(path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: path.write_text("notes"))
    stopped(SVC(checkpoint=path), X, y)
    assert path.read_text() == "notes" and len(os.listdir(path.parent)) == 2


def test_a_missing_folder_is_an_error_at_once_and_a_full_disk_only_a_warning(path, monkeypatch):
    with pytest.raises(ValueError, match="is not a folder that you can write in"):
        SVC(checkpoint=path / "deeper").fit(X, y)
    fail_at(monkeypatch, checkpoints.os, "fsync", 1, OSError(28, "No space left on device"))
    with pytest.warns(RuntimeWarning, match="No checkpoint was written.*No space left"):
        assert_solved(SVC(checkpoint=path, checkpoint_every=0).fit(X, y), X, y)
    assert not os.listdir(path.parent)


def test_a_model_with_a_checkpoint_can_be_saved(path):
    gpusmo.save(SVC(checkpoint=path).fit(X, y), path.with_name("model"))
    assert gpusmo.load(path.with_name("model")).checkpoint == str(path)
