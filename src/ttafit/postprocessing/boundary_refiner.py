"""A small network that reweights uncertain voxels by how their intensity compares with the classes around them."""

import torch
from torch import Tensor

from ttafit.core.symbolic import find_flat_indices
from ttafit.policy.schema import BoundaryRefinerWeights
from ttafit.postprocessing.base import POSTPROCESSORS, RegionPostprocessor
from ttafit.postprocessing.residual_mlp import compute_logit_offsets, convert_weights
from ttafit.transforms.filters import apply_gaussian_filter
from ttafit.transforms.illumination import downsample_image
from ttafit.transforms.resampling import gather_voxels, sample_grid

MAX_OFFSET = 3.0
_MIN_CERTAINTY = 0.96  # About the probability that `MAX_OFFSET` cannot overturn.
_EPSILON = 1e-3


@POSTPROCESSORS.register
class BoundaryRefiner(RegionPostprocessor):
    tag = "boundary_refiner"
    halo = (0, 24, 24)  # A multiple of the largest cell, so that regions share their cells.
    weights: BoundaryRefinerWeights

    @property
    def class_count(self) -> int:
        return len(self.weights.output) + 1

    def process_probabilities(
        self, probabilities: Tensor, background_weight: float | Tensor, *, image: Tensor, sample: Tensor
    ) -> Tensor:
        indices, layers = (
            find_uncertain_voxels(probabilities, background_weight),
            convert_weights(self.weights, image.device),
        )
        offsets = compute_logit_offsets(compute_features(probabilities, image, indices), layers, MAX_OFFSET)
        refined, by_class = gather_voxels(probabilities, indices) * offsets.exp(), probabilities.transpose(0, 1)
        return (
            by_class.flatten(1).scatter(1, indices.expand_as(refined), refined).reshape(by_class.shape).transpose(0, 1)
        )


def find_uncertain_voxels(probabilities: Tensor, background_weight: float | Tensor) -> Tensor:
    """Return flat indices over (slices, rows, columns)."""
    background, foreground = probabilities[:, 0] * background_weight, probabilities[:, 1:]
    best = torch.maximum(background, foreground.amax(1))
    return find_flat_indices(best < _MIN_CERTAINTY * (background + foreground.sum(1)))


def compute_features(probabilities: Tensor, image: Tensor, indices: Tensor) -> Tensor:
    """Return (features, len(indices)) values of order 1. Stored weights depend on their order and scale."""
    foreground, image = probabilities[:, 1:], image.clamp(0, 1)
    products = image.square().sum(1, keepdim=True), (foreground[:, :, None] * image[:, None]).flatten(1, 2)
    parts = [downsample_image(part) for part in (foreground, image, *products)]
    sizes, moments = [part.shape[1] for part in parts], torch.cat(parts, 1)
    probability, intensity = gather_voxels(foreground, indices), gather_voxels(image, indices)
    near = _sample_cells(moments[:, : sizes[0] + sizes[1]], 2, image, indices)
    near_probability, near_intensity = near.split(sizes[:2])
    logit = ((probability + _EPSILON) / (1 - probability + _EPSILON)).log()
    features = [torch.ones_like(logit[:1]), logit / 4, 2 * probability - 1, 2 * (near_probability - probability)]
    coarse = apply_gaussian_filter(downsample_image(downsample_image(moments)), 1.25, 2)
    for cell_size, smoothed in ((2, apply_gaussian_filter(moments, 1.4, 3)), (8, coarse)):
        fraction, mean, square, product = _sample_cells(smoothed, cell_size, image, indices).split(sizes)
        variance = (square - mean.square().sum(0)).clamp_min(0) + 1e-5
        covariance = product.unflatten(0, sizes[:2]) - fraction[:, None] * mean
        # The local linear regression of probability on intensity, evaluated at the voxel.
        fitted = [fraction + (covariance * (value - mean)).sum(1) / variance for value in (intensity, near_intensity)]
        features += [2 * (value - probability).clamp(-1, 1) for value in (fraction, *fitted)]
        features.append(covariance.square().sum(1) / variance / (fraction * (1 - fraction) + _EPSILON))
        features.append(((intensity - mean).mean(0, keepdim=True) / variance.sqrt()).clamp(-3, 3) / 2)
    return torch.cat(features)


def _sample_cells(cells: Tensor, cell_size: int, image: Tensor, indices: Tensor) -> Tensor:
    """Interpolate cell means at `indices`. The slices are stacked vertically, to be sampled in one call."""
    height, width, slice_count, row_count, column_count = torch.tensor(
        [*image.shape[2:], cells.shape[0], *cells.shape[2:]]
    ).unbind()
    rows, columns = (indices // width % height + 0.5) / cell_size - 0.5, (indices % width + 0.5) / cell_size - 0.5
    rows = torch.minimum(rows.clamp_min(0), row_count - 1.0) + indices // (height * width) * row_count
    grid = torch.stack([(2 * columns + 1) / column_count, (2 * rows + 1) / (slice_count * row_count)], 1) - 1
    stacked = cells.transpose(0, 1).flatten(1, 2)[None]
    return sample_grid(stacked, grid[None, None], "border", align_corners=False)[0, :, 0]
