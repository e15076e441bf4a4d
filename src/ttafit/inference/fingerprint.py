"""A model's output on a fixed probe image. It is the same through every back end, and changes with the weights."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.grid import Size
from ttafit.core.image import Image
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model
from ttafit.policy.schema import Fingerprint, ProbeImageProperties

_CELL_COUNT, _SLICE_COUNT, _MAX_CLASS_COUNT = 4, 8, 4
_MIN_PROBABILITY = 1e-7
_FRACTION_TOLERANCE, _LOG_TOLERANCE = 0.03, 0.05


def get_probe_shape(model: Model, channel_count: int) -> Size:
    """Return the default (C, *spatial) shape of the probe for `model`."""
    default_size = (32, 64, 64) if model.spatial_dims == 3 else (128, 128)
    return channel_count, *(model.output_size or (length + -length % model.card.multiple_of for length in default_size))


@torch.no_grad()
def compute_fingerprint(
    predictor: ViewPredictor, shape: Size, reference: Image | None = None, file: ProbeImageProperties | None = None
) -> Fingerprint:
    """An external command receives the probe in the file type of `reference`, and the range and spacing of `file`."""
    model, pixels = predictor.model, create_probe(shape)
    if model.backend.capabilities.requires_files:
        file = file or ProbeImageProperties()
        reference = reference or Image(np.zeros((1, 1, 1, 1), np.uint8), is_volume=len(shape) == 4)
        reference = replace(reference, spacing=file.spacing, affine=None)
        if reference.is_volume and len(shape) == 3:
            pixels = pixels[:, :, None].expand(-1, -1, _SLICE_COUNT, -1, -1)
        pixels = file.low + pixels * (file.high - file.low)
    probabilities = predictor.run_network([Batch(pixels, reference)])[0].cpu()
    probabilities = probabilities.reshape(probabilities.shape[1], -1, *probabilities.shape[-2:])
    one_hot = probabilities.argmax(0) == torch.arange(len(probabilities))[:, None, None, None]
    is_hard = model.card.output == "labels" or (probabilities == probabilities.round()).all()
    logs = None if is_hard else _pool_cells(probabilities.clamp_min(_MIN_PROBABILITY).log())
    return Fingerprint(probe=shape, shares=_pool_cells(one_hot.float()), logs=logs, file=file)


def match_fingerprints(first: Fingerprint, second: Fingerprint) -> bool:
    if len(first.shares) != len(second.shares) or not np.allclose(first.shares, second.shares, 0, _FRACTION_TOLERANCE):
        return False
    if not first.logs or not second.logs:
        return True
    return len(first.logs) == len(second.logs) and np.allclose(first.logs, second.logs, 0.01, _LOG_TOLERANCE)


def create_probe(shape: Size) -> Tensor:
    """Return rings, blobs and strokes in 8-bit steps. It saturates at 0 and 1, so percentile scaling keeps it."""
    channel, *_, y, x = torch.meshgrid(*(torch.arange(length) / length for length in shape), indexing="ij")
    radius = torch.hypot(y - 0.48, x - 0.53)
    rings = 0.35 * torch.cos(7 * math.pi * radius) * torch.exp(-2 * radius)
    blobs = 0.3 * torch.sin(9 * x + 4 * y**2 + 2 * channel) * torch.cos(7 * y - 3 * x)
    strokes = -0.7 * (torch.sin(45 * x * y + 11 * y) > 0.93) * (radius > 0.3)
    return ((0.5 + rings + blobs + strokes + 0.6 * (x + y < 0.3)).clamp(0, 1)[None] * 255).round() / 255


def _pool_cells(values: Tensor) -> tuple[float, ...]:
    cells = functional.adaptive_avg_pool2d(values[:_MAX_CLASS_COUNT].mean(1), _CELL_COUNT)
    return tuple(round(value, 3) for value in cells.flatten().tolist())
