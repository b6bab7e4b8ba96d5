"""Apply the accuracy rule to a solved batch: its gap and held-out outputs become true."""

import math
from typing import NamedTuple

import numpy as np

from gpusmo.kernels.problem import EPSILON, Batch, Flags, Floats, Precision, summed
from gpusmo.solver.accuracy import audit, check_agreement
from gpusmo.solver.gram import Gram
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.precision import Operator
from gpusmo.solver.statistics import Statistics

# Descents aim at this share of tol.
AIM = 0.9
# The true gap may be this many times tol. Errors that cannot carry it further are left alone.
_PROMISE = 1.1
# With kernel values at hand, a descent to at least this share of tol is quicker than a refresh.
_LEAST_SHARE = 0.25
# Rows within this many times their error of violating the KKT conditions are refreshed.
_BAND = 10
# So are all the support vectors, for an exact objective, if that adds at most this share of work.
_CHEAP_REFRESH = 0.025
# A held-out output, or a prediction, may be in error by this share of tol.
_ALLOWED = 0.8
# Where many equal terms round the same way, their error is about this share of Σ|Kβ| in float32.
_COHERENT_ROUNDING = 2e-8
# Rows in all from which thresholds are taken when time has run out, and the fewest a problem.
_SAMPLED_ROWS = 512
_LEAST_SAMPLED = 8

# Rounding in Σβ leaves one variable up to this share of Σ|β| away from its bound.
_STRAY = 1e-11
# It is put back, unless that is more than this share of its box, or of tol in the outputs.
_NEGLIGIBLE = 1e-3


def snap_to_bounds(batch: Batch, magnitude: float) -> None:
    """Put the variables that only rounding has left free on their bounds. `magnitude` bounds |K|.

    Where no other is free, such a one would pin b to an end of the interval that it may lie in.
    Balanced classes at a small C would then all get one label.
    """
    free = np.flatnonzero((batch.lower < batch.beta) & (batch.beta < batch.upper))
    beta, lower, upper = (part.take(free) for part in (batch.beta, batch.lower, batch.upper))
    distances = np.minimum(beta - lower, upper - beta)
    if not (near := distances < _NEGLIGIBLE * (upper - lower)).any():
        return
    reach = _STRAY * batch.total(np.abs(batch.beta))
    reach = np.minimum(reach, _NEGLIGIBLE * batch.tol / (magnitude or 1.0))
    near &= distances < reach[batch.offsets.searchsorted(free % batch.beta.shape[1], "right") - 1]
    batch.beta.put(free[near], np.where(beta - lower < upper - beta, lower, upper)[near])


class Verdict(NamedTuple):
    kkt: Optimality
    noise: float  # float64's, in the outputs that matter
    doubt: float = 0.0  # what rounding may add to the gap, where that was not mended

    def goals(self, tol: Floats) -> Floats:
        """For the next descent: gaps that leave room for the doubt."""
        return np.maximum(AIM * np.minimum(tol, _PROMISE * tol - self.doubt), self.noise)


