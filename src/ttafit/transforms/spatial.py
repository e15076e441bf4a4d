"""Transforms that move voxels within slices, or rescale them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ttafit.core.grid import Grid
from ttafit.transforms.affine import COLUMN, ROW, SLICE, create_affine, create_rotation
from ttafit.transforms.base import SpatialTransform, Value, define_parameter, format_change, register_transform

_TRANSLATION_COLUMN = 3  # The column of a homogeneous matrix that holds the translation.


@register_transform
@dataclass(frozen=True)
class Flip(SpatialTransform):
    """Reverses the columns (`left_right`) or the rows (`top_bottom`) where the parameter is 1."""

    tag = "mirror"
    left_right: int = define_parameter(0, 0, 1)
    top_bottom: int = define_parameter(0, 0, 1)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        return create_affine({(ROW, ROW): 1.0 - 2 * self.top_bottom, (COLUMN, COLUMN): 1.0 - 2 * self.left_right}), grid

    def describe(self) -> str:
        axes = ["left to right"] * round(self.left_right) + ["top to bottom"] * round(self.top_bottom)
        return "flipped " + " and ".join(axes) if axes else ""


@register_transform
@dataclass(frozen=True)
class Rotate90(SpatialTransform):
    """Rotates anticlockwise by `turns` times 90°. An odd number swaps height and width."""

    tag = "quarter_turn"
    turns: int = define_parameter(0, 0, 3)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        order = [SLICE, COLUMN, ROW] if round(self.turns) % 2 else [SLICE, ROW, COLUMN]
        output_grid = Grid(tuple(grid.shape[axis] for axis in order), grid.spacing[order])
        return create_rotation(90 * round(self.turns), ROW, COLUMN).round(), output_grid

    def describe(self) -> str:
        return ("", "rotated 90° anticlockwise", "rotated 180°", "rotated 90° clockwise")[round(self.turns)]


@register_transform
@dataclass(frozen=True)
class Rotate(SpatialTransform):
    """Rotates anticlockwise within slices."""

    tag = "rotate"
    degrees: Value = define_parameter(0.0, -180.0, 180.0)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        return create_rotation(self.degrees, ROW, COLUMN), grid

    def describe(self) -> str:
        return format_change(self.degrees, "rotated {:.0f}° anticlockwise", "rotated {:.0f}° clockwise", min_change=2)


@register_transform
@dataclass(frozen=True)
class Zoom(SpatialTransform):
    """Scales slices by `factor`, the width `aspect` times more than the height, and a 3D model's input by `depth`."""

    tag = "zoom"
    factor: Value = define_parameter(1.0, 0.25, 4.0)
    aspect: Value = define_parameter(1.0, 0.5, 2.0)
    depth: Value = define_parameter(1.0, 0.25, 4.0)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        factors = self.depth, self.factor / self.aspect**0.5, self.factor * self.aspect**0.5
        return create_affine({(axis, axis): factor for axis, factor in enumerate(factors)}), grid

    def describe(self) -> str:
        size = format_change(self.factor - 1, "enlarged by {:.0%}", "reduced by {:.0%}")
        aspect = format_change(self.aspect - 1, "widened by {:.0%}", "narrowed by {:.0%}", min_change=0.05)
        depth = format_change(self.depth - 1, "stretched across slices by {:.0%}", "compressed across slices by {:.0%}")
        return ", ".join(filter(None, (size, aspect, depth)))


@register_transform
@dataclass(frozen=True)
class Translate(SpatialTransform):
    """Translates by fractions of the height and the width."""

    tag = "shift"
    down: Value = define_parameter(0.0, -0.5, 0.5)
    right: Value = define_parameter(0.0, -0.5, 0.5)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        _, height, width = (grid.lengths * grid.voxel_size).unbind()
        return create_affine(
            {(ROW, _TRANSLATION_COLUMN): self.down * height, (COLUMN, _TRANSLATION_COLUMN): self.right * width}
        ), grid

    def describe(self) -> str:
        vertical = format_change(self.down, "{:.0%} down", "{:.0%} up")
        horizontal = format_change(self.right, "{:.0%} right", "{:.0%} left")
        return "moved " + " and ".join(filter(None, (vertical, horizontal))) if vertical or horizontal else ""


@register_transform
@dataclass(frozen=True)
class ResizeCrop(SpatialTransform):
    """The OSATTA paper's crop. Per axis, output coordinate w in [-1, 1] reads (1 - |cut|) * w + cut * place / 2."""

    tag = "resize_crop"
    cut_y: Value = define_parameter(0.0, -0.5, 0.5)
    cut_x: Value = define_parameter(0.0, -0.5, 0.5)
    place_y: Value = define_parameter(0.0, -1.0, 1.0)
    place_x: Value = define_parameter(0.0, -1.0, 1.0)

    @property
    def is_cropping(self) -> bool:
        return True

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        extent = (grid.lengths - 1) * grid.voxel_size
        entries: dict[tuple[int, int], Value] = {}
        for axis, cut, position in ((ROW, self.cut_y, self.place_y), (COLUMN, self.cut_x, self.place_x)):
            scale = 1 / (1 - (cut.abs() if isinstance(cut, Tensor) else abs(cut)))
            entries |= {(axis, axis): scale, (axis, _TRANSLATION_COLUMN): -scale * cut * position * extent[axis] / 4}
        return create_affine(entries), grid

    def describe(self) -> str:
        cut = max(abs(float(self.cut_y)), abs(float(self.cut_x)))
        return f"cropped by up to {cut:.0%} and resized" if cut >= 0.03 else ""


@register_transform
@dataclass(frozen=True)
class CropToInputSize(SpatialTransform):
    """With `on=1`, the model's input has the image's height and width, however the view enlarges or rotates it."""

    tag = "keep_frame"
    on: int = define_parameter(0, 0, 1)

    @property
    def is_cropping(self) -> bool:
        return bool(self.on)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        return create_affine({}), grid

    def describe(self) -> str:
        return ""


@register_transform
@dataclass(frozen=True)
class TargetSpacing(SpatialTransform):
    """Resamples to this spacing in millimetres. With 0, or for a case of unknown spacing, it changes nothing."""

    tag = "pixel_size"
    height: float = define_parameter(0.0, 0.0, 1000.0)
    width: float = define_parameter(0.0, 0.0, 1000.0)
    depth: float = define_parameter(0.0, 0.0, 1000.0)

    def round_parameters(self) -> "TargetSpacing":
        """A microscope's spacing is too small for four decimals, so it keeps four significant digits."""
        small_values = {name: float(f"{value:.4g}") for name, value in vars(self).items() if 0 < value < 0.1}
        return replace(super().round_parameters(), **small_values)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        target = torch.tensor([self.depth, self.height, self.width], dtype=torch.float64)
        ratios = grid.spacing / (target + 1e-30)
        # A ratio above 4 indicates a header without real sizes, and one within 1% of 1 indicates rounding.
        is_plausible, differs = (ratios >= 0.25) & (ratios <= 4), (ratios - 1).abs() >= 0.01
        in_plane = is_plausible[ROW] & is_plausible[COLUMN] & (differs[ROW] | differs[COLUMN])
        is_resampled = torch.stack([is_plausible[SLICE], in_plane, in_plane])
        return create_affine({}), Grid(grid.shape, torch.where(is_resampled, target, grid.spacing))

    def describe(self) -> str:
        return ""
