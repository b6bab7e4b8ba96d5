"""One problem over shards of its rows, as one more back end under the same solver.

The driver keeps β and the outputs. For an update it sends each shard the rows that moved, and gets
back that shard's part of K·Δβ. Many working sets are dealt out with their rows. Sets that are
quicker solved than sent stay on the driver's CPU.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from gpusmo.data.devices import backend_for
from gpusmo.data.inputs import row_bytes
from gpusmo.kernels.arrays import sample_of, take_rows
from gpusmo.kernels.maths import SKETCH_WIDTH
from gpusmo.kernels.problem import (
    CHANGE,
    Array,
    Floats,
    Ints,
    Kernel,
    Lists,
    Points,
    Precision,
    WorkingSets,
    runs,
)
from gpusmo.kernels.protocol import CachedRows, Values
from gpusmo.training.shard import Recipe, Shard

# The most bytes of rows that the driver works on itself, but for a lone working set.
_HOSTED_BYTES = 8 << 20
# Variables below which a smaller working set is no quicker.
_FIRST_SET = 1024
# Working sets are dealt out if they would take the driver so many exchanges.
_DEALT_EXCHANGES = 2


class Hands(Protocol):
    """What runs the shards' tasks: threads of this process, or a cluster's workers."""

    count: int
    exchange: float  # modelled nanoseconds to send tasks and hear their results
    message_bytes: int  # the most bytes of rows in one task
    memory: int  # the least that a device has, if that is known

    def activate(self) -> AbstractContextManager[object]:
        """The span of a job."""

    def split(self, X: Array) -> tuple[Ints, list[Any]]:
        """The bounds of each hand's block of rows, and the blocks, or stand-ins for them."""

    def gather(self, X: Array, rows: Ints) -> list[Any]:
        """Some rising rows in consecutive parts, or stand-ins for those."""

    def keep(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result, or a stand-in for it where the result stays with a hand."""

    def run(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The results of several calls at once. Their arguments may be stand-ins."""


class ShardedBackend:
    """Implements `Backend`. Its arrays are the host's, and the hands take the `devices` in turn."""

    def __init__(self, hands: Hands, devices: Sequence[str], work: float) -> None:
        self.hands, self.devices, self.work = hands, devices, work
        self.host = host = backend_for("cpu", None, 0)
        self.name, self.counts = host.name, host.counts
        self.costs = host.costs._replace(
            keep=math.inf,  # the driver has no rows to cache
            restart=host.costs.restart + hands.exchange,
            first_set=_FIRST_SET,
            shards=hands.count,
            exchange=hands.exchange,
        )
        self.activate, self.spare_memory = hands.activate, host.spare_memory
        self.empty, self.zeros, self.fetch = host.empty, host.zeros, host.fetch
        self.stored, self.gradient = host.stored, host.gradient

    def anew(self) -> "ShardedBackend":
        return ShardedBackend(self.hands, self.devices, self.work)

    def memory(self) -> int:
        return min(self.host.memory(), self.hands.memory)

    def values(
        self, points: Points, kernel: Kernel, precision: Precision, room: int, solving: bool = False
    ) -> Values:
        values = ShardedValues(self, points, Recipe(kernel, precision, points.centre), room)
        if solving:
            self.name = values.devices
            self.costs = self.costs._replace(largest_sets=values.largest_sets)
        return values

    def solve_sets(
        self, values: Values, sets: WorkingSets, room: int, cached: CachedRows | None = None
    ) -> Ints:
        if isinstance(values, ShardedValues):
            return values.solve_sets(sets, room)
        return self.host.solve_sets(values, sets, room)


class ShardedValues(Values):
    """The values of a formula among rows that lie in shards."""

    def __init__(self, backend: ShardedBackend, points: Points, recipe: Recipe, room: int) -> None:
        self._host, self._hands, self._points = backend.host, backend.hands, points
        self._recipe, self._room, self.precision = recipe, room, recipe.precision
        bounds, blocks = self._hands.split(points.data)
        hands, self._owners = np.unique(bounds.searchsorted(points.rows, "right") - 1, False, True)
        members = [np.flatnonzero(self._owners == shard) for shard in range(len(hands))]
        self._shards, self._numbers = [], np.empty(len(points.rows), np.int64)
        for hand, own in zip(hands.tolist(), members, strict=True):
            self._numbers[own] = np.arange(len(own))
            rows = points.rows[own] - bounds[hand]
            where = backend.devices[hand % len(backend.devices)], backend.work / len(hands)
            self._shards.append(self._hands.keep(Shard, blocks[hand], rows, recipe, *where))
        summaries = self._run(Shard.summary, [(shard,) for shard in self._shards])
        self.norms = np.empty(len(points.rows))
        for own, summary in zip(members, summaries, strict=True):
            self.norms[own] = summary.norms
        self.devices = ", ".join(dict.fromkeys(summary.device for summary in summaries))
        self.largest_sets = min((summary.largest_sets for summary in summaries), key=lambda s: s[4])
        sample = take_rows(points.data, sample_of(points.rows))
        summed = max(summary.costs.summed for summary in summaries) / len(summaries)
        self.costs = recipe.values(self._host, sample, room).costs._replace(summed=summed)
        # The most rows in a message, and the most for the driver.
        size = row_bytes(sample, sample.dtype)
        self._sent = max(1, int(self._hands.message_bytes / size))
        self._hosted = int(_HOSTED_BYTES / size)
        self._dealt: weakref.WeakKeyDictionary[Lists, list[Any]] = weakref.WeakKeyDictionary()
        self._sketch: Array = None

    def write(self, targets: Lists, sources: Lists, places: Ints, out: Array) -> None:
        """On the driver, which needs only working sets' blocks and small samples."""
        rows, numbers = self._distinct(np.append(targets.rows, sources.rows))
        across = Lists(numbers[: len(targets.rows)], targets.offsets)
        down = Lists(numbers[len(targets.rows) :], sources.offsets)
        values = self._recipe.values(self._host, take_rows(self._points.data, rows), self._room)
        values.write(across, across if targets is sources else down, places, out)

    def add(self, targets: Lists, sources: Lists, weights: Floats, sums: Floats) -> None:
        if not targets.sizes @ sources.sizes:
            return
        rows, numbers = self._distinct(sources.rows)
        dealt = self._deal(targets)
        for top in range(0, len(rows), self._sent):
            own = np.flatnonzero((top <= numbers) & (numbers < top + self._sent))
            parts = self._hands.gather(self._points.data, rows[top : top + self._sent])
            sent = parts, sources.at(own, numbers[own] - top), weights[own]
            results = self._run(Shard.add, [(shard, lists, *sent) for shard, lists, _ in dealt])
            for (*_, places), result in zip(dealt, results, strict=True):
                sums[places] += result

    def solve_sets(self, sets: WorkingSets, room: int) -> Ints:
        """`Backend.solve_sets`, with as many sets at a time as fit in a message to each shard."""
        sizes, data = sets.block_rows().sizes, self._points.data
        cost = float(sizes @ sizes) * self.costs.block + self._host.costs.step * len(sets.rows)
        small = sizes.sum() <= self._hosted and cost < _DEALT_EXCHANGES * self._hands.exchange
        if small or len(sizes) == 1:
            rows, numbers = self._distinct(sets.rows)
            values = self._recipe.values(self._host, take_rows(data, rows), self._room)
            return self._host.solve_sets(values, sets._replace(rows=numbers), room)
        hands = len(self._shards)
        pieces = runs(sizes, min(self._sent, sizes.sum() / hands + sizes.max()))
        edges = sets.blocks.searchsorted([0, *(stop for _, stop in pieces)]).tolist()
        results = []
        for top in range(0, len(pieces), hands):
            calls, spans = [], pairwise(edges[top : top + hands + 1])
            for shard, span in zip(self._shards, spans, strict=False):
                part = sets.part(*span)
                rows, numbers = self._distinct(part.rows)
                calls.append((shard, self._hands.gather(data, rows), part._replace(rows=numbers)))
            results += self._run(Shard.solve, calls)
        sets.table[CHANGE:] = np.hstack([moves for moves, _ in results])
        return np.concatenate([steps for _, steps in results])

    def sketch_of(self, rows: Ints) -> Array:
        """Each row is sketched when it is first active."""
        data = self._points.data
        if self._sketch is None:
            self._sketch = np.zeros((data.shape[0], min(data.shape[1], SKETCH_WIDTH)), np.float32)
            self._sketched = np.zeros(data.shape[0], np.bool_)
        rows = self._points.rows[rows]
        new = np.unique(rows[~self._sketched[rows]])
        if len(new) > self._hosted:
            for top in range(0, len(new), self._sent):
                parts = self._hands.gather(data, new[top : top + self._sent])
                sketches = self._hands.run(self._recipe.sketch, [(part,) for part in parts])
                self._sketch[new[top : top + self._sent]] = np.concatenate(sketches)
        elif len(new):
            self._sketch[new] = self._recipe.sketch(take_rows(data, new))
        self._sketched[new] = True
        return self._sketch[rows]

    def _distinct(self, rows: Ints) -> tuple[Ints, Ints]:
        """The rising rows of X that these are, and each one's place among those."""
        return np.unique(self._points.rows[rows], return_inverse=True)

    def _deal(self, targets: Lists) -> list[tuple[Any, Any, Ints]]:
        """Each shard that has targets, its lists, which stay with it, and their places."""
        if targets not in self._dealt:
            owners, dealt = self._owners[targets.rows], []
            for number, shard in enumerate(self._shards):
                if len(places := np.flatnonzero(owners == number)):
                    lists = targets.at(places, self._numbers[targets.rows[places]])
                    dealt.append((shard, self._hands.keep(Shard.targets, shard, lists), places))
            self._dealt[targets] = dealt
        return self._dealt[targets]

    def _run(self, task: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        results = self._hands.run(task, calls)
        for _, counts in results:
            self._host.counts.add(counts)
        return [result for result, _ in results]
