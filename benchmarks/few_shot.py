"""One-patch training from meta-learned and from random weights, leaving one corpus out.

For each corpus, write WEIGHTS/without-CORPUS.safetensors with `training/meta_train.py --exclude CORPUS`, then run
python benchmarks/few_shot.py WEIGHTS. Each trial trains on one patch of a page, validates on the center of the next
page, and is tested on the centers of up to eight other pages.
"""

import tempfile
from pathlib import Path

import numpy as np
from poster import read_center
from protocol import create_parser, print_header, print_row

import ttafit
from ttafit.metrics.documents import compute_f_measure

TEST_PAGE_COUNT = 8


def run_trial(corpus_directory: Path, page_index: int, init: str | Path, steps: int) -> float:
    """Return the mean F-measure over the test pages."""
    image_paths = sorted((corpus_directory / "images").iterdir())
    paths = image_paths[page_index:] + image_paths[:page_index]
    paths = paths[:2] + paths[2 :: max(1, (len(paths) - 2) // TEST_PAGE_COUNT)][:TEST_PAGE_COUNT]
    images, labels = (
        [read_center(corpus_directory / name / path.name) for path in paths] for name in ("images", "labels")
    )
    with tempfile.TemporaryDirectory() as directory:
        card = ttafit.train(images[:2], labels[:2], directory, patches=1, init=init, steps=steps).card
        paper_masks = ttafit.binarize(images[2:], model=card)
    return float(
        np.mean([compute_f_measure(~mask, label < 128) for mask, label in zip(paper_masks, labels[2:], strict=True)])
    )


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("weights", type=Path, help="the directory of the without-CORPUS.safetensors files")
    argument_parser.add_argument("--trials", type=int, default=3, help="the number of training pages per corpus")
    argument_parser.add_argument("--steps", type=int, default=1500, help="the maximum number of optimizer steps")
    arguments = argument_parser.parse_args()
    print_header("corpus left out, trial", ["random", "meta-learned", "ratio of the errors"])
    scores = []
    for weights_path in sorted(arguments.weights.glob("without-*.safetensors")):
        directory = arguments.suite / "data" / weights_path.stem.removeprefix("without-")
        page_count = len(list((directory / "images").iterdir()))
        for trial in range(arguments.trials):
            page_index = trial * page_count // arguments.trials
            scores.append(
                [run_trial(directory, page_index, init, arguments.steps) for init in ("random", weights_path)]
            )
            print_scores(f"{directory.name}, {trial + 1}", *scores[-1])
    print_scores("mean", *np.mean(scores, 0))


def print_scores(name: str, random_score: float, meta_score: float) -> None:
    print_row(name, [f"{random_score:.1f}", f"{meta_score:.1f}", f"{(100 - meta_score) / (100 - random_score):.2f}"])


if __name__ == "__main__":
    main()
