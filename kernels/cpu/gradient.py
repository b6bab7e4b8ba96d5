"""A batch's outputs on the host, where they are the batch's own."""

from typing import Any

import numpy as np

from gpusmo.kernels.host.compiler import claims, kernel
from gpusmo.kernels.host.kkt import load_variables
from gpusmo.kernels.host.simd import at, count_of, ramp, store, store_some, where_less, zeros
from gpusmo.kernels.host.threads import by_problem
from gpusmo.kernels.maths import fmax, fmin
from gpusmo.kernels.problem import Batch, Floats, Ints


class HostGradient:
    """Implements `Gradient`."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self.change = batch, np.zeros(batch.beta.shape[1])

    def scan(self, buckets: int) -> Ints:
        batch = self._batch
        offers = np.empty((len(batch), 1 + batch.grouped, 2, buckets))
        by_problem(_scan, 0.7 * len(batch.beta), batch.offsets, batch.state, offers)
        return offers.astype(np.int64)

    def advance(self, lengths: Floats) -> None:
        by_problem(_advance, 0.4, self._batch.offsets, lengths, self.change, self._batch.outputs)


@kernel
def _scan(queue: Any, offsets: Any, state: Any, offers: Any) -> None:
    """Lanes run over neighbouring buckets, and hold their variables' numbers as floats."""
    zero, groups, buckets = zeros(offers, 2), offers.shape[1], offers.shape[3]
    for problem in claims(queue):
        stop = offsets[problem + 1]
        for group in range(groups):
            for bucket in range(0, buckets, count_of(zero)):
                ups, lows, risers, fallers = zero + np.inf, zero - np.inf, zero - 1, zero - 1
                for copy in range(len(state.beta)):
                    for k in range(offsets[problem] + bucket, stop, buckets):
                        _, _, rising, falling = load_variables(
                            state, copy, k, stop - k, group, zero
                        )
                        variables = ramp(zero) + (copy * len(state.outputs) + k)
                        risers = where_less(rising, ups, variables, risers)
                        fallers = where_less(lows, falling, variables, fallers)
                        ups, lows = fmin(rising, ups), fmax(falling, lows)
                place = (problem * groups + group) * 2 * buckets + bucket
                store_some(offers, place, buckets - bucket, risers)
                store_some(offers, place + buckets, buckets - bucket, fallers)


@kernel
def _advance(queue: Any, offsets: Any, lengths: Any, change: Any, outputs: Any) -> None:
    for problem in claims(queue):
        length = lengths[problem]
        for k in range(offsets[problem], offsets[problem + 1]):
            store(outputs, k, at(outputs, k) + length * at(change, k))
            store(change, k, 0.0)
