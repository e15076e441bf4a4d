"""The values of card keys that input configuration compares, in independent groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from typing import Any

import numpy as np

from ttafit.core.image import Image
from ttafit.inference.preprocessing import select_default_method
from ttafit.models.model import Model

type CardOverrides = dict[str, Any]

_IMAGENET_MEAN, _IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_CT_WINDOWS = ((-160, 240), (-1000, 400), (-1000, 1000))  # Soft tissue, lung, and the whole range.
_MAX_AIR_HOUNSFIELD_UNITS = -500
_OPPOSITE_DIRECTIONS = str.maketrans("RLAPSI", "LRPAIS")
# DICOM and NIfTI order, each also reversed as array libraries index it, and FreeSurfer's order.
_COMMON_AXES = ("SPL", "SAR", "LPS", "RAS", "LIA", "AIL")
_THICK_SLICE_RATIO = 1.5


@dataclass(frozen=True)
class CardKeyGroup:
    """Card keys that are selected together.

    Attributes:
        key_names: The keys. If the user set one, alternatives are reported but never selected.
        default: The keys that apply without evidence.
        list_alternatives: Returns the values to compare with the current one.
        min_improvement: What an alternative must add to the score to replace `default`.
        max_default_fraction: `default` is kept if it reaches this fraction of the alternative's score.
    """

    key_names: tuple[str, ...]
    default: CardOverrides
    list_alternatives: Callable[[CardOverrides], Sequence[CardOverrides]]
    min_improvement: float
    max_default_fraction: float = 1.0


def list_key_groups(model: Model, image: Image) -> list[CardKeyGroup]:
    """Return the key groups that affect the input of `model` for `image`, the most influential first."""
    card, groups = model.card, []
    channel_count = model.channels or image.pixels.shape[1]
    if card.other_sizes == "tile" and model.output_size and image.shape[-model.spatial_dims :] != model.output_size:
        groups.append(
            CardKeyGroup(("other_sizes", "spacing", "scale"), {}, lambda _: [{"other_sizes": "resize"}], 0.03)
        )
    normalizations = _list_normalizations(image, channel_count)
    default = {"normalize": select_default_method(image)}
    groups.append(CardKeyGroup(("normalize", "window", "bits", "mean", "std"), default, lambda _: normalizations, 0.1))
    if image.axes and image.is_volume:
        list_axes = _list_volume_axes if model.spatial_dims == 3 else _list_slice_axes
        default = {} if card.nnunet else {"axes": image.axes}
        if default and model.spatial_dims == 2:
            candidates = _list_slice_axes(image, {})
            slice_directions = "".join(keys["axes"][0] for keys in candidates)
            if image.axes[0] not in slice_directions + slice_directions.translate(_OPPOSITE_DIRECTIONS):
                default = candidates[0]  # The file does not store the acquired slices first.
        groups.append(CardKeyGroup(("axes",), default, lambda keys: list_axes(image, keys), 0.03))
    if channel_count == image.pixels.shape[1] == 3 and not image.independent_channels:
        orders = [{"channel_order": "rgb"}, {"channel_order": "bgr"}]
        groups.append(CardKeyGroup(("channel_order",), {}, lambda _: orders, 0.1))
    if card.other_sizes == "tile":
        groups.append(CardKeyGroup(("scale", "spacing"), {}, partial(_list_scales, model.spatial_dims), 0.15))
    return groups


def _list_normalizations(image: Image, channel_count: int) -> list[CardOverrides]:
    unit_range = {"normalize": select_default_method(image)}
    sample = image.pixels[:, :, ::4, ::4]
    candidates: list[CardOverrides] = [{"normalize": method} for method in ("zscore", "percentile", "minmax", "none")]
    candidates.append(unit_range | {"mean": (0.5,), "std": (0.5,)})
    if image.pixels.dtype == np.uint8:
        candidates.append({"normalize": "dtype"})
    else:
        candidates.append(unit_range | {"std": (round(1 / 255, 9),)})
    if not image.is_volume:
        # ImageNet's statistics; in Caffe's range of 0 to 255; and with the division by 255 applied last.
        mean, std = (
            values if channel_count == 3 else values.mean(keepdims=True) for values in (_IMAGENET_MEAN, _IMAGENET_STD)
        )
        for divisor in (std, np.array([1 / 255]), std * 255):
            candidates.append(
                unit_range | {"mean": tuple(mean.round(4).tolist()), "std": tuple(divisor.round(9).tolist())}
            )
    elif sample.min() < _MAX_AIR_HOUNSFIELD_UNITS:
        candidates += [{"normalize": "window", "window": window} for window in _CT_WINDOWS]
    elif np.mean(sample == 0) > 0.25:
        candidates.append({"normalize": "zscore_nonzero"})
    return candidates


def _flip_axes(axes: str, is_flipped: Sequence[bool]) -> str:
    pairs = zip(axes, is_flipped, strict=True)
    return "".join(code.translate(_OPPOSITE_DIRECTIONS) if flag else code for code, flag in pairs)


def _list_slice_axes(image: Image, keys: CardOverrides) -> list[CardOverrides]:
    """A 2D model takes the acquired slices, or those of any plane if the voxels are about isotropic."""
    image = image.reorient(_COMMON_AXES[0])
    spacing = dict(zip(_COMMON_AXES[0], image.spacing or (1, 1, 1), strict=True))
    orders = [
        order for order in permutations(spacing) if _THICK_SLICE_RATIO * spacing[order[0]] > max(spacing.values())
    ]
    flips = list(product([False], [False, True], [False, True]))
    return [{"axes": _flip_axes("".join(order), flip)} for flip in flips for order in orders]


def _list_volume_axes(image: Image, keys: CardOverrides) -> list[CardOverrides]:
    """There are 48 orientations, so only the common ones and those one flip or swap from the current are listed."""
    axes = keys.get("axes") or image.axes or _COMMON_AXES[0]
    neighbors = [_flip_axes(axes, flip) for flip in np.eye(3, dtype=bool).tolist()]
    neighbors += ["".join(axes[index] for index in order) for order in ((1, 0, 2), (2, 1, 0), (0, 2, 1))]
    return [{"axes": candidate} for candidate in (*_COMMON_AXES, *neighbors)]


def _list_scales(dimensions: int, keys: CardOverrides) -> list[CardOverrides]:
    scale = keys.get("scale", [1.0])[0]
    return [{"scale": (scale * factor,) * dimensions} for factor in (0.5, 2, 0.25) if 1 / 8 <= scale * factor <= 4]
