"""`gpusmo predict`."""

import csv
import io
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import click
import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier, is_regressor
from sklearn.utils import get_tags

from gpusmo.cli import calibration, encoding, inputs, reports
from gpusmo.cli.showing import Report, show
from gpusmo.data.files import replacing
from gpusmo.estimators.parameters import check_parameters
from gpusmo.estimators.wrapped import parts_of
from gpusmo.io.basics import FileError
from gpusmo.io.convert import widen
from gpusmo.io.layout import Dataset
from gpusmo.io.models import format_of, read_model
from gpusmo.io.stored import Stored


class Results(NamedTuple):
    predictions: np.ndarray
    classes: list[Any]  # the columns of the probabilities
    probabilities: np.ndarray | None
    decision_values: np.ndarray | None


def predict(given: SimpleNamespace) -> None:
    if given.output in ("-", "/dev/stdout"):
        given.output = None
    sources = [given.data, given.model, given.range]
    inputs.check_destination(given.output, sources, lambda path: format_of(path) is not None)
    stored = read_model(given.model)
    svm = stored.svm
    if not hasattr(svm, "support_"):
        raise FileError(given.model, "this search was saved with refit=False, so has no model.")
    if given.probability and not (hasattr(svm, "predict_proba") or stored.calibration):
        raise FileError(given.model, "it has no probabilities. Train it with -b 1.")
    if given.decision_values and is_regressor(svm):
        raise ValueError("A regressor's decision values are its predictions. Leave out the option.")
    if given.range and (stored.steps or svm.kernel == "precomputed"):
        raise FileError(given.model, "it takes its rows as they are, or scales them. Drop --range.")
    check_parameters(svm.set_params(device=given.device, verbose=inputs.wants_bar(given)))

    data = inputs.read(given, svm.kernel, stored.layout)
    results = _results(given, stored, _rows(given, stored, data))
    report = reports.scores(svm, data.y, results.predictions)
    if given.probability and is_regressor(svm):
        report["laplace_scale"] = stored.calibration[0]
    if given.as_json and given.output is None:
        report |= _as_json(data, results)
    else:
        _write(_table(stored, data, results), given.output, data.ids is not None)
    if given.as_json or not given.quiet:
        show(report, given.as_json, to_stderr=True)


def _rows(given: SimpleNamespace, stored: Stored, data: Dataset) -> Any:
    """X as the model's first step takes it."""
    X, width = encoding.filled(data, stored.first), stored.layout.width
    if given.range:
        from gpusmo.cli.scaling import from_range_file

        scaler, X = from_range_file(given.range, replace(data, X=X), width)
        X = scaler.transform(X)
    if X.shape[1] <= width:
        return X
    # A scaling has no range for a feature that was always zero, and drops it as svm-scale does.
    counted = not stored.steps and stored.kernel.formula.reads_norms
    return widen(stored.svm, X) if counted else X[:, :width]


def _results(given: SimpleNamespace, stored: Stored, X: Any) -> Results:
    parts, svm = parts_of(stored.model), stored.svm
    stays_sparse = sp.issparse(X) and all(get_tags(x).input_tags.sparse for x in parts.steps)
    step = max(inputs.DENSE_CELLS // 8 // max(X.shape[1], svm.n_features_in_), 1)

    def apply(method: Any) -> np.ndarray:
        if stays_sparse or not parts.steps:
            return method(parts.transform(X))
        blocks = (inputs.dense(X[i : i + step]) for i in range(0, X.shape[0], step))
        return np.concatenate([method(parts.transform(block)) for block in blocks])

    values = apply(svm.decision_function) if given.decision_values else None
    if not given.probability or is_regressor(svm):
        return Results(apply(svm.predict), [], None, values)
    if not is_classifier(svm):
        sides = apply(svm.decision_function) if values is None else values
        probabilities = calibration.inlier_probabilities(stored.calibration, sides)
        return Results(np.where(sides > 0, 1, -1), [1, -1], probabilities, values)
    classes, probabilities = svm.classes_[stored.class_order], apply(svm.predict_proba)
    probabilities = probabilities[:, stored.class_order]
    several = getattr(svm, "multilabel_", False)
    predictions = apply(svm.predict) if several else classes[probabilities.argmax(axis=1)]
    return Results(predictions, stored.layout.labels or classes.tolist(), probabilities, values)


def _predictions(data: Dataset, results: Results) -> list[Any]:
    """One for each row. A multi-label file's is the list of its labels."""
    if data.layout.labels:
        return [np.compress(row, data.layout.labels).tolist() for row in results.predictions]
    return results.predictions.tolist()


def _as_json(data: Dataset, results: Results) -> Report:
    report = {"ids": data.ids, "predictions": _predictions(data, results)}
    if results.probabilities is not None:
        report |= {"classes": results.classes, "probabilities": results.probabilities.tolist()}
    if results.decision_values is not None:
        report["decision_values"] = results.decision_values.tolist()
    return {key: value for key, value in report.items() if value is not None}


def _table(stored: Stored, data: Dataset, results: Results) -> list[list[Any]]:
    """The lines to write. They have a header if there is more than predictions."""
    layout, count = data.layout, len(results.predictions)
    columns = results.predictions.reshape(count, -1).T.tolist()
    if layout.labels:
        columns = [[",".join(map(str, labels)) for labels in _predictions(data, results)]]
    header, plain = [layout.label_name or "prediction"] * len(columns), len(columns)
    if data.ids is not None:
        header, columns = [layout.id_name or "id", *header], [data.ids, *columns]
    elif results.classes:
        header[0] = "labels"  # as svm-predict has it
    if results.probabilities is not None:
        header, columns = header + results.classes, columns + results.probabilities.T.tolist()
    if results.decision_values is not None:
        values = results.decision_values.reshape(count, -1).T.tolist()
        header, columns = header + _decision_names(stored, len(values)), columns + values
    return [header] * (len(columns) > plain) + list(map(list, zip(*columns, strict=True)))


def _decision_names(stored: Stored, count: int) -> list[str]:
    if count == 1:
        return ["decision"]
    names = stored.layout.labels or stored.svm.classes_.tolist()
    if getattr(stored.svm, "decision_function_shape", "ovr") == "ovo":
        names = [f"{one}_{other}" for i, one in enumerate(names) for other in names[i + 1 :]]
    return [f"decision_{name}" for name in names]


def _write(rows: list[list[Any]], path: str | None, has_ids: bool) -> None:
    """Words apart by spaces, as from svm-predict, unless there are ids or it is a spreadsheet."""
    separator = {".csv": ",", ".tsv": "\t"}.get(Path(path or "").suffix.lower(), "," * has_ids)
    text = io.StringIO()
    if not separator and len(rows[0]) == 1:
        text.writelines(f"{row[0]}\n" for row in rows)
    else:
        cells = ([_as_text(cell) for cell in row] for row in rows) if separator else rows
        csv.writer(text, delimiter=separator or " ", lineterminator="\n").writerows(cells)
    if path is None:
        click.echo(text.getvalue(), nl=False)
    else:
        with replacing(path) as file:
            file.write(text.getvalue().encode())


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a label or an id as a formula. -5 is none."""
    return (
        f"'{cell}" if isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?![\d.]+$)", cell) else cell
    )
