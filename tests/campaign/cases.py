"""Seeded cases of awkward data and extreme parameters, large enough for every fast path.

    python -m tests.campaign.cases 0 2000

runs a range of seeds, and prints a line for each: the case, the paths it took, and the verdict.
It fails if any is wrong. A fit gets five seconds, and one that warns or is refused is not checked.
"""

import contextlib
import sys
import time
import warnings
from unittest import mock

import numpy as np
import scipy.sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import make_scorer
from sklearn.model_selection import KFold, cross_val_score

import gpusmo
from gpusmo.kernels.cpu import values as cpu_values
from gpusmo.model.sums import Evaluator
from gpusmo.solver import locality, newton, sub_batches
from tests.campaign import checker

KINDS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "OneVsRestSVC", "MultiOutputSVR"]
KINDS += ["multiclass", "probability", "SVCCV", "SVRCV", "permutations"]
KERNELS = ["rbf"] * 5 + ["linear", "linear", "poly", "laplacian", "sigmoid", "tanimoto"]
FLAWS = ["duplicates", "discrete", "heavy tails", "outliers", "timestamps", "some timestamps"]
FLAWS += ["unscaled", "far rows", "mostly flags", "a rare cluster"]
# Each theme but the first aims at one of the `PATHS`.
THEMES = ["any"] * 13 + ["wide"] * 4 + ["narrow", "narrow", "stiff"]
PATHS = {
    "screening": (sub_batches, "screen"),
    "rough labels": (Evaluator, "_screened_sums"),
    "skipped terms": (locality, "_leaves"),
    "bulk Newton steps": (newton, "_bulk_steps"),
}
# Rows that are kept for prediction.
NEW = 200


@contextlib.contextmanager
def paths_taken():
    """A set that gathers the names of the `PATHS` that run meanwhile."""
    taken = set()

    def watched(name, function):
        return lambda *arguments: taken.add(name) or function(*arguments)

    with contextlib.ExitStack() as stack:
        for name, place in PATHS.items():
            stack.enter_context(mock.patch.object(*place, watched(name, getattr(*place))))
        yield taken


