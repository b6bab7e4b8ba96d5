"""LIBSVM's text model format, both ways."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from gpusmo.io.basics import FileError, PathLike, quoted
from gpusmo.io.convert import estimator_of
from gpusmo.io.layout import Layout
from gpusmo.io.sparse_text import columns_from, first_index_of, parse_rows
from gpusmo.io.stored import Stored
from gpusmo.kernels.problem import Kernel
from gpusmo.model.fitted import Model
from gpusmo.model.libsvm import LIBSVM_KERNELS, SVM_TYPES, kind_of, to_libsvm

_KERNELS = {name: "polynomial" if name == "poly" else name for name in LIBSVM_KERNELS}
_KEYS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv"),
    *("rho", "label", "probA", "probB", "prob_density_marks", "nr_sv"),
)


def check_libsvm_can_hold(estimator: Any, labels: np.ndarray | None, steps: list[Any]) -> None:
    """Raise ValueError unless LIBSVM would predict the same. It need not be fitted yet."""
    problem = None
    if steps:
        problem = "a scaling, an encoding or a filling of gaps"
    elif type(estimator).__name__ not in SVM_TYPES:
        problem = f"a {type(estimator).__name__}"
    elif estimator.kernel not in LIBSVM_KERNELS:
        problem = f"the kernel {estimator.kernel!r}"
    elif labels is not None:
        whole = labels.dtype.kind in "iuf" and np.all(labels == labels.round())
        if not whole or np.abs(labels.astype(float)).max() >= 2**31:
            problem = f"labels such as {labels[-1:].tolist()[0]!r}, only 32-bit integers"
        elif estimator.break_ties and len(np.unique(labels)) > 2:
            problem = "break_ties=True"
    if problem:
        raise ValueError(f"LIBSVM's format cannot hold {problem}. Use gpusmo's own format.")


def libsvm_lines(estimator: Any, first_index: int, calibration: list[float]) -> Iterator[str]:
    kind, model = kind_of(estimator, "gpusmo"), to_libsvm(estimator._fitted, estimator.tol)
    classes = np.array(getattr(estimator, "classes_", []), int)
    header = {
        "svm_type": SVM_TYPES[kind],
        "kernel_type": _KERNELS[model.kernel.name],
        **{key: getattr(model.kernel, key) for key in model.kernel.formula.parameters},
        "nr_class": len(classes) or 2,
        "total_sv": len(model.support),
        "rho": [] if len(classes) == 1 else -model.thresholds,
        "label": classes,
        "probA": calibration if kind.endswith("SVR") else model.sigmoids[:, 0],
        "probB": model.sigmoids[:, 1],
        "nr_sv": model.class_sizes if len(classes) else [],
        "prob_density_marks": calibration if kind == "OneClassSVM" else [],
    }
    for key, values in header.items():
        if words := np.ravel(values).tolist():
            yield f"{key} {' '.join(map(str, words))}\n"
    yield "SV\n"
    for coefficients, entries in zip(model.dual.T, _entries(model, first_index), strict=True):
        words = [*map(str, coefficients.tolist()), *(f"{i}:{x}" for i, x in entries)]
        yield " ".join(words) + "\n"


def _entries(model: Model, first_index: int) -> Iterator[Any]:
    """Each support vector's indices and values."""
    if model.kernel.name == "precomputed":
        yield from ([(0, row + 1)] for row in model.support.tolist())
        return
    vectors = sp.csr_array(model.vectors)
    indices = vectors.indices + first_index
    # The format has no field for the range of indices, so the first row has both its ends.
    ends = dict.fromkeys([first_index, first_index + vectors.shape[1] - 1], 0)
    for row in range(vectors.shape[0]):
        part = slice(*vectors.indptr[row : row + 2])
        entries = zip(indices[part].tolist(), vectors.data[part].tolist(), strict=True)
        yield entries if row else sorted((ends | dict(entries)).items())


