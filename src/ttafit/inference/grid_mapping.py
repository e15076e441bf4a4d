"""The mapping between an image's grid and the resampled grid that the card's `spacing` or `scale` requires."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.grid import BoundingBox, Size
from ttafit.core.image import Image
from ttafit.models.logits import activate_logits, recover_logits
from ttafit.tasks.base import Aggregator
from ttafit.transforms.resampling import select_indices

_MAX_VOXEL_COUNT = 2**31


@dataclass(frozen=True)
class GridMapping:
    """The box `source` of an image is resampled to `shape`.

    Attributes:
        source: The part of the image that the model receives. The rest is background.
        shape: The shape of the resampled voxels.
        nearest_axis: An axis along which predictions are restored by nearest-neighbour interpolation.
        has_regions: None to interpolate probabilities. Otherwise logits are: those of regions if it is True.
    """

    source: BoundingBox
    shape: Size
    nearest_axis: int | None = None
    has_regions: bool | None = None

    @property
    def halo(self) -> Size:
        """The context that interpolation needs around a region."""
        return tuple(int(new != old) for new, old in zip(self.shape, self.source.size, strict=True))

    @property
    def source_voxel_ratio(self) -> int:
        """The number of the image's voxels per resampled voxel, and at least 1."""
        return max(1, round(self.source.voxel_count / math.prod(self.shape)))

    def restore_region(self, aggregator: Aggregator, region: BoundingBox, padded: BoundingBox) -> BoundingBox:
        """Resample `aggregator`, which covers `padded`, to the image's voxels in `region`, and return their box."""
        ratios = np.divide(self.shape, self.source.size)
        start, stop = (np.ceil(np.divide(bound, ratios) - 0.5).astype(int) for bound in (region.start, region.stop))

        def interpolate(values: Tensor) -> Tensor:
            for axis, dim in enumerate((0, 2, 3)):
                coordinates = (np.arange(start[axis], stop[axis]) + 0.5) * ratios[axis] - 0.5 - padded.start[axis]
                values = _interpolate_axis(values, dim, coordinates, axis == self.nearest_axis)
            return values

        restored = None

        def interpolate_logits(probabilities: Tensor, _: float | Tensor) -> Tensor:
            nonlocal restored
            has_regions = bool(self.has_regions)
            restored = activate_logits(interpolate(recover_logits(probabilities, has_regions)), has_regions)
            return restored

        if self.has_regions is not None and any(self.halo):
            aggregator.adjust_probabilities(interpolate_logits)
        aggregator.map_tensors(lambda values: values if values is restored else interpolate(values))
        return BoundingBox.from_bounds(start + self.source.start, stop + self.source.start)


def _interpolate_axis(values: Tensor, dim: int, coordinates: np.ndarray, is_nearest: bool) -> Tensor:
    positions = torch.from_numpy(np.floor(coordinates + 0.5) if is_nearest else coordinates)
    positions = positions.clamp(0, values.shape[dim] - 1)
    lower = select_indices(values, dim, positions.floor().long())
    if not (fractions := positions.frac()).any():
        return lower
    upper = select_indices(values, dim, positions.ceil().long())
    return lower.lerp_(upper, fractions.to(values).reshape(-1, *[1] * (3 - dim)))


def compute_target_shape(image: Image, size: Size, card: ModelCard) -> Size:
    """Return the shape of a box of `size` in `image` at the card's `spacing` and `scale`.

    An image without a spacing is assumed to have the card's.

    Raises:
        InputError: The result has more than 2^31 voxels, which indicates a wrong spacing.
    """
    factors = np.array((1.0, *(card.scale or (1, 1)))[-3:])
    if card.spacing and image.spacing:
        factors[-len(card.spacing) :] *= np.divide(image.spacing[-len(card.spacing) :], card.spacing)
    factors[0] = factors[0] if image.is_volume else 1
    shape = tuple(max(1, round(length)) for length in (factors * size).tolist())
    if math.prod(shape) > _MAX_VOXEL_COUNT:
        raise InputError(
            f"{image.source_name}: resampling its spacing {image.spacing} to the card's {card.spacing} gives {shape} "
            "voxels. Check that both are in millimetres."
        )
    return shape
