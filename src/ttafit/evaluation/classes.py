"""The label values and names of the classes in masks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ttafit.core.card import ModelCard, read_card
from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image
from ttafit.io.bitmask import pack_channels
from ttafit.io.labels import decode_label, decode_multilabel, find_unique_values, get_label_values
from ttafit.io.segments import assign_label_values, get_class_names

PAGE_CLASSES = (255, 0)
_MAX_WHITE_FRACTION = 0.7


class LoadedModel(Protocol):
    """The part of a loaded model that defines its classes."""

    @property
    def card(self) -> ModelCard: ...


type ClassSource = str | os.PathLike[str] | LoadedModel


@dataclass(frozen=True)
class ClassDefinition:
    """`values` are the label values, background first, or empty if they are not known. `names` are keyed by value."""

    values: tuple[int, ...] = ()
    names: dict[int, str] = field(default_factory=dict)
    is_multilabel: bool = False
    """Whether the classes may overlap. A mask is then decoded to combinations, with one bit per foreground class."""

    def decode_mask(self, mask: Image, ignore_label: int | None = None) -> Array:
        """Return the (slices, rows, columns) class indices of `mask`. Named segments are matched by name."""
        default_names = get_class_names(self.values, None)
        names = [self.names.get(value, name) for value, name in zip(self.values, default_names, strict=True)]
        if self.is_multilabel:
            return pack_channels(decode_multilabel(mask, self.values, ignore_label, class_names=names))
        return decode_label(mask, self.values, ignore_label, class_names=names)


def read_class_definition(model: ClassSource | None) -> ClassDefinition:
    """Return the classes of a model card or a loaded model, without running the model."""
    if model is None:
        return ClassDefinition()
    card = read_card(os.fspath(model))[0] if isinstance(model, str | os.PathLike) else model.card
    return replace(define_classes(card.labels, card.class_names), is_multilabel=card.task == "multilabel")


def define_classes(values: tuple[int, ...] | None, names: Sequence[str] | None) -> ClassDefinition:
    """Pair `values` with `names`. Without `values`, the classes that `names` lists have the values 0, 1, 2..."""
    if not names:
        return ClassDefinition(values or ())
    values = values or tuple(range(len(names)))
    return ClassDefinition(values, dict(zip(values, names, strict=False)))


def format_class_name(value: int, name: str | None) -> str:
    """Return `name`, or "label 2" for an unnamed class whose label `value` is 2."""
    return name or f"label {value}"


def infer_classes(
    mask: Image, prediction: Image | None = None, *, background: int | None = None, ignore_label: int | None = None
) -> ClassDefinition:
    """Return the background, followed by the other values in `mask` and `prediction`, with their segments' names.

    Raises:
        InputError: `background` is None and `mask` is a mostly white 2D image, whose foreground is ambiguous.
    """
    stack = prediction or mask
    if stack.channel_count > 1 and stack.independent_channels and not stack.segments and not stack.pixels.any(1).all():
        maxima = tuple(stack.pixels.max((0, 2, 3)).astype(int).tolist())
        is_distinct = len({0, *maxima}) > len(maxima)
        return ClassDefinition((0, *maxima) if is_distinct else tuple(range(len(maxima) + 1)), is_multilabel=True)
    named_mask = prediction if prediction and prediction.segments else mask
    names = {value: segment.name for segment, value in assign_label_values(named_mask)}
    # The segments of `mask` take the values of the segments of `prediction` that have their names.
    pixels = get_label_values(mask, (0, *names), ("", *names.values())) if mask.segments else get_label_values(mask)
    mask_values = set(find_unique_values(pixels)) - {ignore_label, mask.nodata or None}
    predicted_values = set(find_unique_values(get_label_values(prediction))) if prediction else set()
    is_binary_image = not mask.is_volume and mask_values <= {0, 255}
    if background is None and is_binary_image and np.mean(pixels == 255) > _MAX_WHITE_FRACTION:
        raise InputError(
            f"{mask.source_name}: the mask is mostly white, so the foreground may be black, as ink is. For pages, pass "
            "--documents. Otherwise pass --background 0, or --model with a card that sets `labels`."
        )
    background = background or 0
    values = (mask_values | predicted_values | names.keys()) - {background}
    if not background and values == {1, 255} and len(mask_values - {0}) == len(predicted_values - {0}) == 1:
        return ClassDefinition((0, max(mask_values)))  # One mask is 0/1 and the other is 0/255.
    return ClassDefinition((background, *sorted(values)), names)
