"""Detection of the dark areas of a page that are wider than strokes, and their distinction from borders and stains.

The network sees too little context to tell a solid graphic from a scan border, so these are classified by their shape,
their edges and their position on the whole page. Arrays are 8-bit luminance (H, W) of a page with light paper.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.measure import regionprops

from ttafit.core.image import Array
from ttafit.documents.morphology import dilate_array, erode_array, open_array
from ttafit.documents.page_statistics import split_tiles

type Box = tuple[slice, slice]
_CELL_SIZE, _MARGIN = 8, 8
_MIN_PHOTOGRAPH_CORE, _MIN_SOLID_CORE = 24, 3
_MIN_AREA, _MIN_HALF_WIDTH, _MIN_RULE_LENGTH = 600, 7, 101
# Luminance relative to the paper's.
_DARK_LEVEL, _PHOTOGRAPH_LEVELS = 0.6, (0.93, 0.8)
_MIN_PHOTOGRAPH_RANGE, _MAX_SOLID_RANGE = 0.18, 0.15
# Squared perimeter over area: 13 to 22 for the counter of a letter, and more for the letters themselves.
_MIN_GLYPH_ELONGATION = 25


@dataclass(frozen=True)
class LayoutRegion:
    """The pixels `mask` within `box`. Those with a luminance of at most `threshold` are dark."""

    category: Literal["solid", "photograph", "reverse_video"]
    box: Box
    mask: Array
    threshold: float


def find_layout_regions(luminance: Array) -> list[LayoutRegion]:
    """Return the photographs, the reverse-video blocks and the solid areas, such as logos and headlines, of a page."""
    sample = luminance[::4, ::4]
    paper = float(np.median(sample[sample >= min(int(threshold_otsu(sample)) + 1, sample.max())]))
    regions, is_assigned = [], np.zeros(luminance.shape, bool)
    passes = [(level, _MIN_PHOTOGRAPH_CORE, _classify_rectangle) for level in _PHOTOGRAPH_LEVELS]
    for level, core_size, classify_component in (*passes, (_DARK_LEVEL, _MIN_SOLID_CORE, _classify_dark_area)):
        for box, component in _find_wide_components((luminance < level * paper) & ~is_assigned, core_size):
            if not is_assigned[box][component].any() and (
                region := classify_component(luminance, box, component, paper)
            ):
                regions.append(region)
                is_assigned[box] |= region.mask
    return regions


def _find_wide_components(mask: Array, core_size: int) -> Iterator[tuple[Box, Array]]:
    """Yield the padded bounding box and the mask of each connected component that fills a square of `core_size`."""
    is_filled = split_tiles(mask, core_size).all(1).all(2)
    if not is_filled.any():
        return
    labels, _ = ndimage.label(mask)
    boxes = ndimage.find_objects(labels)
    for label in np.unique(split_tiles(labels, core_size)[:, 0, :, 0][is_filled]):
        rows, columns = (slice(max(0, axis.start - _MARGIN), axis.stop + _MARGIN) for axis in boxes[label - 1])
        if np.count_nonzero(component := labels[rows, columns] == label) >= _MIN_AREA:
            yield (rows, columns), component


def _fill_holes(component: Array) -> Array:
    """Fill the holes that are smaller than `component`. The page within a scan border is a larger one."""
    labels, _ = ndimage.label(np.pad(~component, 1, constant_values=True))
    is_hole = np.bincount(labels.ravel()) < np.count_nonzero(component) / 2
    is_hole[labels[0, 0]] = False
    return component | is_hole[labels[1:-1, 1:-1]]


def _fill_rows(mask: Array) -> Array:
    """Fill each row between its first and its last true pixel."""
    return np.maximum.accumulate(mask, 1) & np.maximum.accumulate(mask[:, ::-1], 1)[:, ::-1]


def _compute_sharp_edge_fraction(pixels: Array, mask: Array, min_contrast: float, radius: int = 3) -> float:
    """Return the fraction of the outline of `mask` across which `pixels` change by `min_contrast` within `radius`."""
    outline = mask & ~erode_array(mask, 1)
    contrast = (dilate_array(pixels, radius) - erode_array(pixels, radius))[outline]
    return np.count_nonzero(contrast >= min_contrast) / max(1, len(contrast))


def _compute_background_levels(pixels: Array, mask: Array) -> Array:
    """Return the maximum of each cell within `mask`, which ignores thin dark strokes."""
    return split_tiles(pixels, _CELL_SIZE).max(1).max(2)[split_tiles(mask, _CELL_SIZE).all(1).all(2)]


def _measure_edge_contacts(shape: tuple[int, ...], box: Box, mask: Array) -> list[int]:
    """Return the number of pixels of `mask` on each edge of the page that `box` reaches."""
    return [
        int(np.count_nonzero(mask.take(index, axis)))
        for axis, extent in enumerate(box)
        for index, is_at_edge in ((0, extent.start == 0), (-1, extent.stop >= shape[axis]))
        if is_at_edge
    ]


def _is_border(shape: tuple[int, ...], box: Box, mask: Array) -> bool:
    """Return whether `mask` lies along the image's edges. A letter that an edge cuts has little contact with it."""
    contact_lengths = _measure_edge_contacts(shape, box, mask)
    outline_length = np.count_nonzero(mask & ~erode_array(mask, 1))
    if np.count_nonzero(contact_lengths) > 1 or sum(contact_lengths) > 0.2 * outline_length:
        return True
    # A photocopy of a scan has a white margin outside the border.
    spans_page = any(extent > 0.8 * length for extent, length in zip(mask.shape, shape, strict=True))
    interior = mask[
        tuple(
            slice(max(0, length // 20 - extent.start), max(0, length - length // 20 - extent.start))
            for extent, length in zip(box, shape, strict=True)
        )
    ]
    return spans_page and bool(np.count_nonzero(interior) < np.count_nonzero(mask) / 2)


def _contains_light_text(pixels: Array, mask: Array, level: float, paper: float) -> bool:
    """Return whether `mask` is uniformly at `level`, except for light shapes that resemble letters."""
    if level > _DARK_LEVEL * paper:
        return False
    interior, lightness = erode_array(mask, 1), (pixels - np.float32(level)) / np.float32(paper - level)
    is_light = interior & (lightness > 0.3)
    if not 0.005 * np.count_nonzero(mask) < np.count_nonzero(is_light) < 0.5 * np.count_nonzero(mask):
        return False
    background = lightness[interior & ~dilate_array(is_light, 2)]
    if len(background) < 0.2 * np.count_nonzero(mask) or np.ptp(np.percentile(background, [5, 95])) > 0.2:
        return False
    # Paper that shows between dark stains is dimmer than the rest of the page, and its surroundings are irregular.
    is_rectangular = np.count_nonzero(mask) > 0.93 * mask.any(0).sum() * mask.any(1).sum()
    text_lightness = float(np.percentile(lightness[is_light], 90))
    if not is_rectangular and text_lightness < 0.75:
        return False
    # The highlights of a dark photograph have soft edges.
    if _compute_sharp_edge_fraction(pixels, is_light, 0.5 * text_lightness * (paper - level)) < 0.9:
        return False
    shapes = regionprops(ndimage.label(is_light, np.ones((3, 3)))[0])[:200]
    glyph_areas = [shape.area for shape in shapes if shape.perimeter**2 > _MIN_GLYPH_ELONGATION * shape.area > 400]
    return len(glyph_areas) >= 3 and sum(glyph_areas) > 0.6 * sum(shape.area for shape in shapes)


def _classify_rectangle(luminance: Array, box: Box, component: Array, paper: float) -> LayoutRegion | None:
    """Detect a photograph: a sharply bounded rectangle whose background has a wide range of intensities."""
    if min(component.shape) < max(10 * _CELL_SIZE, max(component.shape) / 5):
        return None
    if not component.size < min(0.9 * luminance.size, 2.5 * np.count_nonzero(component)):
        return None
    # Highlights may be as light as the paper, and reach the photograph's edge.
    mask, pixels = _fill_rows(component) | _fill_rows(component.T).T, luminance[box]
    is_rectangular = np.count_nonzero(mask) > 0.85 * np.prod(np.subtract(mask.shape, 2 * _MARGIN))
    if not is_rectangular or np.count_nonzero(_measure_edge_contacts(luminance.shape, box, mask)) > 1:
        return None
    levels = _compute_background_levels(pixels, erode_array(component, 2))
    if len(levels) < 0.3 * np.count_nonzero(mask) / _CELL_SIZE**2:
        return None
    low, high = np.percentile(levels, [10, 90])
    # A large rectangle may be a stained page on a white scanner lid.
    min_range = _MIN_PHOTOGRAPH_RANGE * (2 if mask.size > 0.4 * luminance.size else 1)
    if high - low < min_range * paper:
        return None
    # Closing removes text, whose strokes would make the boundary of a shadow appear sharp.
    if _compute_sharp_edge_fraction(~open_array(~pixels, _CELL_SIZE), mask, 0.1 * paper) < 0.6:
        return None
    if _contains_light_text(pixels, mask, float(np.median(pixels[mask])), paper):
        return None
    return LayoutRegion("photograph", box, mask, float(threshold_otsu(pixels[mask])))


def _find_rules(component: Array) -> Array:
    """Return the pixels of `component` that belong to a long horizontal or vertical run."""
    return open_array(component, (0, _MIN_RULE_LENGTH // 2)) | open_array(component, (_MIN_RULE_LENGTH // 2, 0))


def _select_solid_pixels(component: Array, filled: Array) -> Array:
    """Return the part of `component` that is too wide or too straight for the network to segment."""
    area = np.count_nonzero(component)
    if (
        np.count_nonzero(open_array(component, _MIN_HALF_WIDTH)) > 0.4 * area
        or np.count_nonzero(open_array(filled, 3 * _MIN_HALF_WIDTH)) > 0.6 * np.count_nonzero(filled)
        or np.count_nonzero(_find_rules(component)) > 0.7 * area
    ):
        return dilate_array(filled, 2)
    return dilate_array(open_array(component, 2 * _MIN_HALF_WIDTH), _MARGIN)


def _classify_dark_area(luminance: Array, box: Box, component: Array, paper: float) -> LayoutRegion | None:
    """Detect a solid area or a reverse-video block. A stain has soft edges, or contains darker text."""
    is_wide = split_tiles(component, _CELL_SIZE).all(1).all(2).any()
    if not is_wide and max(component.shape) < 2 * _MARGIN + _MIN_RULE_LENGTH:
        return None
    pixels, filled = luminance[box], _fill_holes(component)
    solid_mask, block_mask = _select_solid_pixels(component, filled), open_array(filled, _MIN_HALF_WIDTH)
    if not solid_mask.any() and np.count_nonzero(block_mask) < 0.9 * np.count_nonzero(filled):
        return None
    interior = erode_array(component, 4)  # Letterpress is darker along its edges.
    low, level = np.percentile(pixels[interior if interior.any() else component], [2, 50])
    # The edges of large shapes are blurred over more pixels where the page's resolution is higher than estimated.
    radius = 6 if erode_array(component, 4 * _MIN_HALF_WIDTH).any() else 3
    if _compute_sharp_edge_fraction(pixels, filled, 0.6 * (paper - level), radius) < 0.85:
        return None
    if level - low > _MAX_SOLID_RANGE * paper and level > 0.35 * paper:
        return None
    threshold = (level + paper) / 2
    if _contains_light_text(pixels, block_mask, level, paper):
        return LayoutRegion("reverse_video", box, dilate_array(block_mask, 2), threshold)
    if not solid_mask.any() or _is_border(luminance.shape, box, filled):
        return None
    return LayoutRegion("solid", box, solid_mask, threshold)
