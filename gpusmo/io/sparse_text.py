"""LIBSVM's text for sparse rows, `label index:value ...`, through scikit-learn's reader."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from gpusmo.data.inputs import MAX_CLASSES
from gpusmo.io.basics import FileError, PathLike, check_width, quoted
from gpusmo.io.layout import Dataset, Layout, Reading, tidy_labels


class _Lines:
    """A file for scikit-learn's reader that remembers the line of each row."""

    def __init__(self, lines: list[str], start: int) -> None:
        self.lines, self.start = lines, start
        self.numbers: list[int] = []

    def read(self) -> bytes:  # how the reader tells a file from a path
        return b"".join(self)

    def __iter__(self) -> Iterator[bytes]:
        for number, line in enumerate(self.lines, self.start):
            if row := line.partition("#")[0].strip():
                self.numbers.append(number)
                # Rows that are only to be predicted may have no label.
                yield (f"nan {row}" if ":" in row.split(None, 1)[0] else row).encode()


class SparseRows(NamedTuple):
    X: Any  # CSR, with index i in column i
    labels: Any  # NaN where there is none; with `multilabel`, a tuple of them for each row
    lines: list[int]  # each row's line number

    def line_of(self, entry: Any) -> int:
        return self.lines[np.searchsorted(self.X.indptr, entry, side="right") - 1]


def parse_rows(
    path: PathLike, lines: list[str], start: int = 1, multilabel: bool = False
) -> SparseRows:
    from sklearn.datasets import load_svmlight_file

    file = _Lines(lines, start)
    try:
        X, y = load_svmlight_file(file, zero_based=True, multilabel=multilabel)
    except (ValueError, OverflowError) as error:
        line = file.numbers[-1]
        problem = f"{quoted(lines[line - start])} is not a number and then rising index:value pairs"
        cause = "an index is too large" if isinstance(error, OverflowError) else str(error)[:100]
        raise FileError(path, f"{problem} ({cause}).", line) from error
    rows = SparseRows(X, y, file.numbers)
    if X.nnz:
        check_width(path, X.shape[1] - 1, rows.line_of(X.indices.argmax()))
    if not (finite := np.isfinite(X.data)).all():
        problem = f"feature {X.indices[finite.argmin()]} is {X.data[finite.argmin()]}."
        raise FileError(path, f"{problem} Give it a finite value.", rows.line_of(finite.argmin()))
    return rows


def first_index_of(X: Any) -> int:
    return 0 if X.nnz and X.indices.min() == 0 else 1


def columns_from(X: Any, first: int, width: int = 0) -> Any:
    """X without its columns before `first`, which are empty, and at least `width` wide.

    It is CSR, or dense where that takes no more memory.
    """
    rows, width = X.shape[0], max(X.shape[1] - first, width, 1)
    X = sp.csr_matrix((X.data, X.indices - first, X.indptr), shape=(rows, width))
    return X.toarray() if 3 * X.nnz >= 2 * rows * width else X


def read_sparse_text(path: PathLike, lines: list[str], reading: Reading) -> Dataset:
    """For prediction, X is at least as wide as the model, and wider if the file's indices are."""
    trained = reading.trained
    listed = (line.split(None, 1)[0].partition("#")[0] for line in lines if "," in line)
    several = bool(trained.labels) if trained else any("," in x and ":" not in x for x in listed)
    rows = parse_rows(path, lines, multilabel=several)
    X = rows.X
    first = first_index_of(X)
    if trained and trained.first_index is not None:
        if first < trained.first_index:
            problem = "it has the index 0, but the model's features are numbered from 1."
            raise FileError(
                path, f"{problem} Number both files alike.", rows.line_of(X.indices.argmin())
            )
        first = trained.first_index
    X = columns_from(X, first, trained.width if trained else 0)
    layout = replace(trained or Layout(X.shape[1]), first_index=first)
    if several:
        y, labels = _label_matrix(path, rows, layout.labels or [])
        return Dataset(X, y, replace(layout, labels=layout.labels or labels))
    labelled = np.isfinite(rows.labels)
    if not labelled.all() and (labelled.any() or reading.needs_labels):
        problem = "the label is missing or not finite. Start the line with one."
        raise FileError(path, problem, rows.lines[labelled.argmin()])
    return Dataset(X, tidy_labels(rows.labels) if labelled.all() else None, layout)


def _label_matrix(path: PathLike, rows: SparseRows, known: list[int]) -> tuple[Any, list[int]]:
    """A column of 0 and 1 for each label, with the known ones first, and those labels."""
    owners = np.arange(len(rows.labels)).repeat(list(map(len, rows.labels)))
    values = np.concatenate(rows.labels)
    owners, values = owners[~np.isnan(values)], values[~np.isnan(values)]
    if (odd := (values != values.round()) | (abs(values) >= 2**53)).any():
        problem = f"in a list of labels each must be a whole number, not {values[odd][0]}."
        raise FileError(path, problem, rows.lines[owners[odd][0]])
    labels = np.append(known, np.setdiff1d(values, known)).astype(np.int64)
    if len(labels) > MAX_CLASSES:
        raise FileError(path, f"it has {len(labels):,} labels, and the limit is {MAX_CLASSES:,}.")
    y, order = np.zeros((len(rows.labels), len(labels)), np.int8), labels.argsort()
    y[owners, order[labels.searchsorted(values, sorter=order)]] = 1
    return y if len(values) else None, labels.tolist()
