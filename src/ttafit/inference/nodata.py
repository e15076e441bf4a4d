"""Exclusion of pixels that a file marks as missing, such as the margin of a satellite scene."""

import numpy as np

from ttafit.core.image import Array, Image

_CANDIDATE_OVERSAMPLING = 16


def find_nodata(image: Image, pixels: Array) -> Array | None:
    """Return which of the (N, C, ...) `pixels` of `image` are missing, or None if it declares no nodata value.

    An RGB pixel is missing only if all its channels are, as one channel may saturate at the nodata value.
    """
    if image.nodata is None:
        return None
    is_nodata = np.isnan(pixels) if np.isnan(image.nodata) else pixels == image.nodata
    return is_nodata if image.independent_channels else np.broadcast_to(is_nodata.all(1, keepdims=True), pixels.shape)


def fill_nodata(image: Image, fill_values: Array) -> Array:
    """Return the pixels of `image`, with `fill_values` of shape (C or 1, 1, 1) where they are missing."""
    if (is_nodata := find_nodata(image, image.pixels)) is None or not is_nodata.any():
        return image.pixels
    dtype = image.pixels.dtype
    if dtype.kind in "iu":
        fill_values = fill_values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.where(is_nodata, fill_values.astype(dtype), image.pixels)


def move_points_to_valid_pixels(image: Image, points: Array) -> Array:
    """Return as many (S, 3) `points`, in fractions of the image's shape, with none on a missing pixel."""
    if image.nodata is None:
        return points
    random_points = np.random.default_rng(0).random((_CANDIDATE_OVERSAMPLING * len(points), 3))
    candidates = np.concatenate([points, random_points])
    slices, rows, columns = (candidates * image.shape).astype(np.int64).T
    is_valid = ~np.asarray(find_nodata(image, image.pixels[slices, :, rows, columns])).any(1)
    return np.resize(candidates[is_valid], points.shape) if is_valid.any() else points


def clear_nodata(image: Image, labels: Array) -> Array:
    """Return the (slices, rows, columns) class indices `labels`, with background where all channels are missing."""
    is_nodata = find_nodata(image, image.pixels)
    return labels if is_nodata is None else labels * ~is_nodata.all(1)
