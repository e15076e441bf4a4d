"""The binarization poster's experiment, sized for two cores: python benchmarks/poster.py

The auto-encoder trains from random weights on a corpus's first two pages and validates on the third. A policy is fitted
on the validation labels alone. The test pools the central 512 × 512 pixels of up to four other pages.
"""

import tempfile
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np
import PIL.Image
from protocol import Result, compute_cached, compute_mean, create_parser, print_header, print_row

import ttafit
from ttafit.core.image import Array
from ttafit.metrics.documents import compute_f_measure
from ttafit.policy.schema import AggregationMode

CORPORA = ("pages-dibco", "pages-bickley", "pages-smadi", "pages-monk", "pages-phibd")
_CROP_SIZE, _IGNORE_LABEL = 512, 128


def read_center(path: Path) -> Array:
    page = np.asarray(PIL.Image.open(path).convert("L"))
    top, left = (max(0, (length - _CROP_SIZE) // 2) for length in page.shape)
    return page[top : top + _CROP_SIZE, left : left + _CROP_SIZE]


def measure_corpus(corpus: Path, patch_count: int, augment: bool, steps: int, views: int, budget: int) -> Result:
    images, labels = (sorted((corpus / name).iterdir()) for name in ("images", "labels"))
    pages = [read_center(path) for path in images[3:7]]
    ink = np.concatenate([read_center(path).ravel() < 128 for path in labels[3:7]])
    with tempfile.TemporaryDirectory() as directory:
        result = ttafit.train(
            images[:3], labels[:3], directory, patches=patch_count or None, init="random", augment=augment, steps=steps
        )
        model = ttafit.load_model(result.card)
    label = np.full(result.validation_patches[0].page.label.shape, _IGNORE_LABEL, np.uint8)
    for patch in result.validation_patches:
        label[patch.region.slices] = 255 * (patch.page.label[patch.region.slices] == 0)
    policy = ttafit.fit(
        model,
        images[2],
        label[0],
        ignore_label=_IGNORE_LABEL,
        unlabelled=pages,
        budget=budget,
        options={"corrector_steps": 0},
    )
    options_by_name = {
        "none": {},
        **{merge: {"tta": "random", "views": views, "merge": merge} for merge in get_args(AggregationMode)},
        "policy": {"policy": policy},
    }
    return {
        name: compute_f_measure(~np.concatenate(ttafit.binarize(pages, model=model, **options), axis=None), ink)
        for name, options in options_by_name.items()
    }


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--patches", type=int, nargs="+", default=[1, 0], help="patch counts; 0 is all")
    argument_parser.add_argument("--steps", type=int, default=300, help="the maximum number of optimizer steps")
    argument_parser.add_argument("--views", type=int, default=8, help="the number of random views")
    argument_parser.add_argument("--budget", type=int, default=1500, help="the evaluations of each fit")
    arguments = argument_parser.parse_args()
    columns = ["none", *get_args(AggregationMode), "policy"]
    print_header("patches, training", columns)
    for patch_count, augment in product(arguments.patches, (False, True)):
        name = f"{patch_count or 'all'}, {'augmented' if augment else 'not augmented'}"
        settings = (patch_count, augment, arguments.steps, arguments.views, arguments.budget)
        results = [
            compute_cached(
                arguments.keep, f"poster {corpus} {name}", measure_corpus, arguments.suite / "data" / corpus, *settings
            )
            for corpus in CORPORA
        ]
        print_row(name, [f"{compute_mean(results, column):.1f}" for column in columns])


if __name__ == "__main__":
    main()
