"""Intensity transforms that depend on statistics of each case."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from ttafit.transforms.base import (
    AdaptiveIntensityTransform,
    IntensityFunction,
    Value,
    Values,
    broadcast_parameter,
    convert_parameter,
    define_parameter,
    format_change,
    register_transform,
)
from ttafit.transforms.intensity import convert_to_grayscale
from ttafit.transforms.lookup_table import LookupTable

_HISTOGRAM_BIN_COUNT = 64
_MAX_GAIN, _MAX_NOISE_RATIO = 12.0, 2.0


def compute_intensity_statistics(sample: Tensor, robustness: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's level, from mean to median by `robustness`; the standard deviation; and the noise level."""
    intensity, medians = convert_to_grayscale(sample), _compute_median(sample)
    distances = (intensity - convert_to_grayscale(medians)).abs()
    noise = torch.minimum(distances, 2 * _compute_median(distances) + 0.002).mean(-1, keepdim=True)
    deviation = ((intensity - intensity.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + 1e-8).sqrt()
    return torch.lerp(sample.mean(-1, keepdim=True), medians, robustness), deviation, noise + 1e-3


def _compute_median(values: Tensor) -> Tensor:
    half = values.shape[-1] // 2
    if values.is_cpu and not (values.requires_grad or is_exporting()):  # NumPy is ten times as fast.
        return torch.from_numpy(np.partition(values.numpy(), -half)[..., -half, None].copy())
    return values.topk(half, sorted=False).values.amin(-1, keepdim=True)


def _build_linear_function(gain: Value, offset: Tensor) -> IntensityFunction:
    return lambda image, _: (image * gain).add_(offset)


@register_transform
@dataclass(frozen=True)
class ContrastStretch(AdaptiveIntensityTransform):
    """Scales each channel's distance from the case's mean by `gain`."""

    tag = "stretch"
    is_curve = True
    gain: Value = define_parameter(1.0, 0.1, 10.0)

    def build_intensity_function(self, sample: Tensor) -> IntensityFunction:
        gain = broadcast_parameter(self.gain)
        return _build_linear_function(gain, sample.mean(-1, keepdim=True) * (1 - gain))

    def describe(self) -> str:
        return format_change(
            self.gain - 1, "contrast increased by {:.0%}", "contrast reduced by {:.0%}", min_change=0.05
        )


@register_transform
@dataclass(frozen=True)
class IntensityStandardization(AdaptiveIntensityTransform):
    """Moves each case towards an RGB `level`, or its mean for other images, and towards one contrast.

    With `robustness=0`, contrast is the standard `deviation`. With 1 it is `grain`, the truncated mean absolute
    deviation from the median, which depends neither on dark borders nor on the amount of foreground. The contrast
    is raised by at most `max_gain`.
    """

    tag = "standardise"
    strength: Value = define_parameter(0.0, 0.0, 1.0)
    level: Values = define_parameter((0.5, 0.5, 0.5), -2.0, 3.0)
    deviation: Value = define_parameter(0.2, 0.0, 2.0)
    grain: Value = define_parameter(0.1, 0.0, 2.0)
    robustness: float = define_parameter(0.0, 0.0, 1.0)
    max_gain: float = define_parameter(_MAX_GAIN, 1.0, _MAX_GAIN)

    def build_intensity_function(self, sample: Tensor) -> IntensityFunction:
        level, gain = self.compute_level_and_gain(sample)
        target = convert_parameter(self.level, sample).reshape(-1, 3, 1, 1)
        target = target if sample.shape[1] == 3 else target.mean(1, keepdim=True)
        strength = broadcast_parameter(self.strength)
        gain = gain**strength
        return _build_linear_function(gain, level + strength * (target - level) - level * gain)

    def compute_level_and_gain(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        level, deviation, noise = compute_intensity_statistics(sample, float(self.robustness))
        noise_gain = broadcast_parameter(self.grain) / noise
        # The limit keeps the noise of a blank page from being amplified into foreground.
        noise_limit = (_MAX_NOISE_RATIO * noise_gain).clamp_min(1)
        deviation_gain = torch.minimum(broadcast_parameter(self.deviation) / deviation, noise_limit)
        gain = deviation_gain ** (1 - self.robustness) * noise_gain**self.robustness
        return level, gain.clamp(0.25, float(self.max_gain))

    def describe(self) -> str:
        return "brightness and contrast matched to the labelled case" if self.strength >= 0.1 else ""


@register_transform
@dataclass(frozen=True)
class HistogramEqualization(AdaptiveIntensityTransform):
    """Interpolates towards the equalized histogram of the case by `amount`, with one curve for all channels."""

    tag = "equalise"
    is_curve = True
    amount: Value = define_parameter(0.0, -0.5, 1.0)

    def build_intensity_function(self, sample: Tensor) -> IntensityFunction:
        def locate_bins(values: Tensor) -> Tensor:  # The square root gives dark images, such as MRI, more bins.
            return values.clamp(1e-6, 1 - 1e-6).mul_(_HISTOGRAM_BIN_COUNT**2).sqrt_()

        bins = locate_bins(sample.detach()).flatten(1).long()
        counts = sample.new_zeros(bins.shape[0], _HISTOGRAM_BIN_COUNT).scatter_add(1, bins, sample.new_ones(bins.shape))
        ranks = LookupTable(functional.pad(counts.cumsum(1), (1, 0))[:, None] / bins.shape[1])
        amount = broadcast_parameter(self.amount)
        return lambda image, _: torch.lerp(image, ranks.interpolate(locate_bins(image)), amount)

    def describe(self) -> str:
        return format_change(self.amount, "histogram {:.0%} equalized", "histogram peaks narrowed", min_change=0.08)
