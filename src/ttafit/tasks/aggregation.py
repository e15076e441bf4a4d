"""Aggregation of mutually exclusive classes over views: the weighted mean, or a vote."""

from collections.abc import Callable

import torch
from torch import Tensor

from ttafit.core.symbolic import is_known
from ttafit.tasks.base import ViewPrediction

_DECIDED_MARGIN = 0.8  # The remaining views could only outvote it with a mean probability of 0.9.
_QUORUM_QUARTERS = {"maximum": 0, "vote50": 2, "vote75": 3, "vote100": 4}


def decode_labels(scores: Tensor, background_weight: float | Tensor = 1.0) -> Tensor:
    """Return the best foreground class of (N, classes, H, W) `scores` where it beats the weighted background."""
    best_score, best_class = _find_best_foreground(scores)
    return _select_labels(best_score > scores[:, 0] * background_weight, best_class, scores.shape[1])


def normalize_scores(scores: Tensor) -> Tensor:
    return scores / scores.sum(1, keepdim=True).clamp_min(1e-12)


def scale_background(scores: Tensor, factor: float | Tensor) -> Tensor:
    """Return the probabilities of (N, classes, H, W) `scores` whose background is multiplied by `factor`."""
    return normalize_scores(torch.cat([scores[:, :1] * factor, scores[:, 1:]], 1))


def _find_best_foreground(scores: Tensor) -> tuple[Tensor, Tensor | int]:
    """Five times as fast as `max` with indices. Ties go to the lowest class."""
    if (class_count := scores.shape[1]) == 2:
        return scores[:, 1], 1
    best, ranks = scores[:, 1:].amax(1, keepdim=True), torch.arange(class_count - 1, 0, -1).to(scores)[:, None, None]
    return best[:, 0], class_count - (scores[:, 1:] - best).sign_().add_(1).mul_(ranks).amax(1)


def _select_labels(is_foreground: Tensor, best_class: Tensor | int, class_count: int) -> Tensor:
    # The intermediate casts are faster than the direct ones.
    labels = (is_foreground.byte().float() * best_class).int() if class_count > 2 else is_foreground
    return labels.to(torch.uint8 if class_count <= 256 else torch.int32)


class ClassAggregator:
    """An `Aggregator` in which a view has zero weight outside its field of view."""

    def __init__(self, mode: str, background_weight: float | Tensor, *, with_uncertainty: bool = False) -> None:
        self._mode, self.background_weight, self._with_uncertainty = mode, background_weight, with_uncertainty
        self._sums: dict[str, Tensor] = {}
        self._is_complete = False

    def add_prediction(self, prediction: ViewPrediction, weight: float | Tensor = 1.0) -> None:
        probabilities, valid = prediction.probabilities, 1.0 if prediction.valid_mask is None else prediction.valid_mask
        self._is_complete |= prediction.valid_mask is None and not isinstance(weight, Tensor) and weight > 0
        self._accumulate("probabilities", probabilities, weight * valid)
        if self._mode != "average":
            classes = torch.arange(probabilities.shape[1], device=probabilities.device)[:, None, None]
            self._accumulate(
                "votes", (decode_labels(probabilities, self.background_weight)[:, None] == classes).float(), valid
            )
        if self._with_uncertainty:
            self._accumulate("first_moment", probabilities, valid)
            self._accumulate("second_moment", probabilities.square().sum(1, keepdim=True), valid)

    def _accumulate(self, name: str, values: Tensor, weight: float | Tensor) -> None:
        if name not in self._sums:
            self._sums[name] = values * weight
        elif isinstance(weight, Tensor):
            self._sums[name].addcmul_(values, weight)
        else:
            self._sums[name].add_(values, alpha=weight)

    def find_unpredicted_voxels(self) -> Tensor | None:
        if self._is_complete:
            return None
        gaps = self.total.sum(1, keepdim=True) == 0
        return None if is_known(gaps.sum().item() == 0) else gaps.float()

    def find_undecided_voxels(self, remaining_weight: float) -> Tensor:
        margin = self.total[:, :1] * self.background_weight - self.total[:, 1:].amax(1, keepdim=True)
        return (margin < _DECIDED_MARGIN * remaining_weight).float()

    def adjust_probabilities(self, function: Callable[[Tensor, float | Tensor], Tensor]) -> None:
        if self._mode == "average":
            self._sums["adjusted"] = function(normalize_scores(self.scores), self.background_weight)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        self._sums = {name: function(values) for name, values in self._sums.items()}

    @property
    def total(self) -> Tensor:
        """The weighted sum of the model's own probabilities."""
        return self._sums["probabilities"]

    @property
    def scores(self) -> Tensor:
        """`total`, or what post-processing made of it."""
        return self._sums.get("adjusted", self.total)

    def decode_labels(self) -> Tensor:
        """Return (slices, H, W) class indices. The foreground classes pool their votes to reach the quorum."""
        if self._mode == "average":
            return decode_labels(self.scores, self.background_weight)
        votes = self._sums["votes"]
        foreground = votes[:, 1:].sum(1)
        has_quorum = (foreground > 0) & (4 * foreground >= _QUORUM_QUARTERS[self._mode] * (foreground + votes[:, 0]))
        return _select_labels(has_quorum, _find_best_foreground(votes)[1], votes.shape[1])

    def compute_confidence(self) -> Tensor:
        return 1 - self.total[:, 0] / self.total.sum(1).clamp_min(1e-12)

    def compute_uncertainty(self) -> Tensor:
        """Return the views' standard deviation: 0 where all agree, and 1 where they split evenly in two."""
        count = self._sums["first_moment"].sum(1).clamp_min(1e-6)
        variance = self._sums["second_moment"][:, 0] / count - self._sums["first_moment"].square().sum(1) / count**2
        return (2 * variance).clamp(0, 1).sqrt()
