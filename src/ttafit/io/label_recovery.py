"""Recovery of the classes of a label that was saved in colour, with anti-aliasing or with lossy compression.

A class fills a region, whereas blended values and compression artefacts lie along its boundary.
"""

from collections.abc import Sequence

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image

_WHITE = 255
_NOISE_MARGIN = 32  # JPEG at quality 50 and above changes the interior of a region by less than this.
_COMPRESSION_NOISE_VALUES = frozenset({1, 2, 253, 254})  # They remain when a JPEG is saved again as PNG.
_MIN_LOSSY_REGION_PIXEL_COUNT = 16
_MIN_EDGE_FRACTION = 0.75
_WINDOW_SIZE, _RINGING_WINDOW_SIZE = 5, 15  # JPEG's ringing fills the block of 8 × 8 pixels that holds the edge.


def _compute_local_range(planes: Array, window_size: int) -> Array:
    """Return the largest difference within a window around each pixel, in any of the 8-bit `planes`."""
    from scipy import ndimage

    return ndimage.morphological_gradient(planes, (1, window_size, window_size)).max(0)


def _pack_colors(planes: Array) -> Array:
    """Return one integer per pixel of the 8-bit (channels, ...) `planes`."""
    codes = planes[0].astype(np.uint32)
    for plane in planes[1:]:
        codes = codes << 8 | plane
    return codes


def _unpack_colors(codes: Array, channel_count: int) -> Array:
    return (codes[:, None] >> 8 * np.arange(channel_count)[::-1] & _WHITE).astype(np.float32)


def find_region_colors(planes: Array, is_lossy: bool) -> Array:
    """Return the (colours, channels) that fill a region of the 8-bit (channels, rows, columns) `planes`."""
    is_interior = _compute_local_range(planes, _WINDOW_SIZE if is_lossy else 3) <= _NOISE_MARGIN * is_lossy
    codes, counts = np.unique(_pack_colors(planes[:, is_interior]), return_counts=True)
    colors, modes = _unpack_colors(codes, len(planes)), []
    if not is_lossy:
        return colors
    while counts.any():
        mode = colors[counts.argmax()]
        is_near = np.abs(colors - mode).max(1) <= _NOISE_MARGIN
        if counts[is_near].sum() >= _MIN_LOSSY_REGION_PIXEL_COUNT:
            modes.append(mode)
        counts[is_near] = 0
    return np.reshape(modes, (-1, len(planes)))


def is_degraded_binary(plane: Array, values: Sequence[int]) -> bool:
    """Return whether the 8-bit `plane`, with the unique `values`, is a 0/255 label with blended or noisy edges."""
    bright_values = [value for value in values if _WHITE // 2 < value < _WHITE]
    if len(values) < 4 or values[0] > 0 or values[-1] < _WHITE or not bright_values:
        return False
    margin = _NOISE_MARGIN if _COMPRESSION_NOISE_VALUES.issubset(values) else 0
    region_values = find_region_colors(plane[None], is_lossy=False)
    if ((region_values > margin) & (region_values < _WHITE - margin)).any():
        return False
    is_blended = (plane > 2 * margin) & (plane < _WHITE - 2 * margin)
    is_edge = _compute_local_range(binarize_plane(plane)[None], _RINGING_WINDOW_SIZE if margin else _WINDOW_SIZE) > 0
    return bool(np.count_nonzero(is_edge & is_blended) >= _MIN_EDGE_FRACTION * np.count_nonzero(is_blended))


def binarize_plane(plane: Array) -> Array:
    return (plane > _WHITE // 2) * np.uint8(_WHITE)


def remove_compression_noise(plane: Array, classes: Sequence[int], source_name: str) -> Array:
    """Return the 8-bit `plane` with the gray levels that it had before lossy compression.

    A level within the noise of one of `classes`, of black or of white gets that value.
    """
    if 0 < (max_value := int(plane.max())) < _NOISE_MARGIN:
        raise InputError(
            f"{source_name}: its values are at most {max_value}, and JPEG compression does not preserve such small "
            "class values. Save the label as PNG from its source."
        )
    levels = find_region_colors(plane[None], is_lossy=True)[:, 0].astype(int).tolist()
    for extreme in (int(plane.min()), max_value):  # Thin structures fill no region.
        if not levels or not min(levels) - 2 * _NOISE_MARGIN <= extreme <= max(levels) + 2 * _NOISE_MARGIN:
            levels.append(extreme)
    known_values = np.array([0, _WHITE, *(value for value in classes if _NOISE_MARGIN <= value < _WHITE)])
    nearest_values = known_values[np.abs(np.subtract.outer(levels, known_values)).argmin(1)]
    values = np.where(np.abs(nearest_values - levels) < _NOISE_MARGIN, nearest_values, levels)
    lookup_table = values[np.abs(np.subtract.outer(np.arange(_WHITE + 1), values)).argmin(1)]
    return lookup_table.astype(np.uint8)[plane]


def find_colored_foreground(label: Image) -> Array:
    """Return the (slices, rows, columns) foreground of an RGB label of two colours, which may blend at the edges.

    The background is black if that is one of them, and otherwise the most frequent colour on the image's border.
    Raises `InputError` if there are more colours.
    """
    planes = label.pixels.swapaxes(0, 1).reshape(3, -1, label.shape[2])
    planes = planes if planes.dtype == np.uint8 else (planes * (_WHITE / planes.max())).astype(np.uint8)
    codes = _pack_colors(planes)
    unique_codes = np.unique(codes)
    palette = _unpack_colors(unique_codes, 3)
    # Anti-aliasing makes more than one blend, so each of up to three colours is a class.
    region_colors = palette if len(palette) <= 3 else find_region_colors(planes, label.is_lossy)
    tolerance = _NOISE_MARGIN * label.is_lossy
    border_codes, counts = np.unique(np.append(codes[[0, -1]], codes[:, [0, -1]]), return_counts=True)
    has_black = (region_colors <= tolerance).all(1).any()
    background = np.zeros(3) if has_black else _unpack_colors(border_codes, 3)[counts.argmax()]
    foreground_colors = region_colors[np.abs(region_colors - background).max(1) > tolerance]
    candidates = foreground_colors if len(foreground_colors) else palette
    foreground = candidates[np.linalg.norm(candidates - background, axis=1).argmax()]
    direction = foreground - background
    coverage = (palette - background) @ direction / max(direction @ direction, 1)
    residuals = np.linalg.norm(palette - background - coverage[:, None] * direction, axis=1)
    other_colors = [
        *foreground_colors[np.abs(foreground_colors - foreground).max(1) > tolerance],
        *(() if label.is_lossy else palette[residuals > _NOISE_MARGIN]),
    ]
    if other_colors:
        first_name, second_name = (bytes(color.astype(np.uint8)).hex() for color in (foreground, other_colors[0]))
        raise InputError(
            f"{label.source_name}: this label has several foreground colours, such as #{first_name} and "
            f"#{second_name}, and nothing defines the class of each. Save it as a grayscale or palette image with "
            "one value per class."
        )
    return (coverage > 0.5)[np.searchsorted(unique_codes, codes)].reshape(label.shape)
