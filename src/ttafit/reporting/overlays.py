"""Slices of a case in the radiological convention and in physical proportions, with coloured masks."""

from dataclasses import dataclass, replace

import numpy as np
import PIL.Image
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from ttafit.core.card import ModelCard
from ttafit.core.grid import BoundingBox, Grid
from ttafit.core.image import Array, Image
from ttafit.inference.case import Case
from ttafit.inference.preprocessing import compute_normalization
from ttafit.reporting.display import CLASS_COLORS, get_display_axes

_OPPOSITE_DIRECTION = dict(zip("RLAPSI", "LRPAIS", strict=True))
_FILL_ALPHA = 85


@dataclass(frozen=True)
class SlicePreview:
    """Some of a case's `slice_count` slices, and its masks by stage.

    `initial_position` is the position in `slice_indices` that is nearest to the slice with the most foreground.
    `edge_labels` are the anatomical directions of the left and top edges, if the file has them.
    """

    images: list[PIL.Image.Image]
    masks: dict[str, list[PIL.Image.Image]]
    slice_indices: list[int]
    initial_position: int
    slice_count: int
    edge_labels: tuple[str, str] | None
    is_cropped: bool


def render_slices(case: Case, masks: dict[str, Image], side_length: int, max_slice_count: int) -> SlicePreview:
    """Render `case` with `masks`, which hold class indices on the grid of its file. The last mask selects the slice."""
    axes = get_display_axes(case.image.axes)
    image = case.image.reorient(axes)
    if not case.normalization.is_clipped:  # It may describe preprocessed voxels, such as nnU-Net's.
        case = replace(case, normalization=compute_normalization(image, ModelCard(normalize="percentile"), "cpu"))
    case = replace(case, image=image, voxels=image.pixels, grid=Grid.create(image.shape, image.spacing))
    indices = {stage: mask.reorient(axes).pixels[:, 0] for stage, mask in masks.items()}
    foreground = np.logical_or.reduce([mask > 0 for mask in indices.values()])
    slice_indices, initial_position = _select_slices(foreground, list(indices.values())[-1] > 0, max_slice_count)
    start, shape = ((0, 0), image.shape[1:]) if image.is_volume else _select_crop(foreground[0], 2 * side_length)
    size = compute_display_size(shape, (image.spacing or (1, 1, 1))[1:], side_length)
    boxes = [BoundingBox((index, *start), (1, *shape)) for index in slice_indices]
    return SlicePreview(
        [render_image(case.read_region(box)[0].numpy(force=True), size) for box in boxes],
        {stage: [render_mask(mask[box.slices][0], size) for box in boxes] for stage, mask in indices.items()},
        slice_indices,
        initial_position,
        image.shape[0],
        (_OPPOSITE_DIRECTION[axes[2]], _OPPOSITE_DIRECTION[axes[1]]) if axes else None,
        shape != image.shape[1:],
    )


def compute_display_size(shape: tuple[int, ...], spacing: tuple[float, ...], side_length: int) -> tuple[int, int]:
    """Return the (width, height) of an (H, W) `shape` in physical proportions, with `side_length` as the larger."""
    height, width = np.multiply(shape, spacing)
    scale = side_length / max(height, width)
    return max(1, round(width * scale)), max(1, round(height * scale))


def render_image(pixels: Array, size: tuple[int, int]) -> PIL.Image.Image:
    """Convert (C, H, W) `pixels` in [0, 1] to RGB if C is 3, and otherwise their first channel to grayscale."""
    values = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    image = PIL.Image.fromarray(values.transpose(1, 2, 0) if len(values) == 3 else values[0])
    return image.resize(size, PIL.Image.Resampling.BICUBIC)


def render_mask(class_indices: Array, size: tuple[int, int]) -> PIL.Image.Image:
    """Return a palette image with a transparent background, and a translucent fill and opaque contour per class."""
    color_indices = np.where(class_indices > 0, (class_indices - 1) % len(CLASS_COLORS) + 1, 0).astype(np.uint8)
    color_indices = np.asarray(PIL.Image.fromarray(color_indices).resize(size, PIL.Image.Resampling.NEAREST))
    neighbors = sliding_window_view(np.pad(color_indices, 1, "edge"), color_indices.shape)
    is_contour = (color_indices > 0) & (neighbors != color_indices).any((0, 1))
    mask = PIL.Image.fromarray(color_indices + is_contour * np.uint8(len(CLASS_COLORS)))
    colors = [bytes.fromhex(color[1:]) + bytes([alpha]) for alpha in (_FILL_ALPHA, 255) for color in CLASS_COLORS]
    mask.putpalette(b"".join([bytes(4), *colors]), "RGBA")
    return mask


def blend_mask(image: PIL.Image.Image, mask: PIL.Image.Image) -> PIL.Image.Image:
    return PIL.Image.alpha_composite(image.convert("RGBA"), mask.convert("RGBA"))


def _select_slices(foreground: Array, reference: Array, max_count: int) -> tuple[list[int], int]:
    """Return slices spread over `foreground`, and the position among them of the largest slice of `reference`."""
    areas, occupied = reference.sum((1, 2)), np.flatnonzero(foreground.any((1, 2)))
    first, last = (occupied[0], occupied[-1]) if len(occupied) else (0, len(areas) - 1)
    key_index = int(areas.argmax() if areas.any() else foreground.sum((1, 2)).argmax() if len(occupied) else last // 2)
    if len(areas) <= max_count:
        return list(range(len(areas))), key_index
    indices = np.unique(np.rint(first + (np.arange(max_count) + 0.5) * (last - first) / max_count).astype(int))
    position = int(np.abs(indices - key_index).argmin())
    indices[position] = key_index
    return indices.tolist(), position


def _select_crop(foreground: Array, side_length: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the start and shape of the whole image, or of its densest window if downscaling would erase the mask."""
    step = max(1, max(foreground.shape) // side_length)
    sample = foreground[::step, ::step]
    is_small = max(foreground.shape) <= 1.5 * side_length
    if is_small or ndimage.binary_erosion(sample, iterations=2).sum() >= 0.5 * sample.sum():
        return (0, 0), foreground.shape
    shape = np.minimum((side_length * 3 // 4, side_length), foreground.shape)
    density = ndimage.uniform_filter(sample.astype(np.float32), shape // step + 1, mode="constant")
    center = np.multiply(np.unravel_index(density.argmax(), density.shape), step)
    return tuple(np.clip(center - shape // 2, 0, foreground.shape - shape).tolist()), tuple(shape.tolist())
