"""Masks of named segments, as DICOM SEG, RTSTRUCT and 3D Slicer store them."""

import colorsys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image, Segment

_HUE_STEP = 0.618034  # The golden ratio keeps consecutive hues far apart, for any number of segments.


def get_segment_color(index: int) -> tuple[int, int, int]:
    """Return the 8-bit RGB display colour of the segment at `index`."""
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.65, 0.95))
    return red, green, blue


def get_class_names(classes: Sequence[int], class_names: Sequence[str] | None) -> Sequence[str]:
    """Return `class_names`, or a default name for each label value in `classes`."""
    return class_names or [f"Class {value}" for value in classes]


def create_segments(mask: Image, classes: Sequence[int], class_names: Sequence[str] | None, multilabel: bool) -> Image:
    """Return the prediction `mask`, which holds the label values `classes`, with a segment per foreground class."""
    names = get_class_names(classes, class_names)
    if multilabel:
        segments = tuple(Segment(name, 1, layer) for layer, name in enumerate(names[-mask.channel_count :]))
        return replace(mask, pixels=(mask.pixels != classes[0]).view(np.uint8), segments=segments)
    pixels, values = mask.pixels, list(classes)
    if classes[0] != 0:  # These formats reserve 0 for the background.
        lookup_table, values = np.zeros(max(classes) + 1, pixels.dtype), list(range(len(classes)))
        lookup_table[list(classes)] = values
        pixels = lookup_table[pixels]
    return replace(mask, pixels=pixels, segments=tuple(map(Segment, names[1:], values[1:])))


def pack_segments(
    shape: Sequence[int], structures: Iterable[tuple[str, int, Mapping[int, Array]]]
) -> tuple[Array, tuple[Segment, ...]]:
    """Return pixels (slices, layers, rows, columns) and segments, adding a layer only where structures overlap.

    Each of `structures` is a name, a unique positive value, and a boolean plane for each slice index that it occupies.
    """
    layers, segments = [np.zeros(shape, np.uint8)], []
    for name, value, planes in structures:
        free_indices = (
            index
            for index, layer in enumerate(layers)
            if not any(layer[slice_index][plane].any() for slice_index, plane in planes.items())
        )
        if (layer_index := next(free_indices, len(layers))) == len(layers):
            layers.append(np.zeros(shape, np.uint8))
        layer = layers[layer_index]
        layer = layers[layer_index] = layer.astype(np.promote_types(layer.dtype, np.min_scalar_type(value)), copy=False)
        for slice_index, plane in planes.items():
            layer[slice_index][plane] = value
        segments.append(Segment(name, value, layer_index))
    return layers[0][:, None] if len(layers) == 1 else np.stack(layers, 1), tuple(segments)


def select_segment(label: Image, segment: Segment) -> Array:
    """Return the boolean (slices, rows, columns) mask of `segment`."""
    return label.pixels[:, segment.layer] == segment.value


def assign_label_values(
    label: Image, classes: Sequence[int] = (), class_names: Sequence[str] | None = None
) -> list[tuple[Segment, int]]:
    """Return the segments of `label` that belong to the task, each with its label value.

    Segments are matched with `classes`, background first, by name. Without any match, they keep their stored
    values, or are numbered from 1 where layers repeat a value. Raises `InputError` if a name may be misspelt.
    """
    names = get_class_names(classes, class_names)
    value_by_name = {_normalize_name(name): value for name, value in zip(names, classes, strict=True)}
    matches = [
        (segment, value_by_name[key])
        for segment in label.segments
        if (key := _normalize_name(segment.name)) in value_by_name
    ]
    if not matches:
        values = [segment.value for segment in label.segments]
        values = values if len(set(values)) == len(values) else list(range(1, len(values) + 1))
        return list(zip(label.segments, values, strict=True))
    unknown_names = [segment.name for segment in label.segments if _normalize_name(segment.name) not in value_by_name]
    matched_values = {value for _, value in matches}
    missing_names = [name for name, value in zip(names[1:], classes[1:], strict=True) if value not in matched_values]
    if unknown_names and missing_names:
        raise InputError(
            f"{label.source_name}: the segments {unknown_names} match no class, and the classes {missing_names} match "
            "no segment. Rename or delete those segments, or correct the card's `class_names`."
        )
    return matches


def flatten_segments(label: Image, assignments: Sequence[tuple[Segment, int]], background: int = 0) -> Array:
    """Return the (slices, rows, columns) label map of `assignments`. Raises `InputError` if two classes overlap."""
    max_value = max(background, *(value for _, value in assignments))
    label_map = np.full(label.shape, background, np.min_scalar_type(max_value))
    for segment, value in assignments:
        is_selected = select_segment(label, segment)
        previous_values = label_map[is_selected]
        if (conflicts := previous_values[(previous_values != background) & (previous_values != value)]).size:
            other_name = next(other.name for other, other_value in assignments if other_value == conflicts[0])
            raise InputError(
                f"{label.source_name}: the segments {other_name!r} and {segment.name!r} overlap, but the classes are "
                "exclusive. Remove the overlap, select segments with the card's `class_names`, or set "
                '`task = "multilabel"` if the model has independent outputs.'
            )
        label_map[is_selected] = value
    return label_map


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
