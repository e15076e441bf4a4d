"""Scores of class predictions."""

import numpy as np

from ttafit.core.image import Array

_BIN_COUNT = 15


def compute_confusion_matrix(predicted: Array, expected: Array, class_count: int) -> Array:
    """Return the number of images by expected class (rows) and predicted class (columns)."""
    return np.bincount(expected * class_count + predicted, minlength=class_count**2).reshape(class_count, class_count)


def compute_balanced_accuracy(predicted: Array, expected: Array) -> float:
    """Return the mean recall of the classes that occur in `expected`."""
    return float(np.mean([(predicted[expected == index] == index).mean() for index in np.unique(expected)]))


def compute_calibration_error(confidences: Array, is_correct: Array) -> float:
    """Return the expected calibration error of Guo et al. (2017), over 15 confidence bins of equal width."""
    bins = np.ceil(confidences * _BIN_COUNT).astype(int)
    return float(np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(confidences))
