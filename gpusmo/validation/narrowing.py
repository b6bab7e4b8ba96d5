"""Replace data that is much wider than tall by a square matrix with the same kernel values."""

import numpy as np
from scipy.linalg.lapack import dpstrf

from gpusmo.data.devices import run_on
from gpusmo.data.inputs import located, row_width
from gpusmo.kernels.arrays import row_count
from gpusmo.kernels.problem import Array, Floats, Kernel
from gpusmo.kernels.protocol import Backend
from gpusmo.solver import memory_budget
from gpusmo.solver.gram import load_gram
from gpusmo.training.jobs import points_for
from gpusmo.training.scheduling import Engine

# The factor's median pivot, over its first, below which the largest rows or columns would leave
# the others under eight digits in it. Lower narrows more kinds of data, less accurately.
LEAST_PIVOT = 1e-4
# The bytes that an entry of XXᵀ takes, with the copies that factoring it makes.
ENTRY_BYTES = 32


def gains_by_narrowing(X: Array, kernel: object, budget: int) -> bool:
    """Whether the kernel reads only inner products, and there are few of those."""
    rows = row_count(X)
    wide = row_width(X) > 2 * rows and ENTRY_BYTES * rows**2 <= budget
    return wide and kernel in ("linear", "rbf", "poly", "sigmoid")


def narrowed(X: Array, kernel: object, engine: Engine, budget: int) -> Array:
    """A Cholesky factor of XXᵀ where that pays and keeps the digits, and otherwise X."""
    if not gains_by_narrowing(X, kernel, budget):
        return X
    rows, width = row_count(X), row_width(X)

    def products(backend: Backend) -> Floats:
        points = points_for(X, np.arange(rows), Kernel(str(kernel)), balanced=True)
        with backend.activate():
            room = memory_budget(backend, engine.settings.cache_size) // 8
            gram = load_gram(backend, Kernel("linear"), room, points, np.float64)
            return gram.block(np.arange(rows))

    with located(X):
        gram = run_on(engine.devices[0], X, rows * rows * width, products)
    if not np.abs(gram).max() < 1e150:  # the solver has the words for an overflow
        return X
    factor, pivots, rank, _ = dpstrf(gram, lower=True)
    if 2 * rank <= rows or factor[rows // 2, rows // 2] < LEAST_PIVOT * factor[0, 0]:
        return X
    return np.tril(factor)[pivots.argsort(), :rank]
