"""Problems so small that planning and auditing them would take longer than solving them."""

import numpy as np

from gpusmo.kernels.problem import EPSILON, FORMULAS, Batch, Floats
from gpusmo.solver.descent import Descent
from gpusmo.solver.gram import Gram
from gpusmo.solver.memory import Budget
from gpusmo.solver.plan import TINY_PROBLEM, Plan
from gpusmo.solver.precision import Operator
from gpusmo.solver.records import Settings
from gpusmo.solver.statistics import Statistics
from gpusmo.solver.verification import AIM
from gpusmo.solver.working_sets import whole_problems

# The most variables in a batch of tiny problems.
_BATCH = 2048
# Pair steps for each variable before the round loop takes over, with its Newton steps in reserve.
_STEPS = 32
# The share of tol that rounding may take up at worst.
_NEGLIGIBLE = 0.02


def is_tiny(gram: Gram, batch: Batch, settings: Settings) -> bool:
    """Not on a GPU, whose arithmetic is always audited, nor if the user says how to take steps."""
    return (
        batch.beta.size <= _BATCH
        and batch.sizes.max() * len(batch.beta) <= TINY_PROBLEM
        and gram.precision is np.float64
        and gram.backend.name == "cpu"
        and settings.selection == "second_order"
        and settings.working_set_size is None
    )


def needs_no_audit(operator: Operator, batch: Batch, steps: int) -> bool:
    """Whether the outputs are true even if every rounding, since they were zero, went one way."""
    kernel, points, gram = operator.kernel, operator.points, operator.gram
    if kernel.name not in FORMULAS:
        return False
    growth = kernel.degree + 1.0 if kernel.name == "poly" else 1.0
    if kernel.radial or kernel.name == "sigmoid":
        growth += 4 * kernel.rate * float(gram.norms.max())
    roundings = growth * (points.data.shape[1] + 8) + steps + TINY_PROBLEM
    terms = operator.magnitude * TINY_PROBLEM * float((batch.upper - batch.lower).max())
    return bool(EPSILON * roundings * terms <= _NEGLIGIBLE * batch.tol.min())


def solve_whole(
    gram: Gram, batch: Batch, budget: Budget, statistics: Statistics, lag: Floats | None
) -> None:
    """Take one round, with each problem as its own working set."""
    plan = Plan(TINY_PROBLEM, TINY_PROBLEM, TINY_PROBLEM, len(batch), budget.total // 4)
    descent = Descent(gram, batch, plan, "second_order", budget)
    members = whole_problems(batch, np.ones(len(batch), np.bool_))
    limits = np.minimum(_STEPS * len(batch.beta) * batch.sizes, statistics.steps_left())
    levels = np.zeros((1 + batch.grouped, len(batch)))
    proposal = statistics.timed(
        "step", descent.solve, members, levels, AIM * batch.tol, limits, lag
    )
    descent.update(proposal)
    statistics.count_round(proposal.steps, int(proposal.steps.max()))
