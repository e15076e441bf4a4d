"""Random batches of slices or patches, and their augmentation by one view per image."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ttafit.core.grid import BoundingBox, Grid, Size
from ttafit.core.image import Array
from ttafit.fitting.published.operations import create_view
from ttafit.inference.case import Case
from ttafit.io.labels import IGNORE_INDEX
from ttafit.models.model import Model
from ttafit.tasks import SegmentationTask
from ttafit.transforms import Rotate90, View
from ttafit.transforms.affine import COLUMN, ROW, create_translation, invert_affine
from ttafit.transforms.resampling import reflect_indices

_MAX_SLICE_LENGTH, _PATCH_LENGTH, _MAX_PATCH_DEPTH = 256, 128, 32


@dataclass(frozen=True)
class BatchSampler:
    """`labels` hold class indices for each of `cases`, or are empty for the methods that use none."""

    model: Model
    cases: Sequence[Case]
    labels: Sequence[Array] = ()

    @cached_property
    def input_size(self) -> Size:
        """The model's spatial input size. It is square if possible, so that a 90° rotation crops nothing."""
        depth, *plane = self.cases[0].shape
        length = max(plane) if max(plane) <= _MAX_SLICE_LENGTH else _PATCH_LENGTH
        size = (min(depth, _MAX_PATCH_DEPTH), length, length)[-self.model.spatial_dims :]
        return self.model.output_size or tuple(length + -length % self.model.card.multiple_of for length in size)

    @property
    def patch_size(self) -> Size:
        return (1, *self.input_size)[-3:]

    @cached_property
    def _slice_indices(self) -> list[tuple[int, int]]:
        """The (case, slice) pairs to sample: the labelled ones, or those that pass the reference code's filter."""
        pairs = [(index, depth) for index, case in enumerate(self.cases) for depth in range(case.shape[0])]
        if self.labels:
            return [(index, depth) for index, depth in pairs if (self.labels[index][depth] != IGNORE_INDEX).any()]
        return [(index, depth) for index, depth in pairs if _has_content(self.cases[index].voxels[depth])] or pairs

    def sample_batch(
        self, names: Collection[str], parameters: Tensor, noise: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the model's input and the one-hot labels in its frame, each (sub-policies * batch, channels, *size).

        All sub-policies receive the same regions. Without labels, the second tensor has no channels.

        Args:
            names: The operations that at least one sub-policy has.
            parameters: (sub-policies, operations, 2).
            noise: (sub-policies, batch, operations, 2), with 0 for the operations that a sub-policy lacks.
            rng: Selects the regions.
        """
        regions_by_case: dict[int, dict[int, BoundingBox]] = defaultdict(dict)
        for batch_index in range(noise.shape[1]):
            case_index, region = self._sample_region(rng)
            regions_by_case[case_index][batch_index] = region
        chunks = []
        for case_index, regions in regions_by_case.items():
            case_parameters, case_noise = torch.broadcast_tensors(parameters[:, None], noise[:, list(regions)])
            view = create_view(
                names, *(values.flatten(0, 1).movedim(0, -1) for values in (case_parameters, case_noise))
            )
            chunks.append(self._augment_regions(case_index, list(regions.values()), view, len(parameters)))
        batch = torch.cat(chunks, 1).reshape(noise.shape[0] * noise.shape[1], -1, *self.input_size)
        channel_count = self.cases[0].channel_count
        return batch[:, :channel_count], batch[:, channel_count:]

    def _sample_region(self, rng: np.random.Generator) -> tuple[int, BoundingBox]:
        case_index, depth = self._slice_indices[rng.integers(len(self._slice_indices))]
        shape = np.array(self.cases[case_index].shape)
        size = np.minimum(shape, self.patch_size)
        start = [np.clip(depth - size[0] // 2, 0, shape[0] - size[0]), *rng.integers(shape[1:] - size[1:] + 1)]
        return case_index, BoundingBox.create(start, size)

    def _augment_regions(self, case_index: int, regions: list[BoundingBox], view: View, copy_count: int) -> Tensor:
        """Return (copy_count, regions, channels * slices, H, W). `view` has one value for each copy of each region."""
        case, (depth, *plane) = self.cases[case_index], self.patch_size
        slice_indices = reflect_indices(np.arange(depth), regions[0].size[0])
        voxels = np.concatenate([case.voxels[region.channel_slices][slice_indices] for region in regions])
        stack = replace(case, voxels=voxels, grid=Grid.create(voxels[:, 0].shape))
        values = stack.read_region(stack.box).unflatten(0, (-1, depth)).repeat(copy_count, 1, 1, 1, 1)
        function = view.build_intensity_function(case.sample)
        # The operations treat all channels alike, so the slices of a volume count as channels.
        values = case.normalization.transform_values(
            values, lambda clipped: function(clipped.flatten(1, 2), case.sample.illumination).reshape(clipped.shape)
        ).transpose(1, 2)
        matrices, to_source = _compute_matrices(view, regions[0].size, plane)
        if self.labels:
            labels = np.stack([self.labels[case_index][region.slices][slice_indices] for region in regions])
            classes = torch.arange(len(self.model.classes), device=case.device)[:, None, None]
            one_hot = (torch.from_numpy(labels).to(case.device).flatten(1, 2)[:, None] == classes).float()
            task = SegmentationTask(self.model.card, self.model.name)
            one_hot = task.swap_mirrored_classes(one_hot.repeat(copy_count, 1, 1, 1), matrices, case.left_right_axis)
            values = torch.cat([values, one_hot.unflatten(2, (depth, -1))], 1)
        return resample_separable(values.flatten(1, 2), to_source, plane).unflatten(0, (copy_count, -1))


def _compute_matrices(view: View, region_size: Size, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the view's (N or 1, 4, 4) matrices, and those from the centred `output_size` to the region."""
    transforms = [transform for transform in view.spatial_transforms if not isinstance(transform, Rotate90)]
    variants = []
    for turns in (0, 1):  # A rotation changes the grid, so `Rotate90` takes one value for all images.
        matrix, grid = View((*transforms, Rotate90(turns))).compute_affine(Grid.create(region_size))
        offset = torch.tensor([0, *np.subtract(grid.shape[1:], output_size) // 2]).double()
        variants.append(torch.stack([matrix, invert_affine(matrix) @ create_translation(offset)]))
    all_turns = next((transform.turns for transform in view.transforms if isinstance(transform, Rotate90)), 0)
    matrices, to_source = torch.where(torch.as_tensor(all_turns).reshape(-1, 1, 1) == 0, *variants)
    return matrices, to_source


def resample_separable(images: Tensor, to_source: Tensor, size: Sequence[int]) -> Tensor:
    """As `resample`, for (N or 1, 4, 4) matrices that only scale, shift, flip or transpose (N, C, H, W) `images`.

    It uses matrix products, because the gradient of `grid_sample` is nondeterministic on CUDA.
    """
    is_transposed = to_source[:, ROW, COLUMN].abs() > to_source[:, ROW, ROW].abs()
    selector = is_transposed.reshape(-1, 1, 1, 1).to(images.device)
    to_source = to_source.to(images)

    def compute_weights(source_axis: int, output_axis: int) -> Tensor:
        outputs = torch.arange(size[output_axis - 1], device=images.device)
        length = images.shape[source_axis + 1]
        positions = to_source[:, source_axis, output_axis, None] * outputs + to_source[:, source_axis, 3, None]
        distances = reflect_indices(positions, length)[:, None, :, None] - torch.arange(length, device=images.device)
        return (1 - distances.abs()).relu()

    direct = compute_weights(ROW, ROW) @ images @ compute_weights(COLUMN, COLUMN).mT
    if not is_transposed.any():
        return direct
    transposed = compute_weights(COLUMN, ROW) @ images.mT @ compute_weights(ROW, COLUMN).mT
    return torch.where(selector, transposed, direct)


def _has_content(pixels: Array | Tensor) -> bool:
    """Whether the mean exceeds 0.2 after the range from the 10% to the 90% quantile is scaled to [0, 1]."""
    step = 1 + max(pixels.shape) // 512
    values = np.nan_to_num(np.asarray(pixels[:, ::step, ::step], np.float32))
    low, high = np.quantile(values, (0.1, 0.9))
    return bool(high > low and (values.clip(low, high).mean() - low) / (high - low) > 0.2)
