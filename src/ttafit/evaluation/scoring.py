"""The scores of a prediction against a label, per case and class."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from scipy import ndimage

from ttafit.core.image import Array, Image
from ttafit.evaluation.measurement import VoxelSize, compute_voxel_size
from ttafit.evaluation.tabular import TabularResult
from ttafit.io.bitmask import select_structure
from ttafit.io.labels import IGNORE_INDEX
from ttafit.metrics.overlap import compute_dice, compute_precision, compute_recall
from ttafit.metrics.surface import compute_hd95, compute_surface_dice, compute_surface_distances

DEFAULT_TOLERANCE = 2.0
EMPTY_CASE_SCORES = {"dice": 1.0, "hd95": 0.0, "surface_dice": 1.0, "precision": 1.0, "recall": 1.0}
_SIZE_ERROR_KEYS = {"volume_ml": "volume_error_ml", "area_mm2": "area_error_mm2"}
_MIN_CLASS_COUNT_FOR_CROPPING = 7  # With fewer classes, finding the bounding boxes costs more than it saves.


@dataclass(frozen=True)
class CaseScores:
    """The scores of one case.

    `classes` has the scores of each class that is present in either mask, keyed by label value. `scores` has their
    means, and the volume error of the whole foreground. `notes` has the units and variants of the metrics.
    """

    name: str
    scores: dict[str, float]
    classes: dict[int, dict[str, float]]
    notes: dict[str, str]


@dataclass(frozen=True)
class Evaluation(TabularResult):
    """The result of `ttafit.evaluate`.

    `failures` has one message per pair that could not be scored. `unpaired` lists the predictions without a label and
    the labels without a prediction. `class_names` is keyed by label value.
    """

    csv_signature = b"name,class,dice"

    cases: list[CaseScores]
    failures: list[str] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    class_names: dict[int, str] = field(default_factory=dict)

    @property
    def mean(self) -> dict[str, float]:
        """Each score's mean over the cases."""
        return average_scores(case.scores for case in self.cases)

    @property
    def class_means(self) -> dict[int, dict[str, float]]:
        """For each label value, each score's mean over the cases in which either mask has that class."""
        values = sorted({value for case in self.cases for value in case.classes})
        return {
            value: average_scores(case.classes[value] for case in self.cases if value in case.classes)
            for value in values
        }

    def to_json(self) -> dict[str, Any]:
        """Return what `ttafit evaluate --json` prints."""
        return {
            "mean": self.mean,
            "classes": self.class_means,
            "class_names": self.class_names,
            "cases": [{"name": case.name, **case.scores, **case.notes, "classes": case.classes} for case in self.cases],
            "failures": self.failures,
            "unpaired": self.unpaired,
        }

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one row per case, whose class is "all", and one per case and class if there are several classes."""
        rows: list[dict[str, Any]] = []
        has_several_classes = len(self.class_means) > 1
        for case in self.cases:
            rows.append({"name": case.name, "class": "all", **case.scores, **case.notes})
            for value, scores in case.classes.items() if has_several_classes else ():
                class_name = {"class_name": self.class_names[value]} if value in self.class_names else {}
                rows.append({"name": case.name, "class": str(value), **scores, **case.notes, **class_name})
        return rows


def score_case(
    name: str,
    prediction: Array,
    label: Array,
    values: tuple[int, ...],
    grid: Image,
    tolerance: float = DEFAULT_TOLERANCE,
    is_multilabel: bool = False,
) -> CaseScores:
    """Score two (slices, rows, columns) arrays of indices into `values`, on the geometry of `grid`.

    Voxels at which `label` is `IGNORE_INDEX` are excluded. `tolerance` is that of the surface Dice.
    If `is_multilabel`, the arrays hold combinations of classes.
    """
    prediction = np.where(label == IGNORE_INDEX, 0, prediction)
    spacing, voxel_size = list(grid.spacing or (1.0, 1.0, 1.0)), compute_voxel_size(grid)
    if 1 in label.shape:  # In a single slice, only the in-plane contour is a boundary.
        axis = label.shape.index(1)
        prediction, label = prediction.squeeze(axis), label.squeeze(axis)
        del spacing[axis]
    classes = {}
    split_masks = _split_structures if is_multilabel else _split_classes
    for index, predicted_mask, label_mask in split_masks(prediction, label, len(values)):
        if (dice := compute_dice(predicted_mask, label_mask)) is not None:
            distances = compute_surface_distances(predicted_mask, label_mask, spacing)
            classes[values[index]] = {
                "dice": dice,
                "hd95": compute_hd95(distances),
                "surface_dice": compute_surface_dice(distances, tolerance),
                "precision": compute_precision(predicted_mask, label_mask),
                "recall": compute_recall(predicted_mask, label_mask),
                **_compute_size_errors(predicted_mask, label_mask, voxel_size),
            }
    means = average_scores(classes.values()) or EMPTY_CASE_SCORES
    scores = {key: means[key] for key in EMPTY_CASE_SCORES}
    scores |= _compute_size_errors(prediction > 0, label > 0, voxel_size)
    unit = "mm" if grid.spacing else "pixels"
    return CaseScores(name, scores, classes, {"hd95_unit": unit, "surface_dice_tolerance": f"{tolerance:g} {unit}"})


def average_scores(entries: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each key over the `entries` that have it."""
    columns: dict[str, list[float]] = {}
    for entry in entries:
        for key, score in entry.items():
            columns.setdefault(key, []).append(score)
    return {key: fmean(column) for key, column in columns.items()}


def _split_structures(prediction: Array, label: Array, class_count: int) -> Iterator[tuple[int, Array, Array]]:
    for bit in range(class_count - 1):
        yield bit + 1, select_structure(prediction, bit), select_structure(label, bit)


def _split_classes(prediction: Array, label: Array, class_count: int) -> Iterator[tuple[int, Array, Array]]:
    if class_count < _MIN_CLASS_COUNT_FOR_CROPPING:
        yield from ((index, prediction == index, label == index) for index in range(1, class_count))
        return
    boxes = (ndimage.find_objects(indices, class_count - 1) for indices in (prediction, label))
    for index, (predicted_box, label_box) in enumerate(zip(*boxes, strict=True), 1):
        if predicted_box and label_box:
            ranges = zip(predicted_box, label_box, strict=True)
            box = tuple(slice(min(first.start, second.start), max(first.stop, second.stop)) for first, second in ranges)
            yield index, prediction[box] == index, label[box] == index
        elif predicted_box or label_box:  # Not cropped, because HD95 is then the diagonal of the whole image.
            yield index, prediction == index, label == index


def _compute_size_errors(prediction: Array, label: Array, voxel_size: VoxelSize) -> dict[str, float]:
    label_count = int(np.count_nonzero(label))
    difference = int(np.count_nonzero(prediction)) - label_count
    errors = {"volume_error_percent": 100 * difference / label_count} if label_count else {}
    if key := _SIZE_ERROR_KEYS.get(voxel_size.quantity):
        errors[key] = difference * voxel_size.value
    return errors
