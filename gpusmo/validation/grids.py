"""The default grid, in units that the data sets, and a grid's scores as `cv_results_`."""

import math
from typing import Any

import numpy as np
from scipy.stats import rankdata

from gpusmo.data.gamma import scale_gammas
from gpusmo.kernels.problem import GAMMA_KERNELS, Floats
from gpusmo.model.samples import Samples
from gpusmo.validation.scoring import Tables

# Each axis is these multiples of its unit. More of them find a better cell, and take longer.
GAMMA_STEPS = 4.0 ** np.arange(-2, 3)
CLASSIFIER_COSTS = 4.0 ** np.arange(-1, 6)
REGRESSOR_COSTS = 4.0 ** np.arange(-1, 4)
EPSILON_STEPS = np.array([1 / 16, 1 / 4])
NUS = [0.05, 0.1, 0.2, 0.4, 0.7]


def grid_axes(estimator: Any, samples: Samples, given: dict[str, Any]) -> dict[str, list[Any]]:
    """The values to try for each of the `given` parameters that acts.

    None means the default values, and a number so many over their range.
    """
    kernel = estimator.kernel
    defaults = {
        "C": lambda: _costs(kernel, samples),
        "gamma": lambda: _gammas(kernel, samples),
        "epsilon": lambda: EPSILON_STEPS * _power_of_two(samples.targets.std()),
        "nu": lambda: NUS,
    }
    return {
        name: list(map(_plain, values if np.ndim(values) else _spread(defaults[name](), values)))
        for name, values in given.items()
        if hasattr(estimator, name) and (name != "gamma" or kernel in GAMMA_KERNELS)
    }


def _spread(values: Any, count: int | None) -> Any:
    """So many values over the range of these, evenly in the logarithm. One lies in the middle."""
    if count is None:
        return values
    low, high = np.log2([values[0], values[-1]])
    return 2 ** (np.linspace(low, high, count) if count > 1 else np.array([low + high]) / 2)


def _costs(kernel: Any, samples: Samples) -> Floats:
    """Around 1 / a typical kernel value: values that are s times larger act as a C that is."""
    unit = 1.0
    if kernel == "linear":
        unit = _power_of_two(_scale_gamma(samples))
    if kernel == "precomputed":
        unit = 1 / _power_of_two(abs(float(samples.X.diagonal().mean())))
    if samples.classes is None:
        return REGRESSOR_COSTS * unit * _power_of_two(samples.targets.std())
    return CLASSIFIER_COSTS * unit


def _gammas(kernel: str, samples: Samples) -> Floats:
    """Around the γ at which a typical pair of rows has an exponent of about 1."""
    gamma = _scale_gamma(samples)
    if kernel == "laplacian":
        gamma = math.sqrt(gamma / samples.X.shape[1])
    return _power_of_two(gamma) * (GAMMA_STEPS[1:-1] if kernel == "poly" else GAMMA_STEPS)


def _scale_gamma(samples: Samples) -> float:
    return scale_gammas(samples.X, np.ones((1, len(samples.weights))))[0]


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value)) if value > 0 else 1.0


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def cv_results(grid: list[dict[str, Any]], tables: Tables, seconds: float) -> dict[str, Any]:
    """As `GridSearchCV` has them. The cells are solved together, so they share the time equally."""
    cells, folds = next(iter(tables.test.values())).shape
    results: dict[str, Any] = {"mean_fit_time": np.full(cells, seconds / (cells * folds))}
    for name in ("std_fit_time", "mean_score_time", "std_score_time"):
        results[name] = np.zeros(cells)
    for name in sorted(grid[0]):
        values = [point[name] for point in grid]
        kind = object if any(isinstance(value, str) for value in values) else None
        results[f"param_{name}"] = np.ma.MaskedArray(values, mask=False, dtype=kind)
    results["params"] = grid
    for metric in tables.test:
        for side, scores in tables._asdict().items():
            if scores:
                table, name = scores[metric], f"{side}_{metric}"
                results |= {f"split{fold}_{name}": table[:, fold].copy() for fold in range(folds)}
                results |= {f"mean_{name}": table.mean(axis=1), f"std_{name}": table.std(axis=1)}
            if side == "test":
                means = results[f"mean_{name}"]
                ranks = rankdata(np.where(np.isnan(means), np.inf, -means), method="min")
                results[f"rank_{name}"] = ranks.astype(np.int32)
    return results
