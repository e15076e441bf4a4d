"""Decoding of the values in a label file to class indices."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image
from ttafit.io import label_recovery
from ttafit.io.segments import assign_label_values, flatten_segments, select_segment

IGNORE_INDEX = -1
_BINARY_FOREGROUND_VALUES = (1, 255, 65535)
_INTEGER_TOLERANCE = 0.01


def get_label_values(label: Image, classes: Sequence[int] = (), class_names: Sequence[str] | None = None) -> Array:
    """Return the integer label values of `label`, as (slices, rows, columns).

    A label of two colours has the values 0 and 255. `classes` and `class_names`, background first, resolve segment
    names, channels and compression noise. Raises `InputError` for fractional values and overlapping classes.
    """
    if label.segments:
        return flatten_segments(label, assign_label_values(label, classes, class_names), classes[0] if classes else 0)
    if _is_colored(label):
        return label_recovery.find_colored_foreground(label) * np.uint8(255)
    if label.channel_count > 1 and label.independent_channels:
        return _flatten_channels(label, classes)
    values = _convert_to_integers(label.pixels[:, 0], label)
    if values.dtype != np.uint8 or (label.is_volume and not label.is_lossy):
        return values
    plane = values.reshape(-1, values.shape[2])
    if label.is_lossy:
        return label_recovery.remove_compression_noise(plane, classes, label.source_name).reshape(values.shape)
    unique_values = find_unique_values(values)
    if not set(unique_values) <= set(classes) and label_recovery.is_degraded_binary(plane, unique_values):
        return label_recovery.binarize_plane(values)
    return values


def _is_colored(label: Image) -> bool:
    if label.channel_count != 3 or label.independent_channels or label.segments:
        return False
    return any((label.pixels[:, index] != label.pixels[:, 0]).any() for index in (1, 2))


def _convert_to_integers(values: Array, label: Image) -> Array:
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype == bool else values
    integers = np.empty(values.shape, np.int32)
    for index, plane in enumerate(values):
        if label.nodata is not None:
            plane = np.where(np.isnan(plane) | (plane == label.nodata), _get_nodata_integer(label), plane)
        rounded = np.rint(np.nan_to_num(plane, posinf=0, neginf=0))
        if not (is_integer := np.abs(plane - rounded) < _INTEGER_TOLERANCE).all():
            raise InputError(
                f"{label.source_name}: the value {plane[~is_integer][0]:g} is not a valid class. "
                "Save the label with integers, and resample it only with nearest-neighbour interpolation."
            )
        integers[index] = rounded
    return integers


def _get_nodata_integer(label: Image) -> int | None:
    if label.nodata is None:
        return None
    return int(label.nodata) if abs(label.nodata) < 2**31 else IGNORE_INDEX


def _flatten_channels(label: Image, classes: Sequence[int]) -> Array:
    """Return the label values of one binary channel per class. The background may have a channel, the first."""
    is_set = label.pixels != 0
    counts = is_set.sum(1, dtype=np.uint16)
    if counts.max() > 1:
        first_index, second_index = np.flatnonzero(np.moveaxis(is_set, 1, -1)[counts > 1][0])[:2]
        raise InputError(
            f"{label.source_name}: the channels {first_index} and {second_index} overlap, but the classes are "
            'exclusive. Save one value per class in one channel, or set `task = "multilabel"` if the model has '
            "independent outputs."
        )
    has_background = label.channel_count == len(classes) if classes else bool(counts.all())
    class_count = label.channel_count + (not has_background)
    values = np.array(classes if len(classes) == class_count else range(class_count), np.int32)
    label_map = np.full(label.shape, values[0])
    for channel, value in enumerate(values[-label.channel_count :]):
        label_map[is_set[:, channel]] = value
    return label_map


def find_unique_values(values: Array) -> list[int]:
    """Return the sorted unique `values`. Masks consist of long runs, so only the start of each run is sorted."""
    flat_values = values.ravel("K")
    return np.unique(np.append(flat_values[1:][flat_values[1:] != flat_values[:-1]], flat_values[0])).tolist()


def decode_label(
    label: Image, classes: Sequence[int], ignore: int | None = None, *, class_names: Sequence[str] | None = None
) -> Array:
    """Return the index in `classes` of each pixel, as (slices, rows, columns).

    Pixels of value `ignore`, or of a nodata value that is no class, get `IGNORE_INDEX`. With two classes, 0/1, 0/255
    and two colours are equivalent. Raises `InputError` for any other value.
    """
    values = get_label_values(label, classes, class_names)
    unique_values, index_by_value = find_unique_values(values), {value: index for index, value in enumerate(classes)}
    nodata = _get_nodata_integer(label)
    ignored_values = {ignore} if nodata in (0, *classes) else {ignore, nodata}
    present_values = [value for value in unique_values if value not in ignored_values]
    nonzero_values = set(present_values) - {0}
    if len(classes) == 2 and label.segments and len(extra_values := set(present_values) - {classes[0]}) == 1:
        index_by_value = {classes[0]: 0, extra_values.pop(): 1}
    elif len(classes) == 2 and len(nonzero_values) == 1:
        value = nonzero_values.pop()
        is_binary = min(classes) == 0 and {max(classes), value} <= set(_BINARY_FOREGROUND_VALUES)
        if (is_binary and value not in classes) or _is_colored(label):
            # If the card's foreground is 0, as for ink, either polarity is possible, and paper is the majority.
            is_foreground = classes[0] == 0 or np.count_nonzero(values == value) < np.count_nonzero(values == 0)
            index_by_value = {0: int(not is_foreground), value: int(is_foreground)}
    if unknown_values := [value for value in present_values if value not in index_by_value]:
        raise InputError(_describe_unknown_values(label, unknown_values, classes))
    indices = np.full(values.shape, IGNORE_INDEX, np.int8 if len(classes) < 128 else np.int16)
    for value in present_values:
        indices[values == value] = index_by_value[value]
    return indices


def _describe_unknown_values(label: Image, values: Sequence[int], classes: Sequence[int]) -> str:
    if label.segments:
        return (
            f"{label.source_name}: its segments {[segment.name for segment in label.segments]} do not match the "
            f"classes {list(classes)}. Set the card's `class_names` to the names of the segments to use."
        )
    listing = ", ".join(map(str, values[:6])) + (", ..." if len(values) > 6 else "")
    return (
        f"{label.source_name}: unknown label value {listing}; the classes are {list(classes)}. Correct the label or "
        "the card's `labels`, or pass --ignore-label if that value marks unlabelled pixels."
    )


def decode_multilabel(
    label: Image, classes: Sequence[int], ignore: int | None = None, *, class_names: Sequence[str] | None = None
) -> Array:
    """Return int8 (slices, len(classes) - 1, rows, columns): 1 in each foreground class, 0 outside, or `IGNORE_INDEX`.

    `classes` and `class_names` start with the background. `label` has segments, a channel per foreground class, or
    one label value per pixel. Raises `InputError` if its segments, channels or values are not those classes.
    """
    foreground_classes = list(classes[1:])
    targets = np.zeros((label.shape[0], len(foreground_classes), *label.shape[1:]), np.int8)
    if label.segments:
        for segment, value in assign_label_values(label, classes, class_names):
            if value in foreground_classes:
                targets[:, foreground_classes.index(value)] |= select_segment(label, segment)
            elif value != classes[0]:
                raise InputError(_describe_unknown_values(label, [value], classes))
    elif label.channel_count == len(foreground_classes) > 1 and (label.independent_channels or _is_colored(label)):
        for channel, value in enumerate(foreground_classes):
            plane = replace(label, pixels=label.pixels[:, channel : channel + 1])
            has_label_values = set(find_unique_values(plane.pixels)) <= {classes[0], value, ignore}
            targets[:, channel] = decode_label(plane, (classes[0], value) if has_label_values else (0, 1), ignore)
    elif label.channel_count > 1 and label.independent_channels:
        raise InputError(
            f"{label.source_name}: it has {label.channel_count} channels, and the model has {len(foreground_classes)} "
            "classes besides the background. Save one channel per class."
        )
    else:
        indices = decode_label(label, classes, ignore)
        for channel in range(len(foreground_classes)):
            targets[:, channel] = np.where(indices == IGNORE_INDEX, IGNORE_INDEX, indices == channel + 1)
    return targets
