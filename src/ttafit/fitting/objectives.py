"""What a fit maximizes. Each objective is a mean of ratios of sums, so the terms of patches add up to a case's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ttafit.core.errors import InputError
from ttafit.core.image import Array
from ttafit.core.messages import format_exception
from ttafit.inference.view_weights import compute_one_hot_argmax
from ttafit.io.labels import IGNORE_INDEX
from ttafit.tasks import Task
from ttafit.tasks.aggregation import decode_labels

type ScoreFunction = Callable[[Array, Array], float]
"""Of predicted and true class indices, where 0 is the background. Higher is better."""


class Objective(Protocol):
    @property
    def name(self) -> str: ...

    def compute_terms(self, probabilities: Tensor, label: Tensor) -> Tensor:
        """Return (candidates, 2, ratios) numerators and denominators for (candidates, slices, classes, H, W)."""

    def compute_score(self, prediction: Array, label: Array) -> float:
        """Return the score that is reported, of class indices."""


def reduce_terms(terms: Tensor) -> Tensor:
    return (terms[..., 0, :] / terms[..., 1, :].clamp_min(1e-9)).mean(-1)


@dataclass(frozen=True)
class DiceObjective:
    """Over the class indices `classes`. Its terms are those of soft Dice, which is smoother."""

    task: Task
    classes: tuple[int, ...]
    name: str = "Dice"

    def compute_terms(self, probabilities: Tensor, label: Tensor) -> Tensor:
        label = label.to(probabilities.device).flatten()
        target = (label == label.new_tensor(self.classes)[:, None]).float()
        predicted = probabilities.transpose(1, 2)[:, list(self.classes)].flatten(2)
        total = predicted @ (label != IGNORE_INDEX).float() + target.sum(1)
        return torch.stack([2 * (predicted * target).sum(2), total], 1)

    def compute_score(self, prediction: Array, label: Array) -> float:
        return self.task.compute_score(prediction, label, self.classes)


class TemperedObjective(DiceObjective):
    """Soft Dice at a softmax temperature of 4, which still rises with the foreground's logits where Dice is 0."""

    def compute_terms(self, probabilities: Tensor, label: Tensor) -> Tensor:
        tempered = probabilities.clamp_min(0).sqrt().sqrt()
        return super().compute_terms(tempered / tempered.sum(2, keepdim=True).clamp_min(1e-12), label)


class ConfidenceObjective(DiceObjective):
    """The soft Dice of the probabilities against their own arg max. It needs no label."""

    def compute_terms(self, probabilities: Tensor, label: Tensor) -> Tensor:
        flat = probabilities.transpose(1, 2).flatten(2)
        predicted, target = flat[:, list(self.classes)], compute_one_hot_argmax(flat)[:, [i - 1 for i in self.classes]]
        return torch.stack([2 * (predicted * target).sum(2), predicted.sum(2) + target.sum(2)], 1)


@dataclass(frozen=True)
class CustomObjective:
    """A user's function. It receives (H, W) or (slices, H, W) arrays, with unlabelled voxels as background in both."""

    score: ScoreFunction

    @property
    def name(self) -> str:
        return str(getattr(self.score, "__name__", "score")).replace("<lambda>", "score")

    def compute_terms(self, probabilities: Tensor, label: Tensor) -> Tensor:
        masks = (decode_labels(candidate).numpy(force=True) for candidate in probabilities)
        scores = torch.tensor([self.compute_score(mask, label.numpy()) for mask in masks])
        finite = scores[scores.isfinite()]
        worst = float(finite.min() - finite.abs().max()) if len(finite) else 0.0  # For a distance to an empty mask.
        return torch.stack([scores.nan_to_num(worst, worst, worst), torch.ones_like(scores)], 1)[..., None].float()

    def compute_score(self, prediction: Array, label: Array) -> float:
        arrays = np.where(label == IGNORE_INDEX, 0, np.stack([prediction, label])).astype(np.int64)
        try:
            return float(self.score(*(arrays[:, 0] if len(label) == 1 else arrays)))
        except Exception as error:
            raise InputError(
                f"`score` failed ({format_exception(error)}). It must take two arrays of class indices, a prediction "
                "that may be empty and a label, and return one number."
            ) from error
