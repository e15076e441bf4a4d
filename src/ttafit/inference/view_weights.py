"""What a policy decides for each case from the predictions of its views: their weights, and the threshold."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.inference.weighting_windows import MAX_VIEW_COST
from ttafit.policy.schema import PolicySchema
from ttafit.tasks.aggregation import normalize_scores
from ttafit.tasks.base import ViewPrediction

_MAX_LOGIT_OFFSET = 4.0
_AGREEMENT_SMOOTHING = 20.0  # In voxels, so that views without foreground agree.
_MAX_FULL_RESOLUTION_VOXELS = 2**16
_PRIOR_WEIGHT, _PRIOR_CONFIDENCE = 1e-3, 0.7  # The confidence of a view with almost no foreground.


def compute_view_weights(probabilities: Tensor, policy: PolicySchema, view_costs: Tensor | None = None) -> Tensor:
    """Return each view's weight and then the background's and the views' agreement, for (views, classes, voxels).

    If the agreement is below `policy.min_agreement`, the weights are those of the baseline: the first view alone.

    With `view_costs`, the views of least weight get weight 0, until the others cost `MAX_VIEW_COST` or less.
    """
    view_count, weights = len(policy.views), torch.ones_like(probabilities[:, 0, 0])
    if policy.temperature:
        biases = torch.tensor((policy.head_starts + (0.0,) * view_count)[:view_count]).to(weights)
        scores = compute_confidence(probabilities) + biases
        weights = ((scores - scores.max()) / policy.temperature).exp().clamp_min(1e-4)
        weights = weights if view_costs is None else _prune_views(weights, view_costs.to(weights))
    only_first = (torch.arange(view_count) == 0).to(weights)
    if policy.plain_above is not None and view_count > 1:
        weights = torch.where(compute_view_agreement(probabilities) > policy.plain_above, only_first, weights)
    background_weight = weights.new_full((1,), policy.background_weight)
    if policy.growth:
        mean = normalize_scores((probabilities * weights[:, None, None]).sum(0, keepdim=True))
        has_foreground = (mean[:, 1:].amax(1) > mean[:, 0]).float().max()
        logit_offset = (policy.growth * (1 - compute_confidence(mean))).clamp(max=_MAX_LOGIT_OFFSET) * has_foreground
        background_weight = background_weight * (-logit_offset).exp()
    weights, agreement = torch.cat([weights, background_weight]), compute_weighted_agreement(probabilities, weights)
    baseline_weights = torch.cat([only_first, weights.new_ones(1)])
    return torch.cat([torch.where(agreement < policy.min_agreement, baseline_weights, weights), agreement[None]])


def compute_weighted_agreement(probabilities: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of each view's soft Dice with the other views, of (views, classes, voxels).

    The first view is the identity, which may fail where the others work, so it is a reference only if it must be.
    """
    view_count, foreground = len(probabilities), probabilities[:, 1:].flatten(1)
    if view_count < 2:
        return weights.new_ones(())
    products = foreground @ foreground.T
    squares = foreground.square().sum(1)
    dice = (2 * products + _AGREEMENT_SMOOTHING) / (squares + squares[:, None] + _AGREEMENT_SMOOTHING)
    indices = torch.arange(view_count, device=weights.device)
    is_reference = ((indices != indices[:, None]) & (indices >= int(view_count > 2))).float()
    return ((dice * is_reference).sum(1) / is_reference.sum(1) * weights).sum() / weights.sum()


def stack_predictions(predictions: Sequence[Sequence[ViewPrediction]]) -> Tensor:
    """Return (views, classes, voxels) from each view's regions. Of many voxels, every other row and column is kept."""
    voxel_count = sum(prediction.probabilities[:, 0].numel() for prediction in predictions[0])
    step = (1 + (torch.tensor(voxel_count) > _MAX_FULL_RESOLUTION_VOXELS)).item()

    def subsample(values: Tensor) -> Tensor:
        if not is_exporting():
            return values[..., :: int(step), :: int(step)]
        torch._check(step >= 1)
        for axis in (2, 3):
            values = values.index_select(axis, torch.arange((values.shape[axis] - 1) // step + 1) * step)
        return values

    def flatten(prediction: ViewPrediction) -> Tensor:
        return subsample(prediction.masked_probabilities).transpose(0, 1).flatten(1)

    return torch.stack([torch.cat([flatten(prediction) for prediction in regions], 1) for regions in predictions])


def compute_confidence(probabilities: Tensor) -> Tensor:
    """Return each view's soft Dice between its (classes, voxels) probabilities and their own arg max."""
    one_hot, foreground = compute_one_hot_argmax(probabilities), probabilities[:, 1:]
    overlap = 2 * (foreground * one_hot).mean(2) + _PRIOR_CONFIDENCE * _PRIOR_WEIGHT
    scores = overlap / (foreground.mean(2) + one_hot.mean(2) + _PRIOR_WEIGHT)
    is_present = one_hot.amax((0, 2)) + 1e-6  # A class that no view predicts does not distinguish them.
    return (scores * is_present).sum(1) / is_present.sum()


def compute_view_agreement(probabilities: Tensor) -> Tensor:
    """Return the soft Dice between the foreground of the first view and the mean of the others."""
    first, others = probabilities[0, 1:], probabilities[1:, 1:].mean(0)
    return 2 * (first * others).sum() / ((first.square() + others.square()).sum() + 1e-3)


def compute_one_hot_argmax(probabilities: Tensor) -> Tensor:
    """Return the foreground channels of the one-hot arg max over axis 1. They are 0 outside the field of view."""
    best = probabilities.amax(1, keepdim=True).clamp_min_(1e-30)
    return (probabilities[:, 1:] - best).sign_().add_(1)  # Faster than a comparison and a cast.


def _prune_views(weights: Tensor, costs: Tensor) -> Tensor:
    """All weights are lowered by the same amount, so that the result is continuous in them."""
    weights = weights * (1 - 1e-3 * torch.arange(len(costs)).to(weights))  # Breaks ties.
    cumulative_costs = ((weights[None] >= weights[:, None]).float() * costs).sum(1)
    floor = (weights * ((cumulative_costs > MAX_VIEW_COST) & (weights < weights.max())).float()).max()
    return (weights - torch.maximum(floor, 0.05 * weights.max())).clamp_min(0)
