"""Find the support on rough kernel values, and solve exactly on the rows that are near the margin.

Most rows only have to be shown to lie outside the margin, and rough outputs show that if they clear
it by more than their error. The error is measured, on all the rows that have both kinds of output.
"""

from dataclasses import replace

import numpy as np

from gpusmo.kernels.problem import Batch, Floats, Kernel, summed
from gpusmo.solver.accuracy import Sensitivity, rough_errors
from gpusmo.solver.descent import Descent
from gpusmo.solver.gram import Gram
from gpusmo.solver.optimality import Optimality
from gpusmo.solver.rounds import Method, descend, descend_on
from gpusmo.solver.statistics import Statistics

# The gap at which rough values have told what they can.
_ROUGH_GAP = 0.1
# Rows, beside the support, that give a first measure of the error.
_SAMPLE = 128


def screen(
    gram: Gram,
    rough: Gram,
    kernel: Kernel,
    batch: Batch,
    goals: Floats,
    method: Method,
    statistics: Statistics,
    lag: Floats | None,
) -> Floats:
    """`descend`. Returns the most error in each output that is left rough, and 0 for the rest."""
    assert batch.outputs is not None
    steps = rough.values.steps[rough.mapped(batch.rows)]
    # The rough values stay in their cache, for the changes that exact ones make.
    method = replace(method, budget=method.budget.halved())
    descend(rough, batch, np.maximum(goals, _ROUGH_GAP), method, statistics, lag)
    statistics.forgive()
    kkt, estimates, weights = Optimality(batch), batch.outputs.copy(), summed(batch.beta).copy()
    support, norms = weights != 0, gram.norms[batch.rows]
    edges = batch.lists(support).offsets
    sensitivities = Sensitivity(kernel, weights[support], norms[support], edges, np.float32)(norms)

    known = np.zeros(len(norms), np.bool_)
    exact = np.zeros(len(norms), np.bool_)
    known[:: len(known) // _SAMPLE + 1] = True
    batch.outputs[known] = statistics.timed("screen", gram.product, batch, known, weights)
    while True:
        errors = rough_errors(sensitivities, steps, known, (batch.outputs - estimates)[known])
        bands = errors + (kkt.gap / 2 + 2 * batch.tol).repeat(batch.sizes)
        fresh = (~(kkt.slacks.min(axis=0) > bands) | support) & ~exact
        if not fresh.any():
            return np.where(exact, 0.0, errors)
        if exact.any():
            batch.outputs[fresh] = statistics.timed("screen", gram.product, batch, fresh, weights)
            live, lag = Optimality(batch).gap > goals, None
        else:
            batch.outputs[fresh], live, lag = 0.0, np.ones(len(batch), np.bool_), weights
        known = exact = exact | fresh
        if live.any():
            method = replace(method, settled=True, needs_matrix=lag is not None)
            kept = exact & live.repeat(batch.sizes)
            descend_on(gram, batch, kept, goals, method, statistics, lag)
            if exact.all():
                return np.zeros(len(exact))
            follower = replace(batch, outputs=estimates)
            descent = Descent(
                rough, follower, method.plan(rough, follower), method.rule, method.budget
            )
            statistics.timed("reconstruct", descent.follow, summed(batch.beta) - weights)
        batch.outputs[~exact] = estimates[~exact]
        kkt, weights = Optimality(batch), summed(batch.beta).copy()
