"""Transforms that move voxels across slices. They act on the input of 3D models only."""

from dataclasses import dataclass

from torch import Tensor

from ttafit.core.grid import Grid
from ttafit.transforms.affine import COLUMN, ROW, SLICE, create_affine, create_rotation
from ttafit.transforms.base import SpatialTransform, Value, define_parameter, register_transform


@register_transform
@dataclass(frozen=True)
class FlipSlices(SpatialTransform):
    """With `on=1`, reverses the order of the slices."""

    tag = "flip_slices"
    on: int = define_parameter(0, 0, 1)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        return create_affine({(SLICE, SLICE): 1.0 - 2 * self.on}), grid

    def describe(self) -> str:
        return "slice order reversed" if self.on else ""


@register_transform
@dataclass(frozen=True)
class Rotate3d(SpatialTransform):
    """Rotates the slice axis towards the rows by `pitch` degrees, and then towards the columns by `yaw` degrees."""

    tag = "rotate_3d"
    pitch: Value = define_parameter(0.0, -90.0, 90.0)
    yaw: Value = define_parameter(0.0, -90.0, 90.0)

    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        return create_rotation(self.yaw, SLICE, COLUMN) @ create_rotation(self.pitch, SLICE, ROW), grid

    def describe(self) -> str:
        degrees = max(abs(float(self.pitch)), abs(float(self.yaw)))
        return f"rotated out of plane by up to {degrees:.0f}°" if degrees >= 2 else ""
