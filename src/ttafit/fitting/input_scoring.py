"""The score of the baseline under other card keys, on a few patches of the labelled cases."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ttafit.core.errors import TtafitError
from ttafit.core.grid import BoundingBox
from ttafit.core.image import Array, Image
from ttafit.fitting.budget import Budget
from ttafit.fitting.class_mapping import compute_correlations, score_assignment, select_class_indices
from ttafit.inference.case import Case, align_label, prepare_case
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.inferers.base import PIXELS_PER_EVALUATION
from ttafit.models.model import Model
from ttafit.transforms import View

_MAX_SIDE_LENGTHS, _MIN_SIDE_LENGTHS = {2: 256, 3: 64}, {2: 128, 3: 32}
_MAX_PATCH_COUNT, _MAX_ANCHOR_CANDIDATES, _MAX_ENLARGED_VOXELS = 6, 2**20, 2**26
_SOFT_WEIGHT = 0.2  # Probabilities rank the candidates whose masks are all empty.


@dataclass(frozen=True)
class InputScore:
    """`class_indices` assigns each label value to a class. `confidence` is the mean probability of the foreground."""

    correlation: float
    class_indices: Sequence[int] = ()
    confidence: float = 0.0


@dataclass(frozen=True)
class InputScorer:
    """Scores models that differ in their cards.

    Attributes:
        labeled: Images, each with the index of every voxel's label value, or a negative number where it has none.
        class_indices: The default class of each label value.
        selects_classes: Whether another assignment may replace `class_indices`.
        budget: What all scores together may cost.
        evaluations_per_score: About what one score should cost.
    """

    labeled: Sequence[tuple[Image, Array]]
    class_indices: Sequence[int]
    selects_classes: bool
    budget: Budget
    evaluations_per_score: float

    def score_model(self, model: Model) -> InputScore | None:
        """Return None if the budget is spent, or if the card is invalid for the images or makes the model fail."""
        enlargement = math.prod(model.card.scale or ())
        if enlargement > 1 and any(label.size * enlargement > _MAX_ENLARGED_VOXELS for _, label in self.labeled):
            return None
        predictor, patches, targets = ViewPredictor(model), [], []
        with suppress(TtafitError):
            for image, label in self.labeled:
                case = prepare_case(image, model)
                case_label = align_label(label, image, case)
                regions = self._place_patches(predictor, case, np.array([*self.class_indices, 0])[case_label] > 0)
                patches += [(case, region) for region in regions]
                targets += [
                    torch.from_numpy(case_label[region.slices].astype(np.int64)).flatten() for region in regions
                ]
            if (probabilities := self._predict_patches(predictor, patches)) is not None:
                return self._score_probabilities(probabilities, torch.cat(targets))
        return None

    def predict_centers(self, model: Model, images: Sequence[Image]) -> Tensor | None:
        """Return (voxels, classes) probabilities for the central patches of `images`, or None as `score_model`."""
        predictor = ViewPredictor(model)
        with suppress(TtafitError):
            cases = [prepare_case(image, model) for image in images]
            patches = [(case, self._create_patch(predictor, case, np.array(case.shape) // 2)) for case in cases]
            return self._predict_patches(predictor, patches)
        return None

    def _predict_patches(self, predictor: ViewPredictor, patches: Sequence[tuple[Case, BoundingBox]]) -> Tensor | None:
        """Return (voxels, classes) probabilities."""
        requests = [ViewRequest(case, region, View(), (0, 0, 0), is_patch=True) for case, region in patches]
        if not requests or not self.budget.reserve_evaluations(predictor.count_evaluations(requests)):
            return None
        predictions = predictor.predict_views(requests)
        return torch.cat([prediction.probabilities.movedim(1, -1).flatten(0, 2).cpu() for prediction in predictions])

    def _score_probabilities(self, probabilities: Tensor, target: Tensor) -> InputScore:
        probabilities, target = probabilities[target >= 0], target[target >= 0]
        shape = len(self.class_indices), probabilities.shape[1]
        soft = torch.zeros(shape, dtype=torch.float64).index_add_(0, target, probabilities.double())
        correlations = compute_correlations(_count_confusion(target, probabilities.argmax(1), shape))
        correlations += _SOFT_WEIGHT * (compute_correlations(soft.numpy()) - correlations)
        indices = select_class_indices(correlations, self.class_indices) if self.selects_classes else self.class_indices
        return InputScore(score_assignment(correlations, indices), indices, compute_confidence(probabilities))

    def _place_patches(self, predictor: ViewPredictor, case: Case, is_foreground: Array) -> list[BoundingBox]:
        """Return patches about evenly spaced quantiles of the foreground voxels."""
        indices = np.flatnonzero(is_foreground)
        if not len(indices):
            return []
        points = np.stack(np.unravel_index(indices[:: 1 + len(indices) // _MAX_ANCHOR_CANDIDATES], case.shape), 1)
        size = self._create_patch(predictor, case, points[0]).size
        patch_cost = predictor.inferer.count_evaluations(predictor.inferer.window_size or size)
        max_patch_count = self.evaluations_per_score / len(self.labeled) / patch_cost
        patch_count = int(np.clip(max_patch_count, 1, _MAX_PATCH_COUNT))
        centers = points[((np.arange(patch_count) + 0.5) / patch_count * len(points)).astype(int)]
        # Along an axis on which one patch holds all of the foreground, it is centred on the foreground.
        centers = np.where(np.ptp(points, 0) < size, (points.min(0) + points.max(0) + 1) // 2, centers)
        if patch_count == 1 and size[0] > 1:
            centers = np.median(points, 0, keepdims=True).astype(int)
        return list(dict.fromkeys(self._create_patch(predictor, case, center) for center in centers))

    def _create_patch(self, predictor: ViewPredictor, case: Case, center: Array) -> BoundingBox:
        dimensions = predictor.model.spatial_dims
        side_length = _MAX_SIDE_LENGTHS[dimensions]
        if side_length**dimensions > 2 * self.evaluations_per_score * PIXELS_PER_EVALUATION:
            side_length = _MIN_SIDE_LENGTHS[dimensions]
        if dimensions == 3:  # A 3D patch lacks context, so a smaller scale must not win by having more of it.
            side_length = round(side_length * min(1, *predictor.model.card.scale or [1]))
        size = np.minimum(predictor.inferer.window_size or (1, *[side_length] * dimensions)[-3:], case.shape)
        return BoundingBox.create(np.clip(center - size // 2, 0, case.shape - size), size)


def compute_confidence(probabilities: Tensor) -> float:
    """Return the mean probability of the predicted foreground, from (voxels, classes) `probabilities`."""
    best_probabilities, labels = probabilities.max(1)
    return float(best_probabilities[labels > 0].sum() / (labels > 0).sum().clamp_min(1))


def compute_agreement(first: Tensor, second: Tensor) -> float:
    """Return the mean correlation of the classes that two (voxels, classes) tensors predict."""
    confusion = _count_confusion(first.argmax(1), second.argmax(1), (first.shape[1],) * 2)
    return float(compute_correlations(confusion).diagonal()[confusion.any(0) | confusion.any(1)].mean())


def _count_confusion(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Array:
    return torch.bincount(rows * shape[1] + columns, minlength=math.prod(shape)).reshape(shape).numpy()
