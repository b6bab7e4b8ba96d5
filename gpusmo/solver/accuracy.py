"""The accuracy rule, for every output that decides something: a gap, a score or a prediction.

A row's error is taken to be its *sensitivity* times a *roundoff*. The sensitivity comes from what
is cheap: the coefficients, and how far the row and the support vectors lie from the centre. The
roundoff is at least the precision's, and more if the audit of a sample of rows shows more. A row
whose error could matter is computed again in float64.
"""

from typing import NamedTuple

import numpy as np

from gpusmo.kernels.arrays import cancels
from gpusmo.kernels.problem import (
    FORMULAS,
    Batch,
    Flags,
    Floats,
    Ints,
    Kernel,
    Points,
    Precision,
    summed,
)
from gpusmo.solver.audit import exact_sums

# Rows audited in all, and the most problems that they are spread over.
_ROWS = 24
_PROBLEMS = 3
# Small batches audit fewer: one row in this many, and one problem for so many positions.
_THINNING = 16
_POSITIONS_A_PROBLEM = 10_000
# How much larger the roundoff may be, at some row, than at any that the audit drew.
_UNSEEN = 3.0
# The deviations that the error of a rough output is taken to stay within.
_ROUGH_DEVIATIONS = 6.5
# The relative difference between two float64 sums that rounding explains.
_ROUNDING_OF_FORMULAS = 1e-11
# The same for a user's values, which may have been float32.
_ROUNDING_OF_USERS = 1e-4


class Sensitivity:
    """How much one unit of relative rounding moves Σ βK at a row, for the worst of some functions.

    For a radial kernel it is the largest term, times the growth of rounding on the way to a
    distance. For the others, roundings of x·z add in quadrature, and Minkowski's inequality bounds
    that sum by the row's length and two moments of the support vectors'.
    """

    def __init__(
        self, kernel: Kernel, weights: Floats, norms: Floats, offsets: Ints, precision: Precision
    ) -> None:
        """Function t has the `weights` from offsets[t] on, and `norms` are those of their rows."""
        self._kernel, self._reach = kernel, float(norms.max(initial=0))
        self._weight = float(np.abs(weights).max(initial=0))
        self._by_differences = cancels(kernel, self._reach, precision)
        self._power = max(kernel.degree, 1) if kernel.name == "poly" else 1
        if kernel.radial or kernel.name == "tanimoto" or not self._weight:
            return
        squares, firsts = (weights / self._weight) ** 2, offsets[:-1][np.diff(offsets) > 0]
        spread, plain = (
            np.add.reduceat(terms, firsts).max() ** (0.5 / self._power)
            for terms in (squares * (norms / (self._reach or 1)) ** self._power, squares)
        )
        affine = "coef0" in kernel.formula.parameters
        self._slope = spread * self._reach**0.5 * (kernel.gamma if affine else 1)
        self._constant = plain * (affine * abs(kernel.coef0) + (kernel.name == "sigmoid"))

    def __call__(self, norms: Floats) -> Floats:
        """At rows with these norms, as `Values.norms` has them. It is infinite where they are."""
        kernel = self._kernel
        with np.errstate(over="ignore", invalid="ignore"):
            if kernel.name == "tanimoto" or not self._weight:
                growth = np.ones(len(norms))
            elif kernel.radial:
                # Beyond the farthest support vector, kernel values fall faster than errors grow.
                exponents = kernel.rate * np.minimum(norms, self._reach)
                lossy = kernel.taxicab or not self._by_differences
                growth = 1 + 2 * np.sqrt(exponents) + lossy * exponents
            else:
                growth = (
                    self._power * (self._slope * np.sqrt(norms) + self._constant) ** self._power
                )
            return np.where(norms < np.inf, self._weight * growth, np.inf)


def rough_errors(sensitivities: Floats, steps: Floats, known: Flags, errors: Floats) -> Floats:
    """The most error in each of some outputs from rounded rows, given the `known` ones' errors.

    It grows with a row's own step. The largest of m normal errors is about √(2 ln m) deviations.
    """
    scales = (
        sensitivities * (steps.astype(np.float64) + (float(np.median(steps[known])) or 1e-100))
        + 1e-200
    )
    margin = _ROUGH_DEVIATIONS / np.sqrt(2 * np.log(len(errors) + 1))
    return scales * margin * (np.abs(errors) / scales[known]).max()


