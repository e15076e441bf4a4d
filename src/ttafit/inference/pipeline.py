"""The one prediction pipeline. `predict` and `report` run it, `fit` on cached predictions, and `export` traces it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.execution import get_thread_count
from ttafit.core.grid import BoundingBox, Size
from ttafit.inference.case import Case
from ttafit.inference.deferred_views import count_initial_views
from ttafit.inference.regions import split_regions
from ttafit.inference.view_predictor import PredictViews, ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.inference.view_weights import compute_view_weights, stack_predictions
from ttafit.inference.weighting_windows import WeightingWindows, plan_weighting_windows
from ttafit.policy.schema import PolicySchema
from ttafit.postprocessing import CasePostprocessor, RegionPostprocessor, build_postprocessors
from ttafit.postprocessing.base import MAX_BAND_VOXELS
from ttafit.tasks.base import Aggregator, Prediction, RequestedOutputs, Task, ViewPrediction
from ttafit.transforms import View
from ttafit.transforms.resampling import resize_slices

_MAX_OUT_OF_RANGE_QUALITY = 0.5  # Low enough for the case to be listed for review.
_MAX_PENDING_VALUES = 2**23  # Voxels times classes, over the requests of one batch.


@dataclass(frozen=True)
class InferencePlan:
    """How a case is divided into requests.

    Attributes:
        regions: They tile the case.
        class_count: The number of classes.
        batch_size: The most requests in one call of `predict_views`.
        halo: The context that the model needs.
        sample: The windows on which the views of a large case are weighted.
        fills_gaps: Whether voxels that no view covers are predicted again, without spatial transforms.
        defers_views: Whether later views skip the slices and windows that earlier ones have decided.
    """

    regions: Sequence[BoundingBox]
    class_count: int
    batch_size: int = 1
    halo: Size = (0, 0, 0)
    sample: WeightingWindows | None = None
    fills_gaps: bool = False
    defers_views: bool = False


def plan_inference(predictor: ViewPredictor, case: Case, policy: PolicySchema) -> InferencePlan:
    inferer, class_count = predictor.inferer, len(predictor.model.classes)
    sample = plan_weighting_windows(case, policy, inferer, class_count) if policy.is_adaptive else None
    if is_exporting():
        fills_gaps = all(view.spatial_transforms for view in policy.views)
        return InferencePlan([case.box], class_count, 1, inferer.halo, sample, fills_gaps)
    regions = split_regions(
        case, policy.views, inferer, class_count * (case.mapping.source_voxel_ratio if case.mapping else 1)
    )
    batch_size = _MAX_PENDING_VALUES / (regions[0].voxel_count * class_count)
    if predictor.model.backend.capabilities.requires_files or predictor.model.device != "cpu":
        batch_size *= 16  # Each batch starts a process, or has to fill a GPU.
    elif batch_size >= 1 or predictor.model.backend.capabilities.is_thread_safe:
        batch_size = get_thread_count() * min(max(1, batch_size // (2 * get_thread_count())), 8)
    sample = sample if sample and sample.is_used else None
    defers_views = inferer.can_skip_images(regions[0].size) and not predictor.model.card.exact
    return InferencePlan(regions, class_count, max(1, int(batch_size)), inferer.halo, sample, True, defers_views)


@torch.no_grad()
def run_pipeline(
    case: Case,
    policy: PolicySchema,
    task: Task,
    predict_views: PredictViews,
    plan: InferencePlan,
    outputs: RequestedOutputs = RequestedOutputs(),  # noqa: B008
) -> Prediction:
    """Return the prediction of `policy` for `case`, at the case's original size and in the model's axis order."""
    postprocessors = build_postprocessors(policy)
    region_steps = [step for step in postprocessors if isinstance(step, RegionPostprocessor)]
    case_steps = [step for step in postprocessors if isinstance(step, CasePostprocessor)]
    outputs = replace(outputs, confidence=outputs.confidence or bool(case_steps))
    step_halo = tuple(sum(step.halo[axis] for step in region_steps) for axis in range(3))
    step_halo = tuple(map(add, step_halo, case.mapping.halo)) if case.mapping else step_halo
    model_halo = tuple(max(length - extra, length // 2) for length, extra in zip(plan.halo, step_halo, strict=True))
    padded_regions = [region.expand(step_halo, case.box) for region in plan.regions]

    def predict_regions(views: Sequence[View]) -> Iterator[ViewPrediction]:
        requests = (ViewRequest(case, region, view, model_halo) for region in padded_regions for view in views)
        return chain.from_iterable(map(predict_views, batched(requests, plan.batch_size)))

    views, predictions = policy.views, None
    weights: list[Any] = [*[1.0] * len(views), policy.background_weight, 1.0]
    if plan.sample and not is_exporting():
        weights = _compute_sample_weights(case, policy, plan.sample, predict_views).tolist()
    elif policy.is_adaptive:
        weights, predictions = _compute_case_weights(list(predict_regions(views)), policy, plan.sample)
    *weights, background_weight, agreement = weights
    is_in_range = agreement >= policy.min_agreement if policy.min_agreement else True
    initial_count = len(views)
    if predictions is None:
        if policy.merge == "average" and not outputs.uncertainty:
            views, weights = (
                tuple(view for view, weight in zip(views, weights, strict=True) if weight),
                list(filter(None, weights)),
            )
            initial_count = len(views)
            if plan.defers_views and not region_steps:
                initial_count = count_initial_views(views, weights, background_weight)
        predictions = predict_regions(views[:initial_count])

    buffer = task.create_buffer(case.image.shape if case.mapping else case.original_shape or case.shape, outputs)
    for region, padded in zip(plan.regions, padded_regions, strict=True):
        aggregator = task.create_aggregator(policy.merge, background_weight, outputs)
        for weight in weights[:initial_count]:
            aggregator.add_prediction(next(predictions), weight)
        if deferred := list(zip(views, weights, strict=True))[initial_count:]:
            _add_deferred_views(
                aggregator, ViewRequest(case, padded, View(), model_halo), deferred, predict_views, plan
            )
        if plan.fills_gaps and (gaps := aggregator.find_unpredicted_voxels()) is not None:
            view = views[0 if is_exporting() else weights.index(max(weights))].remove_spatial_transforms()
            (gap_prediction,) = predict_views([ViewRequest(case, padded, view, model_halo)])
            aggregator.add_prediction(ViewPrediction(gap_prediction.probabilities, gaps))
        for step in region_steps:
            aggregator.adjust_probabilities(partial(_apply_region_step, step, case, padded, is_in_range))
        buffer.write_region(_restore_region(aggregator, case, region, padded), aggregator)
    prediction = _apply_case_steps(buffer.get_prediction(), case_steps, plan.class_count, is_in_range)
    if is_exporting():
        return prediction
    quality = prediction.quality * agreement * (policy.fit.quality_scale if policy.fit else 1)
    return replace(
        prediction,
        quality=min(quality, 1.0 if is_in_range else _MAX_OUT_OF_RANGE_QUALITY),
        is_out_of_range=not is_in_range,
    )


def _select_values(condition: bool | Tensor, values: Tensor, fallback: Tensor) -> Tensor:
    """`condition` is a tensor in an exported graph."""
    if isinstance(condition, Tensor):
        return torch.where(condition, values.float(), fallback.float()).to(values.dtype)
    return values if condition else fallback


def _apply_region_step(
    step: RegionPostprocessor,
    case: Case,
    region: BoundingBox,
    is_in_range: bool | Tensor,
    probabilities: Tensor,
    background_weight: float | Tensor,
) -> Tensor:
    image, sample = case.read_region(region), case.sample.values
    processed = step.process_probabilities(probabilities, background_weight, image=image, sample=sample)
    return _select_values(is_in_range, processed, probabilities)


def _add_deferred_views(
    aggregator: Aggregator,
    request: ViewRequest,
    views: Sequence[tuple[View, float]],
    predict_views: PredictViews,
    plan: InferencePlan,
) -> None:
    """A slice or window without undecided voxels is skipped. Its probabilities are 0, and so have no weight."""
    undecided = aggregator.find_undecided_voxels(sum(weight for _, weight in views))
    for batch in batched(views if undecided.any() else (), plan.batch_size):
        predictions = predict_views([replace(request, view=view, required_mask=undecided) for view, _ in batch])
        for prediction, (_, weight) in zip(predictions, batch, strict=True):
            aggregator.add_prediction(prediction, weight)


def _compute_sample_weights(
    case: Case, policy: PolicySchema, sample: WeightingWindows, predict_views: PredictViews
) -> Tensor:
    predictions = predict_views([request for view in policy.views for request in sample.create_requests(case, view)])
    return compute_view_weights(
        stack_predictions(list(batched(predictions, len(sample.starts)))), policy, sample.view_costs
    )


def _compute_case_weights(
    predictions: list[ViewPrediction], policy: PolicySchema, sample: WeightingWindows | None
) -> tuple[list[Any], Iterator[ViewPrediction]]:
    view_count = len(policy.views)
    weights = compute_view_weights(stack_predictions([predictions[i::view_count] for i in range(view_count)]), policy)
    if not sample:
        return weights.tolist(), iter(predictions)
    # An exported graph cannot branch on the size of the case, so it computes both weights and selects.
    windows = [[ViewPrediction(sample.crop_windows(prediction.masked_probabilities))] for prediction in predictions]
    sample_weights = compute_view_weights(stack_predictions(windows), policy, sample.view_costs)
    return list(torch.where(sample.is_used, sample_weights, weights).unbind()), iter(predictions)


def _restore_region(aggregator: Aggregator, case: Case, region: BoundingBox, padded: BoundingBox) -> BoundingBox:
    """Crop the halo from `aggregator`, undo the card's resizing, and return the region that it then covers."""
    if case.mapping:
        return case.mapping.restore_region(aggregator, region, padded)
    if region is not padded:
        aggregator.map_tensors(lambda values: values[region.relative_to(padded).channel_slices])
    if not (shape := case.original_shape):
        return region
    size = shape if region is case.box else (region.size[0], *shape[1:])
    aggregator.map_tensors(partial(resize_slices, size=size))
    return BoundingBox(region.start, size)


def _apply_case_steps(
    prediction: Prediction, steps: Sequence[CasePostprocessor], class_count: int, is_in_range: bool | Tensor
) -> Prediction:
    labels, quality = prediction.labels, prediction.quality
    if not steps or prediction.confidence is None:
        return prediction
    for step in steps:
        labels = step.process_labels(labels, prediction.confidence, class_count)
    labels = _select_values(is_in_range, labels, prediction.labels)
    if quality:  # Foreground that had to be removed indicates an unreliable case.
        bands = zip(*(values.flatten().split(MAX_BAND_VOXELS) for values in (labels, prediction.labels)), strict=True)
        kept_count = sum(after.logical_and(before).count_nonzero() for after, before in bands)
        quality *= math.sqrt(kept_count / prediction.labels.count_nonzero())
    return replace(prediction, labels=labels, quality=quality)
