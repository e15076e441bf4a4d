"""The evidence that a candidate classifies better than the baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ttafit.policy.policy import Policy

MIN_ERROR_COUNT = 3
"""The number of corrected labelled images that reaches `_MIN_Z_SCORE`, if none gets worse."""
_MIN_Z_SCORE = 1.5
_MIN_RECOVERED_IMAGE_COUNT = 2
_MIN_ADJUSTED_ACCURACY, _MIN_FAILURE_COUNT = 0.3, 4


@dataclass(frozen=True)
class Candidate:
    """A policy with its (labelled images, classes) `logits`, and its predicted class for each unlabelled image."""

    policy: Policy
    logits: Tensor
    unlabeled_classes: Tensor

    def compute_ranks(self, classes: Tensor) -> Tensor:
        """Return the rank of each image's true class, from 1. Ties count against it."""
        return (self.logits >= self.logits.gather(1, classes[:, None])).sum(1)

    def count_correct(self, classes: Tensor) -> int:
        return int((self.compute_ranks(classes) == 1).sum())


def select_candidate(
    baseline: Candidate, classes: Tensor, views: Candidate, calibrated: Candidate | None = None
) -> Candidate:
    """Return the baseline, the `views` alone, or the `calibrated` views, by the labelled images' `classes`."""
    if not is_improvement(views, baseline, classes, min_recovered_count=1):
        # A calibration has more freedom than the views, so it must recover more classes.
        is_accepted = calibrated and is_improvement(calibrated, baseline, classes, min_recovered_count=2)
        return calibrated if calibrated and is_accepted else baseline
    # The labelled images selected the views, and are held out from the calibration, so one more error is tolerated.
    correct_count = views.count_correct(classes)
    min_count = max(correct_count - 1, baseline.count_correct(classes) + 1)
    return (
        calibrated
        if calibrated and correct_count < len(classes) and calibrated.count_correct(classes) >= min_count
        else views
    )


def is_improvement(candidate: Candidate, baseline: Candidate, classes: Tensor, min_recovered_count: int) -> bool:
    """Return whether the labels, alone or together with the unlabelled images, favour `candidate`.

    Alone, they must pass a sign-flip test on the logarithm of the true class's rank. Fewer labels suffice if all are
    correct, and if `candidate` recovers `min_recovered_count` labelled classes that the baseline never predicts.
    """
    if candidate.count_correct(classes) <= baseline.count_correct(classes):
        return False
    gains = (baseline.compute_ranks(classes) / candidate.compute_ranks(classes)).log()
    if gains.sum() >= _MIN_Z_SCORE * gains.norm():
        return True
    predicted_classes = set(torch.cat([baseline.logits.argmax(1), baseline.unlabeled_classes]).tolist())
    recovered_count = sum(
        int((candidate.unlabeled_classes == index).sum()) >= _MIN_RECOVERED_IMAGE_COUNT
        for index in set(classes.tolist()) - predicted_classes
    )
    return candidate.count_correct(classes) == len(classes) and recovered_count >= min_recovered_count


def is_near_chance(candidate: Candidate, classes: Tensor) -> bool:
    """Return whether there are enough errors to conclude that `candidate` is little better than guessing."""
    correct_count, chance = candidate.count_correct(classes), 1 / candidate.logits.shape[1]
    adjusted_accuracy = (correct_count / len(classes) - chance) / (1 - chance)
    return len(classes) - correct_count >= _MIN_FAILURE_COUNT and adjusted_accuracy < _MIN_ADJUSTED_ACCURACY
