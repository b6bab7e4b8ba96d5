"""Passes over working sets' members: choose them, tabulate them, and take their moves."""

from typing import Any, NamedTuple

import numpy as np

from gpusmo.kernels.host.compiler import claims, inlined, kernel
from gpusmo.kernels.host.simd import at, store
from gpusmo.kernels.problem import CHANGE, ERROR, GROUP, LEAST, MOST, MOVE

# Moves are taken in full if the best length is at least this. From a half on, the objective still
# falls; and a shorter step would leave variables just off the bounds that they were sent to.
_FULL_LENGTH = 0.55
# Relative to the moves, an error in their sum that is only float64's rounding.
_ROUNDING = 1e-13


class Draw(NamedTuple):
    """How a scanned set is drawn from the offers."""

    size: int
    thinning: int  # it draws from one part in so many of the buckets
    turn: int  # which part, counted round and round


@inlined
def _position(state: Any, variable: int) -> int:
    return variable - len(state.outputs) * (variable >= len(state.outputs))


@inlined
def _gradient(state: Any, variable: int) -> float:
    return at(state.outputs, _position(state, variable)) + at(state.linear, variable)


@inlined
def _worst(state: Any, offers: Any, side: int, start: int, stop: int, stride: int) -> Any:
    """The worst of some of a side's offers, as ∓gradient and the variable."""
    worst, holder = -np.inf, -1
    for bucket in range(start, stop, stride):
        variable = offers[side, bucket]
        if variable >= 0:
            value = (2 * side - 1) * _gradient(state, variable)
            if value > worst:
                worst, holder = value, variable
    return worst, holder


@inlined
def _join(variable: int, members: Any, count: int, chosen: Any) -> int:
    if count == len(members) or chosen[variable]:
        return count
    chosen[variable], members[count] = True, variable
    return count + 1


@kernel
def compose(
    queue: Any, live: Any, state: Any, offers: Any, draw: Draw, sets: Any, kept: Any
) -> None:
    """Make each live problem's set from the offers of a scan, newest members first.

    It has the worst pair, the worst violators of a `thinning`-th of the buckets, and the last set's
    free variables, which get up to half of it. `chosen` has a flag a variable, and is left False.
    """
    (size, thinning, turn), (members_of, sizes, chosen) = draw, sets
    groups, buckets = offers.shape[1], offers.shape[3]
    for item in claims(queue):
        problem = live[item]
        members, free = members_of[problem, :size], 0
        for k in range(sizes[problem]):
            variable = kept[free] = members_of[problem, k]
            free += at(state.lower, variable) < at(state.beta, variable) < at(state.upper, variable)
        places = max(1, (size - min(free, size // 2)) // (2 * groups))
        drawn = buckets // thinning
        start, count, gap = turn % thinning * drawn, 2, -np.inf
        for group in range(groups):
            own = offers[problem, group]
            rise, fall = _worst(state, own, 0, 0, buckets, 1), _worst(state, own, 1, 0, buckets, 1)
            if rise[0] + fall[0] > gap:
                gap, members[0], members[1] = rise[0] + fall[0], rise[1], fall[1]
            store(kept, len(kept) - 4 + 2 * group, rise[1])
            store(kept, len(kept) - 3 + 2 * group, fall[1])
        chosen[members[0]] = chosen[members[1]] = True
        for k in range(2 * groups):
            own, side, opposite = offers[problem, k // 2], k % 2, kept[len(kept) - 4 + (k ^ 1)]
            for place in range(places if opposite >= 0 else 0):
                value, variable = _worst(state, own, side, start + place, start + drawn, places)
                if value > (2 * side - 1) * _gradient(state, opposite):
                    count = _join(variable, members, count, chosen)
        for k in range(free):
            count = _join(kept[k], members, count, chosen)
        for k in range(count):
            chosen[members[k]] = False
        sizes[problem] = count


@kernel
def tabulate(
    queue: Any, spans: Any, variables: Any, state: Any, levels: Any, table: Any, positions: Any
) -> None:
    """Fill the table, and each member's position. Problem p has members spans[p] to spans[p + 1].

    Errors are measured from the level, so that those that matter keep their digits in float32.
    """
    for problem in claims(queue):
        for k in range(spans[problem], spans[problem + 1]):
            variable = variables[k]
            beta, lower = at(state.beta, variable), at(state.lower, variable)
            group = int(state.grouped and lower < 0)
            table[LEAST, k], table[MOST, k] = lower - beta, at(state.upper, variable) - beta
            table[ERROR, k] = _gradient(state, variable) - levels[group, problem]
            table[GROUP, k], table[CHANGE, k], table[MOVE, k] = group, 0.0, 0.0
            positions[k] = _position(state, variable)


@kernel
def balance_moves(queue: Any, offsets: Any, table: Any) -> None:
    """Make each group's moves in each set sum to zero in float64. An item is a set.

    What the block's precision left over goes to the moved member that is farthest from its limits
    or, if all are at one, to the largest move that it shortens.
    """
    for item in claims(queue):
        for group in range(2):
            excess = size = 0.0
            for k in range(offsets[item], offsets[item + 1]):
                move = table[MOVE, k] * (table[GROUP, k] == group)
                excess, size = excess + move, max(size, abs(move))
            if abs(excess) <= _ROUNDING * size:
                continue
            taker, best = -1, (0.0, 0.0)
            for k in range(offsets[item], offsets[item + 1]):
                move, least, most = table[MOVE, k], table[LEAST, k], table[MOST, k]
                if move != 0 and table[GROUP, k] == group:
                    fits = least - _ROUNDING * size <= move - excess <= most + _ROUNDING * size
                    merit = (min(move - least, most - move), abs(move))
                    if fits and merit > best:
                        taker, best = k, merit
            if taker < 0:
                for k in range(offsets[item], offsets[item + 1]):
                    table[MOVE, k] *= table[GROUP, k] != group
                continue
            move = table[MOVE, taker] - excess
            for limit in table[LEAST, taker], table[MOST, taker]:
                move = limit if abs(move - limit) <= _ROUNDING * size else move
            table[MOVE, taker] = move


@kernel
def take_moves(
    queue: Any, spans: Any, variables: Any, state: Any, table: Any, change: Any, lengths: Any
) -> None:
    """Move β. Where lengths[p] comes in as NaN, it is first set by an exact line search.

    With d the moves and `change` K·d, the objective falls most at −Eᵀd / dᵀKd.
    """
    for problem in claims(queue):
        first, stop, length = spans[problem], spans[problem + 1], lengths[problem]
        if length != length:
            slope = bend = 0.0
            for k in range(first, stop):
                slope += table[MOVE, k] * table[ERROR, k]
                bend += table[MOVE, k] * at(change, _position(state, variables[k]))
            length = max(-slope / bend, 0.0) if bend > 0 else 0.0
            if slope + max(_FULL_LENGTH * bend, bend / 2) <= 0:
                length = 1.0
            lengths[problem] = length
        for k in range(first, stop):
            variable, move = variables[k], length * table[MOVE, k]
            lower, upper = at(state.lower, variable), at(state.upper, variable)
            beta = min(max(at(state.beta, variable) + move, lower), upper)
            beta = upper if move == table[MOST, k] else lower if move == table[LEAST, k] else beta
            store(state.beta, variable, beta)
