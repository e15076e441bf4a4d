"""An estimate of the cohort's score, from labelled cases that were scored by views not fitted on them."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

import scipy

from ttafit.policy.schema import CaseScoreRecord, CrossValidation


def summarize_folds(
    cases: Sequence[CaseScoreRecord], qualities: list[float], *, is_dice: bool
) -> CrossValidation | None:
    """Return the mean of the held-out scores of `cases`, with a 95% t-interval.

    Two or three scores say little about their spread, so for Dice it is at least that of the cases' `qualities`.
    """
    scores = [case.after for case in cases]
    if not scores or not (samples := [sample for sample in (scores, qualities * is_dice) if len(sample) > 1]):
        return None
    quantile = scipy.stats.t.ppf(0.975, sum(len(sample) - 1 for sample in samples))
    mean, margin = fmean(scores), float(quantile) * max(map(stdev, samples)) / math.sqrt(len(scores))
    low, high = (max(mean - margin, 0), min(mean + margin, 1)) if is_dice else (mean - margin, mean + margin)
    return CrossValidation(cases=tuple(cases), mean=round(mean, 4), low=round(low, 4), high=round(high, 4))
