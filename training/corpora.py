"""The labelled corpora and their split. The H-DIBCO 2016 and 2018 test sets are never read."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from scipy import ndimage

CORPUS_WEIGHTS = {
    "pages-dibco": 0.68,
    "pages-bickley": 0.07,
    "pages-smadi": 0.04,
    "pages-monk": 0.11,
    "pages-phibd": 0.1,
}
TEST_PREFIX = "dibco2009"
VALIDATION_NAMES = frozenset(
    {"dibco2011_h05", "dibco2012_h08", "dibco2013_p05", "dibco2014_h09", "bickley_006", "mcsset2019_h04", "persian_006"}
)


@dataclass(frozen=True)
class Page:
    """A grayscale `image` in [0, 1], its boolean `ink` label, and the `paper`: the image with the ink inpainted."""

    corpus: str
    name: str
    image: NDArray[np.float32]
    ink: NDArray[np.bool_]
    paper: NDArray[np.float32]


def inpaint_ink(image: NDArray[np.float32], ink: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Replace the neighborhood of `ink` by a normalized convolution of the remaining pixels."""
    is_paper = ~ndimage.maximum_filter(ink, 7)
    weight = is_paper.astype(np.float32)
    estimate = np.full_like(image, np.median(image[is_paper]))
    for size in (61, 15):
        local_sum, local_weight = (ndimage.uniform_filter(array, size) for array in (image * weight, weight))
        estimate = (local_sum + 0.02 * estimate) / (local_weight + 0.02)
    return np.where(is_paper, image, estimate)


def read_page(path: Path) -> Page:
    corpus_directory = path.parents[1]
    image = np.asarray(PIL.Image.open(path).convert("L"), np.float32) / 255
    ink = np.asarray(PIL.Image.open(corpus_directory / "labels" / path.name).convert("L")) < 128
    if corpus_directory.name == "pages-smadi":  # Its labels mark the black padding of some images as ink.
        ink &= ~ndimage.grey_opening(image < 0.02, 15)
    return Page(corpus_directory.name, path.stem, image, ink, inpaint_ink(image, ink))


def read_pages(data_directory: Path) -> tuple[list[Page], list[Page]]:
    """Return the training pages and the validation pages. DIBCO 2009 is a test set and is in neither."""
    paths = [path for corpus in CORPUS_WEIGHTS for path in sorted((data_directory / corpus / "images").glob("*.png"))]
    with ThreadPoolExecutor() as executor:
        pages = list(executor.map(read_page, [path for path in paths if not path.stem.startswith(TEST_PREFIX)]))
    return (
        [page for page in pages if page.name not in VALIDATION_NAMES],
        [page for page in pages if page.name in VALIDATION_NAMES],
    )


def compute_page_weights(pages: list[Page]) -> list[float]:
    """Return sampling weights that split each corpus's weight equally among its pages."""
    return [CORPUS_WEIGHTS[page.corpus] / sum(other.corpus == page.corpus for other in pages) for page in pages]
