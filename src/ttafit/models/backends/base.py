"""The protocol of a model runtime, and the parsing of input and output signatures that runtimes share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image
from ttafit.core.prompts import Prompt

_MAX_COLOR_CHANNELS = 4


@dataclass(frozen=True)
class BackendCapabilities:
    """What a back end knows about its model."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    """Card keys that the model fixes. A card that contradicts one is rejected."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Card keys that a card may override."""
    is_thread_safe: bool = False
    """Concurrent calls are safe, and faster than sequential calls. Other back ends run on the calling thread."""
    requires_files: bool = False
    """The model starts slowly and preprocesses files itself, so it receives many whole cases per call."""
    device: str = "cpu"
    """The device of the model, on which views are also transformed and aggregated."""
    source_files: tuple[Path, ...] = ()
    """Files that determine the model's output and that the card does not name, such as those of a model directory."""
    pixels_per_image: int | None = None
    """The size to which the back end resizes every image, if it does."""


@dataclass(frozen=True)
class Batch:
    """`pixels` is float32 (N, C, H, W) or (N, C, D, H, W). `reference` has the geometry and dtype of its case.

    `prompts` are in the coordinates of `pixels`. If it `has_mask_channel`, the last channel is positive where a
    prediction is required; the inferer removes it.
    """

    pixels: Tensor
    reference: Image | None = None
    prompts: Sequence[Prompt] | None = None
    has_mask_channel: bool = False


class Backend(Protocol):
    @property
    def capabilities(self) -> BackendCapabilities: ...

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Return the model's raw output for each of `batches`, without modifying the batches or the model."""


def parse_input_shape(shape: Sequence[object], source_name: object, channels_last: bool | None) -> dict[str, Any]:
    """Return the card keys that a declared input `shape` implies. Entries that are no positive integer are dynamic.

    Raises:
        InputError: `shape` has neither 4 nor 5 axes.
    """
    if len(shape) not in (4, 5):
        raise InputError(
            f"{source_name}: its input has shape {shape}. Export it with an input of (N, C, H, W) or (N, C, D, H, W)."
        )
    batch_size, *axes = (length if isinstance(length, int) and length > 0 else None for length in shape)
    if channels_last is None:
        channels_last = _is_channels_last(axes)
    channel_count, *size = [axes[-1], *axes[:-1]] if channels_last else axes
    keys = {"batch": batch_size, "channels": channel_count, "size": tuple(size) if all(size) else None}
    return {key: value for key, value in keys.items() if value} | {
        "dimensions": len(size),
        "channels_last": channels_last,
    }


def _is_channels_last(axes: Sequence[int | None]) -> bool:
    """`axes` is (C, *spatial) or (*spatial, C). The last two axes of the former are both dynamic, or similar."""
    first, previous, last = axes[0] or math.inf, axes[-2] or math.inf, axes[-1] or math.inf
    return last < first and first > _MAX_COLOR_CHANNELS and (last <= _MAX_COLOR_CHANNELS or 2 * last < previous)


def get_dtype_defaults(dtype: np.dtype[Any], card: ModelCard) -> dict[str, Any]:
    """Return the card defaults for a model whose input has `dtype`: uint8 spans 0 to 255, other integers are raw."""
    if dtype.kind == "f" or card.normalize == "none":
        return {}
    return {"std": 1 / 255} if dtype == np.uint8 else {"normalize": "none"}


def convert_input(pixels: Tensor, dtype: np.dtype[Any]) -> Array:
    """Return `pixels` as a contiguous array of `dtype`, rounded and saturated if that is an integer type."""
    values = pixels.numpy(force=True)
    if dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)


def convert_output(output: Any) -> Tensor:
    """Return a copy of the array or tensor `output`, as float32 or int64."""
    array = output.numpy(force=True) if isinstance(output, Tensor) else np.asarray(output)
    return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64, order="C"))


def select_output(outputs: Any, output_name: str | int | None) -> Any:
    """Return the entry `output_name` of a mapping or tuple of outputs; by default "out", "logits" or the first.

    Raises:
        InputError: there is no output with that name or index.
    """
    if isinstance(outputs, list | tuple) and outputs and getattr(outputs[0], "ndim", 0) >= 4:
        outputs = dict(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    if not isinstance(outputs, Mapping):
        return outputs
    names = list(outputs)
    if output_name is None:
        return outputs[next((name for name in ("out", "logits") if name in names), names[0])]
    if output_name in names:
        return outputs[output_name]
    if str(output_name).isdecimal() and int(output_name) < len(names):
        return outputs[names[int(output_name)]]
    raise InputError(f"The model has no output {output_name!r}, only {names}. Correct the card's `output_name`.")
