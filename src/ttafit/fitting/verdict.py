"""The verdict on a fit, and advice that follows from its validation."""

import math
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from ttafit.fitting.validation import PolicyValidator
from ttafit.io.labels import IGNORE_INDEX
from ttafit.policy.policy import Policy
from ttafit.policy.schema import Verdict

_MIN_CORRELATION, _MIN_DICE, _EASY_CASE_GAP = 0.35, 0.2, 0.1
_INVERTED_NOTE = (
    "The model finds foreground where the label has background, and the reverse. The label is probably inverted: "
    "check its values against the card's `labels`."
)
_NO_OVERLAP_NOTE = (
    "The predictions hardly overlap the label. Likely causes: the label belongs to another case, or is inverted, "
    "shifted or flipped against its image; the card's `normalize`, `axes` or `labels` are wrong; or the model was not "
    "trained for this structure."
)


def decide_verdict(validator: PolicyValidator, policy: Policy) -> tuple[Verdict, list[str]]:
    """Return the verdict on `policy`, and for a failure its likely causes."""
    if validator.compute_correlation(Policy()) < -_MIN_CORRELATION:
        # Either the label is inverted, or the image's polarity is. Views repair the latter, whose foreground is small.
        is_mostly_foreground = (
            fmean(np.mean(case.label[case.label != IGNORE_INDEX] > 0) for case in validator.labeled) > 0.5
        )
        if is_mostly_foreground or validator.compute_correlation(Policy(views=policy.views)) < _MIN_CORRELATION:
            return "failed", [_INVERTED_NOTE]
    if validator.compute_correlation(policy) < _MIN_CORRELATION or _compute_dice(validator, policy) < _MIN_DICE:
        return "failed", [_NO_OVERLAP_NOTE]
    return "unchanged" if policy.is_baseline else "improved", []


def compute_quality_scale(validator: PolicyValidator, policy: Policy) -> float:
    """Return the factor of the quality estimate. A root, as one case's Dice is weak evidence of another's."""
    return round(math.sqrt(fmean(case.compute_score(policy, validator.dice) for case in validator.labeled)), 3)


def warn_of_easy_cases(validator: PolicyValidator, policy: Policy) -> list[str]:
    """Return a note that names the next case to label, if the labelled cases are much easier than the cohort."""
    if not validator.cohort:
        return []

    def compute_quality_gap(candidate: Policy) -> float:
        labeled = min(validator.predict(case.cache, candidate).quality for case in validator.labeled)
        return labeled - median(validator.predict(cache, candidate).quality for cache in validator.cohort)

    if max(map(compute_quality_gap, (Policy(), policy))) < _EASY_CASE_GAP:
        return []
    ranking = sorted(validator.cohort, key=lambda cache: validator.predict(cache, policy).quality)
    return [
        "The labelled case is much easier than the cohort, so its scores overstate the cohort's. "
        f"Label {ranking[len(ranking) // 4].case.image.source_name} next, and refit with --resume-from."
    ]


def _compute_dice(validator: PolicyValidator, policy: Policy) -> float:
    return (validator if validator.uses_dice else replace(validator, objective=validator.dice)).compute_score(policy)