def read_libsvm_model(path: PathLike, lines: list[str], width: int = 0) -> Stored:
    """The model, with at least `width` features."""
    header = _Header(path, lines)
    kind, name = header.choice("svm_type", SVM_TYPES), header.choice("kernel_type", _KERNELS)
    (classes,), (count,) = header.numbers("nr_class", int), header.numbers("total_sv", int)
    if classes < 1 or (classes != 2 and not kind.endswith("SVC")):
        raise FileError(path, f"nr_class is {classes}, which does not suit {SVM_TYPES[kind]}.")
    pairs, keys = classes * (classes - 1) // 2, Kernel(name).formula.parameters
    kernel = Kernel(
        name, **{k: header.numbers(k, int if k == "degree" else float)[0] for k in keys}
    )
    # One class has no pairs. It gets one function, which is zero and decides nothing.
    thresholds = -np.array(header.numbers("rho", float, pairs)) if pairs else np.zeros(1)
    labels, sizes, sigmoids, calibration = None, [count], np.empty((0, 2)), []
    if kind.endswith("SVC"):
        labels = np.array(header.numbers("label", int, classes))
        sizes = header.numbers("nr_sv", int, classes)
        if pairs and {"probA", "probB"} & set(header.words):
            sigmoids = np.column_stack(
                [header.numbers(k, float, pairs) for k in ("probA", "probB")]
            )
    else:
        key, length = ("probA", 1) if kind.endswith("SVR") else ("prob_density_marks", 10)
        calibration = header.numbers(key, float, length) if key in header.words else []

    dual, vectors = _support_vectors(path, lines, header.end, count, max(classes - 1, 1))
    if name == "precomputed":
        serials = vectors[:, 0].toarray().ravel()
        if not np.all((serials == serials.round()) & (serials >= 1) & (serials < 2**31)):
            raise FileError(path, "each support vector must be 0: and its row number, from 1.")
        support, vectors = serials.astype(np.int64) - 1, np.empty((0, 0))
        layout = Layout(max(int(serials.max(initial=1)), width), first_index=1)
    else:
        first = first_index_of(vectors)
        support, vectors = np.arange(count), columns_from(vectors, first, width)
        layout = Layout(vectors.shape[1], first_index=first)
    arrays = Model(kernel, support, vectors, np.array(sizes), dual, thresholds, sigmoids)
    try:
        return Stored(estimator_of(kind, arrays, labels, layout.width), layout, calibration)
    except ValueError as error:
        raise FileError(path, str(error)) from error


def _support_vectors(
    path: PathLike, lines: list[str], start: int, count: int, columns: int
) -> tuple[np.ndarray, Any]:
    """(columns, count) coefficients and CSR vectors, from the lines after line `start`."""
    coefficients, rows = [], []
    for number, line in enumerate(lines[start:], start + 1):
        words = line.split(None, columns)
        rows.append(f"0 {''.join(words[columns:])}" if words else "")
        try:
            if words:
                coefficients.append([float(words[i]) for i in range(columns)])
        except (ValueError, IndexError) as error:
            problem = f"{quoted(line)} does not start with {columns} coefficient(s)."
            raise FileError(path, problem, number) from error
    if len(coefficients) != count:
        problem = f"it should have {count} lines of support vectors"
        raise FileError(path, f"{problem}, and has {len(coefficients)}. Was it cut short?")
    if count and not lines[-1].endswith("\n") and lines[-1].strip():
        problem = "its last line has no line ending. If it was cut short, that vector is wrong."
        warnings.warn(str(FileError(path, problem)), stacklevel=5)
    return np.reshape(coefficients, (count, columns)).T.copy(), parse_rows(path, rows, start + 1).X


class _Header:
    def __init__(self, path: PathLike, lines: list[str]) -> None:
        self.path = path
        self.words: dict[str, tuple[int, list[str]]] = {}
        for number, line in enumerate(lines, 1):
            key, *words = line.split() or [""]
            if key == "SV":
                self.end = number
                return
            if key and (key not in _KEYS or key in self.words):
                raise FileError(path, f"{quoted(key)} is unknown or repeated.", number)
            self.words[key] = number, words
        raise FileError(path, "the header has no line SV at its end. Was it cut short?")

    def entry(self, key: str) -> tuple[int, list[str]]:
        if key not in self.words:
            raise FileError(self.path, f"the header lacks {key}.")
        return self.words[key]

    def choice(self, key: str, theirs: dict[str, str]) -> str:
        line, words = self.entry(key)
        for ours, name in theirs.items():
            if words == [name]:
                return ours
        raise FileError(self.path, f"{key} must be one of {', '.join(theirs.values())}.", line)

    def numbers(self, key: str, kind: type, count: int = 1) -> list[Any]:
        line, words = self.entry(key)
        try:
            values = [kind(word) for word in words]
        except ValueError:
            values = []
        if len(values) != count or (kind is int and any(abs(v) >= 2**31 for v in values)):
            what = "32-bit integer(s)" if kind is int else "number(s)"
            raise FileError(self.path, f"{key} needs {count} {what}.", line)
        return values
