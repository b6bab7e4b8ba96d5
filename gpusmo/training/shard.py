"""One device's part of a sharded fit: its rows, as the targets of sums whose sources are sent."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpusmo.data.devices import backend_for
from gpusmo.data.inputs import row_bytes
from gpusmo.kernels.arrays import joined_rows
from gpusmo.kernels.problem import (
    CHANGE,
    Array,
    Counts,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
    WorkingSets,
)
from gpusmo.kernels.protocol import Backend, ValueCosts, Values
from gpusmo.solver.locality import local_order, localised

T = TypeVar("T")

# The share of a GPU for rows that stay on it. The other rows pass through it for every sum.
RESIDENT_SHARE = 0.5
# As shares of that: a chunk that passes through, or a chunk of sources; and the scratch memory.
_CHUNK_SHARE, _SCRATCH_SHARE = 1 / 8, 1 / 4
# Below this, halving the room after running out of memory has nothing left to give.
_LEAST_ROOM = 1 << 12


class Recipe(NamedTuple):
    """All that makes kernel values of some rows."""

    kernel: Kernel
    precision: Precision
    centre: Floats | None

    def values(self, backend: Backend, data: Array, room: int, rows: Ints | None = None) -> Values:
        points = Points(data, np.arange(data.shape[0]) if rows is None else rows, self.centre)
        return backend.values(points, self.kernel, self.precision, room)

    def sketch(self, data: Array) -> Array:
        """On the CPU in float64, where every part of X gets the same form."""
        double = self._replace(precision=np.float64)
        return double.values(backend_for("cpu", None, 0), data, 0).sketch()


class Summary(NamedTuple):
    device: str
    norms: Floats
    costs: ValueCosts
    largest_sets: dict[int, int]  # as in `DeviceCosts`


class Shard:
    """Some `rows` of a block of X. All else in it is made from its arguments when first needed.

    So Dask may move it, or spill it. Each task returns its result and the work that it did.
    """

    def __init__(self, block: Array, rows: Ints, recipe: Recipe, device: str, work: float) -> None:
        self._arguments = block, rows, recipe, device, work
        self._block, self._rows, self._recipe = block, rows, recipe
        self._backend = backend_for(device, block, work)
        self._row_bytes = row_bytes(block, recipe.precision)
        with self._backend.activate():
            self._allow(int(RESIDENT_SHARE * self._backend.memory()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, self._arguments

    def __sizeof__(self) -> int:
        """Dask weighs this when it chooses where a task runs."""
        return int(self._block.shape[0] * self._row_bytes)

    def summary(self) -> tuple[Summary, Counts]:
        return self._task(self._summary)

    def targets(self, lists: Lists) -> Lists:
        """Run as a task, this leaves the lists beside the shard, for round after round."""
        return lists

    def add(
        self, targets: Lists, parts: list[Array], sources: Lists, weights: Floats
    ) -> tuple[Floats, Counts]:
        """The sums of `Values.add`, for sources that are rows of the joined `parts`."""
        return self._task(self._add, targets, joined_rows(parts), sources, weights)

    def solve(self, parts: list[Array], sets: WorkingSets) -> tuple[tuple[Floats, Ints], Counts]:
        """`Backend.solve_sets` on such rows: the table from CHANGE on, and the steps."""
        return self._task(self._solve, joined_rows(parts), sets)

    def _task(self, function: Callable[..., T], *arguments: Any) -> tuple[T, Counts]:
        backend, spent = self._backend, Counts()
        while True:
            try:
                with backend.activate():
                    result = function(*arguments)
                break
            except MemoryError:
                if self._room <= _LEAST_ROOM:
                    raise
            self._allow(self._room // 2)
        spent.add(backend.counts)
        vars(backend.counts).update(vars(Counts()))
        return result, spent

    def _allow(self, room: int) -> None:
        """Start again, with so many bytes for the rows that stay on the device."""
        self._room, self._scratch = room, int(_SCRATCH_SHARE * room)
        self._kept = min(len(self._rows), max(1, int(room / self._row_bytes)))
        self._height = max(1, int(_CHUNK_SHARE * room / self._row_bytes))
        self._values: Values | None = None
        self._routes: weakref.WeakKeyDictionary[Lists, Any] = weakref.WeakKeyDictionary()

    def _resident(self) -> Values:
        """The first rows of `_order`. The others follow in X's order, which suits a memory map."""
        if self._values is None:
            kernel, order = self._recipe.kernel, self._rows.argsort(kind="stable")
            points = Points(self._block, self._rows[order[: self._kept]], self._recipe.centre)
            if (spatial := local_order(points, kernel, np.array([0, self._kept]))) is not None:
                order[: self._kept], points = order[spatial], points.take(spatial)
            self._order, self._ranks = order, order.argsort()
            values = self._recipe.values(self._backend, self._block, self._scratch, points.rows)
            self._values = localised(values, points, kernel)
        return self._values

    def _passing(self, ranks: Ints) -> Values:
        rows = self._rows[self._order[ranks]]
        return self._recipe.values(self._backend, self._block, self._scratch, rows)

    def _chunks(self, items: Ints) -> list[Ints]:
        return [items[top : top + self._height] for top in range(0, len(items), self._height)]

    def _summary(self) -> Summary:
        resident, rest = self._resident(), self._chunks(np.arange(self._kept, len(self._rows)))
        norms = np.concatenate([resident.norms, *(self._passing(ranks).norms for ranks in rest)])
        costs = resident.costs, self._backend.costs.largest_sets
        return Summary(self._backend.name, norms[self._ranks], *costs)

    def _route(self, targets: Lists) -> tuple[Ints, Lists, Ints, Lists]:
        """The resident targets in the shard's order, and the others; each after their places."""
        if targets not in self._routes:
            ranks = self._ranks[targets.rows]
            order = np.lexsort((ranks, np.arange(len(targets.sizes)).repeat(targets.sizes)))
            ranked = Lists(ranks[order], targets.offsets)
            here, away = np.flatnonzero(ranked.rows < self._kept), ranked.rows >= self._kept
            self._routes[targets] = (
                *(order[here], ranked.at(here)),
                *(order[away], ranked.at(away.nonzero()[0])),
            )
        return self._routes[targets]

    def _add(self, targets: Lists, vectors: Array, sources: Lists, weights: Floats) -> Floats:
        def sums_of(values: Values, lists: Lists) -> Floats:
            sums = self._backend.zeros(len(lists.rows))
            for top in range(0, vectors.shape[0], self._height):
                own = np.flatnonzero((top <= sources.rows) & (sources.rows < top + self._height))
                chunk = sources.at(own, sources.rows[own] - top)
                sourced = values.sourced(vectors[top : top + self._height])
                sourced.add(lists, chunk, weights[own], sums)
            return self._backend.fetch(sums)

        resident, result = self._resident(), np.empty(len(targets.rows))
        places, here, others, away = self._route(targets)
        if len(places):
            result[places] = sums_of(resident, here)
        for ranks in self._chunks(np.unique(away.rows)):
            own = np.flatnonzero((ranks[0] <= away.rows) & (away.rows <= ranks[-1]))
            lists = away.at(own, ranks.searchsorted(away.rows[own]))
            result[others[own]] = sums_of(self._passing(ranks), lists)
        return result

    def _solve(self, vectors: Array, sets: WorkingSets) -> tuple[Floats, Ints]:
        sets = sets._replace(table=sets.table.copy())
        backend, largest = self._backend, sets.block_rows().sizes.max()
        if largest > backend.costs.largest_sets[np.dtype(self._recipe.precision).itemsize]:
            backend = backend_for("cpu", None, 0)
        values = self._recipe.values(backend, vectors, self._scratch)
        return sets.table[CHANGE:], backend.solve_sets(values, sets, self._scratch)
