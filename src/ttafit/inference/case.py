"""An image in the model's axis order. It is normalized region by region, so that it needs no float copy."""

from __future__ import annotations

import re
import threading
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.grid import BoundingBox, Grid, Size, generate_quasi_random_points
from ttafit.core.image import Array, Image
from ttafit.core.messages import format_count
from ttafit.core.prompts import Prompt, read_prompts
from ttafit.inference.grid_mapping import GridMapping, compute_target_shape
from ttafit.inference.nnunet_preprocessing import preprocess_for_nnunet
from ttafit.inference.nodata import fill_nodata, move_points_to_valid_pixels
from ttafit.inference.preprocessing import NormalizationParameters, compute_normalization, standardize_nonzero
from ttafit.models.model import Model
from ttafit.transforms import View
from ttafit.transforms.base import IntensityFunction, IntensitySample
from ttafit.transforms.illumination import CELL_SIZE, compute_cell_means, compute_illumination, upsample_cells
from ttafit.transforms.resampling import resize_slices

SAMPLE_SIZE = 4096
_SUBSAMPLE_COUNT, _CACHED_VIEW_COUNT = 4, 8
_CHUNK_VOXELS, _MAX_RESIDENT_BYTES = 2**20, 2**28
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_illumination_lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class Case:
    """Create one with `prepare_case`.

    Attributes:
        image: The image in the model's axis order, before any resizing.
        voxels: Its (slices, C, H, W) values before normalization, resized if the card says so.
        grid: The grid of `voxels`.
        normalization: On the model's device.
        channel_count: The number of channels that the model takes.
        left_right_axis: The axis along which the card's `mirror_pairs` lie.
        original_shape: The shape to resize predictions to, if `voxels` are resized.
        augmentation: Changes the normalized intensities, to simulate other cases during a fit.
        mapping: How `voxels` lie in `image`, if they are cropped or resampled to the card's `spacing` or `scale`.
        prompts: For a promptable model, in the coordinates of `voxels`.
    """

    image: Image
    voxels: Array | Tensor
    grid: Grid
    normalization: NormalizationParameters
    channel_count: int
    left_right_axis: int = 2
    original_shape: Size | None = None
    augmentation: Callable[[Tensor], Tensor] | None = None
    mapping: GridMapping | None = None
    prompts: tuple[Prompt, ...] | None = None

    @classmethod
    def from_tensor(cls, voxels: Tensor, spacing: Tensor | None = None) -> Case:
        """Wrap (slices, C, H, W) `voxels` that are normalized already."""
        shape = (voxels.shape[0], *voxels.shape[2:])
        grid = Grid.create(shape) if spacing is None else Grid(shape, spacing.double())
        normalization = NormalizationParameters.create_identity(voxels.device)
        return cls(Image(np.empty((0, 0, 0, 0))), voxels, grid, normalization, voxels.shape[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # Without its caches.

    @property
    def shape(self) -> Size:
        return self.grid.shape

    @property
    def device(self) -> torch.device:
        return self.normalization.low.device

    @cached_property
    def box(self) -> BoundingBox:
        return BoundingBox.from_shape(self.shape)

    @property
    def checksum(self) -> str:
        return f"{zlib.crc32(self.sample.values.numpy(force=True).tobytes()):08x}"

    def resize_for_model(self, model: Model) -> Case:
        """Return it at the model's size, if the card has `other_sizes = "resize"`."""
        size = model.output_size
        if not size or model.card.other_sizes != "resize" or (not is_exporting() and self.shape[-len(size) :] == size):
            return self
        return replace(self.resize_voxels((self.shape[0], *size)[-3:]), original_shape=self.shape)

    def resize_voxels(self, shape: Size) -> Case:
        """Return it with `voxels` interpolated linearly to `shape`."""
        values = self._convert_values(self.voxels).cpu()
        values = torch.where(values.isfinite(), values, self.normalization.low.cpu())
        grid = Grid(shape, self.grid.spacing * self.grid.lengths / torch.tensor(shape))
        size = shape[1:] if shape[0] is self.shape[0] else shape  # Under export, equal slice counts are not known.
        return replace(self, voxels=resize_slices(values, size), grid=grid)

    def crop(self, box: BoundingBox) -> Case:
        """Return the part in `box` as a case of its own, with the same normalization."""
        is_resampled = self.original_shape or self.mapping
        image = self.image if is_resampled else replace(self.image, pixels=self.image.pixels[box.channel_slices])
        voxels, grid = self.voxels[box.channel_slices], Grid(box.size, self.grid.spacing)
        return replace(self, image=image, voxels=voxels, grid=grid, original_shape=None, mapping=None)

    def read_region(self, region: BoundingBox) -> Tensor:
        """Return normalized (slices, C, H, W) values, with the card's range as [0, 1]."""
        voxels = self._resident_voxels
        return self._normalize(voxels if region is self.box else voxels[region.channel_slices])

    @cached_property
    def _resident_voxels(self) -> Array | Tensor:
        """On a GPU, the voxels are transferred once for all views, unless they are large or a fit's variant."""
        if self.device.type == "cpu" or self.augmentation or self.voxels.nbytes > _MAX_RESIDENT_BYTES:
            return self.voxels
        voxels = (
            self.voxels
            if isinstance(self.voxels, Tensor)
            else torch.from_numpy(np.require(self.voxels, None, ["C", "W"]))
        )
        return voxels.to(self.device)

    def apply_intensity_transforms(self, region: BoundingBox, view: View) -> Tensor:
        """Return a region after the intensity transforms of `view`, in the units of the model's input."""
        function = self._get_intensity_function(view, region) if view.intensity_transforms else None
        illumination = partial(self._evaluate_illumination, region)
        return self.normalization.transform_values(
            self.read_region(region), lambda clipped: function(clipped, illumination) if function else clipped
        )

    def _get_intensity_function(self, view: View, region: BoundingBox) -> IntensityFunction:
        if any(transform.has_tensor_parameters for transform in view.intensity_transforms):
            # Such a view only compares parameter values, for which a part of the sample is enough.
            return view.build_intensity_function(self._subsamples[hash(region) % _SUBSAMPLE_COUNT])
        return self._build_cached_function(View(view.intensity_transforms))

    @cached_property
    def _build_cached_function(self) -> Callable[[View], IntensityFunction]:
        return lru_cache(_CACHED_VIEW_COUNT)(partial(View.build_intensity_function, sample=self.sample))

    @cached_property
    def sample(self) -> IntensitySample:
        return self._create_sample(generate_quasi_random_points(SAMPLE_SIZE))

    @cached_property
    def _subsamples(self) -> list[IntensitySample]:
        return list(map(self._create_sample, np.split(generate_quasi_random_points(SAMPLE_SIZE), _SUBSAMPLE_COUNT)))

    def _create_sample(self, points: Array) -> IntensitySample:
        indices = (torch.from_numpy(move_points_to_valid_pixels(self.image, points)) * self.grid.lengths).long()
        case = weakref.proxy(self)  # A reference cycle would keep the voxels until the next garbage collection.

        @cache
        def sample_illumination() -> Tensor:
            return gather_points(
                case._get_illumination(), indices // torch.tensor([1, CELL_SIZE, CELL_SIZE])
            ).contiguous()

        values = self._normalize(gather_points(self.voxels, indices)).clamp(0, 1)
        return IntensitySample(values, lambda function: function(sample_illumination()))

    def _convert_values(self, raw: Array | Tensor) -> Tensor:
        """The copy has positive strides, whichever axes the card's `axes` reverse."""
        if isinstance(raw, Tensor):
            return raw.to(self.device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        return torch.from_numpy(raw.astype(np.float32, order="C")).to(self.device)

    def _normalize(self, raw: Array | Tensor) -> Tensor:
        values = self._convert_values(raw).sub_(self.normalization.low).div_(self.normalization.span)
        if self.image.pixels.dtype.kind == "f":
            values.nan_to_num_(0.0, 1.0, 0.0)
        if self.normalization.is_clipped:
            values.clamp_(0, 1)
        if values.shape[1] > self.channel_count:
            values = (values * values.new_tensor(_LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)
        values = values.expand(-1, self.channel_count, -1, -1)
        return self.augmentation(values) if self.augmentation else values

    def _evaluate_illumination(self, region: BoundingBox, function: Callable[[Tensor], Tensor]) -> Tensor:
        levels, offset = self._get_illumination(), (0, 0, 0)
        if region is not self.box:
            scale = np.array([1, CELL_SIZE, CELL_SIZE])
            cells = BoundingBox.from_bounds(region.start // scale, -(region.stop // -scale))
            cells = cells.expand((0, 1, 1), BoundingBox.from_shape(levels[:, 0].shape))
            levels, offset = levels[cells.channel_slices], (region.start - cells.start * scale).tolist()
        return (
            upsample_cells(function(levels)).narrow(2, offset[1], region.size[1]).narrow(3, offset[2], region.size[2])
        )

    def _get_illumination(self) -> Tensor:
        with _illumination_lock:  # Concurrent views would each compute it.
            return self._illumination

    @cached_property
    def _illumination(self) -> Tensor:
        if is_exporting():
            return compute_illumination(compute_cell_means(self.read_region(self.box)))
        _, height, width = self.shape
        depth, band_height = (
            max(1, _CHUNK_VOXELS // (height * width)),
            CELL_SIZE * max(1, _CHUNK_VOXELS // (CELL_SIZE * width)),
        )
        chunks = []
        for chunk in self.box.split((depth, height, width)):
            bands = chunk.split((depth, band_height, width))
            chunks.append(
                compute_illumination(torch.cat([compute_cell_means(self.read_region(band)) for band in bands], 2))
            )
        return torch.cat(chunks)


def gather_points(values: Any, indices: Tensor) -> Any:
    """Return (1, C, 1, S) from a (slices, C, H, W) array or tensor at (S, 3) `indices`."""
    slices, rows, columns = indices.unbind(1) if isinstance(values, Tensor) else indices.numpy().T
    return values[slices, :, rows, columns].T[None, :, None]


def find_left_right_axis(axes: str | None) -> int:
    """Return the axis that runs between the patient's left and right, or without `axes` that of the columns."""
    return (axes or "SPL").replace("R", "L").index("L")


def prepare_case(image: Image, model: Model) -> Case:
    """Return `image` as `model` takes it.

    Raises:
        InputError: Its channels, dimensions or value range do not match the model.
    """
    count, name = image.pixels.shape[1], image.source_name
    if count != (expected_count := model.channels or count) and {count, expected_count} != {1, 3}:
        raise InputError(
            f"{name}: it has {format_count(count, 'channel')}, and {model.name} takes {expected_count}. Pass images "
            "of the kind that the model was trained on, with one file per channel named CASE_0000, CASE_0001 and so on."
        )
    if count < expected_count and image.is_volume and (model.spatial_dims == 3 or re.search(r"_000\d\.", image.name)):
        raise InputError(f"{name}: {model.name} takes {expected_count} scans per case. Add those that are missing.")
    if model.spatial_dims == 3 and not image.is_volume:
        raise InputError(f"{name}: it is a 2D image, and {model.name} is a 3D model. Pass volumes.")
    card, original, mapping = model.card, image, None
    image = image.reorient(get_model_axes(image, card))
    voxels, spacing = image.pixels, image.spacing
    if card.nnunet:
        voxels, mapping = preprocess_for_nnunet(image, card, card.nnunet)
        original = replace(
            image, pixels=voxels, nodata=None, independent_channels=image.independent_channels or image.is_volume
        )
        spacing = spacing and tuple((np.divide(mapping.source.size, mapping.shape) * spacing).tolist())
    elif card.normalize == "zscore_nonzero":
        voxels = standardize_nonzero(image)
        original = replace(image, pixels=voxels, nodata=None)
    normalization = compute_normalization(original, card, model.device)
    if original.nodata is not None:
        voxels = fill_nodata(image, normalization.low.numpy(force=True))
    grid = Grid.create((len(voxels), *voxels.shape[2:]), spacing)
    case = Case(image, voxels, grid, normalization, expected_count, find_left_right_axis(image.axes), mapping=mapping)
    if card.prompts:
        return replace(case, prompts=read_prompts((model.directory or Path()) / card.prompts, image, model.classes))
    if mapping:
        return case
    if model.output_size and card.other_sizes == "resize":
        return case.resize_for_model(model)
    if (shape := compute_target_shape(image, image.shape, card)) == image.shape:
        return case
    return replace(case.resize_voxels(shape), mapping=GridMapping(case.box, shape))


def get_model_axes(image: Image, card: ModelCard) -> str | None:
    """Return the orientation in which the model takes `image`, or None for that of the file."""
    if card.axes or not card.nnunet or card.nnunet.transpose == (0, 1, 2):
        return card.axes
    if not image.axes:
        raise InputError(f"{image.source_name}: the model's plans reorder the axes, and it has no affine. Pass NIfTI.")
    return "".join(image.axes[axis] for axis in card.nnunet.transpose)


def align_label(label: Array, image: Image, case: Case) -> Array:
    """Return a (slices, H, W) `label` of `image` on the grid of `case`, with positive strides as PyTorch requires."""
    label = image.replace_pixels_with_mask(label).reorient(case.image.axes).pixels[:, 0]
    label = label[case.mapping.source.slices] if case.mapping else label
    if label.shape == case.shape:
        return label.copy()
    pairs = zip(label.shape, case.shape, strict=True)
    return label[np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for old, new in pairs))]


def restore_original_grid(values: Array, case: Case, image: Image) -> Image:
    """Return (slices, [K,] H, W) `values` in the axis order of `case` as a mask with the grid and header of `image`."""
    reoriented = image.reorient(case.image.axes).replace_pixels_with_mask(values).reorient(image.axes)
    return image.replace_pixels_with_mask(reoriented.pixels if values.ndim == 4 else reoriented.pixels[:, 0])
