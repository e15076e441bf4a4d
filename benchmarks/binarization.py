"""`binarize` beside Otsu and Sauvola on contest pages that it was not trained on: python benchmarks/binarization.py"""

import time
from collections.abc import Callable

import numpy as np
import PIL.Image
from protocol import create_parser, print_header, print_row
from skimage.filters import threshold_otsu, threshold_sauvola

import ttafit
from ttafit.core.image import Array

CORPUS_BY_YEAR = {2014: "pages-dibco", 2016: "pages-dibco2016", 2018: "pages-dibco2018"}
METRICS = {"F-measure": "f_measure", "pseudo-F (skeleton)": "pseudo_f", "PSNR": "psnr", "DRD": "drd"}


def main() -> None:
    arguments, model = create_parser(__doc__).parse_args(), ttafit.load_model("pages")
    methods: dict[str, Callable[[list[Array]], list[Array]]] = {
        "Otsu": lambda pages: [page > threshold_otsu(page) for page in pages],
        "Sauvola": lambda pages: [page > threshold_sauvola(page, 75) for page in pages],
        "ttafit": lambda pages: ttafit.binarize(pages, model=model),
    }
    print_header("set, method", [*METRICS, "megapixels a second"])
    for year, corpus in CORPUS_BY_YEAR.items():
        directory = arguments.suite / "data" / corpus
        image_paths, label_paths = (sorted((directory / name).glob(f"*{year}*")) for name in ("images", "labels"))
        pages = [np.asarray(PIL.Image.open(path).convert("L")) for path in image_paths]
        for name, method in methods.items():
            start_time = time.perf_counter()
            paper_masks = method(pages)
            speed = sum(page.size for page in pages) / 1e6 / (time.perf_counter() - start_time)
            scores = ttafit.evaluate([255 * np.asarray(mask) for mask in paper_masks], label_paths, documents=True).mean
            print_row(f"{year}, {name}", [*(f"{scores[key]:.2f}" for key in METRICS.values()), f"{speed:.1f}"])


if __name__ == "__main__":
    main()
