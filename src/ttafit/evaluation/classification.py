"""A classifier's predictions as a table, and their scores against labels."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Array
from ttafit.evaluation.tabular import TabularResult
from ttafit.io.class_labels import ClassLabels, match_class_labels, read_csv_rows
from ttafit.metrics.classification import (
    compute_balanced_accuracy,
    compute_calibration_error,
    compute_confusion_matrix,
)

PREDICTION_TABLE_NAME = "predictions.csv"
SCORE_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "calibration_error": "calibration error",
}


@dataclass(frozen=True)
class ClassificationResult(TabularResult):
    """The result of `ttafit.predict` for a classifier.

    Attributes:
        names: The path of each image below the directory that was passed.
        class_names: The card's, or else the label values as text.
        probabilities: (images, classes).
        failures: One message for each image that could not be classified.
    """

    csv_signature = b"name,label,"

    names: list[str]
    class_names: tuple[str, ...]
    probabilities: Array
    failures: list[str] = field(default_factory=list)

    @classmethod
    def read_csv(cls, path: Path) -> ClassificationResult:
        """Read what `predict` wrote. Raise `InputError` for any other file."""
        rows = read_csv_rows(path)
        class_names = tuple(title for title in (rows[0] if rows else ()) if title not in ("name", "label"))
        try:
            probabilities = np.array([[float(row[name]) for name in class_names] for row in rows])
            is_valid = len(class_names) > 1 and bool(((probabilities >= 0) & (probabilities <= 1)).all())
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(f"{path}: it lacks a probability for each class. Pass a file that `ttafit predict` wrote.")
        result = cls([row["name"] for row in rows], class_names, probabilities)
        for row, values in zip(rows, probabilities, strict=True):
            if row["label"] not in class_names or values[class_names.index(row["label"])] < values.max():
                raise InputError(
                    f"{path}: the label of {row['name']} is not its most probable class. "
                    "Pass the unedited file, and put corrections in --labels."
                )
        return result

    @property
    def class_indices(self) -> Array:
        return self.probabilities.argmax(1)

    @property
    def labels(self) -> list[str]:
        """The name of each image's most probable class."""
        return [self.class_names[index] for index in self.class_indices]

    @property
    def confidences(self) -> Array:
        return self.probabilities.max(1)

    def select_images(self, indices: Sequence[int]) -> ClassificationResult:
        names = [self.names[index] for index in indices]
        return ClassificationResult(names, self.class_names, self.probabilities[list(indices)], self.failures)

    def to_rows(self) -> list[dict[str, Any]]:
        """Return each image's `name`, its `label` and the probability of each class."""
        return [
            {"name": name, "label": label}
            | {key: float(f"{value:.7g}") for key, value in zip(self.class_names, row, strict=True)}
            for name, label, row in zip(self.names, self.labels, self.probabilities, strict=True)
        ]


@dataclass(frozen=True)
class ClassificationEvaluation(TabularResult):
    """The result of `ttafit.evaluate` for a classifier.

    Attributes:
        predictions: Those that have a label.
        expected: Their true class indices.
        unpaired: The predictions without a label, and the labels without a prediction.
    """

    csv_signature = b"name,label,prediction"

    predictions: ClassificationResult
    expected: Array
    unpaired: list[str] = field(default_factory=list)

    @property
    def is_correct(self) -> Array:
        return self.predictions.class_indices == self.expected

    @property
    def mean(self) -> dict[str, float]:
        """The `accuracy`, the `balanced_accuracy` and the expected `calibration_error`."""
        return {
            "accuracy": float(self.is_correct.mean()),
            "balanced_accuracy": compute_balanced_accuracy(self.predictions.class_indices, self.expected),
            "calibration_error": compute_calibration_error(self.predictions.confidences, self.is_correct),
        }

    @property
    def confusion_matrix(self) -> Array:
        """The number of images by true class (rows) and predicted class (columns)."""
        predictions = self.predictions
        return compute_confusion_matrix(predictions.class_indices, self.expected, len(predictions.class_names))

    @property
    def class_means(self) -> dict[str, dict[str, float]]:
        """The image `count`, the `recall`, and the `precision` if it was predicted, of each labelled class."""
        matrix, scores = self.confusion_matrix, {}
        for index in np.unique(self.expected):
            correct_count, count, predicted_count = matrix[index, index], matrix[index].sum(), matrix[:, index].sum()
            precision = {"precision": float(correct_count / predicted_count)} if predicted_count else {}
            scores[self.predictions.class_names[index]] = {
                "count": int(count),
                "recall": float(correct_count / count),
            } | precision
        return scores

    def to_json(self) -> dict[str, Any]:
        """Return what `ttafit evaluate --json` prints."""
        return {"mean": self.mean, "classes": self.class_means, "cases": self.to_rows(), "unpaired": self.unpaired}

    def to_rows(self) -> list[dict[str, Any]]:
        """Return each image's `name`, true `label`, `prediction` and `confidence`, and whether it is `correct`."""
        predictions = self.predictions
        labels = [predictions.class_names[index] for index in self.expected]
        columns = zip(predictions.names, labels, predictions.labels, predictions.confidences.tolist(), strict=True)
        return [
            {
                "name": name,
                "label": label,
                "prediction": prediction,
                "confidence": confidence,
                "correct": label == prediction,
            }
            for name, label, prediction, confidence in columns
        ]


def find_class_predictions(predictions: object) -> ClassificationResult | None:
    """Return `predictions` if they are a classifier's: its result, its CSV file or that file's directory."""
    if isinstance(predictions, list | tuple) and len(predictions) == 1:
        (predictions,) = predictions
    if isinstance(predictions, str | os.PathLike):
        path = Path(predictions)
        if path.suffix.lower() == ".csv" and not path.is_dir():
            return ClassificationResult.read_csv(path)
        with suppress(OSError), (path / PREDICTION_TABLE_NAME).open("rb") as file:
            if ClassificationResult.csv_signature in file.readline():  # Masks may lie beside a user's own table.
                return ClassificationResult.read_csv(path / PREDICTION_TABLE_NAME)
    return predictions if isinstance(predictions, ClassificationResult) else None


def evaluate_classes(
    predictions: ClassificationResult, labels: ClassLabels, values: Sequence[int] | None = None
) -> ClassificationEvaluation:
    """Score the `predictions` that have a label. `values` are the card's `labels`.

    Raises:
        InputError: `labels` is invalid, or no prediction has a label.
    """
    match = match_class_labels(predictions.names, labels, predictions.class_names, values)
    if not match.classes:
        raise InputError(
            f"No label has the name of a prediction, such as {predictions.names[0]}. "
            "Pass a CSV file with the columns name,label, or the directory that has one subdirectory per class."
        )
    indices = sorted(match.classes)
    unlabeled = [name for index, name in enumerate(predictions.names) if index not in match.classes]
    expected = np.array([match.classes[index] for index in indices])
    return ClassificationEvaluation(predictions.select_images(indices), expected, unlabeled + match.unmatched)
