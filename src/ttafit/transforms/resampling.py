"""Linear resampling of (slices, C, H, W) tensors through an affine matrix. Flips and 90° rotations are exact."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from ttafit.core.grid import Size
from ttafit.core.symbolic import is_known

_TOLERANCE = 1e-6


def resample(values: Tensor, to_source: Tensor, size: Size, spatial_dims: int = 2) -> Tensor:
    """Return `values` at the coordinates that `to_source` maps each output voxel to, reflected at the borders.

    Args:
        values: (slices, C, H, W).
        to_source: (1, 4, 4); with `spatial_dims=2` also (N, 4, 4), for one slice or for N.
        size: The output's (slices, rows, columns).
        spatial_dims: With 2, slices are independent images, and the first axis of `to_source` and `size` is ignored.
    """
    is_constant = not (is_exporting() or to_source.requires_grad or len(to_source) > 1)
    matrix = to_source[0].numpy() if is_constant else None
    if spatial_dims == 3:
        if matrix is None or np.abs([*matrix[0, 1:3], *matrix[1:3, 0]]).max() > _TOLERANCE:
            return _sample_grid(values.transpose(0, 1)[None], to_source, size)[0].transpose(0, 1)
        values = _resample_axis(values, 0, size[0], matrix[0, 0], matrix[0, 3])
    if matrix is not None:
        for source, (row, column) in ((values, matrix[1:3]), (values.mT, matrix[2:0:-1])):
            if max(abs(row[2]), abs(column[1])) < _TOLERANCE:
                source = _resample_axis(source, 2, size[1], row[1], row[3])
                return _resample_axis(source, 3, size[2], column[2], column[3])
    if to_source.shape[0] > 1:
        return _sample_grid(values.expand(to_source.shape[0], -1, -1, -1), to_source, size[1:])
    # As channels of one image, the slices share the computation of the interpolation weights.
    sampled = _sample_grid(values.flatten(0, 1)[None], to_source, size[1:])
    return sampled.reshape(*values.shape[:2], *size[1:])


def compute_valid_mask(to_source: Tensor, source_size: Size, size: Size, spatial_dims: int, like: Tensor) -> Tensor:
    """Return 1 where `resample` reads inside the source and 0 elsewhere, as (slices or N or 1, 1, H, W)."""
    lengths = torch.tensor(source_size[-spatial_dims:]).double()
    coordinates = _compute_coordinates(to_source.detach(), 2 / lengths, 1 / lengths - 1, size[-spatial_dims:], like)
    mask = (1 + 1e-5 - coordinates.abs_().amax(1)).sign_().clamp_min_(0)  # Faster than a comparison and a cast.
    return (mask[0] if spatial_dims == 3 else mask)[:, None]


def resize(values: Tensor, size: Size) -> Tensor:
    """Return (N, C, *spatial) `values` interpolated linearly to `size`; in 2D, with antialiasing."""
    pairs = list(zip(size, values.shape[2:], strict=True))
    if all(is_known(new == old) for new, old in pairs):
        return values
    if len(size) == 3:
        return functional.interpolate(values, size, mode="trilinear")
    is_enlarged = all(is_known(new >= old) for new, old in pairs)
    return functional.interpolate(values, size, mode="bilinear", antialias=not is_enlarged)


def resize_slices(values: Tensor, size: Size) -> Tensor:
    """Return (slices, C, H, W) `values` at a `size` of (H, W) or (slices, H, W)."""
    if len(size) == 2 or is_known(size[0] == values.shape[0]):
        return resize(values, size[-2:])
    return resize(values.transpose(0, 1)[None], size)[0].transpose(0, 1)


def sample_grid(values: Tensor, grid: Tensor, padding_mode: str, *, align_corners: bool) -> Tensor:
    """Linear `grid_sample`. `torch.export` would infer its shape through a decomposition that takes seconds."""
    if not is_exporting():
        return functional.grid_sample(values, grid, padding_mode=padding_mode, align_corners=align_corners)
    attributes: Any = {"mode": "linear", "padding_mode": padding_mode, "align_corners": int(align_corners)}
    shape = [*values.shape[:2], *grid.shape[1:-1]]
    return torch.onnx.ops.symbolic(
        "GridSample", (values, grid), attributes, dtype=values.dtype, shape=shape, version=20
    )


def gather_voxels(values: Tensor, indices: Tensor) -> Tensor:
    """Return (C, len(indices)) from (slices, C, H, W), by flat `indices` over all axes but the channels."""
    return values.transpose(0, 1).flatten(1).index_select(1, indices)


def pad_reflect(values: Tensor, radius: int) -> Tensor:
    """Return (N, C, H, W) `values` with `radius` reflected pixels on each side, even if the image is smaller."""
    if all(is_known(radius < length) for length in values.shape[2:]):
        if values.requires_grad:  # On CUDA, the gradient of `pad` is either nondeterministic or slow.
            for axis in (2, 3):
                start, end = values.narrow(axis, 1, radius), values.narrow(axis, -1 - radius, radius)
                values = torch.cat([start.flip(axis), values, end.flip(axis)], axis)
            return values
        return functional.pad(values, [radius] * 4, mode="reflect")
    for axis in (2, 3):
        length = values.shape[axis]
        indices = reflect_indices(torch.arange(-radius, length + radius), torch.tensor(length))
        values = select_indices(values, axis, indices)
    return values


def select_indices(values: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`index_select`, which is up to five times as fast with the leading axes flattened."""
    axis, indices = axis % values.ndim, indices.to(values.device)
    if axis == 0 or is_exporting():
        return values.index_select(axis, indices)
    return values.flatten(0, axis - 1).index_select(1, indices).unflatten(0, values.shape[:axis])


