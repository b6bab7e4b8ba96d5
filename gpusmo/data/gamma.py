"""The value of `gamma="scale"`, for all of X or for many subsets of its rows, in one pass.

The host's sums avoid BLAS, whose last bits depend on its number of threads.
"""

import numpy as np

from gpusmo.data.inputs import located, row_blocks
from gpusmo.kernels.arrays import RemoteRows, is_sparse, namespace, row_sums, squared_norms, to_host
from gpusmo.kernels.problem import Array, Floats


def scale_gammas(X: Array, members: np.ndarray) -> Floats:
    """(V,) 1 / (features · variance), over the rows as often as each (V, n) `members` has them."""
    with located(X), np.errstate(over="ignore", invalid="ignore"):
        means, scatter = _row_moments(X)
        rows = members.sum(axis=1)
        # Measuring from a row of the same subset keeps the digits of data that is far from zero.
        means = means - means[members.argmax(axis=1), None]
        centres = np.einsum("vi,vi->v", members, means) / rows
        between = ((means - centres[:, None]) ** 2 * members).sum(axis=1)
        spread = (np.einsum("vi,i->v", members, scatter) + X.shape[1] * between) / rows
    if not np.isfinite(spread).all():
        raise ValueError(
            'The variance of X overflows float64, so gamma="scale" has no value. Scale X down.'
        )
    if ((spread > 0) & (spread < np.finfo(np.float64).tiny)).any():
        raise ValueError(
            'The variance of X underflows float64, so gamma="scale" has no value. Scale X up.'
        )
    return 1.0 / np.where(spread > 0, spread, 1.0)


def _row_moments(X: Array) -> tuple[Floats, Floats]:
    """Each row's mean, and its sum of squares about that mean."""
    if isinstance(X, RemoteRows):
        means, scatter = np.concatenate(X.by_block(_row_moments), axis=1)
        return means, scatter
    # Only a matrix with few zeros can lie far from zero, and its dense form is no larger.
    X = X.toarray() if is_sparse(X) and 2 * X.nnz > X.shape[0] * X.shape[1] else X
    origins, features = 0.0, X.shape[1]
    if is_sparse(X):
        values = X.data.astype(np.float64)
        sums, squares = _entry_sums(X, values), _entry_sums(X, values * values)
    else:
        # Measuring from each row's first value keeps the digits of rows that are far from zero.
        origins = to_host(X[:, :1].astype(np.float64))[:, 0]
        shifted = (block - block[:, :1].astype(np.float64) for block in row_blocks(X))
        parts = zip(*((row_sums(block), squared_norms(block)) for block in shifted), strict=True)
        sums, squares = (to_host(namespace(X).concatenate(list(part))) for part in parts)
    return origins + sums / features, np.maximum(squares - sums * sums / features, 0.0)


def _entry_sums(X: Array, values: Array) -> np.ndarray:
    """Each row's sum of values that stand in the places of its entries."""
    xp = namespace(X)
    if xp is np:
        return np.bincount(np.arange(X.shape[0]).repeat(np.diff(X.indptr)), values, X.shape[0])
    # cuSPARSE's order of addition varies between runs. So each entry takes in the sum that stands
    # 1, 2, 4, ... places on in its row, until the first holds them all.
    sizes, ends, places = np.diff(to_host(X.indptr)), X.indptr[1:], xp.arange(X.nnz)
    to_end = X.indptr[xp.searchsorted(ends, places, side="right") + 1] - places
    sums = xp.concatenate([values, xp.zeros(1)])
    for power in range(int(sizes.max() - 1).bit_length()):
        step = 1 << power
        sums[: -1 - step] += xp.where(to_end[:-step] > step, sums[step:-1], 0.0)
    return np.where(sizes > 0, to_host(sums[X.indptr[:-1]]), 0.0)
