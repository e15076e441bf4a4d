"""Patches of the unlabelled cases. An aggregated, post-processed prediction is a better label than any one view's."""

from collections.abc import Sequence

import numpy as np
import torch

from ttafit.core.grid import BoundingBox, Size
from ttafit.fitting.budget import Budget
from ttafit.fitting.evaluation_set import count_view_evaluations, get_cache_capacity, populate_caches, sample_regions
from ttafit.fitting.search.patch_sampler import Patch
from ttafit.inference.case import Case
from ttafit.inference.prediction_cache import PredictionCache
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.policy.policy import Policy
from ttafit.transforms import View


def predict_cohort_sample(
    predictor: ViewPredictor, cases: Sequence[Case], views: Sequence[View], size: Size, budget: Budget
) -> list[PredictionCache]:
    """Return each view's prediction on as many patches of each case as `budget` allows."""
    if not cases:
        return []
    budget = budget.allocate_sub_budget(get_cache_capacity(predictor.model))
    patch_cost = count_view_evaluations(
        [PredictionCache(predictor, cases[0], sample_regions(cases[0], size, 1))], views
    )
    patch_count = max(1, int(budget.remaining_evaluations / patch_cost / len(cases)))
    caches = [
        PredictionCache(predictor, case, sample_regions(case, size, patch_count, index))
        for index, case in enumerate(cases)
    ]
    while not populate_caches(caches, views, budget):
        caches.pop()
    return caches


def create_pseudo_labeled_patches(
    caches: Sequence[PredictionCache], policy: Policy, unlabeled_classes: Sequence[int]
) -> list[Patch]:
    """Patches with foreground are listed twice. Classes that no label holds keep the baseline's prediction."""
    patches = []
    for cache in caches:
        labels = cache.predict(policy).labels.numpy()
        if unlabeled_classes:
            baseline = cache.predict(Policy()).labels.numpy()
            labels = np.where(np.isin(baseline, unlabeled_classes) & (labels == 0), baseline, labels)
        if labels.any():  # An empty prediction would only teach predicting nothing.
            for region, label in zip(cache.regions, np.split(labels, len(cache.regions)), strict=True):
                patches += [Patch(cache.case, region, torch.from_numpy(label.astype(np.int16)))] * (
                    1 + bool(label.any())
                )
    return patches


def sample_central_patches(cases: Sequence[Case], size: Size, count: int, rng: np.random.Generator) -> list[Patch]:
    """Return unlabelled patches from the central half of `cases`, where foreground is most likely."""
    patches = []
    for index in np.resize(rng.permutation(len(cases)), count).tolist():
        clipped = np.minimum(size, cases[index].shape)
        start = rng.uniform(0.25, 0.75, 3) * (cases[index].shape - clipped + 1)
        patches.append(Patch(cases[index], BoundingBox.create(start, clipped), torch.empty(0)))
    return patches
