"""`ttafit.evaluate`."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttafit.core.errors import InputError
from ttafit.evaluation.classes import (
    PAGE_CLASSES,
    ClassDefinition,
    ClassSource,
    infer_classes,
    read_class_definition,
)
from ttafit.evaluation.classification import evaluate_classes, find_class_predictions
from ttafit.evaluation.document_scoring import score_page
from ttafit.evaluation.predictions import collect_predictions, process_cases
from ttafit.evaluation.scoring import DEFAULT_TOLERANCE, CaseScores, Evaluation, score_case
from ttafit.io.labels import IGNORE_INDEX
from ttafit.io.pairing import match_labels, read_labeled_pages
from ttafit.io.sources import Images, ImageSource, collect_sources


def evaluate(
    predictions: Images,
    labels: Images,
    *,
    model: ClassSource | None = None,
    documents: bool = False,
    background: int | None = None,
    ignore_label: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    weights: str | os.PathLike[str] | None = None,
) -> Evaluation | Any:
    """Score masks against labels: Dice, HD95, surface Dice, precision, recall and volume error, per case and class.

    Args:
        predictions: Files, directories, the result of `predict`, or arrays of shape (H, W) or (slices, H, W).
        labels: The reference masks. Files are paired by name, and plain arrays in order.
        model: A model card or a loaded model, which defines the label values and class names. It is not run.
        documents: Treat the masks as pages with black ink, and add F-measure, pseudo-F, PSNR and DRD.
        background: The background value if there is no `model`; 0 by default.
        ignore_label: A label value that marks unlabelled voxels, which are not scored.
        tolerance: The tolerance of the surface Dice, in millimetres, or in pixels where the spacing is unknown.
        weights: The directory of the DIBCO pseudo-F weight files, if they are not beside the labels.

    Returns:
        The scores, with `mean`, `class_means`, `cases`, `failures`, `to_dataframe()` and `to_csv(path)`.
        For a classifier's result or predictions.csv, with `labels` as in `fit`, a `ClassificationEvaluation`.

    Raises:
        InputError: `tolerance` is invalid, no prediction has a label, or no pair can be scored.
    """
    if class_predictions := find_class_predictions(predictions):
        return evaluate_classes(class_predictions, labels, read_class_definition(model).values)
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance {tolerance}: the value is not a valid distance. Pass a number of 0 or more.")
    classes = ClassDefinition(PAGE_CLASSES) if documents else read_class_definition(model)
    prediction_sources, label_sources = collect_predictions(predictions), collect_sources(labels, role="label")
    if not (pairs := match_labels(prediction_sources, label_sources)):
        raise InputError(
            f"No prediction has the name of a label: compare {prediction_sources[0].source_name} with "
            f"{label_sources[0].source_name}. Name each label after its image."
        )
    class_names: dict[int, str] = {}

    def score_pair(pair: tuple[ImageSource, ImageSource]) -> Iterator[CaseScores]:
        for name, mask, label in read_labeled_pages(*pair, as_mask=True):
            if documents and mask.shape[0] > 1:
                raise InputError(f"{label.source_name}: this is a volume, and --documents scores pages. Omit it.")
            case_classes = (
                classes
                if classes.values
                else infer_classes(label, mask, background=background, ignore_label=ignore_label)
            )
            class_names.update(case_classes.names)
            predicted, expected = case_classes.decode_mask(mask), case_classes.decode_mask(label, ignore_label)
            case = score_case(
                name,
                predicted,
                expected,
                case_classes.values,
                mask if mask.spacing else label,
                tolerance,
                case_classes.is_multilabel,
            )
            if documents:
                ink = (predicted == 1) & (expected != IGNORE_INDEX)
                page_scores, case.notes["pseudo_f_form"] = score_page(
                    ink[0], expected[0] == 1, label.path, Path(weights) if weights else None
                )
                case.scores.update(page_scores)
            yield case

    paired = {source for pair in pairs for source in pair}
    unpaired = [source.source_name for source in (*prediction_sources, *label_sources) if source not in paired]
    return Evaluation(*process_cases(score_pair, pairs), unpaired, class_names)
