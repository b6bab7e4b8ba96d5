"""Working sets chosen by nearness, to the margin or to the worst violator.

Each takes the place of the set that `selection` chose, and keeps its worst pair.
"""

from dataclasses import dataclass

import numpy as np

from gpusmo.kernels.cpu.selection import GAP, LEVEL
from gpusmo.kernels.problem import Batch, Floats, Ints, Lists
from gpusmo.kernels.protocol import Gram

# A variable at a bound may join if it is within this share of the gap of violating.
_NEIGHBOUR_SLACK, _MARGIN_SLACK = 0.02, 0.1


@dataclass(frozen=True)
class Nearness:
    """A view of a descent's state. `sets` and `sizes` are rewritten, a problem at a time."""

    batch: Batch
    beta: Floats
    outputs: Floats
    measures: Floats
    sets: Ints
    sizes: Ints

    def take_margin(self, problem: int, most: int) -> None:
        """Take every variable that is in play, and those that are likely to join them."""
        self._take(problem, *self._near_play(problem, _MARGIN_SLACK), most)

    def take_neighbours(self, problem: int, most: int, gram: Gram) -> None:
        """Take the variables in play that lie nearest to the worst one.

        A radial kernel is ill-conditioned along directions that trade nearby rows against each
        other, and a set spread over all the data holds few of those.
        """
        variables, slacks = self._near_play(problem, _NEIGHBOUR_SLACK)
        rows = self.batch.rows.take(variables, mode="wrap")
        centre = Lists.single(rows[slacks.argmin(0, keepdims=True)])
        self._take(problem, variables, gram.multiply(Lists.single(rows), centre, -np.ones(1)), most)

    def _near_play(self, problem: int, share: float) -> tuple[Ints, Floats]:
        """The variables within a share of the gap of violating, and how far each one is from it."""
        batch, measures = self.batch, self.measures
        own = slice(*batch.offsets[problem : problem + 2])
        groups = (batch.lower[:, own] < 0).astype(np.intp) if batch.grouped else 0
        errors = self.outputs[own] + batch.linear[:, own]
        errors -= measures[LEVEL + groups, problem]
        slack, beta = share * measures[GAP, problem], self.beta[:, own]
        rising = (beta < batch.upper[:, own]) & (errors <= slack)
        falling = (beta > batch.lower[:, own]) & (errors >= -slack)
        near = (rising | falling).ravel().nonzero()[0]
        variables, errors_near = near + own.start, errors.take(near)
        variables[near.searchsorted(errors.shape[1]) :] += len(self.outputs) - errors.shape[1]
        slacks = np.minimum(
            np.where(rising.take(near), errors_near, np.inf),
            np.where(falling.take(near), -errors_near, np.inf),
        )
        return variables, slacks

    def _take(self, problem: int, variables: Ints, remoteness: Floats, most: int) -> None:
        one, other = self.sets[problem, :2]
        if len(variables) > most - 2:
            variables = variables[np.sort(remoteness.argpartition(most - 2)[: most - 2])]
        members = np.append((one, other), variables[(variables != one) & (variables != other)])
        self.sets[problem, : len(members)] = members
        self.sizes[problem] = len(members)
