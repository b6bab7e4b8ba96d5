"""The data and the destinations that a subcommand is given."""

import errno
import os
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse as sp

from gpusmo.io.basics import FileError
from gpusmo.io.data import read_data
from gpusmo.io.layout import Dataset, Layout, Reading

# The most entries of a sparse matrix that one-hot columns, or --scale's shift, make dense.
# More scale larger files as svm-scale does, at 8 bytes each.
DENSE_CELLS = 2**27


def dense(X: Any) -> np.ndarray:
    return X.toarray() if sp.issparse(X) else X


def wants_bar(given: SimpleNamespace) -> bool:
    return sys.stderr.isatty() and not given.quiet


def read(given: SimpleNamespace, kernel: str, trained: Layout | None = None) -> Dataset:
    settings: Any = {
        key: vars(given)[key] for key in vars(given).keys() & {f.name for f in fields(Reading)}
    }
    if trained and kernel == "precomputed":
        trained = replace(trained, first_index=None)
    data = read_data(given.data, Reading(**settings | {"trained": trained}))
    if trained and trained.text and not data.from_table:
        raise FileError(given.data, "the model has text columns, so it needs a table.")
    if kernel != "precomputed":
        return data
    X, serials = dense(data.X), None
    if data.layout.text or np.isnan(X).any():
        raise FileError(given.data, "a table of kernel values can have no text and no gaps.")
    # In LIBSVM text, index 0 holds a serial number, and index j the kernel value with row j.
    if data.layout.first_index == 0:
        numbers, X = X[:, 0], X[:, 1:]
        if not trained and (odd := ~np.isin(numbers, np.arange(X.shape[1]) + 1)).any():
            problem = f"row {odd.argmax() + 1} must start with 0: and its number, from 1 to"
            raise FileError(given.data, f"{problem} {X.shape[1]}.")
        serials = None if trained else numbers.astype(np.int64) - 1
    layout = replace(data.layout, width=X.shape[1], first_index=None)
    X = X if serials is None else X[:, serials]
    return replace(data, X=X, layout=layout, from_table=False, serials=serials)


def check_destination(
    path: str | None, sources: list[str | None], is_foreign: Callable[[str], bool] | None = None
) -> None:
    """Fail before any work if `path` cannot be written, or is a file that should not be lost."""
    if path is None:
        return
    target = Path(path)
    if target.exists() and not target.is_file():
        return
    if any(source and Path(source).resolve() == target.resolve() for source in sources):
        raise FileError(path, "this command also uses it for something else. Give another name.")
    if target.exists() and target.stat().st_size and is_foreign and is_foreign(path):
        raise FileError(path, "it holds another kind of file. Give another name, or remove it.")
    folder = target.resolve().parent
    code = errno.EACCES if folder.is_dir() else errno.ENOENT
    if not os.access(folder, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise OSError(code, os.strerror(code), path)
