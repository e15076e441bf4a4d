"""Draw the figure of docs/documents.md: python benchmarks/binarization_figure.py docs/binarization.png"""

import sys

import numpy as np
import PIL.Image
from matplotlib.figure import Figure
from PIL import ImageDraw, ImageFont
from skimage.filters import threshold_otsu, threshold_sauvola
from synthetic_pages import FONT_DIRECTORY, create_page

import ttafit
from ttafit.core.image import Array


def create_example_page() -> Array:
    """Return a page with a scan border, a headline, a reverse-video block and degraded text."""
    header = PIL.Image.new("L", (1000, 270), 215)
    draw, font_path = ImageDraw.Draw(header), FONT_DIRECTORY / "DejaVuSerif-Bold.ttf"
    draw.text((35, 0), "NEWS", 40, ImageFont.truetype(font_path, 190))
    draw.rectangle([40, 195, 960, 255], 40)
    draw.text((60, 203), "From the harbour and the island", 215, ImageFont.truetype(font_path, 38))
    body = create_page(2, ("show-through", "shadow"), (240, 1000), 36).image
    return np.pad(np.vstack([header, body]), [(0, 0), (45, 0)], constant_values=14)


def main() -> None:
    page = create_example_page()
    panels = {
        "a synthetic page": page / 255,
        "Otsu": page > threshold_otsu(page),
        "Sauvola": page > threshold_sauvola(page, 75),
        "ttafit binarize": ttafit.binarize(page),
    }
    figure = Figure((9, 4.9), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        axes.imshow(panel, cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(sys.argv[1], dpi=100)


if __name__ == "__main__":
    main()
