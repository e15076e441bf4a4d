"""An estimate of a mask's Dice that needs no label."""

from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from ttafit.tasks.aggregation import scale_background

_MAX_SAMPLE_SIZE, _SATURATION_PENALTY = 2**14, 0.8


class DiceEstimator:
    """The expected Dice of the mask under the probabilities that it was decoded from, accumulated region by region."""

    def __init__(self, *, penalizes_saturation: bool = False) -> None:
        """Raw intensities drive a network that expects normalized ones to logits at which float32 saturates."""
        self._penalizes_saturation = penalizes_saturation
        self._counts: Tensor | None = None

    def add_region(self, scores: Tensor, background_weight: float | Tensor, labels: Tensor) -> None:
        step, class_count = max(1, round((labels.numel() / _MAX_SAMPLE_SIZE) ** 0.5)), scores.shape[1]
        probabilities = scale_background(scores[..., ::step, ::step], background_weight)
        labels = labels[:, None, ::step, ::step].long()
        overlaps = torch.bincount(labels.flatten(), probabilities.gather(1, labels).flatten(), class_count)
        if self._penalizes_saturation:
            overlaps *= 1 - _SATURATION_PENALTY * (probabilities.amin(1) < 1e-30).float().mean()
        predicted = torch.bincount(labels.flatten(), minlength=class_count)
        counts = torch.stack([overlaps, predicted, probabilities.sum((0, 2, 3))]).cpu()
        self._counts = counts * step**2 + (0 if self._counts is None else self._counts)

    def compute_estimate(self) -> float:
        """Return 0 for an empty mask, which always needs review."""
        if self._counts is None or not self._counts[1, 1:].any():
            return 0.0
        overlaps, predicted, expected = self._counts[:, 1:]
        is_present = (predicted > 0) | (expected > 0.05 * predicted.max())
        return float((2 * overlaps / (predicted + expected))[is_present].mean())


def compute_quality_threshold(estimates: Sequence[float]) -> float:
    """Return the estimate below which a case needs review: it is low, or well below the cohort's median."""
    return max(0.7, median(estimates or [0]) - 0.08)
