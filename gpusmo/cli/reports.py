"""What the command says: the scores of predictions, and the summary of a model."""

import math
import warnings
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from gpusmo.cli.showing import Report, formatted
from gpusmo.io.basics import quoted
from gpusmo.io.stored import Stored


def scores(estimator: Any, y: np.ndarray | None, predictions: np.ndarray) -> Report:
    report: Report = {"rows": len(predictions)}
    one_class = type(estimator).__name__ == "OneClassSVM"
    if one_class:
        report["inlier_share"] = float(np.mean(predictions > 0))
    if y is not None and y.ndim > 1:
        from sklearn.metrics import f1_score  # slow to import

        # Labels that the model lacks come last, and count as missed.
        predictions = np.pad(predictions, [(0, 0), (0, y.shape[1] - predictions.shape[1])])
        report["accuracy"] = float((y == predictions).all(axis=1).mean())
        return report | {
            f"{mean}_f1": float(f1_score(y, predictions, average=mean, zero_division=0))
            for mean in ("micro", "macro")
        }
    if y is None or predictions.ndim > 1 or (one_class and not set(y.tolist()) <= {-1, 1}):
        return report
    if is_regressor(estimator):
        from sklearn.metrics import mean_squared_error, r2_score  # slow to import

        y = numeric_targets(y)
        report["mse"] = float(mean_squared_error(y, predictions))
        return report | ({"r2": float(r2_score(y, predictions))} if len(y) > 1 else {})
    classes = getattr(estimator, "classes_", y)
    if not (y.dtype.kind in "biuf" and predictions.dtype.kind in "biuf"):
        y, predictions, classes = y.astype(str), predictions.astype(str), classes.astype(str)
    if len(unknown := np.setdiff1d(y, classes)):
        known = formatted(classes.tolist())
        message = (
            f"{len(unknown)} label(s), such as {quoted(unknown[0])}, are not the model's: {known}."
        )
        warnings.warn(f"{message} Their rows count as errors.", stacklevel=1)
    right = int(np.sum(y == predictions))
    return report | {"correct": right, "accuracy": right / len(y), "error_rate": 1 - right / len(y)}


def numeric_targets(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "biuf":
        return y
    if (word := next((label for label in y.tolist() if not _is_number(label)), None)) is not None:
        raise ValueError(
            f"Regression needs numbers as labels, but one is {quoted(word)}. Mend it, or name "
            "another column with --label."
        )
    return y.astype(float)


def _is_number(text: Any) -> bool:
    try:
        return math.isfinite(float(text)) and "_" not in str(text)
    except (ValueError, TypeError):
        return False


def summary(stored: Stored) -> Report:
    """A fitted model. One that came from LIBSVM's format has no record of its training."""
    layout, svm, names = stored.layout, stored.svm, stored.layout.names
    report: Report = {"model": type(stored.estimator).__name__, "features": layout.width}
    if names:
        report["feature_names"] = names
    if layout.text:
        report["text_features"] = [names[i] if names else i + 1 for i in layout.text]
        report["encoded_features"] = svm.n_features_in_
    if layout.label_position is not None:
        report["label"] = layout.label_name or f"column {layout.label_position + 1}"
    if layout.id_position is not None:
        report["id"] = layout.id_name or f"column {layout.id_position + 1}"
    if hasattr(svm, "classes_"):
        report["classes"] = layout.labels or svm.classes_.tolist()
    report["probability"] = hasattr(svm, "predict_proba") or bool(stored.calibration)
    for step in (type(step).__name__ for step in stored.steps):
        key = "scaling" if step.endswith("Scaler") else "transformers"
        report[key] = f"{report[key]}, {step}" if key in report else step
    if hasattr(svm, "support_"):
        kernel = stored.kernel
        report["kernel"] = kernel.name
        report |= {key: getattr(kernel, key) for key in kernel.formula.parameters}
        report["support_vectors"] = len(svm.support_)
    if fit := getattr(svm, "fit_report_", None):
        report |= {key: float(vars(svm)[key]) for key in ("C", "nu", "epsilon") if key in vars(svm)}
        keys = ("converged", "kkt_gap", "objective", "rounds", "seconds", "device")
        report |= {key: fit[key] for key in keys}
    return report
