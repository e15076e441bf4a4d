"""The patch size of a search, and how much of each labelled case its budget can score."""

import math
from dataclasses import dataclass

from ttafit.core.grid import Size
from ttafit.fitting.base import FitContext
from ttafit.fitting.evaluation_set import EvaluationCase, get_cache_capacity
from ttafit.fitting.label_statistics import LabelStatistics, compute_label_statistics
from ttafit.inference.case import Case
from ttafit.inferers import Inferer
from ttafit.inferers.base import PIXELS_PER_EVALUATION

_EVALUATION_FRACTION = 0.14
_MIN_PATCH_SIDE, _MIN_REQUEST_COUNT = 112, 240


@dataclass(frozen=True)
class BudgetPlan:
    """How a budget is spent.

    Attributes:
        statistics: Those of the labels.
        patch_size: The size of the patches on which candidates are compared.
        cases: The labelled cases, those with foreground first.
        unlabeled: The unlabelled cases that fit the budget.
        has_fixed_field_of_view: Whether views keep the image's size, and so may rotate and translate it.
        max_view_cost: About the most that a view costs, in baseline passes.
    """

    statistics: LabelStatistics
    patch_size: Size
    cases: list[EvaluationCase]
    unlabeled: list[Case]
    has_fixed_field_of_view: bool
    max_view_cost: float


def plan_budget(context: FitContext, budget: float) -> BudgetPlan:
    inferer, labeled, unlabeled = context.predictor.inferer, list(context.labeled), list(context.unlabeled)
    if inferer.requires_whole_case:
        max_voxel_count = max(budget / _MIN_REQUEST_COUNT, 2) * PIXELS_PER_EVALUATION
        labeled = [case.crop_to_foreground(max_voxel_count, inferer.window_size or (1, 1, 1)) for case in labeled]
        unlabeled = [case for case in unlabeled if case.box.voxel_count <= 2 * max_voxel_count]
    labeled.sort(key=lambda case: not (case.label > 0).any())
    statistics, shape = compute_label_statistics([case.label for case in labeled]), labeled[0].case.shape
    size = _select_patch_size(inferer, shape, statistics, budget)
    is_fixed = statistics.is_compact or bool(inferer.window_size and size[1] >= shape[1] and size[2] >= shape[2])
    view_cost = 1.0 if inferer.window_size or inferer.requires_whole_case or is_fixed else 2.0
    max_cost = min(_EVALUATION_FRACTION * budget / (1 + 3 * view_cost), get_cache_capacity(context.model) / 4)
    cases = [EvaluationCase.create(case, context.predictor, size, max_cost / len(labeled)) for case in labeled]
    return BudgetPlan(statistics, size, cases, unlabeled, is_fixed, view_cost)


def _select_patch_size(inferer: Inferer, shape: Size, statistics: LabelStatistics, budget: float) -> Size:
    """Organs need their surroundings, and get whole slices where those fit the budget. Text and vessels do not."""
    if inferer.requires_whole_case:
        return (2**30,) * 3
    if inferer.window_size:
        depth, height, width = inferer.window_size
        return (
            inferer.window_size
            if shape[1] <= height and shape[2] <= width
            else (depth, height * 7 // 8, width * 7 // 8)
        )
    depth = min(shape[0], 32) if inferer.spatial_dims == 3 else 1
    max_side_length = math.isqrt(int(budget / _MIN_REQUEST_COUNT * PIXELS_PER_EVALUATION / depth))
    side_length = max(_MIN_PATCH_SIDE, min(3 * max(statistics.extent[1:]), max_side_length) * statistics.is_compact)
    side_length = max(shape[1:]) if max(shape[1:]) <= 1.5 * side_length else side_length
    return depth, side_length, side_length
