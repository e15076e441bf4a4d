"""The order in which to review a cohort's masks, with the reasons. It uses no labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ttafit.evaluation.classes import format_class_name
from ttafit.evaluation.measurement import CaseMeasurement, ClassMeasurement

_MIN_COHORT_SIZE = 5
_MAX_MODIFIED_Z_SCORE = 3.5  # The outlier rule of Iglewicz and Hoaglin (1993).
_MAD_PER_STANDARD_DEVIATION = 0.6745
_MIN_SIZE_RATIO = 1.5
_MIN_COMPONENT_RATIO = 3.0


@dataclass(frozen=True)
class ReviewCandidate:
    """A predicted mask. `warnings` are the reasons for review that prediction itself reported."""

    measurement: CaseMeasurement
    quality: float
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReviewItem:
    """A case in the review order. `reasons` is empty if nothing about its mask is unusual."""

    name: str
    quality: float
    reasons: tuple[str, ...]

    def describe(self) -> str:
        """Return the estimated quality and the reasons, as sentences."""
        return " ".join((f"Estimated quality {self.quality:.2f}.", *self.reasons))


def list_prediction_warnings(is_low_quality: bool, is_out_of_range: bool = False) -> tuple[str, ...]:
    """Return the `warnings` of a `ReviewCandidate`."""
    if is_out_of_range:
        return ("It is outside the range that the policy was validated for, so it has the baseline's mask.",)
    return ("The estimate is below the threshold for review.",) if is_low_quality else ()


def rank_for_review(candidates: Sequence[ReviewCandidate]) -> list[ReviewItem]:
    """Return the cases by ascending estimated quality, each with what is unusual about it in this cohort."""
    reasons = [list(candidate.warnings) for candidate in candidates]
    for entries in zip(*(candidate.measurement.classes for candidate in candidates), strict=True):
        for index, reason in _find_outliers(entries):
            reasons[index].append(reason)
    items = []
    for candidate, case_reasons in zip(candidates, reasons, strict=True):
        is_empty = not any(entry.voxel_count for entry in candidate.measurement.classes)
        final_reasons = ("The mask is empty.",) if is_empty else tuple(case_reasons)
        items.append(ReviewItem(candidate.measurement.name, candidate.quality, final_reasons))
    return sorted(items, key=lambda item: item.quality)


def _find_outliers(entries: Sequence[ClassMeasurement]) -> Iterator[tuple[int, str]]:
    """Yield the index and the reason of each case in which this class is missing, or unusual in size or components."""
    name = format_class_name(entries[0].label, entries[0].class_name)
    present = {index: entry for index, entry in enumerate(entries) if entry.voxel_count}
    if len(present) > len(entries) / 2:
        for index in set(range(len(entries))) - present.keys():
            yield index, f"It has no {name}, unlike {len(present)} of the {len(entries)} cases."
    for quantity in {entry.quantity for entry in present.values()}:
        sizes = {index: entry.size for index, entry in present.items() if entry.quantity == quantity}
        for index, ratio in _find_outlier_ratios(sizes, _MIN_SIZE_RATIO):
            yield index, f"The size of {name} is {ratio:.0%} of the cohort's median."
    counts = {index: entry.component_count for index, entry in present.items()}
    for index, ratio in _find_outlier_ratios(counts, _MIN_COMPONENT_RATIO):
        if ratio > 1:
            yield index, f"It has {counts[index]} components of {name}; the median is {counts[index] / ratio:g}."


def _find_outlier_ratios(values: dict[int, float] | dict[int, int], min_ratio: float) -> Iterator[tuple[int, float]]:
    """Yield the key and the ratio to the median of each outlier among the positive `values`, on a log scale."""
    if len(values) < _MIN_COHORT_SIZE:
        return
    ratios = np.array(list(values.values())) / np.median(list(values.values()))
    deviations = np.abs(np.log(ratios))
    limit = max(_MAX_MODIFIED_Z_SCORE * np.median(deviations) / _MAD_PER_STANDARD_DEVIATION, np.log(min_ratio))
    yield from ((key, float(ratio)) for key, ratio in zip(values, ratios, strict=True) if abs(np.log(ratio)) >= limit)
