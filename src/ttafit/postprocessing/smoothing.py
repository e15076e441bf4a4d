"""Gaussian smoothing of labels, across and within slices."""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.grid import BoundingBox
from ttafit.postprocessing.base import MAX_BAND_VOXELS, POSTPROCESSORS, CasePostprocessor, find_foreground_box
from ttafit.transforms.filters import compute_gaussian_weights, convolve_axis
from ttafit.transforms.resampling import select_indices

_BAND_DEPTH = 32
_BACKGROUND_WEIGHT = 0.3 / 0.7  # Below 1, so that smoothing fills concavities more than it erodes ends.


@POSTPROCESSORS.register
class MaskSmoother(CasePostprocessor):
    """Gives each voxel the most frequent foreground class around it. `sigmas` are across and within slices."""

    tag = "label_smoother"
    sigmas: tuple[NonNegativeFloat, NonNegativeFloat]

    def process_labels(self, labels: Tensor, confidence: Tensor, class_count: int) -> Tensor:
        sigmas = (*self.sigmas, self.sigmas[1])
        radii = [math.floor(2.5 * sigma + 0.5) for sigma in sigmas]
        if is_exporting():
            return _smooth_labels(labels, class_count, sigmas, radii)
        case_box, result = BoundingBox.from_shape(labels.shape), torch.empty_like(labels)
        depth = min(len(labels), _BAND_DEPTH)
        for band in case_box.split((depth, max(1, MAX_BAND_VOXELS // depth // labels.shape[2]), labels.shape[2])):
            padded = band.expand(radii, case_box)
            smoothed = _smooth_labels(labels[padded.slices], class_count, sigmas, radii)
            result[band.slices] = smoothed[band.relative_to(padded).slices]
        return result


def _smooth_labels(labels: Tensor, class_count: int, sigmas: Sequence[float], radii: Sequence[int]) -> Tensor:
    if not (box := find_foreground_box(labels, [radius + 1 for radius in radii])):
        return labels
    cropped = labels[box].int()
    best_class, best, total = torch.zeros_like(cropped), torch.zeros(cropped.shape), torch.zeros(cropped.shape)
    for index in range(1, class_count):
        if class_box := find_foreground_box(cropped == index, [radius + 1 for radius in radii]):
            fraction = _smooth_volume((cropped[class_box] == index).float(), sigmas, radii)
            best_class[class_box] = best_class[class_box].masked_fill(fraction > best[class_box], index)
            best[class_box] = torch.maximum(best[class_box], fraction)
            total[class_box] += fraction
    result = torch.zeros_like(labels)
    result[box] = best_class.masked_fill(best <= (1 - total) * _BACKGROUND_WEIGHT, 0).to(labels.dtype)
    return result


def _smooth_volume(values: Tensor, sigmas: Sequence[float], radii: Sequence[int]) -> Tensor:
    """The border voxels are repeated."""
    for axis, (sigma, radius) in enumerate(zip(sigmas, radii, strict=True)):
        if radius:
            length = values.shape[axis]
            indices = torch.minimum(torch.arange(-radius, length + radius).clamp_min(0), torch.tensor(length) - 1)
            values = convolve_axis(select_indices(values, axis, indices), axis, compute_gaussian_weights(sigma, radius))
    return values
