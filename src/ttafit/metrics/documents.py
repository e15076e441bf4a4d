"""The metrics of the DIBCO binarization contests, on boolean (H, W) pages in which True is ink."""

import math

import numpy as np
from skimage.morphology import skeletonize

from ttafit.core.image import Array
from ttafit.metrics.overlap import compute_dice


def compute_f_measure(prediction: Array, label: Array) -> float:
    """Return the F-measure of the ink in percent, and 100 if both pages are blank."""
    score = compute_dice(prediction, label)
    return 100.0 if score is None else 100 * score


def compute_psnr(prediction: Array, label: Array) -> float:
    """Return the PSNR in decibels. Equal pages count as differing by half a pixel, which keeps the value finite."""
    return 10 * math.log10(label.size / max(float(np.count_nonzero(prediction != label)), 0.5))


def compute_drd(prediction: Array, label: Array) -> float:
    """Return the distance-reciprocal distortion (Lu, Kot and Shi, 2004) per non-uniform 8 × 8 block of `label`."""
    height, width = label.shape
    padded = np.pad(label.astype(np.int8), 2, constant_values=-1).ravel()  # Pixels outside the page add no distortion.
    rows, columns = np.nonzero(prediction != label)
    centers, expected = (rows + 2) * (width + 4) + columns + 2, label[rows, columns]
    offsets = [(row, column) for row in range(-2, 3) for column in range(-2, 3) if row or column]
    weights = [1 / math.hypot(*offset) for offset in offsets]
    counts = [np.count_nonzero(padded[centers + row * (width + 4) + column] == expected) for row, column in offsets]
    blocks = label[: height // 8 * 8, : width // 8 * 8].reshape(height // 8, 8, width // 8, 8)
    non_uniform_count = np.count_nonzero(blocks.any((1, 3)) & ~blocks.all((1, 3)))
    return float(np.dot(weights, counts) / sum(weights) / max(non_uniform_count, 1))


def compute_pseudo_f(prediction: Array, label: Array, weights: tuple[Array, Array] | None = None) -> float:
    """Return the pseudo-F-measure in percent.

    With the recall and precision `weights`, this is the form of the contests since 2013. Without them, it is the
    skeleton form of 2010.
    """
    if not prediction.any() or not label.any():
        return compute_f_measure(prediction, label)
    recall_weights, precision_weights = weights or (skeletonize(label), np.broadcast_to(0, label.shape))
    true_positives = prediction & label
    recall = recall_weights[true_positives].sum() / max(recall_weights[label].sum(), 1e-12)
    precision = (1 + precision_weights[true_positives]).sum() / (1 + precision_weights[prediction]).sum()
    return float(200 * recall * precision / max(recall + precision, 1e-12))
