"""The Gram operator: some rows of a back end's kernel values, and what is kept of them."""

import copy
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gpusmo.kernels.arrays import to_host
from gpusmo.kernels.problem import (
    Array,
    Batch,
    Flags,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
    WorkingSets,
)
from gpusmo.kernels.protocol import Backend, CachedRows, Values
from gpusmo.solver.cache import Directory
from gpusmo.solver.locality import localised
from gpusmo.solver.memory import Budget
from gpusmo.solver.newton import FEW_FREE

# Rows whose kernel values stand in for a sketch where there are no features.
_LANDMARKS = 32
# Pivots below this share of the largest value do not count towards a rank. float32 could make them.
_RANK_FLOOR = 3e-6


class RowCache(NamedTuple):
    directory: Directory
    values: Array  # flat, on the device


class _Source:
    """What an operator shares with its subsets."""

    def __init__(self, backend: Backend, values: Values, size: int) -> None:
        self.backend, self.values, self.size = backend, values, size

    @functools.cached_property
    def sketch(self) -> Array:
        if (sketch := self.values.sketch()) is not None:
            return sketch
        everything = np.arange(self.size)
        landmarks = everything[:: math.ceil(self.size / _LANDMARKS)]
        out = self.backend.empty(len(landmarks) * self.size, self.values.precision)
        places = np.arange(len(landmarks)) * self.size
        self.values.write(Lists.single(everything), Lists.single(landmarks), places, out)
        values = self.backend.fetch(out).reshape(-1, self.size).T
        return np.ascontiguousarray(values / (np.abs(values).max() or 1.0), np.float32)


class Gram:
    """Row k is row `order[k]` of the values, or row k itself with no order."""

    def __init__(self, backend: Backend, values: Values, size: int) -> None:
        self.backend, self.values, self.size = backend, values, size
        self.precision, self.itemsize = values.precision, np.dtype(values.precision).itemsize
        self.cache: RowCache | None = None
        self.is_rough = False
        self.linear_points: Points | None = None  # all its rows, if the kernel is linear
        self._order: Ints | None = None
        # The same for the source's values, which may no longer be `values`.
        self._points: Ints | None = None
        self._source = _Source(backend, values, size)

    def subset(self, rows: Ints) -> "Gram":
        """The operator of these rows, which may repeat."""
        part = copy.copy(self)
        part.size, part.cache, part._order = len(rows), None, self.mapped(rows)
        part.linear_points = None
        part._points = rows if self._points is None else self._points[rows]
        return part

    def rough(self) -> "Gram | None":
        """The same operator on `Values.rough`, if there are such."""
        if (values := self.values.rough()) is None:
            return None
        self.release()
        other = copy.copy(self)
        other.values, other.cache, other.is_rough = values, None, True
        other._source = _Source(self.backend, values, self._source.size)
        return other

    def make_resident(self, budget: Budget) -> None:
        """Compute every value now and keep it, if there is memory for that."""
        self.release()
        if (matrix := budget.claim(self.size**2, self.precision)) is not None:
            rows = Lists.single(self.mapped(np.arange(self.size)))
            self.values.write(rows, rows, np.arange(self.size) * self.size, matrix)
            self.values, self._order = self.backend.stored(matrix, self.size, self.precision), None

    def mapped(self, rows: Ints) -> Ints:
        """The same rows, in the numbering of `values`."""
        return rows if self._order is None else self._order[rows]

    def lists(self, lists: Lists) -> Lists:
        """The same lists, in the numbering of `values`."""
        return lists if self._order is None else Lists(self._order[lists.rows], lists.offsets)

    @property
    def norms(self) -> Floats:
        """The rows' `Values.norms`, from before any matrix was made resident."""
        norms = self._source.values.norms
        return norms if self._points is None else norms[self._points]

    def sketched(self, rows: Ints) -> tuple[Array, Ints]:
        """Points that lie close where rows are alike, and these rows' numbers among them."""
        rows = rows if self._points is None else self._points[rows]
        if (own := self._source.values.sketch_of(rows)) is not None:
            return own, np.arange(len(rows))
        return self._source.sketch, rows

    @functools.cached_property
    def _sample(self) -> Floats:
        return self.block(np.arange(self.size)[:: self.size // _LANDMARKS + 1]).astype(np.float64)

    @functools.cached_property
    def coupling(self) -> float:
        """The mean size of a kernel value between two rows, relative to those on the diagonal."""
        sample = np.abs(self._sample)
        return float((sample.sum() / (sample.trace() or 1.0) - 1) / len(sample))

    @functools.cached_property
    def spread(self) -> float:
        """The median squared distance between two rows in the kernel's space, by a sample."""
        diagonal = self._sample.diagonal()
        return abs(float(np.median(diagonal + diagonal[:, None] - 2 * self._sample)))

    @functools.cached_property
    def is_full_rank(self) -> bool:
        """Whether, by a sample, far more variables can be free than the active-set method suits."""
        if self.size <= FEW_FREE:
            return False
        sample = self.block(np.linspace(0, self.size - 1, FEW_FREE).astype(np.int64)).astype(
            np.float64
        )
        rank = lapack.dpstrf(sample, tol=_RANK_FLOOR * np.abs(sample).max())[2]
        return bool(2 * rank > FEW_FREE)

    def multiply(self, targets: Lists, sources: Lists, weights: Floats) -> Floats:
        """K[targets[t], sources[t]] @ weights[t] for each t, end to end."""
        sums = self.backend.zeros(len(targets.rows))
        self.values.add(self.lists(targets), self.lists(sources), weights, sums)
        return self.backend.fetch(sums)

    def product(self, batch: Batch, targets: Flags, weights: Floats) -> Floats:
        """Each problem's K·weights at the chosen positions. `weights` is given by position."""
        sources = weights != 0
        return self.multiply(batch.lists(targets), batch.lists(sources), weights[sources])

    def block(self, rows: Ints) -> Array:
        """K[rows, rows] on the host."""
        members = Lists.single(self.mapped(rows))
        out = self.backend.empty(len(rows) ** 2, self.precision)
        self.values.write(members, members, np.arange(len(rows)) * len(rows), out)
        return self.backend.fetch(out).reshape(len(rows), -1)

    def solve_sets(self, sets: WorkingSets, room: int, cached: CachedRows | None) -> Ints:
        """The back end's pair steps on sets of this operator's rows."""
        mapped = sets._replace(rows=self.mapped(sets.rows))
        return self.backend.solve_sets(self.values, mapped, room, cached)

    def release(self) -> None:
        """Forget the cached rows, and give back their memory."""
        self.cache = None


def load_gram(
    backend: Backend,
    kernel: Kernel,
    room: int,
    points: Points,
    precision: Precision,
    solving: bool = False,
) -> Gram:
    """The operator of some points. Its products take at most `room` bytes of scratch."""
    values = backend.values(points, kernel, precision, room, solving)
    if kernel.name == "precomputed":
        values.norms = np.abs(to_host(points.data.diagonal()), dtype=np.float64)
        return Gram(backend, values, len(points.data)).subset(points.rows)
    if not backend.costs.shards:  # or else each shard skips its own terms
        values = localised(values, points, kernel)
    gram = Gram(backend, values, len(points.rows))
    gram.linear_points = points if kernel.name == "linear" else None
    return gram
