"""Winograd's F(6, 3) along the first spatial axis: 8 multiplications in place of 18 (Lavin and Gray, 2016).

oneDNN runs a direct convolution near the CPU's peak rate, so only less arithmetic is faster. It still convolves the
other axes: transforming those too costs more memory traffic than it saves.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_POINTS = (1, 0, -1, 2, -2, 0.5, -0.5)  # The product at the first point enters every output once, so it takes the bias.
_INPUT_LENGTH, _OUTPUT_LENGTH = 8, 6
# With less work per call of oneDNN, the transforms take longer than they save.
_MIN_CHANNEL_COUNT, _MIN_WEIGHT_COUNT, _MIN_POSITION_COUNT = 32, 27_000, 512
_CHUNK_POSITION_COUNT = 4096  # The intermediate tensors of one chunk stay in the cache.


def _create_evaluation_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at `_POINTS` and at infinity."""
    return torch.from_numpy(np.vstack([np.vander(_POINTS, coefficient_count, True), np.eye(coefficient_count)[-1]]))


_INPUT_TRANSFORM = _create_evaluation_matrix(_INPUT_LENGTH).inverse().T.float().contiguous()
_KERNEL_TRANSFORM = _create_evaluation_matrix(3).float()
_OUTPUT_TRANSFORM = _create_evaluation_matrix(_OUTPUT_LENGTH).T.float().contiguous()


def supports_winograd(layer: Any, input: Tensor) -> bool:
    """Return whether `convolve_winograd` computes the zero-padded convolution `layer`, and faster than oneDNN."""
    return (
        layer.weight.numel() >= _MIN_WEIGHT_COUNT
        and min(layer.weight.shape[:2]) >= _MIN_CHANNEL_COUNT
        and set(layer.kernel_size) == {3}
        and {*layer.stride, *layer.dilation, *layer.padding, layer.groups} == {1}
        and input.shape[2] >= 2 * _OUTPUT_LENGTH
        and math.prod(input.shape[2:]) >= _MIN_POSITION_COUNT * _OUTPUT_LENGTH
        and not (torch.is_grad_enabled() and input.requires_grad)
    )


def convolve_winograd(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the channels-last convolution of a 2D or 3D `input` with a kernel of 3, padded by 1."""
    (output_count, input_count), (length, *plane) = weight.shape[:2], input.shape[2:]
    kernels = _KERNEL_TRANSFORM @ weight.movedim(1, -1).transpose(0, 1).reshape(3, -1)
    kernels = kernels.view(_INPUT_LENGTH, output_count, -1, 3, input_count).movedim(-1, 2)
    output = input.new_empty(len(input), length, *plane, output_count)
    chunk_length = _OUTPUT_LENGTH * max(1, _CHUNK_POSITION_COUNT // math.prod(plane))
    for rows, output_rows in zip(input.movedim(1, -1).contiguous().flatten(2), output.flatten(2), strict=True):
        for start in range(0, length, chunk_length):
            target = output_rows[start : start + chunk_length]
            tiles = _transform_tiles(rows, start, math.ceil(len(target) / _OUTPUT_LENGTH))
            images = tiles.unflatten(2, (-1, plane[-1], input_count)).movedim(-1, 2)
            products = [
                torch.mkldnn_convolution(image, kernel, None if index else bias, (len(plane) - 1, 1), (1, 1), (1, 1), 1)
                for index, (image, kernel) in enumerate(zip(images, kernels, strict=True))
            ]
            _write_tiles(torch.stack([product.movedim(1, -1) for product in products], 1).flatten(2), target)
    return output.movedim(-1, 1)


def _transform_tiles(rows: Tensor, start: int, tile_count: int) -> Tensor:
    """Return (8, `tile_count`, values), from the overlapping tiles of (length, values) `rows` that begin at `start`."""
    stop = start + tile_count * _OUTPUT_LENGTH + 1
    chunk = rows[max(start - 1, 0) : stop]
    if not start or stop > len(rows):
        chunk = functional.pad(chunk, (0, 0, int(not start), max(stop - len(rows), 0)))
    tiles = rows.new_empty(_INPUT_LENGTH, tile_count, rows.shape[1])
    windows = chunk.unfold(0, _INPUT_LENGTH, _OUTPUT_LENGTH).mT
    torch.bmm(_INPUT_TRANSFORM.expand(tile_count, -1, -1), windows, out=tiles.transpose(0, 1))
    return tiles


def _write_tiles(products: Tensor, target: Tensor) -> None:
    """Transform (tiles, 8, values) `products` into the rows of `target`, of which the last tile may have fewer."""
    for product, rows in zip(products, target.split(_OUTPUT_LENGTH), strict=True):
        torch.mm(_OUTPUT_TRANSFORM[: len(rows)], product, out=rows)
