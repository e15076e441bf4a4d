"""Semi-supervised spherical k-means on a classifier's log-probabilities, which does not assume balanced classes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ttafit.postprocessing.class_calibration import ClassCalibration

DEFAULT_LOGIT_SCALE = 3.0
"""The logit of an output that is one standard deviation above the centre."""
_ITERATION_COUNT, _FOLD_COUNT = 4, 16
_LABEL_WEIGHT = 2.0
_PRIOR_IMAGE_COUNT = 2.0
"""The weight, in images, of a class's own output as its direction."""
_MIN_CLASS_SIZE = 1.0
_MAX_MODEL_WEIGHT, _BIAS_DECAY = 3.0, 3.0


def fit_calibration(outputs: Tensor, classes: Tensor, logit_scale: float = DEFAULT_LOGIT_SCALE) -> ClassCalibration:
    """Return the map that scores each class by the direction of its mean output from the centre of all classes.

    Args:
        outputs: (images, classes) log-probabilities less their mean.
        classes: The class index of each image, or -1 if it has no label.
        sharpness: The inverse temperature.
    """
    class_count, is_labeled = outputs.shape[1], classes >= 0
    center, indices, directions = outputs.mean(0), classes[:0], outputs[:0]
    axis_scale = math.sqrt(class_count / (class_count - 1))  # A centred one-hot vector times this has length 1.

    def project(values: Tensor) -> Tensor:
        return (axis_scale * values).index_copy(-1, indices, values @ directions.T)

    def compute_standard_deviation() -> float:
        return float((outputs - center).square().mean().sqrt().clamp_min(1e-3))

    for _ in range(_ITERATION_COUNT):
        memberships = (DEFAULT_LOGIT_SCALE / compute_standard_deviation() * project(outputs - center)).softmax(1)
        memberships[is_labeled] = _LABEL_WEIGHT * functional.one_hot(classes[is_labeled], class_count).to(outputs)
        sizes = memberships.sum(0)
        # Each class has about the same weight in the centre, however many images it has.
        image_weights = (memberships / (sizes + _PRIOR_IMAGE_COUNT)).sum(1)
        center = image_weights @ outputs / image_weights.sum()
        indices = (sizes >= _MIN_CLASS_SIZE).nonzero()[:, 0]
        means = functional.normalize(memberships[:, indices].T @ (outputs - center))
        axes = axis_scale * (functional.one_hot(indices, class_count).to(outputs) - 1 / class_count)
        directions = functional.normalize(sizes[indices, None] * means + _PRIOR_IMAGE_COUNT * axes)
    # A centre near 0 means that the model has little bias on this cohort, and then its own logits are more accurate.
    model_weight = _MAX_MODEL_WEIGHT * math.exp(
        -_BIAS_DECAY * float(center.square().mean()) / compute_standard_deviation() ** 2
    )
    scale = logit_scale / compute_standard_deviation() / (1 + model_weight)
    log_priors = (sizes + sizes.mean()).log()  # Halfway between the estimated and equal class frequencies.
    bias = logit_scale / DEFAULT_LOGIT_SCALE * log_priors - scale * project(center)
    rows = (scale * (directions + model_weight * functional.one_hot(indices, class_count))).round(decimals=5).tolist()
    return ClassCalibration(
        scale=round(scale * (axis_scale + model_weight), 5),
        bias=tuple((bias - bias.mean()).round(decimals=4).tolist()),
        weights=dict(zip(indices.tolist(), rows, strict=True)),
    )


def calibrate_outputs(outputs: Tensor, labeled_classes: Tensor) -> tuple[ClassCalibration, Tensor]:
    """Return the calibration, and the logits of the first, labelled, images from folds that lack their labels."""
    label_count = len(labeled_classes)
    classes = functional.pad(labeled_classes, (0, len(outputs) - label_count), value=-1)
    logits = torch.empty_like(outputs[:label_count])
    for fold in range(min(_FOLD_COUNT, label_count)):
        held_out = torch.arange(fold, label_count, _FOLD_COUNT)
        logits[held_out] = fit_calibration(outputs, classes.index_fill(0, held_out, -1)).compute_logits(
            outputs[held_out]
        )
    return fit_calibration(outputs, classes, DEFAULT_LOGIT_SCALE * _fit_temperature(logits, labeled_classes)), logits


def _fit_temperature(logits: Tensor, classes: Tensor) -> float:
    """Return the most likely factor for `logits`, under a log-normal prior that matters if there are few of them."""
    log_factors = torch.linspace(-2, 2, 41).to(logits)
    losses = torch.stack(
        [functional.cross_entropy(value.exp() * logits, classes, reduction="sum") for value in log_factors]
    )
    return float(log_factors[(losses + 2 * log_factors.square()).argmin()].exp())