class Verifier:
    """Lasts as long as a Solver."""

    def __init__(self, operator: Operator, statistics: Statistics) -> None:
        self._operator, self._statistics = operator, statistics
        self._points, self._kernel = operator.points, operator.kernel
        self._turn = 0
        # By precision. It never falls, because a warm start keeps the last solve's errors.
        self._roundoffs: dict[Precision, float] = {}
        self.float32_limit = math.inf

    def verify(self, batch: Batch, changed: Flags, rough: Floats | None) -> Verdict:
        """Refresh the changed problems' outputs where needed.

        `rough` has the errors that screening has left, and is cleared where they are mended.
        """
        self._turn += 1
        gram, kkt, tol = self._operator.gram, Optimality(batch), float(batch.tol.min())
        norms, precision = gram.norms, gram.precision
        check = self._statistics.timed(
            "audit", audit, self._points, self._kernel, batch, norms, precision, self._turn, rough
        )
        noise = 4 * EPSILON * max(float(batch.linear.max()), -float(batch.linear.min()))
        if not np.isfinite(check.drifts(batch)).all():
            return Verdict(kkt, math.inf)
        roundoff = max(check.roundoff(batch, norms, precision), self._roundoffs.get(precision, 0.0))
        self._roundoffs[precision] = roundoff
        if precision is np.float32:
            sound = _COHERENT_ROUNDING * check.magnitude <= tol
            self.float32_limit = min(self.float32_limit, sound * _ALLOWED * tol / roundoff)
        worst = float(check.sensitivity(norms.max(keepdims=True))[0])
        # A later descent may have brought rows that were screened out near to the margin.
        doubtful = np.zeros(batch.beta.shape[1], np.bool_)
        if rough is not None and rough.any():
            doubtful = (rough > 0) & (kkt.slacks.min(axis=0) <= rough)
        if roundoff * worst <= (1 - AIM) * tol and not doubtful.any():
            return Verdict(kkt, noise)

        errors, slacks = roundoff * check.sensitivity(norms)[batch.rows], kkt.slacks.min(axis=0)
        tols, gaps = batch.tol.repeat(batch.sizes), kkt.gap.repeat(batch.sizes)
        harmless = np.maximum((1 - AIM) * tols, (_PROMISE * tols - gaps.clip(0)) / 2)
        stale = (errors > harmless) & (slacks <= gaps + _BAND * errors)
        at_hand = gram.values.costs.in_memory or gram.cache is not None
        if self._turn == len(batch) == 1 and at_hand and stale.any() and not doubtful.any():
            doubt = 2 * float(errors[stale].max())
            if _PROMISE - doubt / tol >= _LEAST_SHARE and kkt.gap[0] <= tol:
                return Verdict(kkt, noise, doubt)
        support, work = batch.beta.any(axis=0), self._statistics.counts.kernel_values
        if stale.any() and (batch.total(support) ** 2).sum() < _CHEAP_REFRESH * work:
            stale |= support
        stale |= doubtful | ((slacks == np.inf) & (errors > _ALLOWED * tols))
        stale &= changed.repeat(batch.sizes)
        if not stale.any():
            return Verdict(kkt, noise)
        stale[check.positions] = True
        self._statistics.timed("refresh", self._refresh, gram, batch, stale)
        if rough is not None:
            rough[stale] = 0.0
        # Two float64 computations now stand side by side, and differ only by rounding.
        drifts, kkt = check.drifts(batch), Optimality(batch)
        difference = float(drifts.max()) - tol
        check_agreement(self._kernel, gram.backend.name, difference, check.magnitude + worst)
        matters = kkt.slacks[:, check.positions].min(axis=0) <= tol + _BAND * drifts
        return Verdict(kkt, float(drifts.max(where=matters, initial=noise)))

    def sampled_levels(self, batch: Batch) -> Floats:
        """`Optimality.levels` from a few rows of each problem, whose outputs are computed now."""
        assert batch.outputs is not None
        count = max(_LEAST_SAMPLED, _SAMPLED_ROWS // len(batch))
        sample = np.zeros(len(batch.outputs), np.bool_)
        movable = (batch.lower < batch.upper).any(axis=0)
        free = ((batch.lower < batch.beta) & (batch.beta < batch.upper)).any(axis=0)
        for kind in movable, free:
            positions = np.flatnonzero(kind)
            edges = positions.searchsorted(batch.offsets)
            picks = edges[:-1, None] + np.diff(edges)[:, None] * np.arange(count) // count
            sample[positions[picks[np.diff(edges) > 0]]] = True
        batch.outputs[sample] = self._operator.gram.product(batch, sample, summed(batch.beta))
        problems = np.arange(len(batch))
        part = batch.restrict(
            sample.nonzero()[0], batch.lists(sample).offsets, problems[:, None], problems
        )
        return Optimality(part).levels

    def _refresh(self, gram: Gram, batch: Batch, stale: Flags) -> None:
        """Compute some outputs again from β, in float64."""
        assert batch.outputs is not None
        if gram.precision is not np.float64:
            needed = np.zeros(len(self._points.rows), np.bool_)
            needed[batch.rows[stale | batch.beta.any(axis=0)]] = True
            gram = self._operator.load(self._points.take(needed.nonzero()[0]), np.float64)
            gram = gram.subset(np.maximum(needed.cumsum() - 1, 0))
        self._statistics.recompute(gram, batch, stale)
