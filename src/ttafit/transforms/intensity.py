"""Pointwise transforms of intensities in [0, 1]. A view clips once, after the last of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ttafit.transforms.base import (
    IlluminationField,
    IntensityTransform,
    Value,
    Values,
    broadcast_parameter,
    convert_parameter,
    define_parameter,
    format_change,
    register_transform,
)


def convert_to_grayscale(image: Tensor) -> Tensor:
    return image if image.shape[1] == 1 else image.mean(1, keepdim=True)


@register_transform
@dataclass(frozen=True)
class Gamma(IntensityTransform):
    """max(x, 1e-6) ** exponent. The lower bound keeps the gradient finite."""

    tag = "gamma"
    is_curve = True
    exponent: Value = define_parameter(1.0, 0.2, 5.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        return (image.clamp_min(1e-6).log_() * broadcast_parameter(self.exponent)).exp_()

    def describe(self) -> str:
        change = format_change(math.log(self.exponent), "darkened", "brightened", min_change=0.08)
        return change and f"mid-range {change} (gamma {float(self.exponent):.2f})"


@register_transform
@dataclass(frozen=True)
class Contrast(IntensityTransform):
    """gain * x, as the OSATTA paper defines contrast."""

    tag = "contrast"
    is_curve = True
    gain: Value = define_parameter(1.0, 0.1, 5.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        return image * broadcast_parameter(self.gain)

    def describe(self) -> str:
        return format_change(self.gain - 1, "intensity increased by {:.0%}", "intensity reduced by {:.0%}")


@register_transform
@dataclass(frozen=True)
class Brightness(IntensityTransform):
    """x + offset."""

    tag = "brightness"
    is_curve = True
    offset: Value = define_parameter(0.0, -1.0, 1.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        return image + broadcast_parameter(self.offset)

    def describe(self) -> str:
        return format_change(self.offset, "brightened by {:.0%} of the range", "darkened by {:.0%} of the range")


@register_transform
@dataclass(frozen=True)
class Invert(IntensityTransform):
    """Interpolates from x to 1 - x by `amount`."""

    tag = "invert"
    is_curve = True
    amount: Value = define_parameter(0.0, 0.0, 1.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        return image + broadcast_parameter(self.amount) * (1 - 2 * image)

    def describe(self) -> str:
        return "intensities inverted" if self.amount > 0.5 else ""


@register_transform
@dataclass(frozen=True)
class IntensityCurve(IntensityTransform):
    """x + the sum over k of bends[k] * sin((k + 1) pi x): a smooth curve that keeps 0 and 1 fixed."""

    tag = "curve"
    is_curve = True
    bends: Values = define_parameter((0.0, 0.0, 0.0), -0.5, 0.5)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        angle = image.clamp(0, 1).mul_(math.pi)
        cosine, bends = angle.cos(), self.bends.unbind(-1) if isinstance(self.bends, Tensor) else self.bends
        first, second, third = map(broadcast_parameter, bends)
        # The multiple-angle identities replace two of the sines.
        return (4 * third * cosine).add_(2 * second).mul_(cosine).add_(first - third).mul_(angle.sin()).add_(image)

    def describe(self) -> str:
        return "intensity curve adjusted" if max(abs(float(bend)) for bend in self.bends) >= 0.03 else ""


@register_transform
@dataclass(frozen=True)
class ColorMatrix(IntensityTransform):
    """Multiplies each RGB pixel by a 3 × 3 `matrix` in row-major order. Other images are unchanged."""

    tag = "colour"
    matrix: Values = define_parameter((1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0), -3.0, 3.0)

    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        if image.shape[1] != 3:
            return image
        return (convert_parameter(self.matrix, image).reshape(-1, 3, 3) @ image.flatten(2)).unflatten(
            2, image.shape[2:]
        )

    def describe(self) -> str:
        change = (torch.as_tensor(self.matrix).reshape(3, 3) - torch.eye(3)).abs().max()
        return "RGB channels mixed" if change >= 0.05 else ""
