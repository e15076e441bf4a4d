"""Synthetic scans: a ring-shaped organ around a bright core, among distractor blobs, from an old and a new scanner."""

import numpy as np
from scipy import ndimage

from ttafit.core.image import Array

SIZE = 96


def create_phantom(rng: np.random.Generator, *, new_scanner: bool = False) -> tuple[Array, Array]:
    """Return 8-bit pixels, and a label of 0 for background, 1 for the wall and 2 for the core."""
    y, x = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]

    def sample_ellipse_distance(max_offset: float, min_radius: float, max_radius: float) -> Array:
        (center_y, center_x), (height, width) = (
            rng.uniform(-max_offset, max_offset, 2),
            rng.uniform(min_radius, max_radius, 2),
        )
        return np.hypot((y - center_y) / height, (x - center_x) / width)

    def sample_texture(sigma: float) -> Array:
        noise = ndimage.gaussian_filter(rng.normal(size=y.shape), sigma)
        return noise / noise.std()

    pixels = np.where(sample_ellipse_distance(0.03, 0.85, 0.98) < 1, 0.3 + 0.04 * sample_texture(3), 0.03)
    for _ in range(4):
        pixels[sample_ellipse_distance(0.6, 0.07, 0.16) < 1] = rng.uniform(0.1, 0.42)
    organ = sample_ellipse_distance(0.2, 0.3, 0.42) + 0.06 * sample_texture(7)
    label = (organ < 1).astype(np.uint8) + (organ < rng.uniform(0.5, 0.65))
    pixels = ndimage.gaussian_filter(np.choose(label, [pixels, 0.55, 0.85]), 0.7) + 0.025 * sample_texture(0.5)
    if new_scanner:  # Darker, brighter near its coil, and with a gain that differs from scan to scan.
        coil = np.exp(rng.uniform(0.3, 0.5) * y + rng.uniform(-0.2, 0.2) * x)
        pixels = pixels.clip(0) ** 1.2 * coil * rng.uniform(0.7, 0.9) + 0.012 * sample_texture(0.5) + 0.03
    return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8), label
