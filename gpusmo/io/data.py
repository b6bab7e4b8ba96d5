"""Read a data file of any format that the command takes."""

import itertools
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from gpusmo.io.basics import FileError, PathLike, check_width, quoted, read_arrays, text_lines
from gpusmo.io.layout import Dataset, Layout, Reading, tidy_labels
from gpusmo.io.sparse_text import read_sparse_text
from gpusmo.kernels.problem import Array

CSR_PARTS = ("data", "indices", "indptr", "shape")
NOT_READ = (".xls", ".xlsx", ".ods", ".npy", ".mat", ".pkl", ".zip", ".xz", ".zst")
# The lines of comments that may stand above an ARFF file's @relation.
ARFF_COMMENTS = 2000


def read_data(path: PathLike, reading: Reading | None = None) -> Dataset:
    """The name tells .npz, Parquet, CSV and TSV; other text is LIBSVM's if it has index:value."""
    reading = reading or Reading()
    suffixes = Path(path).name.lower().removesuffix(".gz").removesuffix(".bz2")
    if suffixes.endswith((".parquet", ".pq")):
        from gpusmo.io.tables import read_parquet  # PyArrow is slow to import

        return read_parquet(path, reading)
    if (suffix := Path(suffixes).suffix) in NOT_READ:
        advice = "Save the data as CSV, LIBSVM text, .npz or Parquet; text may be .gz or .bz2."
        raise FileError(path, f"{suffix} files are not read. {advice}")
    lines = None if suffix == ".npz" else text_lines(path, reading.encoding)
    if lines and any(line.lower().startswith("@relation") for line in lines[:ARFF_COMMENTS]):
        raise FileError(path, "this is Weka's ARFF format, which is not read. Save it as CSV.")
    if lines is not None and (suffix in (".csv", ".tsv") or not _is_sparse_text(lines)):
        from gpusmo.io.tables import read_text_table

        return read_text_table(path, lines, reading)
    if reading.columns:
        problem = "--label, --ignore and the other options that name a column are for tables"
        raise FileError(path, f"{problem}, and this is not one.")
    if lines is not None:
        return read_sparse_text(path, lines, reading)
    return _checked(path, *_read_npz(path, reading), reading.trained)


def _is_sparse_text(lines: list[str]) -> bool:
    """Whether most lines end in index:value. An all-zero row is a label alone, and has no say."""
    words = (line.partition("#")[0].rsplit(None, 1) for line in lines)
    ends = (row[-1] for row in words if len(row) > 1 or (row and ":" in row[0]))
    pairs = [end.count(":") == 1 and end[0].isdigit() for end in itertools.islice(ends, 50)]
    return 2 * sum(pairs) > len(pairs)


def _read_npz(path: PathLike, reading: Reading) -> tuple[Array, Array]:
    """X, and y or None."""
    arrays = read_arrays(path)
    X, y = arrays.get("X"), arrays.get("y")
    if X is None and set(CSR_PARTS) <= set(arrays):
        if "format" in arrays and arrays["format"].tolist() not in (b"csr", "csr"):
            raise FileError(path, "its sparse matrix is not CSR. Save X.tocsr().")
        try:
            data, indices, indptr, shape = (arrays[part] for part in CSR_PARTS)
            if any(part.dtype.kind not in "iu" for part in (indices, indptr, shape)):
                raise ValueError("indices, indptr and shape must be integers")
            X = sp.csr_matrix((data, indices, indptr), shape=tuple(shape.tolist()))
            X.check_format()
            if np.any(np.diff(X.indptr) < 0):
                raise ValueError("indptr must not fall")
        except (ValueError, TypeError) as error:
            raise FileError(path, f"its CSR matrix is not valid ({error}).") from error
    if X is None or (y is None and reading.needs_labels):
        wanted = f"X, or else {', '.join(CSR_PARTS)}, and y to train"
        raise FileError(path, f"it needs the arrays {wanted}, but has {quoted(', '.join(arrays))}.")
    return X, y


def _checked(path: PathLike, X: Array, y: Array, trained: Layout | None) -> Dataset:
    """The data set of any format that holds plain arrays."""
    if X.ndim != 2 or X.dtype.kind not in "biuf" or 0 in X.shape:
        raise FileError(path, f"X must be a matrix of numbers, not {X.dtype} of shape {X.shape}.")
    check_width(path, X.shape[1])
    if trained and X.shape[1] != trained.width:
        raise FileError(path, f"X has {X.shape[1]} features, but the model takes {trained.width}.")
    if y is not None and y.shape not in (X.shape[:1], (X.shape[0], 1)):
        raise FileError(path, f"y has the shape {y.shape}, but X has {X.shape[0]} rows.")
    X = X if X.dtype == np.float32 else X.astype(float, copy=False)
    if not np.isfinite(X.data if sp.issparse(X) else X).all():
        raise FileError(path, "X holds NaN or infinity. Fill them in, or remove their rows.")
    if y is not None:
        y = tidy_labels(y.ravel().astype(str) if y.dtype.kind == "S" else y.ravel())
    return Dataset(X, y, trained or Layout(X.shape[1]))