class Audit(NamedTuple):
    positions: Ints
    outputs: Floats  # the true Kβ there
    magnitude: float  # the largest Σ|Kβ| there
    sensitivity: Sensitivity

    def drifts(self, batch: Batch) -> Floats:
        assert batch.outputs is not None
        return np.abs(batch.outputs[self.positions] - self.outputs)

    def roundoff(self, batch: Batch, norms: Floats, precision: Precision) -> float:
        """The most error for each unit of sensitivity, at any row. `norms` are the operator's."""
        sensitivities = np.maximum(self.sensitivity(norms[batch.rows[self.positions]]), 1e-300)
        return max(
            _UNSEEN * float((self.drifts(batch) / sensitivities).max()),
            float(np.finfo(precision).eps) / 2,
        )


def audit(
    points: Points,
    kernel: Kernel,
    batch: Batch,
    norms: Floats,
    precision: Precision,
    turn: int,
    rough: Floats | None,
) -> Audit:
    """Check rows of the problems with the most weight in β, where rounding adds up the most.

    Half of the rows are evenly spread. The rest are support vectors, drawn by their weight times
    their sensitivity, so that heavy groups of equal rows are among them. So is the farthest row,
    which keeps the rounding of coefficients that have since shrunk. Outputs with a `rough` error
    have had their own check.
    """
    weights = summed(batch.beta)
    support = (weights != 0).nonzero()[0]
    edges = support.searchsorted(batch.offsets)
    rows = batch.rows[support]
    weights = weights[support]
    sensitivity = Sensitivity(kernel, weights, norms[rows], edges, precision)
    problems = [0]
    if len(batch) > 1:
        masses = np.diff(np.append(0, (weights * weights).cumsum())[edges])
        problems = masses.argsort()[
            -min(_PROBLEMS, 1 + batch.beta.shape[1] // _POSITIONS_A_PROBLEM) :
        ]
    checked, parts = [], []
    for problem in problems:
        (first, stop) = batch.offsets[problem : problem + 2]
        own = slice(*edges[problem : problem + 2])
        count = max(1, min(_ROWS // len(problems), (stop - first) // _THINNING) // 2)
        # Each turn draws other rows: a warm start's drift lies in those that were not refreshed.
        draws = (np.arange(count) + turn * 0.618 % 1) / count
        positions = first + (draws * (stop - first)).astype(np.int64)
        reaches = norms[batch.rows[first:stop]]
        if rough is not None:
            trusted = np.flatnonzero(rough[first:stop] == 0)
            positions = first + trusted[(draws * len(trusted)).astype(np.int64)]
            reaches[rough[first:stop] > 0] = -1.0
        positions = np.append(positions, first + reaches.argmax())
        if own.stop > own.start:
            mass = (np.abs(weights[own]) * sensitivity(norms[rows[own]])).cumsum()
            drawn = np.minimum(mass.searchsorted(draws * mass[-1]), len(mass) - 1)
            positions = np.append(positions, support[own][drawn])
        checked.append(positions)
        parts.append(
            exact_sums(
                points,
                kernel,
                rows[own],
                batch.rows[positions],
                weights[own],
                precision is np.float64,
            )
        )
    outputs, magnitudes = np.concatenate(parts, axis=1)
    return Audit(np.concatenate(checked), outputs, float(magnitudes.max()), sensitivity)


def check_agreement(kernel: Kernel, device: str, difference: float, magnitude: float) -> None:
    """Raise if the back end's float64 outputs differ from the audit's by more than rounding."""
    if kernel.name in FORMULAS and difference > _ROUNDING_OF_FORMULAS * magnitude:
        raise RuntimeError(
            f"The {device} kernels and a plain float64 computation differ by {difference:.3g}. "
            "This is a fault in gpusmo or in the hardware; please report it, and try another "
            "device meanwhile."
        )
    if difference > _ROUNDING_OF_USERS * magnitude:
        raise ValueError(
            f"The {kernel.name} kernel is inconsistent: sums of its values differ by "
            f"{difference:.3g} between readings. It must be symmetric, and K[i, j] must depend on "
            "rows i and j alone."
        )
