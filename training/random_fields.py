"""Per-sample random parameters and fields, on PyTorch's default device. Parameters have shape (N, 1, 1, 1)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

Size = tuple[int, int]


def sample_uniform(count: int, low: float, high: float) -> Tensor:
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


def sample_log_uniform(count: int, low: float, high: float) -> Tensor:
    return sample_uniform(count, math.log(low), math.log(high)).exp()


def sample_normal(count: int, std: float, channel_count: int = 1) -> Tensor:
    return std * torch.randn(count, channel_count, 1, 1)


def sample_bernoulli(count: int, probability: float) -> Tensor:
    return torch.rand(count, 1, 1, 1) < probability


def sample_noise(count: int, size: Size, cell_size: float, channel_count: int = 1) -> Tensor:
    """Return smooth noise (N, C, *size) of roughly unit variance with a correlation length of `cell_size` pixels."""
    coarse = torch.randn(count, channel_count, *(round(length / cell_size) + 2 for length in size))
    if cell_size > 8:  # Bicubic interpolation hides the grid, and is cheap at the coarse resolution.
        coarse = functional.interpolate(coarse, scale_factor=4.0, mode="bicubic")
    return 1.2 * functional.interpolate(coarse, size, mode="bilinear")


def sample_fractal_noise(count: int, size: Size, cell_sizes: tuple[float, ...], decay: Tensor | float) -> Tensor:
    """Sum one octave of noise per entry of `cell_sizes`, each weighted by `decay` times the previous weight."""
    return torch.stack(
        [decay**octave * sample_noise(count, size, cell_size) for octave, cell_size in enumerate(cell_sizes)]
    ).sum(0)


def compute_coordinates(size: Size, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (row, column) coordinates relative to the center, rotated by `angle` radians."""
    rows, columns = (torch.arange(length) - (length - 1) / 2 for length in size)
    rows = rows[:, None]
    return angle.cos() * rows + angle.sin() * columns, angle.cos() * columns - angle.sin() * rows


def apply_gaussian_filter(image: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur each sample of `image` with its own `sigma`, truncating the kernel at `radius` pixels."""
    count, channel_count, height, width = image.shape
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1) / sigma).square())
    kernel = (kernel / kernel.sum(-1, keepdim=True)).repeat_interleave(channel_count, 0)
    planes = functional.pad(image, [radius] * 4, mode="replicate").flatten(0, 1)[None]
    planes = functional.conv2d(planes, kernel, groups=len(kernel))
    return functional.conv2d(planes, kernel.transpose(2, 3), groups=len(kernel)).view(count, -1, height, width)


def compute_masked_mean(values: Tensor, mask: Tensor, default: float) -> Tensor:
    """Return the mean of `values` over `mask` per sample. It tends to `default` as the mask becomes empty."""
    return ((values * mask).sum((2, 3), keepdim=True) + 10 * default) / (mask.sum((2, 3), keepdim=True) + 10)
