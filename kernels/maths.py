"""The kernel formulas and the pair step, written once for every back end.

This is plain Python, in the subset that Numba and `cupyx.jit` both compile. Each back end puts its
own instructions in place of the five primitives below. As it stands it runs on NumPy and CuPy
arrays, which is how the audit uses it. Literals take the precision of the values beside them.
"""

from typing import Any

import numpy as np

# A float32 or float64 scalar, a SIMD vector or an array.
Real = Any

LINEAR, POLY, RBF, SIGMOID, LAPLACIAN, TANIMOTO = range(6)

# Positive in float32, and far below any curvature or squared norm that matters.
TINY = 1e-30
# The most coordinates in a row's sketch. More keep neighbours together better, and cost more.
SKETCH_WIDTH = 64

PRIMITIVES = ("exp2", "tanh", "fabs", "fmax", "fmin")


def exp2(x: Real) -> Real:
    return np.exp2(x)


def tanh(x: Real) -> Real:
    return np.tanh(x)


def fabs(x: Real) -> Real:
    return np.absolute(x)


def fmax(x: Real, y: Real) -> Real:
    return np.maximum(x, y)


def fmin(x: Real, y: Real) -> Real:
    return np.minimum(x, y)


def overlap(x: Real, z: Real) -> Real:
    """One feature's term of the Laplacian kernel's "product": (|x| + |z| − |x − z|) / 2.

    It is zero where either value is, and ‖x − z‖₁ = ‖x‖₁ + ‖z‖₁ − 2 Σ overlap, so the code for
    dot products and squared norms serves for L1 distances too, dense and sparse.
    """
    return fabs(fmin(fmax(z, fmin(x, 0.0)), fmax(x, 0.0)))


def radial(product: Real, norms: Real, rate: Real) -> Real:
    """The RBF and Laplacian kernels. `norms` is the sum of both rows'; `rate` is γ·log₂e."""
    return exp2(rate * fmin(2.0 * product - norms, 0.0))


def polynomial(product: Real, gamma: Real, coef0: Real, degree: int) -> Real:
    base = gamma * product + coef0
    power = 0.0 * base + 1.0
    remaining = degree
    while remaining > 0:
        if remaining & 1:
            power = power * base
        remaining = remaining >> 1
        if remaining > 0:
            base = base * base
    return power


def kernel_value(
    kind: int, product: Real, norms: Real, rate: Real, coef0: Real, degree: int
) -> Real:
    """K(x, z) from Σ x·z and ‖x‖² + ‖z‖²; for the Laplacian, from Σ overlap and ‖x‖₁ + ‖z‖₁.

    `rate` is γ, times log₂e if radial. A caller that has the distance itself passes it as
    `norms`, with a zero product. Two empty rows have Tanimoto similarity 1.
    """
    value = product
    if kind == RBF or kind == LAPLACIAN:  # noqa: SIM109 (cupyx.jit has no `in`)
        value = radial(product, norms, rate)
    elif kind == POLY:
        value = polynomial(product, rate, coef0, degree)
    elif kind == SIGMOID:
        value = tanh(rate * product + coef0)
    elif kind == TANIMOTO:
        value = (product + TINY) / (norms - product + TINY)
    return value


def least_curvature(k_ii: Real, epsilon: Real) -> Real:
    """τ, which stands in for an η that is negative, zero or lost in the rounding of K_ii."""
    return epsilon * fabs(k_ii) + TINY


def curvature(k_ii: Real, k_jj: Real, k_ij: Real, tau: Real) -> Real:
    """η, the objective's second derivative along the pair's direction."""
    return fmax(k_ii + k_jj - 2.0 * k_ij, tau)


def pair_score(excess: Real, eta: Real) -> Real:
    """Twice the fall in the objective from an unclipped step, with the sign of E_j − E_i."""
    return excess * fabs(excess) / eta


def pair_step(excess: Real, eta: Real, room_i: Real, room_j: Real) -> Real:
    """How much to move from β_j to β_i, where `excess` is E_j − E_i."""
    return fmin(excess / eta, fmin(room_i, room_j))


def advanced(move: Real, step: Real, limit: Real, slack: Real) -> Real:
    """A scalar move after a step towards its limit. Within a relative `slack` it gets there.

    Rooms that differ by a rounding must both be used up, or one variable would pass for free.
    """
    return limit if fabs(step) * (1.0 + slack) >= fabs(limit - move) else move + step


def sketch_sign(column: int) -> int:
    """±1, as if at random. A count sketch adds feature k, so signed, to place k mod its width."""
    return ((column * 0x2545F491 >> 29) & 2) - 1
