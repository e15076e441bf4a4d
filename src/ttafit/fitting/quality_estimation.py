"""How much a case needs review, from a sample of it."""

import math

import numpy as np

from ttafit import transforms as t
from ttafit.fitting.budget import Budget
from ttafit.fitting.evaluation_set import populate_caches, sample_regions
from ttafit.inference.case import Case
from ttafit.inference.dataset import LabeledCase
from ttafit.inference.prediction_cache import PredictionCache
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.weighting_windows import get_patch_size
from ttafit.inferers.base import PIXELS_PER_EVALUATION
from ttafit.policy.policy import Policy

_EVALUATIONS_PER_VIEW, _MIN_PATCH_COUNT = 40, 2
_PERTURBATIONS = (
    (),
    (t.Gamma(0.75), t.Zoom(1.12), t.CropToInputSize(1)),
    (t.Gamma(1.33), t.Zoom(0.9), t.CropToInputSize(1)),
    (t.Sharpen(-0.8, 1.2), t.Rotate(8), t.CropToInputSize(1)),
)
_STABILITY_POLICY = Policy(views=tuple(map(t.View, _PERTURBATIONS)), temperature=1)


def estimate_case_quality(predictor: ViewPredictor, case: Case, policy: Policy) -> float:
    """Return the quality estimate of `policy` on a sample of `case`. A single view is tested under perturbations."""
    size = case.shape if case.box.voxel_count <= _EVALUATIONS_PER_VIEW * PIXELS_PER_EVALUATION else None
    if predictor.inferer.requires_whole_case:
        labeled = LabeledCase("", case, np.broadcast_to(np.int16(0), case.shape))
        case = labeled.crop_to_foreground(_EVALUATIONS_PER_VIEW * PIXELS_PER_EVALUATION).case
        size = case.shape
    size = size or tuple(map(min, get_patch_size(predictor.inferer), case.shape))
    count = max(_MIN_PATCH_COUNT, round(_EVALUATIONS_PER_VIEW * PIXELS_PER_EVALUATION / math.prod(size)))
    cache = PredictionCache(predictor, case, sample_regions(case, size, count))
    policy = _STABILITY_POLICY if policy.is_baseline else policy
    populate_caches([cache], policy.views, Budget(math.inf))
    return cache.predict(policy).quality
