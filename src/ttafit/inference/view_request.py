"""A request for one view of one region, and the geometry and the model input that follow from it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.grid import BoundingBox, Grid, Size
from ttafit.core.image import Image
from ttafit.core.symbolic import convert_to_sizes
from ttafit.inference.case import Case
from ttafit.inferers import Inferer
from ttafit.models.backends.base import Batch
from ttafit.tasks.base import ViewMapping
from ttafit.transforms import View
from ttafit.transforms.affine import create_scaling, create_translation, get_bounds, invert_affine, transform_bounds
from ttafit.transforms.resampling import compute_valid_mask, resample


@dataclass(frozen=True)
class ViewRequest:
    """A prediction to make.

    Attributes:
        case: The case.
        region: The voxels to predict.
        view: If its parameters hold N values each, the one slice of `region` is predicted in N ways.
        halo: The context around the region, in the view's voxels, or None for the inferer's own.
        is_patch: Whether the region is a sample, which no adjacent region has to match.
        subsampling_offset: If set, only every other row and column is predicted, from this row and column.
        required_mask: If set, only the voxels of the region where this (slices, 1, H, W) mask is 1 must be predicted.
    """

    case: Case
    region: BoundingBox
    view: View
    halo: Size | None = None
    is_patch: bool = False
    subsampling_offset: tuple[int, int] | None = None
    required_mask: Tensor | None = None


@dataclass(frozen=True)
class ViewPlan:
    """`to_source` maps the input's voxel indices to those of the `source` box. `grid` is the view's."""

    request: ViewRequest
    source: BoundingBox
    to_source: Tensor
    grid: Grid
    mapping: ViewMapping
    reflects_borders: bool = True

    @property
    def batch_size(self) -> Size:
        """The (images, rows, columns) of the model's input."""
        depth, *plane = self.mapping.input_size
        return depth * len(self.to_source), *plane


def plan_view(request: ViewRequest, inferer: Inferer) -> ViewPlan:
    """Return the geometry of `request`, which determines its cost before any voxel is read."""
    case, region, view, halo = request.case, request.region, request.view, request.halo or inferer.halo
    matrix, grid = view.compute_affine(case.grid, inferer.spatial_dims)
    region_bounds, context = get_bounds(region), case.box
    if len(matrix) > 1 and not view.is_cropping:
        matrix = _align_matrices(matrix, region_bounds.mean(0))
        if not inferer.window_size:  # The input is sized for the most enlarged copy, which the others need not fill.
            context = region.expand([0, *(2 * length + view.kernel_radius for length in halo[1:])], case.box)
    required = transform_bounds(matrix, region_bounds)
    limit = required if region is case.box else transform_bounds(matrix, get_bounds(case.box))
    if view.is_cropping:
        limit = torch.cat([limit[:, :1], get_bounds(BoundingBox.from_shape(grid.shape))[:, 1:]], 1)
    bounds = inferer.plan_input(required, limit, grid, halo, request.is_patch)
    input_size = convert_to_sizes((bounds[1] - bounds[0])[-inferer.spatial_dims :])
    input_size = (region.size[0], *input_size)[-3:]
    to_case = invert_affine(matrix)
    source = region if region is case.box else _find_source(transform_bounds(to_case, bounds), request, context)
    to_source = create_translation(-get_bounds(source)[0]) @ to_case @ create_translation(bounds[0])
    to_input, region_size = create_translation(-bounds[0]) @ matrix @ create_translation(region_bounds[0]), region.size
    if request.subsampling_offset:
        offset = torch.tensor([0, *request.subsampling_offset]).double()
        to_input = to_input @ create_translation(offset) @ create_scaling(offset.new_tensor([1, 2, 2]))
        region_size = (region.size[0], *((np.subtract(region.size[1:], request.subsampling_offset) + 1) // 2).tolist())
    overhang = torch.maximum(bounds[0] - required[0], required[1] - bounds[1])
    covers_region = not view.spatial_transforms if is_exporting() else bool(overhang.max() <= 0)
    mapping = ViewMapping(
        view, to_input, region_size, input_size, inferer.spatial_dims, covers_region, case.left_right_axis
    )
    return ViewPlan(request, source, to_source, grid, mapping, inferer.reflects_borders)


def apply_view(plan: ViewPlan, with_reference: bool) -> Batch:
    """Return the model's input as (slices, C, H, W); `with_reference`, also an image with its geometry."""
    case, mapping = plan.request.case, plan.mapping
    values = case.apply_intensity_transforms(plan.source, mapping.view)
    if (mask := plan.request.required_mask) is not None:
        mask_channel = torch.zeros_like(values[:, :1])
        mask_channel[plan.request.region.relative_to(plan.source).channel_slices] = mask
        values = torch.cat([values, mask_channel], 1)
    pixels = resample(values, plan.to_source, mapping.input_size, mapping.spatial_dims)
    if not plan.reflects_borders and mapping.view.spatial_transforms:
        edges = torch.cat([values[..., 0, :], values[..., -1, :], values[..., 0], values[..., -1]], -1)
        is_inside = compute_valid_mask(plan.to_source, plan.source.size, mapping.input_size, 2, pixels) > 0
        pixels = torch.where(is_inside, pixels, edges.mean(-1)[..., None, None])
    prompts = case.prompts
    if prompts:
        to_input = invert_affine(create_translation(get_bounds(plan.source)[0]) @ plan.to_source)[0].numpy()
        prompts = tuple(prompt.apply_affine(to_input) for prompt in prompts)
    return Batch(pixels, _create_reference(case, plan.grid) if with_reference else None, prompts, mask is not None)


def _align_matrices(matrices: Tensor, center: Tensor) -> Tensor:
    """Translate each by whole voxels so that all map `center` to one point, which keeps their shared input small."""
    centers = matrices[:, :3, :3] @ center + matrices[:, :3, 3]
    return create_translation((centers.mean(0) - centers).round()) @ matrices


def _find_source(bounds: Tensor, request: ViewRequest, context: BoundingBox) -> BoundingBox:
    """Return the box that holds `bounds`, the voxels that are reflected into them, and the filters' margin."""
    (start, stop), radius = bounds.numpy(), request.view.kernel_radius
    reflected_start = 2 * np.array(request.case.shape) - 1 - stop
    box = BoundingBox.from_bounds(np.minimum(start, reflected_start), np.maximum(stop, 1 - start))
    return box.expand((0, radius, radius), context)


def _create_reference(case: Case, grid: Grid) -> Image:
    image = case.image
    if image.spacing is None:
        return image
    spacing = (float(case.grid.spacing[0]), float(grid.spacing[1]), float(grid.spacing[2]))
    affine = None if image.affine is None else image.affine @ np.diag([*np.divide(spacing, image.spacing), 1])
    return replace(image, spacing=spacing, affine=affine)
