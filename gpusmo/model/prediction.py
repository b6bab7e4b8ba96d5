"""Evaluate sums of kernel values on new rows: in bounded chunks, on one device or several."""

import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpusmo.data.devices import (
    FORMULA_WORK,
    PREDICTION_LATENCY,
    GpuUnavailableError,
    gpu_gains,
    run_on,
)
from gpusmo.data.inputs import as_floats, located, row_blocks, row_width
from gpusmo.kernels.arrays import (
    centred,
    is_sparse,
    namespace,
    on_device,
    prepared,
    row_count,
    squared_norms,
    to_host,
)
from gpusmo.kernels.host import interrupts
from gpusmo.kernels.problem import EPSILON, FORMULAS, Array, Floats, Ints, Kernel, Points
from gpusmo.kernels.protocol import Backend
from gpusmo.model.sums import Evaluator, block_sums
from gpusmo.solver.centring import narrowed, used_columns
from gpusmo.training.progress import prediction_bar
from gpusmo.training.scheduling import in_threads

# Values in a chunk's input, and in its output. Fewer save memory; more save calls.
CHUNK_VALUES = 2**22
# Multiply-adds in a chunk, so that the bar moves and Ctrl-C is heard within about a second.
CHUNK_WORK = 2**35
# Rows that a chunk has even so, since with fewer the vector units stand idle; and the most values
# that its output may then take.
LEAST_CHUNK, LARGEST_OUTPUT = 32, 2**24
# The most values in a linear model's normals for which predictions go through them.
NORMAL_VALUES = 2**25
# An error in a linear model's values from which its normals are summed in long double, and its rows
# are centred first.
LINEAR_ROUNDING = 1e-7

# Turns (outputs, m) decision values into the results for m rows, in the same array namespace.
Finish = Callable[[Array], Array]


