"""Fixed samples of cases with cached predictions, on which policies are compared without model evaluations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from ttafit.core.grid import BoundingBox, Size, generate_quasi_random_points
from ttafit.core.image import Array
from ttafit.fitting.budget import Budget, predict_groups
from ttafit.fitting.objectives import Objective
from ttafit.fitting.patch_grid import PatchGrid
from ttafit.inference.case import Case
from ttafit.inference.dataset import LabeledCase
from ttafit.inference.prediction_cache import PredictionCache
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inferers.base import PIXELS_PER_EVALUATION
from ttafit.io.labels import IGNORE_INDEX
from ttafit.metrics.surface import compute_bounding_slices
from ttafit.models.model import Model
from ttafit.policy.policy import Policy
from ttafit.transforms import View

_MIN_COVERING_COUNT = 5


@dataclass(frozen=True)
class EvaluationCase:
    """`cache` and `label` hold a `fraction` of the labelled voxels of `labeled`."""

    labeled: LabeledCase
    cache: PredictionCache
    label: Array
    fraction: float

    @classmethod
    def create(
        cls, labeled: LabeledCase, predictor: ViewPredictor, patch_size: Size, max_cost: float
    ) -> "EvaluationCase":
        """Take the whole case if a baseline pass costs at most `max_cost`, else as many patches as fit in that."""
        cache = PredictionCache(predictor, labeled.case, [labeled.case.box])
        if count_view_evaluations([cache], [View()]) > max_cost:
            grid = PatchGrid(labeled, patch_size)
            cache.regions = [grid.select_patch(1.0)[0]]
            if (count := math.floor(max_cost / count_view_evaluations([cache], [View()]))) > 1:
                cache.regions = grid.select_evenly(count)
        label = np.concatenate([labeled.label[region.slices] for region in cache.regions])
        fraction = np.count_nonzero(label != IGNORE_INDEX) / np.count_nonzero(labeled.label != IGNORE_INDEX)
        return cls(labeled, cache, label, min(float(fraction), 1.0))

    @cached_property
    def is_held_out(self) -> Array:
        """A fifth of the voxels, in blocks of a fifth of the foreground's width, on which no network is trained."""
        foreground, side_length, masks = self.labeled.label > 0, 32, []
        if foreground.any():
            extent = np.mean([axis.stop - axis.start for axis in compute_bounding_slices(foreground)[1:]])
            side_length = int(np.clip(extent / 5, 4, side_length))
        for region in self.cache.regions:
            slices, rows, columns = np.ogrid[region.slices]
            masks.append((3 * (slices // 3) + 2 * (rows // side_length) + columns // side_length) % 5 == 0)
        return np.concatenate(masks)

    @cached_property
    def visible_label(self) -> Array:
        """`label`, less what a simulated zoom or rotation moves out of the model's input."""
        valid_mask = self.cache.predictions[View()].valid_mask
        return self.label if valid_mask is None else np.where(valid_mask[:, 0].numpy() > 0, self.label, IGNORE_INDEX)

    @property
    def training_label(self) -> Array:
        return np.where(self.is_held_out, IGNORE_INDEX, self.visible_label)

    def select_label(self, held_out: bool) -> Array:
        """Return `visible_label`, or with `held_out` only its held-out blocks."""
        return np.where(self.is_held_out, self.visible_label, IGNORE_INDEX) if held_out else self.visible_label

    def compute_score(self, policy: Policy, objective: Objective) -> float:
        return objective.compute_score(self.cache.predict(policy).labels.numpy(), self.label)


def sample_regions(case: Case, size: Size, count: int, case_index: int = 0) -> list[BoundingBox]:
    """Return up to `count` regions of at most `size`, spread evenly over `case`.

    Too few regions cannot cover the plane, so their positions then differ with `case_index`, and the cohort covers it.
    """
    clipped = np.minimum(size, case.shape)
    count = min(count, math.ceil(case.box.voxel_count / clipped.prod()))
    skipped_count = case_index * count * (count < _MIN_COVERING_COUNT)
    points = generate_quasi_random_points(skipped_count + count)[skipped_count:]
    points[:, 0] = (np.arange(len(points)) + 0.5) / len(points)
    return [BoundingBox.create(start, clipped) for start in points * (case.shape - clipped + 1)]


def get_cache_capacity(model: Model) -> float:
    """Return the number of evaluations whose predictions fit in half a gigabyte."""
    return 2**27 / PIXELS_PER_EVALUATION / len(model.classes)


def count_view_evaluations(caches: Sequence[PredictionCache], views: Sequence[View]) -> float:
    return sum(cache.predictor.count_evaluations(cache.create_requests(view)) for cache in caches for view in views)


def populate_caches(caches: Sequence[PredictionCache], views: Sequence[View], budget: Budget) -> bool:
    """Predict each of `views` that is missing from `caches`, in one call.

    Return False, without calling the model, if the cost exceeds `budget.remaining_evaluations`.
    """
    missing = [(cache, view) for cache in caches for view in dict.fromkeys(views) if view not in cache.predictions]
    if not missing:
        return True
    predictor, groups = caches[0].predictor, [cache.create_requests(view) for cache, view in missing]
    if not budget.reserve_evaluations(predictor.count_evaluations(chain.from_iterable(groups))):
        return False
    for (cache, view), predictions in zip(missing, predict_groups(predictor, groups), strict=True):
        cache.store_predictions(view, predictions)
    return True
