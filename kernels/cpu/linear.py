"""The linear kernel's products through w = Σ weight·x, in float64, with no kernel value formed."""

from typing import Any

import numpy as np

from gpusmo.kernels.cpu.packing import Rows
from gpusmo.kernels.cpu.tiles import pieces, task_of
from gpusmo.kernels.host import threads
from gpusmo.kernels.host.compiler import claims, inlined, kernel
from gpusmo.kernels.host.simd import add_to, at, count_of, load, store, total, zeros
from gpusmo.kernels.problem import Floats, Ints, Lists

# Targets an item. A thread forms w once for each run of items that it takes from one task.
_STRETCH = 1024
_CLEAR, _ADD, _SETTLE = range(3)


def add_through_w(
    left: Rows,
    rows: Rows,
    width: int,
    targets: Lists,
    sources: Lists,
    weights: Floats,
    sums: Floats,
) -> None:
    """`Values.add` for the linear kernel. The sources are in `left`, and the targets in `rows`."""
    stretches, _ = pieces(targets, sources, _STRETCH)
    job = (stretches, targets.rows, targets.offsets, sources.rows, sources.offsets)

    def work(queue: Ints) -> None:
        _add_through_w(queue, left, rows, job, weights, sums, np.zeros((2, width)))

    cost = (4 + 0.5 * len(rows[0]) / len(rows[3])) * _STRETCH * stretches[-1]
    threads.share(work, int(stretches[-1]), cost)


@inlined
def _form_w(rows: Any, job: Any, task: int, weights: Any, w: Any, stage: int) -> None:
    """One pass over the sources' entries. w[1] gathers what rounding takes from the sums in w[0].

    On unscaled data with a large C, the terms dwarf their total.
    """
    values, columns, starts, _ = rows
    _, _, _, sources, offsets = job
    for source in range(offsets[task], offsets[task + 1]):
        start = at(starts, at(sources, source))
        for entry in range(start, at(starts, at(sources, source) + 1)):
            feature = at(columns, entry) if len(columns) else entry - start
            before, lost = at(w, feature), at(w, w.shape[1] + feature)
            if stage == _ADD:
                term = at(weights, source) * at(values, entry)
                after = before + term
                lost += (before - (after - (after - before))) + (term - (after - before))
            else:
                after, lost = before + lost if stage == _SETTLE else 0.0, 0.0
            store(w, feature, after)
            store(w, w.shape[1] + feature, lost)


@kernel
def _add_through_w(
    queue: Any, left: Any, rows: Any, job: Any, weights: Any, sums: Any, w: Any
) -> None:
    values, columns, starts, _ = rows
    stretches, targets, target_offsets, _, _ = job
    zero = zeros(w, 2)
    lanes = count_of(zero)
    formed = -1
    for item in claims(queue):
        task = task_of(item, stretches)
        if task != formed:
            for stage in range(_CLEAR if formed >= 0 else _ADD, _SETTLE + 1):
                _form_w(left, job, formed if stage == _CLEAR else task, weights, w, stage)
            formed = task
        first = target_offsets[task] + (item - stretches[task]) * _STRETCH
        for target in range(first, min(first + _STRETCH, target_offsets[task + 1])):
            start, stop = at(starts, at(targets, target)), at(starts, at(targets, target) + 1)
            product = 0.0
            if len(columns):
                for entry in range(start, stop):
                    product += at(values, entry) * at(w, at(columns, entry))
            else:
                partial, bulk = zero, (stop - start) // lanes * lanes
                for k in range(0, bulk, lanes):
                    partial = partial + load(values, start + k, zero) * load(w, k, zero)
                product = total(partial)
                for k in range(bulk, stop - start):
                    product += at(values, start + k) * at(w, k)
            add_to(sums, target, product)
