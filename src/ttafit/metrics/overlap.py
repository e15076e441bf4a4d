"""Overlap metrics of boolean masks with equal shapes."""

import numpy as np

from ttafit.core.image import Array


def compute_dice(prediction: Array, label: Array) -> float | None:
    """Return 2 |P ∩ L| / (|P| + |L|), or None if both masks are empty."""
    total_count = np.count_nonzero(prediction) + np.count_nonzero(label)
    return float(2 * np.count_nonzero(prediction & label) / total_count) if total_count else None


def compute_precision(prediction: Array, label: Array) -> float:
    """Return |P ∩ L| / |P|, or 0 if `prediction` is empty, as scikit-learn does."""
    return float(np.count_nonzero(prediction & label) / max(int(np.count_nonzero(prediction)), 1))


def compute_recall(prediction: Array, label: Array) -> float:
    """Return |P ∩ L| / |L|, or 0 if `label` is empty."""
    return compute_precision(label, prediction)


def compute_mean_dice(prediction: Array, label: Array) -> float:
    """Return the Dice of two arrays of class indices, averaged over the foreground classes present in either."""
    indices = range(1, int(max(prediction.max(initial=0), label.max(initial=0))) + 1)
    scores = [score for index in indices if (score := compute_dice(prediction == index, label == index)) is not None]
    return float(np.mean(scores)) if scores else 1.0
