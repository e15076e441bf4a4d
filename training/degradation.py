"""Batched degradations of paper and of scanning. Images are RGB (N, 3, H, W) in [0, 1]."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from random_fields import (
    Size,
    apply_gaussian_filter,
    compute_coordinates,
    compute_masked_mean,
    sample_bernoulli,
    sample_fractal_noise,
    sample_log_uniform,
    sample_noise,
    sample_normal,
    sample_uniform,
)
from torch import Tensor
from torch.nn import functional


class Batch(NamedTuple):
    """The `ink` label and the loss `weight` have shape (N, 1, H, W). `saturation` is 0 for grayscale samples."""

    image: Tensor
    ink: Tensor
    weight: Tensor
    saturation: Tensor

    def get_dimensions(self) -> tuple[int, Size]:
        return len(self.image), (self.image.shape[2], self.image.shape[3])


def compute_luminance(image: Tensor) -> Tensor:
    """Convert RGB `image` to ITU-R BT.601 luma (N, 1, H, W)."""
    red, green, blue = image.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def apply_to_fraction(batch: Batch, fraction: float, degrade: Callable[[Batch], Batch]) -> None:
    """Apply `degrade` in place to a random `fraction` of the samples."""
    count = len(batch.image)
    if not (selected_count := int(fraction * count + random.random())):
        return
    indices = torch.randperm(count)[:selected_count]
    for tensor, degraded in zip(batch, degrade(Batch(*(tensor[indices] for tensor in batch))), strict=True):
        tensor[indices] = degraded


def sample_tint(saturation: Tensor, min_brown: float, max_brown: float, std: float) -> Tensor:
    """Return per-channel multipliers (N, 3, 1, 1) of optical density that preserve luminance to first order."""
    count = len(saturation)
    brown = (torch.arange(3) - 1.0).view(1, 3, 1, 1)
    offset = sample_uniform(count, min_brown, max_brown) * brown + sample_normal(count, std, 3)
    return 1 + saturation * (offset - compute_luminance(offset))


def add_stains(batch: Batch) -> Batch:
    """Add stains with soft or sharp edges, some with a darker tide line."""
    count, size = batch.get_dimensions()
    field = sample_fractal_noise(count, size, (random.uniform(70, 260), 40, 12, 4), sample_uniform(count, 0.1, 0.4))
    distance = (field - sample_uniform(count, 0, 1.3)) * sample_log_uniform(count, 2, 50)
    density = distance.sigmoid() * sample_log_uniform(count, 0.08, 0.9) * (1 + 0.15 * sample_noise(count, size, 25))
    tide_line = distance.sigmoid() * torch.exp(-distance.abs() / 4) * sample_uniform(count, -0.4, 0.5).clamp_min(0)
    return batch._replace(
        image=batch.image * torch.exp(-(density + tide_line) * sample_tint(batch.saturation, 0, 0.5, 0.08))
    )


def add_foxing(batch: Batch) -> Batch:
    """Add small soft spots."""
    count, size = batch.get_dimensions()
    field = sample_fractal_noise(count, size, (random.uniform(6, 30), 3), 0.15) + 0.4 * sample_noise(count, size, 120)
    density = (field - sample_uniform(count, 1.3, 2.6)).clamp(0, 1) * sample_uniform(count, 0.15, 0.7)
    return batch._replace(image=batch.image * torch.exp(-density * sample_tint(batch.saturation, 0.1, 0.6, 0.05)))


def add_lines(batch: Batch) -> Batch:
    """Add faint ruling, laid lines, creases or film scratches: straight lines that are not ink."""
    count, size = batch.get_dimensions()
    distance, _ = compute_coordinates(size, sample_normal(count, 0.02) + sample_bernoulli(count, 0.4) * math.pi / 2)
    period = sample_log_uniform(count, 8, 900)
    distance = distance + sample_uniform(count, 0, 900) + sample_uniform(count, 0, 1.5) * sample_noise(count, size, 90)
    profile = torch.exp(-((distance.remainder(period) - period / 2) / sample_log_uniform(count, 0.7, 4)).square())
    density = profile * sample_uniform(count, -0.12, 0.2) * (1 + 0.4 * sample_noise(count, size, 30))
    return batch._replace(image=batch.image * torch.exp(-density * sample_tint(batch.saturation, -0.6, 0.6, 0.1)))


def render_scanner_bed(batch: Batch, distance: Tensor) -> Batch:
    """Replace the pixels at a negative `distance` from the page's edge by a scanner bed or a book's fore-edge."""
    count, size = batch.get_dimensions()
    level = torch.where(sample_bernoulli(count, 0.75), sample_uniform(count, 0, 0.25), sample_uniform(count, 0.25, 1))
    texture = sample_fractal_noise(count, size, (80, 12, 2), 0.8) * sample_log_uniform(count, 0.002, 0.04)
    bed = (level + texture) * sample_tint(batch.saturation, -0.3, 0.1, 0.1)
    stripe_profile = functional.interpolate(torch.rand(count, 1, 1, 64), (1, 256), mode="bilinear").flatten(1)
    stripe_indices = (-distance * sample_uniform(count, 0.7, 3)).clamp(0, 255).long()
    stripes = stripe_profile.gather(1, stripe_indices.flatten(1)).view_as(distance)
    paper = batch.image.mean((2, 3), keepdim=True)
    leaves = paper * (1.05 - sample_uniform(count, 0.3, 1) * stripes) * (1 + 0.07 * sample_noise(count, size, 14))
    bed = torch.where(-distance < sample_uniform(count, -80, 80), leaves, bed)
    shadow_density = sample_uniform(count, -0.4, 0.8).clamp_min(0)
    shadow = 1 - shadow_density * torch.exp(-distance.abs() / sample_log_uniform(count, 1, 30))
    page_mask = (distance / sample_uniform(count, 0.8, 3) + 0.5).clamp(0, 1)
    return batch._replace(image=torch.lerp(bed, batch.image, page_mask) * shadow, ink=batch.ink * (distance > 0))


def add_border(batch: Batch) -> Batch:
    """Add a ragged page edge, or a band such as a gutter or a border under reflection padding."""
    count, size = batch.get_dimensions()
    angle = sample_normal(count, 0.02) + sample_uniform(count, 0, 4).floor() * math.pi / 2
    offset = compute_coordinates(size, angle)[0] + sample_uniform(count, -0.45, 0.5) * max(size)
    distance = torch.where(sample_bernoulli(count, 0.35), offset.abs() - sample_log_uniform(count, 5, 90), offset)
    raggedness = sample_fractal_noise(count, size, (60, 10), 0.3) * sample_uniform(count, -1.5, 3).clamp_min(0)
    distance = distance + raggedness
    degraded = render_scanner_bed(batch, distance)
    return degraded._replace(weight=torch.maximum(batch.weight, (distance < 0).float()))


def invert_region(batch: Batch, mask: Tensor) -> Tensor:
    """Return the image with light text on a dark background where `mask` is 1."""
    count = len(mask)
    paper = compute_masked_mean(batch.image, 1 - batch.ink, 0.8)
    stroke = compute_masked_mean(compute_luminance(batch.image), batch.ink, 0.2)
    absorption = (paper - batch.image) / (compute_luminance(paper) - stroke).clamp_min(0.25)
    background = sample_uniform(count, 0.15, 0.65).square() * sample_tint(batch.saturation, -0.6, 0.6, 0.3)
    foreground = paper.clamp_min(0.65) * sample_uniform(count, 0.8, 1.05)
    return torch.lerp(batch.image, background + (foreground - background) * absorption.clamp(-0.15, 1.1), mask)


def sample_rectangle(count: int, size: Size, half_height: Tensor, half_width: Tensor, max_offset: float) -> Tensor:
    """Return the signed distance to the edge of a slightly rotated rectangle, positive inside."""
    rows, columns = compute_coordinates(size, sample_normal(count, 0.015))
    row_offset, column_offset = (sample_uniform(count, -max_offset, max_offset) * length for length in size)
    return torch.minimum(half_height - (rows - row_offset).abs(), half_width - (columns - column_offset).abs())


def add_reverse_video(batch: Batch) -> Batch:
    """Invert a block. A block without text is a solid graphic, which is ignored by the loss."""
    count, size = batch.get_dimensions()
    distance = sample_rectangle(count, size, sample_log_uniform(count, 22, 260), sample_uniform(count, 80, 500), 0.4)
    mask = (distance + 0.5).clamp(0, 1)
    has_text = compute_masked_mean(batch.ink, mask, 0) > 0.02
    weight = batch.weight * (has_text | (distance < -2))
    return batch._replace(image=invert_region(batch, mask), weight=weight)


def convert_to_negative(batch: Batch) -> Batch:
    """Simulate a microfilm negative."""
    gamma = sample_normal(len(batch.image), 0.3).exp()
    return batch._replace(image=(1 - batch.image).clamp(0, 1) ** gamma)


def blur_image(batch: Batch) -> Batch:
    sigma = sample_uniform(len(batch.image), 0.4, 1.3)
    return batch._replace(image=apply_gaussian_filter(batch.image, sigma, 3))


def sharpen_image(batch: Batch) -> Batch:
    amount = sample_uniform(len(batch.image), 0.3, 1.2)
    return batch._replace(image=batch.image + amount * (batch.image - blur_image(batch).image))


def add_noise(batch: Batch) -> Batch:
    """Add sensor noise, film grain and color noise."""
    count, size = batch.get_dimensions()
    contrast = compute_luminance(batch.image).std((2, 3), keepdim=True)
    std = sample_log_uniform(count, 0.03, 0.7) * (contrast + 0.02).clamp_max(0.13)
    grain = torch.lerp(
        torch.randn(count, 1, *size),
        sample_noise(count, size, random.uniform(1.3, 3)),
        sample_uniform(count, -1, 1).clamp_min(0),
    )
    color_noise = batch.saturation * sample_uniform(count, 0, 0.02) * sample_noise(count, size, random.uniform(1, 6), 3)
    return batch._replace(image=batch.image + std * grain + color_noise)


def add_color_fringes(batch: Batch) -> Batch:
    """Shift the red and blue channels in opposite directions by a fraction of a pixel."""
    luminance = compute_luminance(batch.image)
    gradient = luminance.roll(1, random.choice([2, 3])) - luminance
    return batch._replace(image=batch.image + gradient * (sample_tint(batch.saturation, -0.6, 0.6, 0.1) - 1))


def add_jpeg_artifacts(batch: Batch) -> Batch:
    """Quantize the 8 × 8 cosine transform of the luminance, and subsample the chrominance."""
    count, (height, width) = batch.get_dimensions()
    frequencies = torch.arange(8.0)
    basis = functional.normalize(torch.cos((frequencies + 0.5) * frequencies[:, None] * math.pi / 8), dim=1)
    basis = torch.kron(basis, basis)
    step = sample_log_uniform(count, 0.01, 0.07) * (1 + 0.6 * (frequencies + frequencies[:, None]).flatten())
    luminance = compute_luminance(batch.image)
    coefficients = functional.pixel_unshuffle(luminance, 8).permute(0, 2, 3, 1) @ basis.T
    decoded = functional.pixel_shuffle((((coefficients / step).round() * step) @ basis).permute(0, 3, 1, 2), 8)
    chrominance = functional.avg_pool2d(batch.image - luminance, 4)
    return batch._replace(image=decoded + functional.interpolate(chrominance, (height, width), mode="bilinear"))


def change_exposure(batch: Batch) -> Batch:
    """Vary the gamma, the contrast, the brightness and the illumination."""
    count, size = batch.get_dimensions()
    image = batch.image.clamp(0, 1) ** sample_normal(count, 0.25).exp()
    image = torch.lerp(image.mean((1, 2, 3), keepdim=True), image, sample_normal(count, 0.25).exp())
    illumination = sample_log_uniform(count, 0.02, 0.25) * sample_noise(count, size, 300)
    return batch._replace(image=image * torch.exp(sample_normal(count, 0.15) - 0.04 + illumination))


def simulate_scan(batch: Batch) -> Batch:
    """Apply the scanner's degradations in place, and quantize to 8 bits."""
    for fraction, degrade in (
        (0.7, change_exposure),
        (0.15, blur_image),
        (0.1, sharpen_image),
        (0.3, add_color_fringes),
        (0.45, add_noise),
        (0.2, add_jpeg_artifacts),
    ):
        apply_to_fraction(batch, fraction, degrade)
    return batch._replace(image=(batch.image.clamp(0, 1) * 255).round() / 255)
