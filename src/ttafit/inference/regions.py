"""Splitting a case into regions that fit in memory."""

import math
from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np

from ttafit.core.grid import BoundingBox, Size
from ttafit.inference.case import Case
from ttafit.inferers import Inferer
from ttafit.inferers.base import PIXELS_PER_EVALUATION
from ttafit.transforms import View

MAX_REGION_VALUES = 2**25
"""The most voxels times classes in one region."""
_MAX_VOLUME_VOXELS, _MIN_VOLUME_DEPTH = 2**23, 32
_MAX_SIDE, _MAX_INPUT_SIDE, _MIN_SIDE = 1280, 1700, 256
_HUGE_PLANE_PIXELS, _MAX_SIDE_IF_HUGE, _MAX_SIDE_IF_ROTATED = 2**23, 768, 384


def split_regions(case: Case, views: Sequence[View], inferer: Inferer, class_count: int) -> list[BoundingBox]:
    """Return regions of nearly equal size. A resized case is split across slices only, as it is resized back whole."""
    is_3d, window = inferer.spatial_dims == 3, inferer.window_size or (1, 1, 1)
    max_voxel_count = min(_MAX_VOLUME_VOXELS, MAX_REGION_VALUES // class_count)
    if inferer.requires_whole_case or (is_3d and (case.original_shape or case.box.voxel_count <= max_voxel_count)):
        return [case.box]
    if is_3d:
        side_length = math.isqrt(max_voxel_count // min(case.shape[0], _get_min_depth(inferer)))
    else:
        side_length = _compute_max_side(case, views) * (1 if case.device.type == "cpu" else 2)
        side_length = min(side_length, math.isqrt(MAX_REGION_VALUES // class_count))
    side_length = max(case.shape[1:]) if case.original_shape else max(side_length, *window[1:])
    # Regions that meet in the middle of two windows' overlap need the same windows as the whole case.
    alignment, offsets = inferer.region_alignment, inferer.halo if inferer.window_size else (0, 0, 0)
    rows, columns = map(_split_axis, case.shape[1:], (side_length, side_length), alignment[1:], offsets[1:])
    depth = compute_max_depth(inferer, (rows[0][1], columns[0][1]), class_count)
    if case.original_shape:
        depth = max(1, min(depth, MAX_REGION_VALUES // class_count // math.prod(case.original_shape[1:])))
    bounds = list(product(_split_axis(case.shape[0], depth, alignment[0], offsets[0]), rows, columns))
    return [BoundingBox.from_bounds(*zip(*axes, strict=True)) for axes in bounds] if len(bounds) > 1 else [case.box]


def compute_max_depth(inferer: Inferer, plane: Size, class_count: int) -> int:
    """Return the most slices of size `plane` that a region may have."""
    is_3d = inferer.spatial_dims == 3
    voxel_count = _MAX_VOLUME_VOXELS if is_3d else int(max(8, inferer.evaluations_per_call) * PIXELS_PER_EVALUATION)
    depth = min(voxel_count, MAX_REGION_VALUES // class_count) // math.prod(plane)
    return max(depth, _get_min_depth(inferer))


def _get_min_depth(inferer: Inferer) -> int:
    return (inferer.window_size or (_MIN_VOLUME_DEPTH,))[0] if inferer.spatial_dims == 3 else 1


def _compute_max_side(case: Case, views: Sequence[View]) -> int:
    """Large regions spend least on halos, but the model's own memory follows its largest input."""
    if max(case.shape[1:]) <= _MIN_SIDE:
        return _MIN_SIDE
    is_huge = math.prod(case.shape[1:]) > _HUGE_PLANE_PIXELS
    sides = [float(_MAX_SIDE_IF_HUGE if is_huge else _MAX_SIDE)]
    for view in views:
        linear = np.abs(view.compute_affine(case.grid)[0][0, 1:3, 1:3].numpy())
        sides.append((_MAX_SIDE_IF_HUGE if is_huge else _MAX_INPUT_SIDE) / linear.sum(1).prod() ** 0.5)
        if linear[0].min() > 1e-6 and not view.is_cropping:  # Such inputs vary in size, which fragments the heap.
            sides.append(_MAX_SIDE_IF_ROTATED)
    return max(int(min(sides)), _MIN_SIDE)


def _split_axis(length: int, max_length: int, alignment: int, offset: int) -> list[tuple[int, int]]:
    """Return (start, stop) pairs that meet at `offset` plus multiples of `alignment`."""
    if length <= max_length:
        return [(0, length)]
    step_count = max(1, math.ceil((length - 2 * offset) / alignment))
    step = math.ceil(step_count / math.ceil(step_count / max(1, max_length // alignment))) * alignment
    return list(pairwise([0, *range(offset + step, length - offset, step), length]))
