"""The pipeline as a `torch.nn.Module`."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ttafit.core.errors import InputError
from ttafit.core.grid import generate_quasi_random_points
from ttafit.inference.case import SAMPLE_SIZE, Case, find_left_right_axis, gather_points
from ttafit.inference.pipeline import plan_inference, run_pipeline
from ttafit.inference.preprocessing import NormalizationParameters
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.policy.policy import Policy
from ttafit.tasks.base import RequestedOutputs
from ttafit.transforms.base import AdaptiveIntensityTransform

_UNCLIPPED_NORMALIZATIONS = ("zscore", "zscore_nonzero", "none")


class AdaptedModel(nn.Module):
    """Maps normalized images to class probabilities, whose arg max is the mask that `predict` gives."""

    def __init__(self, predictor: ViewPredictor, policy: Policy) -> None:
        super().__init__()
        self.predictor, self.policy = predictor, policy

    @property
    def pools_statistics(self) -> bool:
        """Whether a view depends on intensity statistics over all slices of its input."""
        transforms = [transform for view in self.policy.views for transform in view.intensity_transforms]
        is_unclipped = self.predictor.model.card.normalize in _UNCLIPPED_NORMALIZATIONS
        return any(is_unclipped or isinstance(transform, AdaptiveIntensityTransform) for transform in transforms)

    def forward(self, images: Tensor, spacing: tuple[float, float, float] = (0, 0, 0)) -> Tensor:
        """Treat each of (N, C, H, W) or (N, C, D, H, W) `images` as a case. `spacing` is in millimetres, or 0."""
        if images.ndim not in (4, 5):
            raise InputError(f"A batch of shape {tuple(images.shape)} is neither (N, C, H, W) nor (N, C, D, H, W).")
        cases = (images if images.ndim == 5 else images[:, :, None]).as_subclass(Tensor).detach().transpose(1, 2)
        cases = cases.to(self.predictor.model.device, torch.float32)
        outputs = torch.stack([self.predict_case(voxels, torch.tensor(spacing)) for voxels in cases]).transpose(1, 2)
        if outputs.ndim == 3:  # A classifier's output has no spatial axes.
            return outputs.squeeze(2).to(images.device)
        return (outputs if images.ndim == 5 else outputs[:, :, 0]).to(images.device)

    def predict_case(self, voxels: Tensor, spacing: Tensor) -> Tensor:
        """Map (slices, C, H, W) to (slices, classes, H, W)."""
        predictor, model = self.predictor, self.predictor.model
        case = replace(Case.from_tensor(voxels, spacing), left_right_axis=find_left_right_axis(model.card.axes))
        if model.card.normalize in _UNCLIPPED_NORMALIZATIONS:
            case = replace(case, normalization=_estimate_range(case, voxels))
        case = case.resize_for_model(model)
        plan, outputs = plan_inference(predictor, case, self.policy), RequestedOutputs(scores=True)
        prediction = run_pipeline(case, self.policy, predictor.task, predictor.predict_views, plan, outputs)
        return predictor.task.convert_to_probabilities(prediction)


def _estimate_range(case: Case, voxels: Tensor) -> NormalizationParameters:
    """Transforms act between the percentiles 0.5 and 99.5 of unclipped values, which a sample estimates."""
    points = torch.from_numpy(generate_quasi_random_points(8 * SAMPLE_SIZE))
    sample = gather_points(voxels, (points * case.grid.lengths).long())[0]
    sample = sample.reshape(1, 1, -1) if case.channel_count == 3 else sample
    tail_count = sample.shape[-1] // 200
    low, high = -(-sample).topk(tail_count).values[..., -1:], sample.topk(tail_count).values[..., -1:]
    span = torch.where(high > low, high, sample.amax(-1, keepdim=True)).sub(low).clamp_min(1e-6)
    return NormalizationParameters(low, span, span, low, is_clipped=False)
