"""Degraded pages with known text. They share neither code nor fonts with the training pages."""

import io
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont
from scipy import ndimage

from ttafit.core.image import Array

FONT_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
FONT_NAMES = ("STIXGeneral.ttf", "cmr10.ttf", "DejaVuSerif.ttf", "cmtt10.ttf", "DejaVuSans.ttf")
DEGRADATIONS = ("show-through", "stains", "fading", "shadow", "grain")
_SENTENCES = (
    "Received this day of the harbour master four barrels of oil for the keeping of the light.",
    "The council met on 14 March 1872 and resolved to repair the bridge before the winter.",
    "A survey of the northern parish found 236 households, of which 41 kept no cattle.",
    "Letters for the island leave by the packet on Mondays and Fridays, weather permitting.",
    "The schoolmaster reports that attendance has fallen since the beginning of the harvest.",
    "No person shall graze sheep upon the common between May and the end of September.",
    "Six dozen bottles were judged unfit for sale and were returned to the merchant at his expense.",
    "Her account of the voyage was printed by subscription and is now exceedingly scarce.",
    "The jury viewed the boundary wall and agreed that it stood 9 feet beyond the old line.",
    "Wages at the quarry were raised by a quarter after the railway reached the valley.",
    "An inventory of the library lists 580 volumes, chiefly sermons, travels and works of law.",
    "Heavy rain delayed the mail coach, which arrived shortly before midnight with one passenger.",
)


class SyntheticPage(NamedTuple):
    """An 8-bit grayscale `image`, its boolean `ink`, and the `text`, with one line per printed line."""

    image: Array
    ink: Array
    text: str

    def get_label(self) -> Array:
        """Return the ground truth as an 8-bit image of black ink on white."""
        return np.where(self.ink, 0, 255).astype(np.uint8)


def render_text(shape: tuple[int, int], font: ImageFont.FreeTypeFont, rng: np.random.Generator) -> tuple[Array, str]:
    """Fill a page of `shape` with random sentences. Return the ink coverage in [0, 1] and the text."""
    margin, line_height = round(font.size * rng.uniform(0.7, 1.3)), round(1.45 * font.size)
    characters_per_line = int((shape[1] - 2 * margin) / (1.1 * font.getlength(_SENTENCES[0]) / len(_SENTENCES[0])))
    lines = textwrap.wrap(" ".join(rng.choice(_SENTENCES, 200)), characters_per_line)
    lines = lines[: (shape[0] - margin) // line_height]
    page = PIL.Image.new("L", shape[::-1])
    for index, line in enumerate(lines):
        ImageDraw.Draw(page).text((margin, margin + index * line_height), line, 255, font)
    return np.asarray(page) / np.float32(255), "\n".join(lines)


def sample_field(shape: tuple[int, int], sigma: float, rng: np.random.Generator) -> Array:
    """Return Gaussian noise of unit variance with a correlation length of `sigma` pixels."""
    field = np.fft.irfft2(ndimage.fourier_gaussian(np.fft.rfft2(rng.normal(size=shape)), sigma, shape[1]), shape)
    return (field - field.mean()) / field.std()


def create_page(
    seed: int, degradations: Collection[str] = (), shape: tuple[int, int] = (300, 520), font_size: int = 42
) -> SyntheticPage:
    """Simulate the scan of a printed page with `degradations`. A `font_size` of 42 pixels is 10 points at 300 dpi."""
    rng, scale = np.random.default_rng(seed), font_size / 42
    font = ImageFont.truetype(FONT_DIRECTORY / FONT_NAMES[seed % len(FONT_NAMES)], font_size)
    coverage, text = render_text(shape, font, rng)
    absorption, paper = np.full(shape, rng.uniform(0.7, 0.85)), np.full(shape, rng.uniform(0.75, 0.92))
    if "fading" in degradations:
        absorption *= (0.5 + 0.15 * sample_field(shape, 60 * scale, rng)).clip(0.2, 1)
    if "show-through" in degradations:
        verso = ndimage.gaussian_filter(render_text(shape, font, rng)[0][:, ::-1], 1.4 * scale)
        paper *= 1 - rng.uniform(0.5, 0.75) * absorption * verso
    if "stains" in degradations:
        field = sample_field(shape, 45 * scale, rng) + 0.15 * sample_field(shape, 6 * scale, rng)
        paper *= 1 - rng.uniform(0.35, 0.55) * ndimage.gaussian_filter(1.0 * (field > 0.6), 1.5 * scale)
    if "shadow" in degradations:
        paper *= 1 - rng.uniform(0.55, 0.75) * np.linspace(1, 0, shape[1]) ** 2
    image = ndimage.gaussian_filter(paper * (1 - absorption * coverage), 0.8 * scale) + rng.normal(0, 0.012, shape)
    if "grain" in degradations:
        image *= 1 + rng.uniform(0.08, 0.13) * sample_field(shape, 0.7 * scale, rng)
    content = io.BytesIO()
    PIL.Image.fromarray(np.rint(255 * image.clip(0, 1)).astype(np.uint8)).save(content, "JPEG", quality=85)
    return SyntheticPage(np.array(PIL.Image.open(content)), coverage > 0.5, text)
