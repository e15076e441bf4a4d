"""A case's smoothed log-intensity at several radii on a coarse grid, and the bias field correction that uses it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from ttafit.transforms.base import (
    IlluminationField,
    IntensityTransform,
    Value,
    broadcast_parameter,
    convert_parameter,
    define_parameter,
    format_change,
    register_transform,
)
from ttafit.transforms.filters import apply_gaussian_filter
from ttafit.transforms.intensity import convert_to_grayscale

CELL_SIZE = 4
_RADII = (4, 8, 16, 32, 64)


def compute_cell_means(image: Tensor) -> Tensor:
    return downsample_image(downsample_image(convert_to_grayscale(image.clamp(0, 1))))


def compute_illumination(cell_means: Tensor) -> Tensor:
    """Return (slices, radii, rows, columns) log2 intensities. Wide Gaussians are computed on larger cells."""
    levels, cell_size, (rows, columns) = [], CELL_SIZE, cell_means.shape[2:]
    for radius in _RADII:
        if radius > 2 * cell_size:
            cell_means, cell_size = downsample_image(cell_means), 2 * cell_size
        level = _compute_log2(apply_gaussian_filter(cell_means, radius / cell_size, 5 * radius // (2 * cell_size)))
        if cell_size > CELL_SIZE:
            level = functional.interpolate(level, scale_factor=cell_size / CELL_SIZE, mode="bilinear")
        levels.append(level.narrow(2, 0, rows).narrow(3, 0, columns))
    return torch.cat(levels, 1)


def downsample_image(values: Tensor) -> Tensor:
    """Return the means of 2 × 2 cells. An odd last row or column forms cells of its own."""
    if is_exporting() or values.shape[2] % 2 or values.shape[3] % 2:
        return functional.avg_pool2d(functional.pad(values, (0, 1, 0, 1), mode="replicate"), 2)
    rows = values[:, :, ::2] + values[:, :, 1::2]  # Several times as fast as `avg_pool2d`.
    return (rows[..., ::2] + rows[..., 1::2]).mul_(0.25)


def upsample_cells(cells: Tensor) -> Tensor:
    """Return (N, 1, H, W) `cells` at pixel resolution. Several times as fast as a bilinear `interpolate`."""
    rows = functional.pad(cells, (0, 0, 1, 1), mode="replicate")[:, 0]
    rows = functional.interpolate(rows, scale_factor=float(CELL_SIZE), mode="linear")
    weights = ((torch.arange(CELL_SIZE).to(cells) + 0.5) / CELL_SIZE)[:, None]
    return torch.lerp(rows[:, :-1, None], rows[:, 1:, None], weights).flatten(1, 2)[:, None, CELL_SIZE // 2 :]


def _compute_log2(intensity: Value) -> Any:
    """The offset keeps the noise in black regions from being amplified."""
    shifted = intensity + 0.03
    return shifted.log_().div_(math.log(2)) if isinstance(shifted, Tensor) else math.log2(shifted)


@register_transform
@dataclass(frozen=True)
class BiasFieldCorrection(IntensityTransform):
    """Multiplies by (`level` / the mean intensity within `radius` pixels) ** `strength`."""

    tag = "shading"
    strength: Value = define_parameter(0.0, -0.5, 1.5)
    radius: Value = define_parameter(16.0, 4.0, 64.0)
    level: Value = define_parameter(0.5, 0.0, 1.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        return image * illumination(self._compute_gain)

    def _compute_gain(self, levels: Tensor) -> Tensor:
        radius = convert_parameter(self.radius, levels).reshape(-1, 1, 1, 1)
        weights = (1 - (radius / convert_parameter(_RADII, levels)[:, None, None]).log2().abs()).clamp_min(0)
        log2_ratio = _compute_log2(broadcast_parameter(self.level)) - (levels * weights).sum(1, keepdim=True)
        return (log2_ratio * broadcast_parameter(self.strength)).exp2_()

    def describe(self) -> str:
        change = format_change(self.strength, "reduced by {:.0%}", "increased by {:.0%}", min_change=0.1)
        return change and f"bias field over {float(self.radius):.0f} pixels {change}"
