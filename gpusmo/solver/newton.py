"""Newton steps, for working sets on which pair steps crawl. They run on the host, in float64.

Where few variables can be free, as under a kernel of low rank, an active-set method finds them one
at a time. Where many are, the primal-dual active-set method of Hintermüller, Ito and Kunisch (2002)
changes them in bulk: it solves for the free variables, fixes all that leave their boxes, and frees
all that pull away from their bounds. A ridge that fades keeps it from cycling.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from gpusmo.kernels.host import interrupts
from gpusmo.kernels.host.active_set import active_set_steps
from gpusmo.kernels.problem import CHANGE, ERROR, GROUP, LEAST, MOST, MOVE, Flags, Floats

# Free variables up to which one at a time is the quicker.
FEW_FREE = 300
# The first ridge, in gaps for each width of a box. More gives shorter and safer steps.
_FIRST_RIDGE = 0.2
# The ridge fades by this factor if at most the next share of the free variables changes sides.
_FADE = 0.3
_QUIET = 0.04
# The least ridge, relative to the diagonal, for the rounding of a block that is only semidefinite.
_LEAST_RIDGE = 1e-13
# After so many steps, they go back to the one with the fewest changes and free no more variables,
# which leads to a feasible point.
_MOST_STEPS = 30
# They do so at once if the changes grow to this many times the fewest, and so many more.
_UNREST, _FEW_CHANGES = 1.5, 20
# The first so many steps do not count, since their changes grow as the ridge fades.
_RESTLESS_STEPS = 8


def newton_steps(
    block: Floats,
    table: Floats,
    goal: float,
    limit: int,
    full_rank: bool,
    late: Callable[[], bool] = lambda: False,
) -> int:
    """Solve one set, as `WorkingSets` describes for whole ones, or stop once it is `late`.

    Returns the number of steps.
    """
    if table[CHANGE].any():
        table[CHANGE] = np.einsum("i,ij->j", table[CHANGE], block)
        table[ERROR] += table[CHANGE]
    steps, free = 0, np.count_nonzero((table[LEAST] < 0) & (table[MOST] > 0))
    if full_rank and free > FEW_FREE:
        steps = _bulk_steps(block, table, goal, min(limit, 2 * _MOST_STEPS), late)
    if not (table[MOVE].any() or late()):
        steps += active_set_steps(block, table, goal, limit - steps)
    table[CHANGE] += np.einsum("i,ij->j", table[MOVE], block)
    return steps


def _bulk_steps(
    block: Floats, table: Floats, goal: float, limit: int, late: Callable[[], bool]
) -> int:
    """Fill the moves, unless no better point is found, as when the kernel is indefinite."""
    least, most, errors = table[LEAST], table[MOST], table[ERROR]
    groups = table[GROUP] == np.unique(table[GROUP, least < most])[:, None]
    moves, memory = np.zeros(len(errors)), np.empty(block.size)
    if not (gap := _gap(table, moves, errors)) > goal:
        return 0
    stiffness = _FIRST_RIDGE / (2 * np.minimum(most, -least).max())
    ridge = stiffness * gap
    before, best, settling = len(moves), 0.0, False
    began, fewest, calmest = 0, np.inf, (moves, errors, ridge)
    for step in range(1, limit + 1):
        interrupts.poll()
        if late():
            return step - 1
        pulled = ((moves == least) & (errors < 0)) | ((moves == most) & (errors > 0))
        pulled &= (least < most) & (np.abs(errors) > goal / 4)
        changes = int(np.count_nonzero((moves < least) | (moves > most) | pulled))
        if step > 1 and not settling:
            if changes < fewest or step <= began + _RESTLESS_STEPS:
                fewest, calmest = changes, (moves, errors, ridge)
            inside = np.count_nonzero((least < moves) & (moves < most))
            unrest = changes > _UNREST * fewest + _FEW_CHANGES
            if settling := bool(unrest or step > _MOST_STEPS):
                moves, errors, ridge = calmest
            else:
                quiet = changes <= _QUIET * inside
                ridge *= _FADE if quiet else _FADE**0.5 if changes < before else 2.0
            before = changes
        free = (least < moves) & (moves < most)
        pulled &= not settling
        free |= pulled
        # Each group needs a free variable to keep its sum.
        free[np.where(groups & (least < most), np.abs(errors) * ~free, np.inf).argmin(axis=1)] = (
            True
        )
        moves = moves.clip(least, most)
        errors = table[ERROR] + block @ moves
        try:
            levels = _step(block, groups, free, ridge, errors, moves, memory)
        except LinAlgError:
            return step
        errors = table[ERROR] + block @ moves
        if ((least <= moves) & (moves <= most)).all():
            if (objective := moves @ (table[ERROR] + errors)) < best:
                table[MOVE], best = moves, objective
            if step > _MOST_STEPS or (gap := _gap(table, moves, errors)) <= goal:
                return step
            if settling:  # start afresh from here
                settling, began, before, ridge = False, step, len(moves), stiffness * gap
        errors -= levels @ groups
    return limit


def _step(
    block: Floats,
    groups: Flags,
    free: Flags,
    ridge: float,
    errors: Floats,
    moves: Floats,
    memory: Floats,
) -> Floats:
    """Move the free variables to where their errors are level, and each group's moves sum to zero.

    Returns the groups' levels.
    """
    rows = free.nonzero()[0]
    matrix = memory[: len(rows) ** 2].reshape(len(rows), -1)
    for k, row in enumerate(rows):  # the factorisation reads one triangle
        block[row].take(rows[: k + 1], out=matrix[k, : k + 1], mode="clip")
    matrix.flat[:: len(rows) + 1] += ridge + _LEAST_RIDGE * np.abs(matrix.diagonal())
    factor = cho_factor(matrix.T, overwrite_a=True, check_finite=False)
    sums = groups[:, rows].astype(np.float64)
    responses = cho_solve(factor, np.vstack([errors[rows], sums]).T, check_finite=False)
    levels = np.linalg.solve(sums @ responses[:, 1:], sums @ responses[:, 0] - groups @ moves)
    step = responses[:, 1:] @ levels - responses[:, 0]
    # An ill-conditioned solve keeps the sums only roughly.
    moves[rows] += step - (sums @ step + groups @ moves) / sums.sum(axis=1) @ sums
    return levels


def _gap(table: Floats, moves: Floats, errors: Floats) -> float:
    rises, falls = moves < table[MOST], moves > table[LEAST]
    return max(
        errors[own & falls].max(initial=-np.inf) - errors[own & rises].min(initial=np.inf)
        for own in (table[GROUP] == 0, table[GROUP] == 1)
    )
