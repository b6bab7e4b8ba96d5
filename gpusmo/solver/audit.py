"""Sums of kernel values in float64, by plain array calls and none of the tuned kernels."""

import numpy as np

from gpusmo.kernels import maths
from gpusmo.kernels.arrays import (
    call_kernel,
    is_sparse,
    namespace,
    on_device,
    prepared,
    row_count,
    row_sums,
    squared_norms,
    take_rows,
    to_host,
)
from gpusmo.kernels.host import threads
from gpusmo.kernels.problem import FORMULAS, Array, Floats, Ints, Kernel, Points

# Beyond this γ‖x‖², expanding the square loses digits, and near rows' distances come from
# differences.
_FAR = 100.0
# Rows are near while their kernel value could exceed 2 to the minus this.
_NEAR = 100.0
# Values in a temporary array, and its most rows. Fewer stay in the CPU's cache; more save calls.
_CHUNK = 1 << 19
_MOST_ROWS = 2048
# The most threads that hold such an array.
_THREADS = 4
# Nanoseconds a source: for each target, and for each feature.
_TERM_COST, _FEATURE_COST = 8, 2
# A piece of x that BLAS multiplies in the calling thread. Once woken, its others would spin on our
# cores for a tenth of a second; and a limit on them is the whole process's, so not ours to set.
_QUIET_SHAPE = 64, 128


def exact_sums(
    points: Points, kernel: Kernel, sources: Ints, targets: Ints, weights: Floats, extended: bool
) -> Floats:
    """(2, targets) Σ weights·K over the sources, and the sum of those terms' magnitudes.

    `extended` sums in long double, to judge outputs that are themselves float64.
    """
    data, formula = points.data, kernel.name in FORMULAS
    width = 1 if not formula else data.nnz // row_count(data) if is_sparse(data) else data.shape[1]
    width *= 8 if kernel.taxicab else 1
    height = min(_MOST_ROWS, max(1, _CHUNK // max(width, len(targets))))
    sums = np.zeros((-(-len(sources) // height), 2, len(targets)), np.longdouble)
    right = _rows(points.take(targets), kernel)

    def add(piece: int) -> None:
        own = slice(piece * height, (piece + 1) * height)
        block = to_host(_block(kernel, data, _rows(points.take(sources[own]), kernel), right))
        if extended:
            sums[piece, 0] = (weights[own, None] * block).sum(axis=0, dtype=np.longdouble)
        else:
            sums[piece, 0] = np.einsum("s,st->t", weights[own], block)
        sums[piece, 1] = np.einsum("s,st->t", np.abs(weights[own]), np.abs(block))

    # A user's function, and a GPU, are called from this thread alone.
    cost = len(sources) * (_TERM_COST * len(targets) + _FEATURE_COST * width)
    threads.each(add, len(sums), cost, _THREADS if formula and not on_device(data) else 1)
    return sums.sum(axis=0).astype(np.float64)


def _rows(points: Points, kernel: Kernel) -> Array:
    """What `_block` needs of some points."""
    if kernel.name == "precomputed":
        return namespace(points.data).asarray(points.rows)
    if kernel.name == "callable":
        return take_rows(points.data, points.rows)
    # Small data is quicker dense. cuSPARSE's product would need a workspace of unknown size.
    rows = prepared(points, dense=np.prod(points.data.shape) < _CHUNK / 8)
    return (to_host(rows) if is_sparse(rows) else rows).astype(np.float64, copy=False)


def _block(kernel: Kernel, data: Array, x: Array, z: Array) -> Array:
    """K[x, z] in float64."""
    if kernel.name == "precomputed":
        return data[x[:, None], z].astype(np.float64)
    if kernel.name == "callable":
        return call_kernel(kernel, x, z)
    taxicab, xp = kernel.taxicab, namespace(x)
    norm = (lambda rows: row_sums(abs(rows))) if taxicab else squared_norms
    products, left, right = _overlaps(x, z) if taxicab else _products(x, z), norm(x), norm(z)
    norms = left[:, None] + right
    if kernel.radial:
        for row in to_host(kernel.rate * right > _FAR).nonzero()[0].tolist():
            least = norms[:, row] * (1 - 1e-12) - 2 * products[:, row]
            near = xp.nonzero(kernel.rate * least < _NEAR)[0]
            products[near, row], norms[near, row] = 0.0, norm(x[near] - z[xp.full(len(near), row)])
    return maths.kernel_value(kernel.formula.code, products, norms, *kernel.arguments[1:])


def _products(x: Array, z: Array) -> Array:
    if is_sparse(x):
        return (x @ z.T).toarray()
    if on_device(x):
        return x @ z.T
    height, width = _QUIET_SHAPE
    if len(x) > height and (rest := len(x) % height):
        return np.concatenate([_products(x[:-rest], z), _products(x[-rest:], z)])
    stack = x.reshape(-1, min(height, len(x)), x.shape[1])
    products = stack[..., :width] @ z[:, :width].T.copy()
    for left in range(width, x.shape[1], width):
        products += stack[..., left : left + width] @ z[:, left : left + width].T.copy()
    return products.reshape(len(x), -1)


def _overlaps(x: Array, z: Array) -> Array:
    """Σ overlap for each pair of rows, one row of z at a time."""
    xp = namespace(x)
    columns = []
    for row in range(z.shape[0]):
        if is_sparse(x):
            terms = x.copy()
            terms.data = maths.overlap(x.data, z[row : row + 1].toarray()[0][x.indices])
        else:
            terms = maths.overlap(z[row], x)
        columns.append(row_sums(terms))
    return xp.stack(columns, axis=1)
