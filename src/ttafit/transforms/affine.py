"""Homogeneous float64 matrices of shape (N or 1, 4, 4) on (slice, row, column) coordinates."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.grid import BoundingBox
from ttafit.transforms.base import Value

SLICE, ROW, COLUMN = range(3)


def create_affine(entries: Mapping[tuple[int, int], Value]) -> Tensor:
    """Return the identity with the given (row, column) entries replaced. An entry may hold one value for each image."""
    numbers = [entries.get((row, column), float(row == column)) for row in range(4) for column in range(4)]
    matrix = torch.tensor([[0.0 if isinstance(value, Tensor) else value for value in numbers]], dtype=torch.float64)
    for index, value in enumerate(numbers):
        if isinstance(value, Tensor):
            matrix = matrix + functional.pad(value.double().reshape(-1, 1), (index, 15 - index))
    return matrix.reshape(-1, 4, 4)


def create_scaling(factors: Tensor) -> Tensor:
    """`factors` is (3,) or (N, 3)."""
    return functional.pad(factors.reshape(-1, 3, 1), (0, 0, 0, 1), value=1.0) * torch.eye(4, dtype=torch.float64)


def create_translation(offsets: Tensor) -> Tensor:
    """`offsets` is (3,) or (N, 3)."""
    return functional.pad(offsets.reshape(-1, 3, 1), (3, 0, 0, 1)) + torch.eye(4, dtype=torch.float64)


def create_rotation(degrees: Value, first: int, second: int) -> Tensor:
    """Return the rotation that turns the axis `first` towards the axis `second`."""
    angle = degrees * math.pi / 180
    cosine, sine = (angle.cos(), angle.sin()) if isinstance(angle, Tensor) else (math.cos(angle), math.sin(angle))
    return create_affine(
        {(first, first): cosine, (first, second): -sine, (second, first): sine, (second, second): cosine}
    )


def compute_determinant(matrix: Tensor) -> Tensor:
    first, second, third = matrix[:, :3, :3].unbind(1)
    return (first * torch.linalg.cross(second, third)).sum(1)


def invert_affine(matrix: Tensor) -> Tensor:
    """By the adjugate, because ONNX has no matrix inverse."""
    linear = matrix[:, :3, :3]
    cofactors = torch.linalg.cross(linear.roll(2, 1), linear.roll(1, 1))
    inverse = (cofactors / (linear[:, :1] * cofactors[:, :1]).sum(2, keepdim=True)).transpose(1, 2)
    return torch.cat([torch.cat([inverse, -inverse @ matrix[:, :3, 3:]], 2), matrix[:, 3:]], 1)


def get_bounds(box: BoundingBox) -> Tensor:
    """Return the start and stop of `box` as (2, 3)."""
    return torch.tensor([box.start, box.stop]).double()


def transform_bounds(matrix: Tensor, bounds: Tensor) -> Tensor:
    """Return the (2, 3) start and stop of the voxels that any of the matrices maps the voxels of `bounds` to."""
    start, stop = bounds.unbind()
    linear = matrix[:, :3, :3].detach()
    center = (linear * ((start + stop - 1) / 2)).sum(2) + matrix[:, :3, 3].detach()
    radius = (linear.abs() * ((stop - start - 1) / 2)).sum(2) - 1e-6
    return torch.stack([(center - radius).amin(0).floor(), 1 - (-center - radius).amin(0).floor()])
