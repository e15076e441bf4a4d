"""Gaussian filters on each channel, with reflected borders."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.transforms.base import (
    IlluminationField,
    IntensityTransform,
    Value,
    broadcast_parameter,
    define_parameter,
    format_change,
    register_transform,
)
from ttafit.transforms.resampling import pad_reflect


def apply_gaussian_filter(image: Tensor, sigma: Value, radius: int) -> Tensor:
    """Return (N, C, H, W) `image` convolved with a normalized Gaussian kernel of 2 * `radius` + 1 pixels a side."""
    weights: Sequence[Value]
    if isinstance(sigma, Tensor):
        offsets = torch.arange(-radius, radius + 1).to(image).reshape(-1, 1, 1, 1, 1)
        weights = torch.softmax(-0.5 * (offsets / broadcast_parameter(sigma.to(image))) ** 2, 0).unbind()
    else:
        weights = compute_gaussian_weights(sigma, radius)
        if is_exporting():  # One operator in place of dozens.
            kernel = torch.outer(*[torch.tensor(weights)] * 2).expand(image.shape[1], 1, -1, -1)
            return torch.conv2d(pad_reflect(image, radius), kernel, groups=image.shape[1])
    return convolve_axis(convolve_axis(pad_reflect(image, radius), -2, weights), -1, weights)


def convolve_axis(padded: Tensor, axis: int, weights: Sequence[Value]) -> Tensor:
    """Return the valid convolution along `axis`. On a CPU, shifted sums are faster than a one-channel `conv2d`."""
    length = padded.shape[axis] - len(weights) + 1
    total = padded.narrow(axis, 0, length) * weights[0]
    for shift, weight in enumerate(weights[1:], 1):
        shifted = padded.narrow(axis, shift, length)
        total = total.addcmul_(shifted, weight) if isinstance(weight, Tensor) else total.add_(shifted, alpha=weight)
    return total


@functools.lru_cache
def compute_gaussian_weights(sigma: float, radius: int) -> list[float]:
    densities = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    return [density / sum(densities) for density in densities]


@register_transform
@dataclass(frozen=True)
class Blur(IntensityTransform):
    """A 7 × 7 Gaussian filter of `sigma` pixels."""

    tag = "blur"
    kernel_radius = 3
    sigma: Value = define_parameter(0.1, 0.1, 3.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        return apply_gaussian_filter(image, self.sigma, self.kernel_radius)

    def describe(self) -> str:
        return f"blurred with sigma {float(self.sigma):.1f} pixels" if self.sigma >= 0.4 else ""


@register_transform
@dataclass(frozen=True)
class Sharpen(IntensityTransform):
    """Unsharp masking: x + amount * (x - blurred x). A negative `amount` smooths."""

    tag = "sharpen"
    kernel_radius = 3
    amount: Value = define_parameter(0.0, -1.0, 4.0)
    sigma: Value = define_parameter(1.0, 0.4, 3.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        blurred = apply_gaussian_filter(image, self.sigma, self.kernel_radius)
        return torch.lerp(image, blurred, -broadcast_parameter(self.amount))

    def describe(self) -> str:
        return format_change(self.amount, "sharpened by {:.0%}", "smoothed by {:.0%}", min_change=0.15)
