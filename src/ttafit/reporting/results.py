"""The result of `ttafit.report`, and its statistics."""

from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
from scipy import stats

from ttafit.evaluation.classes import format_class_name
from ttafit.evaluation.measurement import CaseMeasurement
from ttafit.evaluation.review import ReviewItem
from ttafit.evaluation.scoring import EMPTY_CASE_SCORES, CaseScores
from ttafit.policy.policy import Policy
from ttafit.reporting.montage import EncodedMontage
from ttafit.reporting.steps import TransformStep

MIN_DICE_LOSS = 0.005
"""A smaller loss does not count as worse."""
_LIMITS_OF_AGREEMENT_FACTOR = 1.96


@dataclass(frozen=True)
class CaseComparison:
    """One case. The dictionaries have the keys "before" (the baseline), "after" (the policy) and "label".

    Attributes:
        quality: The estimated quality of the policy's mask.
        scores: Empty without a label.
        measurements: Has "label" only if every voxel is labelled.
        is_out_of_range: The policy was not validated for such a case, so "after" is the baseline's mask.
        is_fitted: The policy was fitted on this case, so it is excluded from all statistics.
        key_slice: The slice with the most foreground, at full detail.
        montage: Several slices, at the detail that the report's size limit allows.
    """

    name: str
    quality: float
    scores: dict[str, CaseScores]
    measurements: dict[str, CaseMeasurement]
    is_out_of_range: bool
    is_fitted: bool
    key_slice: EncodedMontage
    montage: EncodedMontage

    @property
    def dice(self) -> dict[str, float]:
        return {stage: case.scores["dice"] for stage, case in self.scores.items()}

    @property
    def dice_change(self) -> float:
        return self.dice["after"] - self.dice["before"]


@dataclass(frozen=True)
class PairedScores:
    """One score of the same cases, before and after adaptation."""

    before: list[float]
    after: list[float]

    @property
    def means(self) -> tuple[float, float]:
        return fmean(self.before), fmean(self.after)

    @property
    def mean_change(self) -> float:
        return fmean(self.after) - fmean(self.before)

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """The 95% interval of the mean change, from the paired t-test; None for one case."""
        if len(self.before) < 2:
            return None
        if np.ptp(np.subtract(self.after, self.before)) < 1e-9:  # SciPy has no interval for a variance of 0.
            return self.mean_change, self.mean_change
        low, high = stats.ttest_rel(self.after, self.before).confidence_interval()
        return float(low), float(high)


@dataclass(frozen=True)
class BlandAltmanStatistics:
    """Bland-Altman statistics: the mean of prediction minus label, and the 95% limits, if there are several cases."""

    bias: float
    limits: tuple[float, float] | None


def compute_agreement(predicted: list[float], expected: list[float]) -> BlandAltmanStatistics:
    differences = np.subtract(predicted, expected)
    bias = float(differences.mean())
    if len(differences) < 2:
        return BlandAltmanStatistics(bias, None)
    half_width = _LIMITS_OF_AGREEMENT_FACTOR * float(differences.std(ddof=1))
    return BlandAltmanStatistics(bias, (bias - half_width, bias + half_width))


@dataclass(frozen=True)
class ComparisonResult:
    """A cohort, predicted with the baseline and with a policy. `ttafit.reporting.figures` plots it.

    Attributes:
        label_values: The label value of each class, background first.
        class_names: The names that the model card sets, by label value.
        review_items: The cases in review order, without those that the policy was fitted on.
        failures: One message per file that could not be processed.
        steps: The transform steps on the first case, by view number.
    """

    policy: Policy
    model_name: str
    label_values: tuple[int, ...]
    class_names: dict[int, str]
    cases: list[CaseComparison]
    review_items: list[ReviewItem]
    failures: list[str] = field(default_factory=list)
    steps: dict[int, list[TransformStep]] = field(default_factory=dict)

    @property
    def labeled_cases(self) -> list[CaseComparison]:
        return [case for case in self.cases if case.scores]

    @property
    def held_out_cases(self) -> list[CaseComparison]:
        """The labelled cases that the policy was not fitted on."""
        return [case for case in self.labeled_cases if not case.is_fitted]

    @property
    def worsened_cases(self) -> list[CaseComparison]:
        """The labelled cases whose Dice fell by `MIN_DICE_LOSS` or more, largest loss first."""
        cases = [case for case in self.labeled_cases if case.dice_change <= -MIN_DICE_LOSS]
        return sorted(cases, key=lambda case: case.dice_change)

    @property
    def median_case(self) -> CaseComparison:
        """The held-out case with the median change in Dice, or without any, the case of median estimated quality."""
        cases = sorted(self.held_out_cases, key=lambda case: case.dice_change) or sorted(
            [case for case in self.cases if not case.is_fitted] or self.cases, key=lambda case: case.quality
        )
        return cases[(len(cases) - 1) // 2]

    @property
    def quantity(self) -> str:
        """The unit of `get_sizes`: "volume_ml" or "area_mm2" if every case has it, else "voxel_count"."""
        quantities = {case.measurements["after"].classes[0].quantity for case in self.cases}
        return quantities.pop() if len(quantities) == 1 else "voxel_count"

    def get_class_name(self, label: int) -> str:
        return format_class_name(label, self.class_names.get(label))

    def get_paired_scores(self, metric: str = "dice", label: int | None = None) -> PairedScores | None:
        """Return a metric of the held-out cases, for one class or for the whole case; None if no case has it.

        A class counts in every case where the label or either prediction has it. A prediction that correctly lacks
        the class gets the scores of two empty masks.
        """
        before, after = [], []
        for case in self.held_out_cases:
            entries = [scores.scores if label is None else scores.classes.get(label) for scores in case.scores.values()]
            first, second = (entry or EMPTY_CASE_SCORES for entry in entries)
            if any(entries) and metric in first and metric in second:
                before.append(first[metric])
                after.append(second[metric])
        return PairedScores(before, after) if before else None

    def get_sizes(self, label: int) -> dict[str, list[float]]:
        """Return the sizes of a class by stage: in the fully labelled held-out cases, or without any, in all cases."""
        cases = [case for case in self.held_out_cases if "label" in case.measurements]
        stages = ("before", "after", "label") if cases else ("before", "after")
        index, quantity = self.label_values.index(label) - 1, self.quantity
        return {
            stage: [getattr(case.measurements[stage].classes[index], quantity) for case in cases or self.cases]
            for stage in stages
        }
