"""Randomly placed and augmented crops of cached predictions, on which the corrector is trained."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.image import Array
from ttafit.inference.prediction_cache import PredictionCache
from ttafit.policy.policy import Policy
from ttafit.postprocessing.learned_corrector import compute_image_moments
from ttafit.tasks.aggregation import normalize_scores, scale_background
from ttafit.tasks.base import RequestedOutputs

_CROP_SIZE = 96
_FOREGROUND_FRACTION, _SINGLE_VIEW_FRACTION, _DROPOUT_FRACTION = 0.6, 0.5, 0.3
_ANGLE_DEVIATION, _LOG_SCALE_DEVIATION, _WARP_DEVIATION = 0.25, 0.25, 3.0


@dataclass(frozen=True)
class Crops:
    """(N, channels, H, W) tensors. `target` is one-hot, and 0 in every class where there is no label."""

    image: Tensor
    mean: Tensor
    deviation: Tensor
    probabilities: Tensor
    target: Tensor

    @classmethod
    def concatenate(cls, crops: Sequence["Crops"]) -> "Crops":
        return cls(*map(torch.cat, zip(*(vars(crop).values() for crop in crops), strict=True)))


class CropSampler:
    """Crops of one case. Without a `label`, their `target` is the prediction of `policy`, with its post-processing."""

    def __init__(self, cache: PredictionCache, policy: Policy, label: Array | None, rng: np.random.Generator) -> None:
        prediction = cache.predict(policy, RequestedOutputs(scores=True))
        assert prediction.scores is not None
        image, class_count = cache.montage.read_region(cache.montage.box), prediction.scores.shape[1]
        if label is None:
            target, self._views = cache.predictor.task.convert_to_probabilities(prediction), []
        else:
            target = (torch.from_numpy(label)[:, None] == torch.arange(class_count)[:, None, None]).float()
            self._views = [cache.predictions[view].masked_probabilities for view in policy.views]
        self._channels = torch.cat([image, prediction.scores, target], 1)
        self._channel_counts = [image.shape[1], class_count, class_count]
        self._moments = compute_image_moments(cache.case.sample.values.cpu())
        self._foreground = np.flatnonzero((prediction.labels.numpy() if label is None else label) > 0)
        self._rng, self._background_weight = rng, policy.background_weight

    def sample_crop(self) -> Crops:
        index, grid = self._sample_grid()

        def read_crop(values: Tensor) -> Tensor:
            return functional.grid_sample(values[index, None], grid, padding_mode="reflection", align_corners=False)

        image, probabilities, target = read_crop(self._channels).split(self._channel_counts, 1)
        if self._views:
            target = target * (grid[..., 0].abs() <= 1) * (grid[..., 1].abs() <= 1)
            if self._rng.random() < _SINGLE_VIEW_FRACTION:  # The mean is more accurate here than on the cohort.
                single = read_crop(self._views[self._rng.integers(len(self._views))])
                single = scale_background(single, self._background_weight)
                probabilities = normalize_scores(torch.lerp(probabilities, single, self._rng.uniform(0.3, 0.99)))
        return Crops(image, *self._moments, probabilities, target)

    def _sample_grid(self) -> tuple[int, Tensor]:
        """Return a slice index, and the grid of a rotated, scaled, warped and possibly flipped crop of that slice."""
        rng, shape, margin = self._rng, self._channels[:, 0].shape, _CROP_SIZE / 3
        is_foreground = len(self._foreground) and rng.random() < _FOREGROUND_FRACTION
        voxel = rng.choice(self._foreground) if is_foreground else rng.integers(math.prod(shape))
        index, row, column = np.unravel_index(voxel, shape)
        size = np.array([shape[2], shape[1]])
        center = np.array([column, row]) + rng.uniform(-margin, margin, 2)
        center = center.clip(np.minimum(margin, size / 2), np.maximum(size - margin, size / 2))
        angle, scale = rng.normal(0, _ANGLE_DEVIATION), _CROP_SIZE * math.exp(rng.normal(0, _LOG_SCALE_DEVIATION))
        linear = scale * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear[:, 0] *= rng.choice([-1, 1])
        points = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 5)] * 2), -1) @ linear.T + center
        points += rng.normal(0, _WARP_DEVIATION, points.shape)
        control_grid = torch.from_numpy(2 * points / size - 1).float().movedim(-1, 0)
        return int(index), _upsample_field(control_grid).movedim(0, -1)[None]


def augment_crops(crops: Crops, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return the standardized image with random intensities, and the probabilities, of which some are set to 0."""
    count, channel_count = crops.image.shape[:2]

    def sample_normal(channels: int = 1, size: int = 1) -> Tensor:
        return torch.randn(count, channels, size, size, generator=generator)

    def sample_field(size: int) -> Tensor:
        return _upsample_field(sample_normal(size=size))

    gamma, mean = (0.3 * sample_normal()).exp(), crops.mean.clamp_min(0.05)
    image = (crops.image.clamp_min(1e-3).log_() * gamma).exp_()  # Faster than `pow`.
    image = (image - mean**gamma) / (crops.deviation * gamma * mean ** (gamma - 1))
    image = torch.lerp(image, _get_box_filter() @ image @ _get_box_filter().T, (0.6 * sample_normal()).clamp(-1, 1))
    image *= (0.25 * sample_normal() + 0.1 * sample_normal(channel_count) + 0.12 * sample_field(3)).exp()
    image += 0.25 * sample_normal() + 0.15 * sample_normal(channel_count) + 0.2 * sample_field(3)
    image += 0.08 * sample_normal() * sample_normal(size=_CROP_SIZE)
    is_kept = torch.rand(count, 1, 1, 1, generator=generator) > _DROPOUT_FRACTION
    background_factor = (2 * sample_normal() * sample_field(5)).exp()
    return image, scale_background(crops.probabilities + 0.003, background_factor) * is_kept


def _upsample_field(values: Tensor) -> Tensor:
    """Interpolate the last two axes linearly to the size of a crop. Matrix products are faster than `interpolate`."""
    matrix = _get_interpolation_matrix(values.shape[-1])
    return matrix @ values @ matrix.T


@functools.cache
def _get_interpolation_matrix(size: int) -> Tensor:
    return (1 - (torch.linspace(0, size - 1, _CROP_SIZE)[:, None] - torch.arange(size)).abs()).clamp_min(0)


@functools.cache
def _get_box_filter() -> Tensor:
    return normalize_scores(torch.ones(_CROP_SIZE, _CROP_SIZE).triu(-1).tril(1))
