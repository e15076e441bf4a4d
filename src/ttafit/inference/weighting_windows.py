"""The windows of a large case on which its views are weighted, so that views of little weight can be skipped."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ttafit.core.grid import BoundingBox, Grid, Size, generate_quasi_random_points
from ttafit.core.symbolic import convert_to_sizes
from ttafit.inference.case import Case
from ttafit.inference.regions import MAX_REGION_VALUES
from ttafit.inference.view_request import ViewRequest
from ttafit.inferers import Inferer
from ttafit.inferers.base import PIXELS_PER_EVALUATION
from ttafit.policy.schema import PolicySchema
from ttafit.transforms import View
from ttafit.transforms.affine import compute_determinant
from ttafit.transforms.resampling import gather_voxels

MAX_VIEW_COST = 3.3
"""What the views of a large case may cost together, in baseline passes. With halos and the sample, it is under 4."""
_SAMPLE_FRACTION, _MAX_WINDOW_COUNT = 0.08, 12
_PATCH_SIZE, _SLICE_SIZE, _BLOCK_SIZE, _PATCH_HALO = (1, 112, 112), (1, 512, 512), (32, 64, 64), 8


@dataclass(frozen=True)
class WeightingWindows:
    """Sizes are tensors, so that an exported graph selects the same windows.

    Attributes:
        is_used: Whether the case is large enough to be sampled.
        starts: The (windows, 3) start of each window.
        size: The size of every window.
        patch_halo: The context of a window that is a patch, or None for the inferer's.
        view_costs: Each view's cost, in baseline passes.
    """

    is_used: Tensor
    starts: Tensor
    size: Tensor
    patch_halo: Size | None
    view_costs: Tensor

    def create_requests(self, case: Case, view: View) -> list[ViewRequest]:
        regions = (BoundingBox(tuple(start), tuple(self.size.tolist())) for start in self.starts.tolist())
        return [ViewRequest(case, region, view, self.patch_halo, self.patch_halo is not None) for region in regions]

    def crop_windows(self, values: Tensor) -> Tensor:
        """Return the windows of whole-case (slices, C, H, W) `values`, concatenated along the slices."""
        slices, rows, columns = (
            self.starts[:, axis, None] + torch.arange(length) for axis, length in enumerate(convert_to_sizes(self.size))
        )
        indices = (slices[..., None, None] * values.shape[2] + rows[:, None, :, None]) * values.shape[3]
        indices = (indices + columns[:, None, None]).flatten(0, 1)
        return gather_voxels(values, indices.flatten()).unflatten(1, indices.shape).transpose(0, 1)


def plan_weighting_windows(case: Case, policy: PolicySchema, inferer: Inferer, class_count: int) -> WeightingWindows:
    """Text and vessels are sampled in patches, and organs, whose views crop, in whole slices."""
    is_2d = not inferer.window_size and inferer.spatial_dims == 2
    uses_slices = is_2d and any(view.is_cropping for view in policy.views)
    size = torch.minimum(case.grid.lengths, torch.tensor(_SLICE_SIZE if uses_slices else get_patch_size(inferer)))
    target_count = (_SAMPLE_FRACTION * (case.grid.lengths / size).prod()).round().clamp(2, _MAX_WINDOW_COUNT)
    (count,) = convert_to_sizes(
        torch.minimum(target_count, -(-MAX_REGION_VALUES / class_count / size.prod()).floor())[None]
    )
    points = torch.from_numpy(generate_quasi_random_points(_MAX_WINDOW_COUNT)).index_select(0, torch.arange(count))
    view_costs = compute_view_costs(policy, inferer)
    is_used = case.grid.lengths.prod() > compute_max_unsampled_voxels(policy, inferer, class_count)
    halo = None if uses_slices else tuple(min(length, _PATCH_HALO) for length in inferer.halo)
    return WeightingWindows(is_used, (points * (case.grid.lengths - size + 1)).long(), size.long(), halo, view_costs)


def get_patch_size(inferer: Inferer) -> Size:
    return inferer.window_size or (_BLOCK_SIZE if inferer.spatial_dims == 3 else _PATCH_SIZE)


def compute_view_costs(policy: PolicySchema, inferer: Inferer) -> Tensor:
    """Return the number of input pixels per pixel of a large case, for each view."""
    grid, one = Grid.create((1, 1024, 1024)), torch.ones(1)
    costs = [
        one
        if inferer.window_size or view.is_cropping
        else compute_determinant(view.compute_affine(grid)[0]).abs().float()
        for view in policy.views
    ]
    return torch.cat(costs)


def compute_max_unsampled_voxels(policy: PolicySchema, inferer: Inferer, class_count: int) -> Tensor:
    """Return the largest case on all of which every view is predicted before the views are weighted."""
    if inferer.requires_whole_case:
        return torch.tensor(torch.inf)
    max_voxel_count = torch.tensor(MAX_REGION_VALUES // (len(policy.views) * class_count))
    if inferer.window_size or all(view.is_cropping or not view.spatial_transforms for view in policy.views):
        return max_voxel_count
    is_within_budget = compute_view_costs(policy, inferer).sum() <= MAX_VIEW_COST
    return torch.where(is_within_budget, max_voxel_count, 12 * PIXELS_PER_EVALUATION)
