"""Tesseract's character error rate on degraded synthetic pages: python benchmarks/ocr.py"""

import argparse
import io
import os
import subprocess
from collections.abc import Callable

import numpy as np
import PIL.Image
from protocol import print_header, print_row
from rapidfuzz.distance import Levenshtein
from skimage.filters import threshold_otsu, threshold_sauvola
from synthetic_pages import DEGRADATIONS, create_page

import ttafit
from ttafit.core.image import Array

METHODS: dict[str, Callable[[Array], Array]] = {
    "no binarization": lambda image: image,
    "Otsu": lambda image: image > threshold_otsu(image),
    "Sauvola": lambda image: image > threshold_sauvola(image, 75),
    "ttafit": lambda image: ttafit.binarize(image),
}


def recognize_text(image: Array) -> str:
    """Run Tesseract on `image`, as one block of text at 300 dpi."""
    content = io.BytesIO()
    PIL.Image.fromarray(image).save(content, "PNG")
    command, environment = ["tesseract", "-", "-", "--dpi", "300", "--psm", "6"], os.environ | {"OMP_THREAD_LIMIT": "1"}
    return subprocess.run(
        command, input=content.getvalue(), capture_output=True, check=True, env=environment
    ).stdout.decode()


def compute_character_error_rate(actual: str, expected: str) -> float:
    """Return the edit distance per expected character, in percent, with whitespace collapsed."""
    actual, expected = (" ".join(text.split()) for text in (actual, expected))
    return 100 * Levenshtein.distance(actual, expected) / len(expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=5, help="the number of pages per row")
    page_count = parser.parse_args().pages
    conditions = {"none": (), **{name: (name,) for name in DEGRADATIONS}, "all five": DEGRADATIONS}
    print_header("degradation", list(METHODS))
    rows = []
    for row_index, (name, degradations) in enumerate(conditions.items()):
        pages = [create_page(row_index * page_count + index, degradations, (560, 1400)) for index in range(page_count)]
        rates = [
            [compute_character_error_rate(recognize_text(method(page.image)), page.text) for method in METHODS.values()]
            for page in pages
        ]
        rows.append(np.mean(rates, 0))
        print_row(name, [f"{rate:.1f}" for rate in rows[-1]])
    print_row("mean of the degraded pages", [f"{rate:.1f}" for rate in np.mean(rows[1:], 0)])


if __name__ == "__main__":
    main()
