"""Normalization of a file's values to [0, 1], where transforms work, and from there to the model's input range."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image
from ttafit.inference.nodata import find_nodata

_MAX_PERCENTILE_VALUES = 2**24  # The percentiles of a larger case come from a regular subsample.


@dataclass(frozen=True)
class NormalizationParameters:
    """Tensors of shape (channels or 1, 1, 1). Transforms work on (x - `low`) / `span`, clipped to [0, 1].

    Unless it `is_clipped`, the model's input is `gain` * (transformed value + clipped part) + `offset`.
    """

    low: Tensor
    span: Tensor
    gain: Tensor
    offset: Tensor
    is_clipped: bool = True

    @classmethod
    def create_identity(cls, device: str | torch.device = "cpu") -> "NormalizationParameters":
        zero, one = torch.zeros(1, 1, 1, device=device), torch.ones(1, 1, 1, device=device)
        return cls(zero, one, one, zero)

    def transform_values(self, values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the model's input for normalized `values`, after `function` of their part in [0, 1]."""
        if self.is_clipped:
            return function(values)
        clipped = values.clamp(0, 1)
        return (function(clipped) + (values - clipped)) * self.gain + self.offset


class _ChannelRange(NamedTuple):
    low: float
    high: float
    gain: float = 1.0
    offset: float = 0.0
    is_clipped: bool = True


def compute_normalization(image: Image, card: ModelCard, device: str) -> NormalizationParameters:
    """Return the parameters for `card.normalize`: for each channel if each is a scan of its own, else for all.

    Raises:
        InputError: With `normalize = "dtype"`, the values do not match the range of their type.
    """
    channels = np.split(image.pixels, image.pixels.shape[1] if image.independent_channels else 1, 1)
    ranges = [_compute_range(replace(image, pixels=pixels), card) for pixels in channels]
    table = torch.tensor(
        [(low, high - low, gain, offset) for low, high, gain, offset, _ in ranges], dtype=torch.float32
    )
    low, span, gain, offset = table.T[..., None, None].to(device)
    return NormalizationParameters(low, span, gain, offset, ranges[0].is_clipped)


def _compute_range(image: Image, card: ModelCard) -> _ChannelRange:
    method = card.normalize or select_default_method(image)
    if card.window:
        return _ChannelRange(*card.window)
    if method == "dtype":
        return _get_dtype_range(image, card.bits or image.bits)
    if method == "none" and image.pixels.dtype == np.uint8:
        return _ChannelRange(0, 255, 255, is_clipped=False)
    values = _select_valid_values(image)
    if method == "minmax":
        return _ChannelRange(*_separate_bounds(values.min(), values.max()))
    low, high = np.percentile(values[:: 1 + len(values) // _MAX_PERCENTILE_VALUES], [0.5, 99.5]).tolist()
    low, high = _separate_bounds(low, high if high > low else values.max())
    if method == "percentile":
        return _ChannelRange(low, high)
    if method in ("none", "zscore_nonzero"):  # `standardize_nonzero` has been applied.
        return _ChannelRange(low, high, high - low, low, is_clipped=False)
    mean, deviation = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64)) or 1.0
    return _ChannelRange(low, high, (high - low) / deviation, (low - mean) / deviation, is_clipped=False)


def standardize_nonzero(image: Image) -> Array:
    """Return the z-score of the nonzero voxels of `image` as float32. Zeros stay zero."""
    values = np.nan_to_num(image.pixels.astype(np.float32), False, 0, 0, 0)
    for channel in np.split(values, values.shape[1] if image.independent_channels else 1, 1):
        if (mask := channel != 0).any():
            nonzero_values = channel[mask]
            channel[mask] = (nonzero_values - nonzero_values.mean(dtype=np.float64)) / (nonzero_values.std() or 1)
    return values


def select_default_method(image: Image) -> str:
    """Return the `normalize` that applies if the card has none."""
    dtype = image.pixels.dtype
    if dtype.kind == "f":
        values = _select_valid_values(image)
        return "dtype" if values.min() >= 0 and values.max() <= 1 else "percentile"
    is_scan = image.affine is not None or dtype.kind == "i" or (image.is_volume and dtype.itemsize > 1)
    return "percentile" if is_scan else "dtype"


def _get_dtype_range(image: Image, bits: int | None) -> _ChannelRange:
    dtype = image.pixels.dtype
    if dtype.itemsize == 1 and dtype.kind in "bu":
        return _ChannelRange(0, 1 if dtype.kind == "b" else 255)
    values = _select_valid_values(image)
    minimum, maximum = float(values.min()), float(values.max())
    if bits:
        low, high = 0, 2**bits - 1
    else:
        low, high = (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    tolerance = 0.05 * (high - low)
    # Values that fill a small part of the range, as 12 bits do in 16, would make an almost constant input.
    is_underfilled = not bits and dtype.kind != "f" and 0 < max(maximum, -minimum) < high / 4
    if is_underfilled or minimum < low - tolerance or maximum > high + tolerance:
        raise InputError(
            f"{image.source_name}: its {dtype} values range from {minimum:g} to {maximum:g}, but "
            f'`normalize = "dtype"` expects {low} to {high}. Set the bits in use in the card, such as `bits = 12`, '
            "or choose another `normalize`."
        )
    return _ChannelRange(low, high)


def _select_valid_values(image: Image) -> Array:
    """Return the finite values that are not nodata, or a single 0 if there are none."""
    is_nodata = find_nodata(image, image.pixels)
    values = image.pixels.ravel("K") if is_nodata is None else image.pixels[~is_nodata]
    if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        values = values[is_finite]
    if not values.size:
        return np.zeros(1)
    return values.view(np.uint8) if values.dtype == bool else values


def _separate_bounds(low: float, high: float) -> tuple[float, float]:
    return float(low), float(high) if high > low else float(low) + max(1.0, abs(float(low)))