@dataclass(eq=False)
class Expansion:
    """The functions f(x) = Σ weights[t, i]·K(support[i], x) + thresholds[t]."""

    support: Points
    kernel: Kernel
    weights: csr_array
    thresholds: Floats
    float32_limit: float  # the sensitivity up to which float32 will do; see `solver.accuracy`
    _evaluators: dict[str, Evaluator] = field(default_factory=dict, init=False)

    @cached_property
    def normals(self) -> Array:
        """(outputs, features) w of the linear kernel; sparse if the support vectors are."""
        normals = self._normals
        if self._used is None:
            return normals
        parts = normals.data, self._used[normals.indices], normals.indptr
        return csr_array(parts, shape=(normals.shape[0], self.support.data.shape[1]))

    @cached_property
    def intercepts(self) -> Floats:
        """The constant terms for rows that are not centred."""
        if self.kernel.name != "linear" or self.support.centre is None:
            return self.thresholds
        return self.thresholds - self._normals @ self._points.centre

    @cached_property
    def _used(self) -> Ints | None:
        """For very wide sparse support vectors, the columns that all else is `narrowed` to."""
        columns = used_columns(self.support.data) if self.kernel.name in FORMULAS else None
        if columns is None or self.support.centre is None:
            return columns
        return np.union1d(columns, self.support.centre.nonzero()[0])

    @cached_property
    def _points(self) -> Points:
        data, rows, centre = self.support.data, self.support.rows, self.support.centre
        if self._used is None:
            return self.support
        return Points(
            self._narrowed(data),
            rows,
            None if centre is None else np.append(centre[self._used], 0.0),
        )

    def _narrowed(self, X: Array) -> Array:
        return X if self._used is None else narrowed(X, self._used, self.kernel.taxicab)

    @cached_property
    def _normals(self) -> Array:
        """Centring leaves w as it is, and keeps its digits. Even so its terms may dwarf it."""
        vectors = to_host(prepared(self._points)).astype(np.float64, copy=False)
        vectors = csr_array(vectors) if is_sparse(vectors) else vectors
        terms = np.abs(self.weights.data) * squared_norms(vectors)[self.weights.indices]
        sums = np.append(0.0, terms.cumsum())[self.weights.indptr]
        if EPSILON * (sums[1:] - sums[:-1]).max() < LINEAR_ROUNDING:
            return self.weights @ vectors
        return (self.weights.astype(np.longdouble) @ vectors.astype(np.longdouble)).astype(
            np.float64
        )

    @cached_property
    def _offset_cancels(self) -> bool:
        centre = self._points.centre
        return (
            centre is not None
            and EPSILON * (abs(self._normals) @ abs(centre)).max() > LINEAR_ROUNDING
        )

    @cached_property
    def _columns(self) -> Array | None:
        """(features, outputs) the normals as a product wants them; None if they are too large."""
        if self.kernel.name != "linear":
            return None
        (outputs, vectors), data = self.weights.shape, self._points.data
        if not is_sparse(data):
            small = outputs <= vectors or outputs * data.shape[1] <= NORMAL_VALUES
            return self._normals.T if small else None
        if outputs * data.shape[1] <= NORMAL_VALUES:
            return self._normals.T.toarray(order="C")
        small = outputs <= vectors or self.weights.nnz * row_width(data) <= NORMAL_VALUES
        return csr_array(self._normals.T) if small else None

    def evaluate(
        self,
        X: Any,
        finish: Finish,
        devices: tuple[str, ...],
        verbose: bool = False,
        signs: bool = False,
    ) -> Array:
        """`finish` of the decision values for all of X, as an array where X lies.

        `signs` says that `finish` reads nothing but their signs.
        """
        devices = devices[:1] if on_device(X) else devices
        rows = row_count(X)
        step = min(self._chunk_rows(X), -(-rows // len(devices)))
        work = rows * self._row_work
        if step == rows:
            return self._chunk(X, finish, devices[0], work, signs)
        result: Array = None
        allocating = threading.Lock()

        def fill(device: str, starts: Iterable[int]) -> None:
            nonlocal result
            for start in starts:
                interrupts.poll()
                part = self._chunk(X[start : start + step], finish, device, work, signs)
                with allocating:
                    if result is None:
                        result = namespace(part).empty_like(part, shape=(rows, *part.shape[1:]))
                result[start : start + step] = part

        hands: list[Any] = [range(i * step, rows, step * len(devices)) for i in range(len(devices))]
        if verbose:
            hands[0] = prediction_bar(hands[0], len(hands[0]))
        if len(devices) > 1:
            in_threads([partial(fill, *pair) for pair in zip(devices, hands, strict=True)])
        else:
            with located(X):
                fill(devices[0], hands[0])
        return result

    @cached_property
    def _row_work(self) -> float:
        if self._columns is not None:
            return len(self.thresholds) * row_width(self.support.data)
        return (
            len(self.support.rows) * (row_width(self.support.data) + FORMULA_WORK)
            + self.weights.nnz
            + 1
        )

    def _chunk_rows(self, X: Any) -> int:
        outputs = len(self.thresholds)
        rows = min(CHUNK_VALUES / max(row_width(X), outputs), CHUNK_WORK / self._row_work)
        return max(int(rows), min(LEAST_CHUNK, LARGEST_OUTPUT // outputs), 1)

    def _chunk(self, X: Any, finish: Finish, device: str, work: float, signs: bool) -> Array:
        with located(X):
            X = X if self.kernel.name == "callable" else self._narrowed(as_floats(X))
            if self._columns is not None and not (on_device(X) and is_sparse(self._columns)):
                return finish(self._linear_values(X))
            if self.kernel.name not in FORMULAS or not len(self.support.rows):
                sums = block_sums(X, self.support, self.kernel, self.weights)
                return finish(sums + namespace(sums).asarray(self.thresholds[:, None]))
            values = partial(self._values, X, signs)
            # A few rows are done before a GPU would have had them.
            device = (
                "cpu" if not on_device(X) and not gpu_gains(work, PREDICTION_LATENCY) else device
            )
            try:
                return finish(run_on(device, X, work, values, PREDICTION_LATENCY))
            except GpuUnavailableError as error:
                # A fitted model outlives the machine that it was trained on.
                if on_device(X):
                    raise
                if error.present:
                    warnings.warn(f"Predicting on the CPU. {error}", RuntimeWarning, stacklevel=2)
            return finish(run_on("cpu", X, work, values))

    def _linear_values(self, X: Array) -> Array:
        """One pass over X, where it lies: no copy to a GPU could be faster."""
        xp = namespace(X)
        columns = xp.asarray(self._columns) if on_device(X) else self._columns
        X, constants = (
            (centred(X, self._points.centre), self.thresholds)
            if self._offset_cancels
            else (X, self.intercepts)
        )
        # With one output the time goes to the float64 copy of the rows, so that stays in cache.
        copied = not is_sparse(X) and X.dtype != np.float64
        blocks = row_blocks(X) if copied and len(self.thresholds) == 1 else [X]
        products = [block @ columns for block in blocks]
        values = xp.concatenate([part.toarray() if is_sparse(part) else part for part in products])
        return (values + xp.asarray(constants)).T

    def _values(self, X: Any, signs: bool, backend: Backend) -> Array:
        xp = namespace(X)
        with backend.activate():
            values = self._sums(X, backend, signs)
            values = to_host(values) if xp is np else values
        values += xp.asarray(self.thresholds[:, None])
        return values

    def _sums(self, X: Any, backend: Backend, signs: bool) -> Array:
        if backend.name not in self._evaluators:
            self._evaluators[backend.name] = Evaluator(
                backend, self._points, self.kernel, self.weights, self.float32_limit
            )
        return self._evaluators[backend.name].sums(X, self.thresholds if signs else None)
