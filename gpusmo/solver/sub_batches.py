"""Descend on a batch's problems, as many side by side as the memory budget allows."""

import copy

import numpy as np

from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import Batch, Floats, Ints
from gpusmo.solver.gram import Gram
from gpusmo.solver.precision import HOPELESS, Operator
from gpusmo.solver.rounds import Method, descend, make_resident
from gpusmo.solver.screening import screen
from gpusmo.solver.statistics import OutOfTimeError, Statistics

# Below this, halving the budget after running out of memory has nothing left to give.
_LEAST_BUDGET = 1 << 20


def run_sub_batches(
    operator: Operator,
    batch: Batch,
    goals: Floats,
    method: Method,
    statistics: Statistics,
    lag: Floats | None,
    errors: Floats | None,
) -> None:
    """`descend` on the problems with a finite goal.

    If there are `errors`, rows may be screened, and the errors that this leaves are put there. The
    batch changes only when a sub-batch ends, so one that runs out of memory can be run again.
    """
    gram, waiting, late = operator.gram, np.isfinite(goals).nonzero()[0], False
    screens = errors is not None and method.shrinking and not method.settled

    def run(problems: Ints, rough: Gram | None) -> None:
        nonlocal late
        whole = len(problems) == len(batch)
        part, positions = (copy.copy(batch), slice(None)) if whole else batch.take(problems)
        assert batch.outputs is not None and part.outputs is not None
        part.beta, part.outputs = part.beta.copy(), part.outputs.copy()
        task = part, goals[problems], method, statistics, None if lag is None else lag[positions]

        def check() -> None:
            if operator.magnitude > HOPELESS and (
                statistics.stalled.any() or statistics.gap.max() > HOPELESS
            ):
                raise operator.overflow()
            if part.beta.any():  # else there is no model to return yet
                statistics.check_time()

        try:
            with statistics.narrowed(problems, part, positions), interrupts.checked(check):
                statistics.note_part()  # an attempt that ran out of memory went elsewhere
                if rough is None or errors is None:
                    descend(gram, *task)
                else:
                    errors[positions] = screen(gram, rough, operator.kernel, *task)
        except OutOfTimeError:
            late = True
            gram.release()
        batch.beta[:, positions], batch.outputs[positions] = part.beta, part.outputs

    while len(waiting):
        try:
            plan, rough = method.plan(gram, batch, lag is not None), None
            if plan.resident and len(batch) > plan.sub_batch:
                make_resident(gram, method, statistics)
                plan = method.plan(gram, batch, lag is not None)
            if screens and plan.screens and not plan.resident:
                rough = statistics.timed("prepare", gram.rough)
            while len(waiting):
                run(waiting[: plan.sub_batch], rough)
                waiting = waiting[plan.sub_batch :]
        except MemoryError:
            if method.budget.total <= _LEAST_BUDGET:
                raise
            method.budget.total //= 2
            gram.release()
    if late:
        raise OutOfTimeError
