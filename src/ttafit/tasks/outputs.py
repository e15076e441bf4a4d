"""Validation and layout of the raw outputs of dense prediction models."""

import math

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.card import ModelCard, Output
from ttafit.core.errors import ModelError
from ttafit.core.grid import Size

_STRIDES = (2, 4, 8, 16, 32)


def convert_to_channels_first(output: Tensor, input_shape: Size, card: ModelCard, model_name: str) -> Tensor:
    """Return `output` as (N, channels, *spatial), on the grid of the (N, C, *spatial) input or on a strided one.

    Raises:
        ModelError: No layout of `output` matches `input_shape`, or it holds NaN or infinity.
    """
    if is_exporting():  # The exported graph has converted the layout already.
        return output
    batch_size, _, *size = input_shape
    layouts = [output[:, None]] if output.ndim == len(input_shape) - 1 else []
    if output.ndim == len(input_shape):
        layouts = [output, output.movedim(-1, 1)][:: -1 if card.channels_last else 1]
    layouts = [layout for layout in layouts if len(layout) == batch_size]
    matches = [layout for layout in layouts if list(layout.shape[2:]) == size]
    matches += [layout for layout in layouts if _is_strided(layout.shape[2:], size)]
    if not matches:
        raise ModelError(
            f"{model_name}: the model returned shape {tuple(output.shape)} for {tuple(input_shape)}, not "
            f"({batch_size}, classes, {', '.join(map(str, size))}). If it has several outputs, set `output_name` in "
            'the card; if it crops its input, set `border`; if it is a classifier, set `task = "classification"`.'
        )
    if not math.isfinite(matches[0].detach().sum(dtype=torch.float32)):
        raise ModelError(
            f"{model_name}: the model returned NaN or infinity. Check its weights and the card's `normalize`."
        )
    return matches[0]


def _is_strided(output_size: Size, input_size: list[int]) -> bool:
    pairs = list(zip(output_size, input_size, strict=True))[-2:]
    return min(output_size) > 1 and any(all(abs(out - full / stride) < 1 for out, full in pairs) for stride in _STRIDES)


def infer_output_type(output: Tensor) -> Output | None:
    """Return None for one channel of zeros and ones, which may be either labels or probabilities."""
    if not output.is_floating_point():
        return "labels"
    if output.shape[1] == 1 and output.min() >= 0 and (output == output.round()).all():
        return "labels" if output.max() > 1 else None
    is_sigmoid = output.shape[1] == 1 and output.min() >= 0 and output.max() <= 1
    return "probabilities" if is_sigmoid or is_softmax(output) else "logits"


def is_softmax(output: Tensor) -> bool:
    return bool(output.shape[1] > 1 and output.min() >= 0 and (output.sum(1) - 1).abs().max() < 0.01)
