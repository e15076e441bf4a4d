"""Training batches of real and typeset ink on real and synthetic paper, with degradations."""

import math
import random
from typing import NamedTuple

import degradation
import numpy as np
import torch
from atlas import TextureAtlas
from corpora import Page, compute_page_weights
from degradation import Batch, apply_to_fraction, sample_tint
from random_fields import (
    Size,
    apply_gaussian_filter,
    compute_masked_mean,
    sample_bernoulli,
    sample_fractal_noise,
    sample_log_uniform,
    sample_noise,
    sample_normal,
    sample_uniform,
)
from torch import Tensor
from typesetting import TypesetPages

_BLACK_LEVEL = 0.02


class Layers(NamedTuple):
    """A page before compositing. `density` is the ink's optical density. All have shape (N, 1, H, W)."""

    paper: Tensor
    density: Tensor
    ink: Tensor
    weight: Tensor


def sample_angle(count: int) -> Tensor:
    """Return angles that are mostly upright, as the slant of handwriting distinguishes it from show-through."""
    quarter_turns = sample_bernoulli(count, 0.12) * sample_uniform(count, 0, 4).floor()
    return sample_bernoulli(count, 0.5) * sample_normal(count, 0.06) + quarter_turns * math.pi / 2


class PageSynthesizer:
    """Generates batches from the labelled `pages` and the `typeset` pages."""

    def __init__(self, pages: list[Page], typeset: TypesetPages) -> None:
        real_pages = [torch.as_tensor(np.stack([page.image, page.paper, page.ink])) for page in pages]
        text_pages, stamps = ([torch.as_tensor(array)[None] / 255 for array in arrays] for arrays in typeset)
        self.real_atlas = TextureAtlas(real_pages, compute_page_weights(pages))
        self.text_atlas = TextureAtlas(text_pages)
        self.stamp_atlas = TextureAtlas(stamps)

    def sample_real_layers(self, count: int, size: Size) -> Layers:
        zoom = torch.where(sample_bernoulli(count, 0.35), 1.0, sample_normal(count, 0.33).exp().clamp_min(0.5))
        zoom = torch.where(sample_bernoulli(count, 0.07), sample_log_uniform(count, 1.5, 4), zoom)
        crops, valid_mask = self.real_atlas.sample_crops(size, zoom, sample_angle(count))
        image, paper, ink = crops.split(1, 1)
        return Layers(paper, ((paper + _BLACK_LEVEL) / (image + _BLACK_LEVEL)).log(), ink, valid_mask)

    def sample_paper(self, count: int, size: Size, real_paper_fraction: float) -> Tensor:
        """Return uniform paper, textured paper, or a real page with its ink inpainted."""
        texture = sample_fractal_noise(count, size, (90, 20, 6, 2), sample_uniform(count, 0.5, 1.3))
        amplitude = sample_bernoulli(count, 0.7) * sample_log_uniform(count, 0.003, 0.035)
        paper = (1.03 - 0.55 * sample_uniform(count, 0, 1).square()) * (1 + amplitude * texture)
        return torch.where(
            sample_bernoulli(count, real_paper_fraction), self.sample_real_layers(count, size).paper, paper
        )

    def sample_typeset_layers(self, count: int, size: Size, real_paper_fraction: float) -> Layers:
        zoom = (0.92 * sample_normal(count, 0.25).exp()).clamp_min(0.7)
        coverage, _ = self.text_atlas.sample_crops(size, zoom, sample_angle(count))
        # Letterpress has rough outlines and ink spread.
        outline = apply_gaussian_filter(coverage, sample_uniform(count, 0.5, 1.1), 3)
        roughness = sample_uniform(count, 0, 0.1) * sample_noise(count, size, random.uniform(2, 5))
        spread = sample_uniform(count, 0, 0.15) + roughness
        letterpress = (2.2 * (outline * (1 + 3 * spread) - 0.5) + 0.5).clamp(0, 1)
        coverage = torch.where(sample_bernoulli(count, 0.5), letterpress, coverage)
        ink = (coverage > 0.45).float()
        mottle = sample_fractal_noise(count, size, (25, 6, 2), 0.9) * sample_uniform(count, -0.12, 0.25).clamp_min(0)
        absorption = coverage * (1 - mottle.abs()).clamp_min(0.15) * (1 - 0.7 * sample_uniform(count, 0.35, 1) ** 3)
        absorption = apply_gaussian_filter(absorption, sample_log_uniform(count, 0.3, 1.4), 4)
        return Layers(
            self.sample_paper(count, size, real_paper_fraction), -torch.log1p(-absorption), ink, torch.ones_like(ink)
        )

    def add_stamp(self, batch: Batch) -> Batch:
        count, size = batch.get_dimensions()
        zoom, angle = sample_log_uniform(count, 0.7, 1.6), sample_normal(count, 0.4)
        coverage, valid_mask = self.stamp_atlas.sample_crops(size, zoom, angle)
        coverage = apply_gaussian_filter(coverage * valid_mask, sample_uniform(count, 0.4, 1), 3)
        density = coverage * sample_uniform(count, 0.5, 1.3) * (1 + 0.2 * sample_noise(count, size, 8))
        image = batch.image * torch.exp(-density * sample_tint(batch.saturation, -0.8, 0.8, 0.4).clamp_min(0.05))
        return batch._replace(image=image, ink=torch.maximum(batch.ink, coverage))

    def sample_pages(
        self, count: int, size: Size, typeset_fraction: float, strength: float = 1.0, real_paper_fraction: float = 0.3
    ) -> Batch:
        """Composite ink, show-through and stains on paper. `strength` scales the probability of each degradation."""
        typeset_count = round(typeset_fraction * count)
        layers = [self.sample_real_layers(count - typeset_count, size)] if typeset_count < count else []
        if typeset_count:
            layers.append(self.sample_typeset_layers(typeset_count, size, real_paper_fraction))
        paper, density, ink, weight = (torch.cat(tensors) for tensors in zip(*layers, strict=True))
        recto = (density / compute_masked_mean(density, ink, 0.6).clamp_min(0.1)).clamp(0, 1.3)

        fading = (
            sample_uniform(count, 0.4, 0.95) + sample_uniform(count, 0, 0.3) * sample_noise(count, size, 90)
        ).clamp(0.25, 1.1)
        density = density * torch.where(sample_bernoulli(count, 0.2 * strength), fading, 1.0)
        is_blank = sample_bernoulli(count, 0.04 * strength)
        ink_level = torch.where(is_blank, 0.25, compute_masked_mean(density, ink, 0.4).clamp_max(1.3))
        density, ink = density * ~is_blank, ink * ~is_blank

        # Rolling by one pairs each sample with a verso from the same source, as on a real leaf.
        verso = apply_gaussian_filter(recto.roll(1, 0).flip(3), sample_log_uniform(count, 0.6, 3.2), 7)
        blotches = 1 + sample_uniform(count, 0.03, 0.3) * sample_fractal_noise(count, size, (70, 14, 4), 0.7)
        verso_level = ink_level * sample_uniform(count, 0.12, 0.75) * sample_bernoulli(count, 0.4 * strength)
        verso = verso * blotches.clamp(0.1, 1.3) * verso_level * (1 - 0.5 * recto * ~is_blank)

        saturation = sample_bernoulli(count, 0.55) * sample_uniform(count, 0.3, 1.2)
        ink_tint = sample_tint(saturation, -0.25, 0.35, 0.05)
        # Ink of a saturated color absorbs almost nothing in one or two channels.
        pigment = torch.rand(count, 3, 1, 1).square()
        pigment = pigment / pigment.amax(1, keepdim=True)
        is_pigmented = sample_bernoulli(count, 0.14 * strength) & (saturation > 0) & (ink_level > 0.5)
        ink_tint = torch.where(is_pigmented, 1.3 * pigment + 0.04, ink_tint)
        verso_tint = ink_tint * sample_tint(saturation, -0.05, 0.35, 0.04)
        paper_tint = sample_tint(saturation, -0.25, 0.02, 0.025)
        # In most samples the hue depends on the luminance alone, so that the network does not rely on color.
        has_one_hue = sample_bernoulli(count, 0.65) & ~is_pigmented
        verso_tint = torch.where(has_one_hue, ink_tint, verso_tint)
        paper_exponent = torch.where(has_one_hue, ink_tint, sample_tint(saturation, -0.1, 0.3, 0.02))
        paper = paper.clamp_min(0) ** paper_exponent * paper_tint
        image = (paper + _BLACK_LEVEL) * torch.exp(-density * ink_tint - verso * verso_tint) - _BLACK_LEVEL

        batch = Batch(image, ink, weight, saturation)
        for fraction, degrade in (
            (0.04, self.add_stamp),
            (0.25, degradation.add_stains),
            (0.1, degradation.add_foxing),
            (0.1, degradation.add_lines),
        ):
            apply_to_fraction(batch, strength * fraction, degrade)
        return batch

    def sample_batch(self, count: int, size: Size, typeset_fraction: float = 0.33) -> Batch:
        """Return scanned pages of either polarity, with borders, and with binary labels."""
        batch = self.sample_pages(count, size, typeset_fraction)
        typeset = Batch(*(tensor[count - round(typeset_fraction * count) :] for tensor in batch))
        apply_to_fraction(typeset, 0.18, degradation.add_reverse_video)
        apply_to_fraction(batch, 0.02, degradation.add_reverse_video)
        apply_to_fraction(batch, 0.16, degradation.add_border)
        apply_to_fraction(batch, 0.05, degradation.convert_to_negative)
        return degradation.simulate_scan(batch._replace(ink=(batch.ink > 0.5).float()))
