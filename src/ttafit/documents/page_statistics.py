"""The polarity and the text size of a page. Arrays are 8-bit luminance (H, W)."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from ttafit.core.image import Array
from ttafit.documents.morphology import open_array

_TILE_SIZE, _MAX_TILE_COUNT, _BACKGROUND_RADIUS = 256, 32, 37
_MIN_EXPLAINED_VARIANCE, _MIN_RELATIVE_CONTRAST, _MIN_OUTLINE_LENGTH = 0.68, 0.2, 40
# The text sizes in pixels at which the network is accurate.
_MAX_STROKE_WIDTH, _TARGET_STROKE_WIDTH, _MIN_GLYPH_HEIGHT = 7.5, 4.5, 19
_MIN_ZOOM, _MAX_ZOOM = 0.25, 2.0
_STROKE_WIDTH_QUANTILE = 0.15


class TextSize(NamedTuple):
    """The width of a page's thinner strokes and the median height of its glyphs, in pixels."""

    stroke_width: float
    glyph_height: float


def split_tiles(array: Array, size: int) -> Array:
    """Return a view (rows, size, columns, size) of the complete tiles of `array`."""
    row_count, column_count = (length // size for length in array.shape)
    return array[: row_count * size, : column_count * size].reshape(row_count, size, column_count, size)


def is_negative(luminance: Array) -> bool:
    """Return whether the page has light strokes on a dark background."""
    step = max(1, round(math.sqrt(luminance.size / 2**18)))
    sample = luminance[::step, ::step].astype(np.float32)
    low, median, high = np.percentile(sample, [0.2, 50, 99.8])
    if median - low > high - median:
        return False
    # A small page on a dark scanner bed is mostly dark too. Strokes skew the high-pass image; its edges do not.
    high_pass = sample - ndimage.uniform_filter(sample, 31)
    return bool((high_pass**3).mean() > 0.15 * (np.abs(high_pass) ** 3).mean())


def _measure_components(tile: Array) -> Array:
    """Return (5, N): the tile's explained variance and contrast, and each glyph's outline length, width and height."""
    tile = ~ndimage.gaussian_filter(tile, 0.7)
    tile -= open_array(tile, _BACKGROUND_RADIUS)  # Removes stains and borders.
    is_ink = tile > threshold_otsu(tile)
    if not is_ink.any():
        return np.empty((5, 0))
    contrast = tile[is_ink].mean() - tile[~is_ink].mean()
    labels, _ = ndimage.label(is_ink)
    areas = np.bincount(labels.ravel())
    neighbor_pairs = (labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])
    edge_labels = np.concatenate([(first + second)[first != second] for first, second in neighbor_pairs])
    # An outline crosses 4 / pi pixel edges per unit length, averaged over its directions.
    lengths = np.bincount(edge_labels, minlength=len(areas)) * math.pi / 4
    heights = np.array([0, *(rows.stop - rows.start for rows, _ in ndimage.find_objects(labels))])
    explained_variance = is_ink.var() * contrast**2 / tile.var()
    measurements = np.broadcast_arrays(explained_variance, contrast, lengths, 2 * areas / lengths.clip(1), heights)
    return np.stack(measurements)[:, lengths >= _MIN_OUTLINE_LENGTH]


def _sample_tiles(luminance: Array) -> list[Array]:
    """Return tiles that are spread over the parts of the page with fine detail."""
    tops, lefts = (
        np.linspace(0, max(0, length - _TILE_SIZE), math.ceil(length / _TILE_SIZE)).astype(int)
        for length in luminance.shape
    )
    tiles = [luminance[top : top + _TILE_SIZE, left : left + _TILE_SIZE] for top in tops for left in lefts]
    # The mean gradient is high for small print, and low for borders and the interior of graphics.
    details = np.array([np.abs(np.diff(tile[::4, ::4].astype(np.int16), axis=1)).sum() for tile in tiles])
    indices = np.flatnonzero(details >= _MIN_RELATIVE_CONTRAST * details.max())
    tile_count = min(len(indices), _MAX_TILE_COUNT, 8 + len(tiles) // 6)
    return [tiles[index] for index in indices[np.linspace(0, len(indices) - 1, tile_count).astype(int)]]


def estimate_text_size(luminance: Array) -> TextSize | None:
    """Return the size of the dark text in a sample of tiles, or None if they contain none."""
    measurements = np.hstack([_measure_components(tile) for tile in _sample_tiles(luminance)])
    explained_variances, contrasts, lengths, widths, heights = measurements
    # Otsu's threshold explains 64% of the variance of Gaussian noise.
    if lengths[explained_variances > _MIN_EXPLAINED_VARIANCE].sum() < 15 * _MIN_OUTLINE_LENGTH:
        return None
    weights = lengths * (contrasts >= _MIN_RELATIVE_CONTRAST * contrasts.max())
    return TextSize(
        float(np.quantile(widths, _STROKE_WIDTH_QUANTILE, weights=weights, method="inverted_cdf")),
        float(np.quantile(heights, 0.5, weights=weights, method="inverted_cdf")),
    )


def select_zoom(luminance: Array) -> float:
    """Return the zoom factor that brings the page's text to a size that suits the network."""
    if not (size := estimate_text_size(luminance)):
        return 1.0
    if size.stroke_width > _MAX_STROKE_WIDTH:
        return max(round(_TARGET_STROKE_WIDTH / size.stroke_width, 2), _MIN_ZOOM)
    is_small = size.glyph_height < _MIN_GLYPH_HEIGHT and size.stroke_width < _TARGET_STROKE_WIDTH
    return _MAX_ZOOM if is_small else 1.0
