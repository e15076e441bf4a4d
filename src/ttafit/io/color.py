"""Conversion of decoded samples, of shape (..., rows, columns, samples), to what a viewer displays."""

import numpy as np

from ttafit.core.image import Array

_BAND_VALUE_COUNT = 2**22


def get_full_scale(samples: Array) -> float:
    """Return the sample value of white, and of an opaque alpha."""
    return np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else 1


def composite_alpha(samples: Array, *, as_mask: bool, is_premultiplied: bool = False) -> Array:
    """Remove the last sample, which is alpha. Transparent is white in an image, and unlabelled in a mask."""
    white = get_full_scale(samples)
    if samples[..., -1].min() == white:
        return samples[..., :-1]
    # Black strokes in a mask would vanish on black, so they are composited on white, as ink on paper.
    background = 0 if as_mask and samples[samples[..., -1] > 0, :-1].any() else white
    result = np.empty_like(samples[..., :-1])
    row_count = max(1, _BAND_VALUE_COUNT // samples[..., 0, :, :].size)
    for start in range(0, samples.shape[-3], row_count):
        band = samples[..., start : start + row_count, :, :].astype(np.float32)
        opacity = band[..., -1:] / white
        blended = band[..., :-1] * (1 if is_premultiplied else opacity) + background * (1 - opacity)
        result[..., start : start + row_count, :, :] = (
            blended if samples.dtype.kind == "f" else np.rint(blended).clip(0, white)
        )
    return result


def decode_palette(indices: Array, palette: Array, *, as_mask: bool) -> Array:
    """Return the samples of `indices` (..., rows, columns) under the 8-bit RGB `palette` (entries, 3).

    In a mask, the indices of a coloured palette are the classes, unless black has an index other than 0. That shows
    that an encoder derived the palette from RGB pixels, so that its order is arbitrary.
    """
    is_used = np.zeros(len(palette), bool)
    is_used[indices] = True
    colors = palette[is_used]
    if (colors == colors[:, :1]).all():
        return palette[:, :1][indices]
    if as_mask and palette[1:][is_used[1:]].any(1).all():
        return indices[..., None]
    return palette[indices]


def apply_orientation(samples: Array, orientation: int) -> Array:
    """Return a view of `samples` as displayed under the EXIF or TIFF Orientation value `orientation`."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(-3, -2)
    row_step, column_step = -1 if orientation in (3, 4, 7, 8) else 1, -1 if orientation in (2, 3, 6, 7) else 1
    return samples[..., ::row_step, ::column_step, :]


def orient_resolution(resolution: tuple[float, float], orientation: int) -> tuple[float, float]:
    """Return the (x, y) `resolution` of the image that `apply_orientation` returns."""
    return resolution[::-1] if orientation in (5, 6, 7, 8) else resolution
