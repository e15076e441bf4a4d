"""The assignment of a model's classes to the values of a label."""

from collections.abc import Sequence
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment

from ttafit.core.image import Array

_MIN_SCORE, _MIN_VALUE_SCORE, _MIN_IMPROVEMENT = 0.5, 0.25, 0.15


def compute_correlations(confusion: Array) -> Array:
    """Return the Matthews correlation of each label value with each class, from (values, classes) voxel counts.

    Unlike Dice, it is 0 for a mask that covers everything, whichever value is the background.
    """
    joint = confusion / max(confusion.sum(), 1)
    value_fractions, class_fractions = joint.sum(1, keepdims=True), joint.sum(0, keepdims=True)
    variance = value_fractions * (1 - value_fractions) * class_fractions * (1 - class_fractions)
    return (joint - value_fractions * class_fractions) / np.sqrt(variance.clip(1e-18))


def infer_class_indices(values: Sequence[int], class_count: int) -> list[int]:
    """Return the conventional class of each of `values`, which are ordered by decreasing voxel count.

    Values are class indices if they can be. Otherwise the most frequent is the background, and the rest ascend.
    """
    if max(values) < class_count and (class_count > 2 or 0 in values):
        return list(values)
    background = 0 if 0 in values and len(values) > 2 else values[0]
    ordered_values = sorted(values, key=lambda value: (value != background, value))
    return [ordered_values.index(value) for value in values]


def score_assignment(correlations: Array, class_indices: Sequence[int]) -> float:
    """Return the mean correlation of each value with its class. The background counts, so that none is exempt."""
    return float(correlations[np.arange(len(class_indices)), class_indices].mean())


def select_class_indices(correlations: Array, default: Sequence[int]) -> list[int]:
    """Return the best one-to-one assignment if it is good and clearly better than `default`, and else `default`."""
    best = linear_sum_assignment(correlations, maximize=True)[1].tolist()
    required_score = max(_MIN_SCORE, score_assignment(correlations, default) + _MIN_IMPROVEMENT)
    # An intensity shift also moves one structure into another's class, but then some value has no class at all.
    is_supported = all(
        correlations[value, index] >= _MIN_VALUE_SCORE for value, index in enumerate(best) if index != default[value]
    )
    return best if is_supported and score_assignment(correlations, best) >= required_score else list(default)


def complete_labels(values: Sequence[int], class_indices: Sequence[int], class_count: int) -> tuple[int, ...]:
    """Return the card's `labels`. A class without one of `values` has its index, or else the first unused value."""
    value_by_class = dict(zip(class_indices, values, strict=True))
    value_by_class = {index: index for index in range(class_count) if index not in values} | value_by_class
    unused_values = (value for value in count() if value not in value_by_class.values())
    return tuple(
        value_by_class[index] if index in value_by_class else next(unused_values) for index in range(class_count)
    )
