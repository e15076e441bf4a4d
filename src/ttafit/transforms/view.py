"""A view: the sequence of transforms that makes one model input from an image."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ttafit.core.grid import Grid
from ttafit.transforms.affine import SLICE, create_scaling, create_translation
from ttafit.transforms.base import (
    AdaptiveIntensityTransform,
    IlluminationField,
    IntensityFunction,
    IntensitySample,
    IntensityTransform,
    OutputTransform,
    SpatialTransform,
    Transform,
    format_change,
)
from ttafit.transforms.intensity import Brightness, Contrast, Gamma, IntensityCurve
from ttafit.transforms.lookup_table import tabulate_curves

_MAX_EXACT_CURVES = 3
"""A longer run of curves is applied through one table. The published methods have no more, and so stay exact."""


@dataclass(frozen=True)
class View:
    """Intensity transforms in their order, a clip to [0, 1], then one resampling. `View()` is the identity view."""

    transforms: tuple[Transform, ...] = ()

    @property
    def spatial_transforms(self) -> tuple[SpatialTransform, ...]:
        return tuple(transform for transform in self.transforms if isinstance(transform, SpatialTransform))

    @property
    def intensity_transforms(self) -> tuple[IntensityTransform | AdaptiveIntensityTransform, ...]:
        classes = IntensityTransform, AdaptiveIntensityTransform
        return tuple(transform for transform in self.transforms if isinstance(transform, classes))

    @property
    def is_cropping(self) -> bool:
        return any(transform.is_cropping for transform in self.spatial_transforms)

    @property
    def kernel_radius(self) -> int:
        return sum(transform.kernel_radius for transform in self.intensity_transforms)

    def build_intensity_function(self, sample: IntensitySample) -> IntensityFunction:
        """Return the composition of the intensity transforms, for the case that `sample` comes from."""
        values = sample.values
        transforms = [transform.move_to(values.device) for transform in self.intensity_transforms]
        adaptive_count = sum(isinstance(transform, AdaptiveIntensityTransform) for transform in transforms)
        functions: list[IntensityFunction] = []
        for is_curve, group in groupby(transforms, lambda transform: transform.is_curve):
            run = []
            for transform in group:
                if isinstance(transform, AdaptiveIntensityTransform):
                    run.append(transform.build_intensity_function(values))
                    adaptive_count -= 1
                else:
                    run.append(transform.apply_intensity)
                if adaptive_count and not transform.kernel_radius:  # Sampled voxels have no neighbours to filter.
                    values = run[-1](values, sample.illumination)
            is_tabulated = is_curve and len(run) > _MAX_EXACT_CURVES
            functions += [tabulate_curves(run, values, sample.illumination)] if is_tabulated else run

        def apply_functions(image: Tensor, illumination: IlluminationField) -> Tensor:
            for function in functions:
                image = function(image, illumination)
            return image.clamp(0, 1) if functions else image

        return apply_functions

    def transform_sample(self, sample: IntensitySample) -> Tensor:
        return self.build_intensity_function(sample)(sample.values, sample.illumination)

    def compute_affine(self, grid: Grid, spatial_dims: int = 2) -> tuple[Tensor, Grid]:
        """Return the (N or 1, 4, 4) matrix from voxel indices of `grid` to those of the view, and the view's grid.

        With `spatial_dims=2`, each slice stays where it is. With 3, the volume spans whole slices from index 0.
        """
        identity, last_indices = torch.eye(4, dtype=torch.float64)[None], grid.lengths - 1
        if not self.spatial_transforms:
            return identity, grid
        matrix = create_scaling(grid.voxel_size) @ create_translation(last_indices / -2)
        for transform in self.spatial_transforms:
            step, grid = transform.compute_affine(grid)
            matrix = step @ matrix
        matrix = create_translation((grid.lengths - 1) / 2) @ create_scaling(1 / grid.voxel_size) @ matrix
        if spatial_dims == 2:
            in_plane = 1 - identity[0, SLICE]
            return torch.lerp(identity, matrix, in_plane[:, None] * in_plane), grid
        steps = matrix[:, SLICE, :3]
        extent = (steps.abs() * last_indices).sum(1, keepdim=True) + 1e-9
        steps = steps * torch.where(extent > 0.5, extent.round() / extent, 1)
        slice_row = torch.cat([steps, ((steps.abs() - steps) * last_indices).sum(1, keepdim=True) / 2], 1)
        return torch.cat([slice_row[:, None], matrix[:, 1:]], 1), grid

    def adjust_prediction(self, probabilities: Tensor) -> Tensor:
        for transform in self.transforms:
            if isinstance(transform, OutputTransform):
                probabilities = transform.adjust_prediction(probabilities)
        return probabilities

    def round_parameters(self) -> View:
        """Return it as a policy stores it: with rounded parameters, and without transforms that change nothing."""
        transforms = (transform.round_parameters() for transform in self.transforms)
        return View(tuple(transform for transform in transforms if transform != type(transform)()))

    def remove_spatial_transforms(self) -> View:
        return View(tuple(transform for transform in self.transforms if not isinstance(transform, SpatialTransform)))

    def list_stages(self) -> list[tuple[str, View]]:
        """Return each noticeable step in the order of application: its description, and the view up to that step."""
        applied: list[Transform] = []
        stages = []
        ordered = sorted(self.transforms, key=lambda transform: isinstance(transform, SpatialTransform))
        curve_classes = Brightness, Contrast, IntensityCurve, Gamma
        for is_curve, group in groupby(ordered, lambda transform: isinstance(transform, curve_classes)):
            run = list(group)
            # Consecutive curves partly cancel, so only their net effect is described.
            for step in [run] if is_curve and len(run) > 2 else [[transform] for transform in run]:
                applied += step
                if description := _describe_curves(step) if len(step) > 1 else step[0].describe():
                    stages.append((description, View(tuple(applied))))
        return [*stages[:-1], (stages[-1][0], self)] if stages else []

    def describe(self) -> str:
        descriptions = ", ".join(description for description, _ in self.list_stages())
        return descriptions or ("the image, almost unchanged" if self.transforms else "the unchanged image")


def _describe_curves(curves: list[Transform]) -> str:
    sample = IntensitySample(torch.tensor([0.25, 0.5, 0.75]).reshape(1, 1, 1, 3), lambda _: torch.ones(()))
    low, middle, high = View(tuple(curves)).transform_sample(sample).flatten().tolist()
    level = format_change(middle - 0.5, "mid-range brightened by {:.0%}", "mid-range darkened by {:.0%}")
    slope = format_change(2 * (high - low) - 1, "curve {:.0%} steeper", "curve {:.0%} flatter", min_change=0.1)
    return ", ".join(filter(None, (level, slope)))