def spoil(X, flaw, random):
    """Give the rows one of the flaws of real data, in place."""
    count, column = len(X), random.integers(X.shape[1])
    few = random.random(count) < 10.0 ** random.uniform(-2.7, -1.5)
    if flaw == "duplicates":
        X[:] = X[random.integers(random.choice([20, count // 3]), size=count)]
    elif flaw == "discrete":
        X[:] = np.round(X * random.choice([0.6, 2]))
    elif flaw == "heavy tails":
        X *= np.abs(random.standard_t(random.choice([1.2, 2, 3]), X.shape))
    elif flaw == "outliers":
        X[random.integers(count, size=5)] *= 10.0 ** random.uniform(1, 8)
    elif flaw == "timestamps":
        X[:, column] = random.choice([1.7e9, 1.7e12]) + random.choice([1e-3, 1]) * np.arange(count)
    elif flaw == "some timestamps":
        X[:, column] = (random.random(count) < 0.2) * (1.7e9 + random.integers(3, size=count))
    elif flaw == "unscaled":
        X *= 10.0 ** random.uniform(-2, 2, X.shape[1])
    elif flaw == "far rows":
        X[-20:] *= 10.0 ** random.uniform(1, 6, (20, 1))
    elif flaw == "mostly flags":
        X[~few] = X[~few] > 0
    elif flaw == "a rare cluster":
        X[few, column] += 10.0 ** random.uniform(1, 4)


class Case:
    def __init__(self, seed, rows=None, device="cpu", max_time=None):
        """With `rows`, the case has so many, whatever its theme needs."""
        self.random = random = np.random.default_rng(seed)
        self.kind, theme = KINDS[seed % len(KINDS)], random.choice(THEMES)
        self.theme = theme
        name, count, width, log_gamma, log_c = self._shape(theme)
        count = rows or count
        forms = ["dense", "dense", "float32", "sparse", "mixed"]
        form = random.choice(forms if theme == "any" else [*forms[:3], "full CSR"])
        X = random.normal(size=(count + NEW, width))
        if theme == "wide":  # a few factors, so that there is something to learn
            X += 2 * X[:, :3] @ random.normal(size=(3, width))
        if form in ("sparse", "mixed"):
            thin = X[:, 2 * (form == "mixed") :]
            thin *= random.random((len(X), 1)) * 0.2 > random.random(thin.shape)
        flaws = random.choice(FLAWS, random.integers(3), replace=False).tolist()
        for flaw in flaws:
            spoil(X, flaw, random)
        X = X.astype(np.float32) if form == "float32" else X
        self.y, self.weights = self._targets(checker.dense(X)[:count], theme), None
        if random.random() < 0.3:
            self.weights = 10.0 ** (random.uniform(-3, 3, count) * random.integers(2))
            self.weights *= random.random(count) < 0.9

        # γ suits the bulk of the rows, so that the flaws stand out.
        offsets = checker.dense(X) - np.median(X, axis=0) * (name in ("rbf", "laplacian"))
        spread = np.quantile((np.abs(offsets) ** (1 + (name != "laplacian"))).sum(axis=1), 0.75)
        gamma = float(10.0**log_gamma / (spread or 1))
        self.kernel = str(name), gamma, float(random.integers(2)), int(random.integers(2, 5))
        self.options = dict(zip(("kernel", "gamma", "coef0", "degree"), self.kernel, strict=True))
        self.options |= {"device": device, "max_time": max_time}
        self.options["cache_size"] = random.choice([None, None, 64 if theme == "stiff" else 8])
        self.C, self.nu = 10.0**log_c, random.uniform(0.05, 0.9)
        self.balanced = random.random() < 0.3
        X = X if form in forms[:3] else scipy.sparse.csr_array(X)
        self.X, self.new, self.shown = X[:count], X[count:], lambda rows: rows
        given = random.choice(["precomputed", "callable", *[""] * 8]) if count < 2500 else ""
        if given and not (name == "linear" and flaws):
            self._hide_the_formula(given)
        self.title = f"{seed} {self.kind} {theme} {given} {count}×{width} {form} {flaws}"
        self.title += f" {name} γ={gamma:.3g} C={self.C:.3g} ν={self.nu:.2f}"

    def _shape(self, theme):
        """The kernel, the rows, the features, and the logarithms of γ × the spread and of C."""
        choice, uniform = self.random.choice, self.random.uniform
        if theme == "wide":
            name = choice(["rbf"] * 4 + ["poly", "sigmoid", "tanimoto"])
            size = int(uniform(2200, 3500)), choice([200, 300, 500])
            return name, *size, uniform(-1.5, 1 if name == "rbf" else 0), uniform(-1, 2.5)
        if theme == "narrow":
            size = int(uniform(9000, 12_000)), choice([1, 2, 3])
            return choice(["rbf", "rbf", "laplacian"]), *size, uniform(2, 4), uniform(-2, 1.5)
        if theme == "stiff":
            size = int(uniform(1500, 3000)), choice([4, 6, 10])
            return "rbf", *size, uniform(-0.5, 0.3), uniform(3, 5)
        name, count = choice(KERNELS), int(1050 * (20_000 / 1050) ** uniform() ** 3)
        width = choice([1, 2, 4, 10, 30, 100, 400][: 7 if count < 4000 else 5])
        log_gamma = uniform(-2, 1.5 if name in ("rbf", "laplacian") else 0)
        return name, count, width, log_gamma, uniform(-4, 4 if count < 3000 else 2)

    def _targets(self, X, theme):
        random = self.random
        jittered = X[:, :5] + 1e-9 * random.random((len(X), 1))
        ranks = jittered.argsort(axis=0).argsort(axis=0) / len(X) - 0.5
        scores = np.sin(
            (1 if theme == "wide" else 3) * ranks @ random.normal(size=(5, 4))[: X.shape[1]]
        )
        noise = random.choice([0.02, 0.3, 1]) * (0.2 if theme == "wide" else 1)
        scores += noise * random.normal(size=scores.shape)
        if "SVR" in self.kind:
            values = scores * random.choice([1, 1, 100]) + random.choice([0, 0, 1e6])
            return values[:, :2] if self.kind == "MultiOutputSVR" else values[:, 0]
        if self.kind in ("multiclass", "OneVsRestSVC"):
            return scores.argmax(axis=1)
        return (scores[:, 0] > np.quantile(scores[:, 0], random.choice([0.5, 0.5, 0.8, 0.98]))) * 1

    def _hide_the_formula(self, given):
        def function(A, B):
            return checker.kernel_values(checker.dense(A), checker.dense(B), *self.kernel)

        self.options["kernel"] = function if given == "callable" else "precomputed"
        if given == "precomputed":
            self.shown = lambda rows: function(rows, self.X)

    def estimator(self):
        name = self.kind.removesuffix("CV") if hasattr(gpusmo, self.kind) else "SVC"
        model = getattr(gpusmo, name)(**self.options)
        wanted = {"C": self.C, "nu": self.nu, "random_state": 0}
        if name == "NuSVC":
            share = np.average(self.y, weights=self.weights)
            wanted["nu"] = 2 * min(share, 1 - share) * self.nu**0.5
        if name in ("SVC", "NuSVC") and self.balanced:
            wanted["class_weight"] = "balanced"
        return model.set_params(**{key: wanted[key] for key in wanted.keys() & vars(model)})

    def faults(self):
        """A list of what is silently wrong. A warning or an error is raised."""
        # Wide cases get rows of bytes even on a CPU that is slow at them.
        in_bytes = cpu_values.HAS_BYTE_PRODUCTS or self.theme == "wide"
        with (
            warnings.catch_warnings(),
            mock.patch.object(cpu_values, "HAS_BYTE_PRODUCTS", in_bytes),
        ):
            warnings.simplefilter("error", ConvergenceWarning)
            warnings.simplefilter("error", RuntimeWarning)
            model, X = self.estimator(), self.shown(self.X)
            if self.kind.endswith("CV") or self.kind == "permutations":
                return self._shared_faults(model, X)
            if self.kind == "probability":
                model.set_params(probability=True)
            model.fit(X, self.y, self.weights)
            found = self._model_faults(model, self.weights)
            if self.kind == "OneClassSVM":
                outliers = np.average(model.predict(X) < 0, weights=self.weights)
                found += [f"{outliers:.4f} are outliers"] * bool(outliers > model.nu + 1e-9)
            if self.kind == "probability" and self.kernel[0] != "sigmoid":
                exact = clone(model).set_params(tol=1e-6).fit(X, self.y, self.weights)
                error = np.abs(model.predict_proba(X) - exact.predict_proba(X)).max()
                found += [f"a probability is off by {error:.3g}"] * bool(error > 0.02)
            return found

    def _model_faults(self, model, weights):
        y = None if self.kind == "OneClassSVM" else self.y
        return checker.faults(model, self.X, y, weights, self.new, self.kernel, self.shown)

    def _shared_faults(self, model, X):
        """The held-out values of fits that share their work, against those of separate fits.

        A gap within `tol` does not put two fits within `tol` of each other, so that check is loose.
        The tight ones are of a search's values against its own fits, and of one fit's gap.
        """
        folds = list(KFold(3, shuffle=True, random_state=0).split(self.y))
        method = "predict" if self.kind == "SVRCV" else "decision_function"
        seen, fits, found, costs = [], [], [], [self.C / 10, self.C]
        scorer = make_scorer(lambda _, values: seen.append(values) or 0, response_method=method)
        if self.kind == "permutations":
            gpusmo.permutation_test_score(
                model, X, self.y, cv=folds, n_permutations=2, scoring=scorer
            )
            costs, shared = costs[1:], seen[:3]
        else:
            scoring = {"values": scorer, "fits": lambda *given: fits.append(given[:2]) or 0}
            search = getattr(gpusmo, self.kind)(Cs=costs, gammas=[model.gamma], cv=folds)
            names = search.get_params().keys() & model.get_params().keys()
            search.set_params(**{name: getattr(model, name) for name in names})
            search.set_params(**{"epsilons": [0.1]} if self.kind == "SVRCV" else {})
            search.set_params(refit=False, scoring=scoring, error_score="raise").fit(X, self.y)
            pairs = list(zip(fits, seen, strict=True))
            shared = [values for C in costs for (fit, _), values in pairs if fit.C == C]
            for (fit, rows), values in pairs if self.options["kernel"] != "precomputed" else ():
                own = getattr(fit, method)(rows)
                if not np.allclose(values, own, rtol=1e-9, atol=1.6 * fit.tol):
                    found.append(f"a held-out value is off by {np.abs(values - own).max():.3g}")
            if self.options["kernel"] != "precomputed":
                found += self._model_faults(
                    fits[-1][0], np.bincount(folds[-1][0], None, len(self.y))
                )
        if self.kernel[0] == "sigmoid":  # it has many stationary points
            return found
        seen.clear()
        for C in costs:
            options = {"cv": folds, "scoring": scorer, "error_score": "raise"}
            cross_val_score(model.set_params(C=C), X, self.y, **options)
        for ours, theirs in zip(shared, seen, strict=True):
            error = np.quantile(np.abs(ours - theirs), 0.9)
            if not error <= 0.02 * max(1, np.quantile(np.abs(theirs - np.median(theirs)), 0.9)):
                found.append(f"shared and separate fits differ by {error:.3g}")
        return found


def report(seed, **options):
    """One case's line."""
    case, began = Case(seed, **options), time.perf_counter()
    with paths_taken() as taken:
        try:
            verdict = "; ".join(f"WRONG: {fault}" for fault in case.faults()) or "right"
        except (Warning, ValueError, RuntimeError) as error:
            verdict = f"{type(error).__name__}: {error}"
    return f"{case.title} | {sorted(taken)} | {time.perf_counter() - began:.1f} s | {verdict}"


if __name__ == "__main__":
    wrong = 0
    for seed in range(*map(int, sys.argv[1:])):
        print(line := report(seed, max_time=5.0), flush=True)
        wrong += "WRONG" in line or "RuntimeError" in line
    sys.exit(f"{wrong} cases are wrong." if wrong else 0)