def reflect_indices(indices: Any, length: Any) -> Any:
    period = 2 * length - 2 + (length == 1)
    return abs((abs(indices) + length - 1) % period - (length - 1))


def _resample_axis(values: Tensor, axis: int, count: int, step: float, first: float) -> Tensor:
    """On large images, two of these take half the time of `grid_sample`."""
    length, start = values.shape[axis], round(first)
    is_exact = abs(abs(step) - 1) < _TOLERANCE and abs(first - start) < _TOLERANCE
    if is_exact and 0 <= (lowest := start if step > 0 else start - count + 1) <= length - count:
        values = values.narrow(axis, lowest, count)
        return values if step > 0 else values.flip(axis)
    positions = start + round(step) * np.arange(count) if is_exact else first + step * np.arange(count)
    fractions, lower = np.modf(reflect_indices(positions, length))
    indices = torch.from_numpy(np.minimum([lower, lower + 1], length - 1)).to(values.device, torch.long)
    values = values.contiguous()
    result = select_indices(values, axis, indices[0])
    if not is_exact:
        weights = torch.from_numpy(fractions).to(values).reshape(-1, *[1] * (values.ndim - 1 - axis))
        result.lerp_(select_indices(values, axis, indices[1]), weights)
    return result


def _sample_grid(values: Tensor, to_source: Tensor, size: Size) -> Tensor:
    scale = 2 / (torch.tensor(values.shape[2:]).double() - 1 + 1e-12)
    grid = _compute_coordinates(to_source, scale, -torch.ones_like(scale), size, values).movedim(1, -1)
    return sample_grid(values, grid, "reflection", align_corners=True)


def _compute_coordinates(matrix: Tensor, scale: Tensor, offset: Tensor, size: Sequence[int], like: Tensor) -> Tensor:
    """Return `scale * (matrix @ index) + offset` as (N or 1, axes, *size), last axis first as in `grid_sample`."""
    axis_count = len(size)
    rows = matrix[:, 3 - axis_count : 3, 3 - axis_count :] * scale[:, None]
    rows = (rows + functional.pad(offset[:, None], (axis_count, 0))).flip(1).to(like)
    *steps, coordinates = rows.reshape(-1, axis_count, axis_count + 1, *[1] * axis_count).unbind(2)
    for axis, (step, length) in enumerate(zip(steps, size, strict=True)):
        indices = torch.arange(length, device=like.device).to(like.dtype)
        coordinates = coordinates + step * indices.reshape(length, *[1] * (axis_count - 1 - axis))
    return coordinates
