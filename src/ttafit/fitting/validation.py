"""The validation through which every step of a policy must pass, on cached predictions."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import numpy as np

from ttafit.core.image import Array
from ttafit.fitting.evaluation_set import EvaluationCase
from ttafit.fitting.objectives import Objective
from ttafit.inference.prediction_cache import PredictionCache
from ttafit.io.labels import IGNORE_INDEX
from ttafit.metrics.overlap import compute_mean_dice
from ttafit.policy.policy import Policy
from ttafit.policy.schema import StepRecord
from ttafit.postprocessing import LearnedCorrector

_MIN_GAIN = 0.002
_PRIOR_ERROR_FRACTION = 0.15  # Of the change that both the labelled cases and the cohort show.
_MAX_COHORT_CHANGE_RATIO = 3  # A step may change this much more on the cohort, to which the views were not fitted.
_QUALITY_TOLERANCE = 0.02  # Cases differ by this much without any shift.
MAX_LOST_FRACTION, _MIN_CONFIDENCE_INCREASE = 0.9, 0.01
_VOLUME_TOLERANCE, _VOLUME_PENALTY, _MAX_VOLUME_ERROR = 0.05, 0.1, 0.5


@dataclass
class PolicyValidator:
    """Compares policies on evidence beyond the voxels that they were fitted on.

    Attributes:
        labeled: The labelled cases.
        shifted: Copies of them under simulated shifts, which the search has not seen.
        cohort: Samples of the unlabelled cases.
        objective: The score.
        dice: The same, unless that is a user's.
        records: The best candidate of each step so far, accepted or not.
        is_atypical: Whether the only labelled case has a fault that the cohort lacks, and so supports no further step.
    """

    labeled: Sequence[EvaluationCase]
    shifted: Sequence[EvaluationCase]
    cohort: Sequence[PredictionCache]
    objective: Objective
    dice: Objective
    records: list[StepRecord] = field(default_factory=list)
    is_atypical: bool = False

    def __post_init__(self) -> None:
        self.predict = functools.cache(PredictionCache.predict)

    def select_step(
        self,
        step: str,
        current: Policy,
        candidates: Sequence[Policy],
        min_gain: float = _MIN_GAIN,
        risk_tolerance: float = 0.0,
    ) -> Policy:
        """Return the candidate whose gain exceeds its risk by most, if by over `min_gain`, else `current`.

        `risk_tolerance` of the risk does not count. The gain itself must be positive, unless `min_gain` is negative.
        """
        if not (comparisons := {candidate: self.compare_policies(current, candidate) for candidate in candidates}):
            return current
        best, (gain, risk) = max(comparisons.items(), key=lambda item: item[1][0] - item[1][1])
        is_accepted = gain - risk > (min_gain - risk_tolerance) * self.uses_dice and gain > min(min_gain, 0)
        record = StepRecord(step=step, gain=round(gain, 4), risk=round(risk, 4), accepted=is_accepted)
        self.records = [*(entry for entry in self.records if entry.accepted or entry.step != step), record]
        return best if is_accepted else current

    def compare_policies(self, current: Policy, candidate: Policy) -> tuple[float, float]:
        """Return the gain of `candidate` on the labels, and how much of that the cohort is expected to lose."""
        held_out, policies = has_corrector(candidate), (current, candidate)

        def measure_gain(case: EvaluationCase) -> float:
            before, after = (self._score_case(case, policy, held_out, _VOLUME_PENALTY) for policy in policies)
            return after - before

        # A smaller gain under the shifts counts by half, and a larger one as far as the cohort is as difficult.
        gain, shifted_gain = (fmean(map(measure_gain, group or self.labeled)) for group in (self.labeled, self.shifted))
        gain += (shifted_gain - gain) * (self._compute_cohort_difficulty(current) if shifted_gain > gain else 0.5)
        if not self.cohort or not self.uses_dice:
            return gain, 0.0
        labeled = [case.cache for case in self.labeled]
        if current.views != candidate.views:
            # The gain transfers as far as the rise in confidence that came with it does.
            labeled_increase, cohort_increase = (
                _measure_reliability(caches, candidate) - _measure_reliability(caches, current)
                for caches in (labeled, self.cohort)
            )
            shortfall = labeled_increase - cohort_increase
            if shortfall > 0 and gain > 0 and labeled_increase > _MIN_CONFIDENCE_INCREASE:
                return gain, gain * min(shortfall / labeled_increase, MAX_LOST_FRACTION)
            return gain, shortfall
        # A step that was fitted on cases more difficult than the cohort's overcorrects the cohort.
        labeled_uncertainty, cohort_uncertainty = (
            1 - _measure_reliability(caches, current) for caches in (labeled, self.cohort)
        )
        lost_fraction = float(
            np.clip(
                2 * (labeled_uncertainty - cohort_uncertainty) / max(labeled_uncertainty, _MIN_CONFIDENCE_INCREASE),
                0,
                MAX_LOST_FRACTION,
            )
        )
        # The same outputs are decoded differently. Changes beyond those that labels have confirmed are errors.
        confirmed = self._average_groups(
            lambda case: self._measure_change(case.cache, policies, case.select_label(held_out) != IGNORE_INDEX)
        )
        change = self.measure_cohort_change(current, candidate)
        unconfirmed = max(0.0, change - _MAX_COHORT_CHANGE_RATIO * confirmed)
        return gain, lost_fraction * max(gain, 0) + _PRIOR_ERROR_FRACTION * min(change, confirmed) + unconfirmed

    def measure_cohort_change(self, current: Policy, candidate: Policy) -> float:
        """Return 1 less the mean Dice between the two policies' masks on the cohort, or 1 if there is no cohort."""
        return fmean([self._measure_change(cache, (current, candidate)) for cache in self.cohort] or [1])

    @property
    def uses_dice(self) -> bool:
        """The risks, penalties and margins are in units of Dice, so a user's score is compared without them."""
        return self.objective == self.dice

    def compute_score(self, policy: Policy) -> float:
        """Return the score on the labelled and the shifted cases: with a corrector, on their held-out blocks."""
        return self._average_groups(lambda case: self._score_case(case, policy, has_corrector(policy), 0))

    def compute_correlation(self, policy: Policy) -> float:
        """Return the Matthews correlation of the predicted and labelled foreground: 0 by chance, and -1 if inverted."""
        counts = np.zeros(4)
        for case in self.labeled:
            label = case.select_label(has_corrector(policy))
            cells = 2 * (label > 0) + (self.predict(case.cache, policy).labels.numpy() > 0)
            counts += np.bincount(cells[label != IGNORE_INDEX], minlength=4)
        table = counts.reshape(2, 2)
        return float(np.linalg.det(table) / max(math.sqrt(table.sum(0).prod() * table.sum(1).prod()), 1))

    def _score_case(self, case: EvaluationCase, policy: Policy, held_out: bool, volume_penalty: float) -> float:
        prediction, label = self.predict(case.cache, policy).labels.numpy(), case.select_label(held_out)
        score = float(np.nan_to_num(self.objective.compute_score(prediction, label), posinf=1e9, neginf=-1e9))
        return score - volume_penalty * self.uses_dice * _compute_volume_error(prediction, label)

    def _compute_cohort_difficulty(self, policy: Policy) -> float:
        """Return the cohort's quality estimate on a scale from the labelled cases' at 0 to the shifted ones' at 1."""
        if not (self.cohort and self.shifted):
            return 0.5
        groups = ([case.cache for case in self.labeled], [case.cache for case in self.shifted], self.cohort)
        labeled, shifted, cohort = (median(self.predict(cache, policy).quality for cache in group) for group in groups)
        return float(np.clip((labeled - cohort - _QUALITY_TOLERANCE) / max(labeled - shifted, 0.01), 0, 1))

    def _average_groups(self, measure: Callable[[EvaluationCase], float]) -> float:
        return fmean(fmean(map(measure, group)) for group in (self.labeled, self.shifted) if group)

    def _measure_change(self, cache: PredictionCache, policies: Sequence[Policy], mask: Array | bool = True) -> float:
        return 1 - compute_mean_dice(*(self.predict(cache, policy).labels.numpy() * mask for policy in policies))


def has_corrector(policy: Policy) -> bool:
    return any(record.postprocessor == LearnedCorrector.tag for record in policy.postprocessors)


def _measure_reliability(caches: Sequence[PredictionCache], policy: Policy) -> float:
    return fmean(cache.compute_reliability(policy) for cache in caches)


def _compute_volume_error(prediction: Array, label: Array) -> float:
    """Return the absolute log ratio of the foreground volumes, less a tolerance."""
    ratio = (np.count_nonzero(prediction[label != IGNORE_INDEX]) + 1) / (np.count_nonzero(label > 0) + 1)
    return min(max(0.0, abs(math.log(ratio)) - _VOLUME_TOLERANCE), _MAX_VOLUME_ERROR)
