"""The accuracy of classifiers before and after a fit, also with imbalanced classes: python benchmarks/classification.py

Each trial labels one image per class, and is scored on the other images, which `fit` receives without labels.
"""

import argparse
import hashlib
import shelve
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from protocol import print_header, print_row
from torch import Tensor

import ttafit
from ttafit.models.backends.base import Backend, Batch
from ttafit.models.model import Model

COHORTS = ("objects-edges", "uci-digits", "mnist")
SCENARIOS = ("balanced", "five labels", "half of the classes rare", "one class frequent", "best class frequent")
"""The last three keep a tenth of each rare class. The best class is the one with the baseline's highest recall."""


@dataclass(frozen=True)
class CachedBackend:
    """Trials share most of their model inputs."""

    backend: Backend
    cache: MutableMapping[str, Any]

    @property
    def capabilities(self) -> Any:
        return self.backend.capabilities

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        return [torch.stack([self._run_image(image) for image in batch.pixels]) for batch in batches]

    def _run_image(self, image: Tensor) -> Tensor:
        if (key := hashlib.sha1(image.numpy().tobytes()).hexdigest()) not in self.cache:
            self.cache[key] = self.backend.run_batches([Batch(image[None])])[0][0].numpy()
        return torch.from_numpy(self.cache[key])


def load_cohort(
    name: str, arguments: argparse.Namespace, cache: MutableMapping[str, Any]
) -> tuple[Model, list[Any], list[int]]:
    if name != "objects-edges":
        from digit_cohorts import create_digit_cohorts

        model, cohorts = create_digit_cohorts(arguments.keep)
        return model, *cohorts[name]
    model = ttafit.load_model(arguments.suite / "models" / "objects.toml")
    paths = sorted((arguments.suite / "data" / name / "images").glob("*/*"))
    classes = [model.card.class_names.index(path.parent.name) for path in paths]
    return replace(model, backend=CachedBackend(model.backend, cache)), paths, classes


def split_cohort(classes: Sequence[int], scenario: str, trial: int, best_class: int) -> tuple[list[int], list[int]]:
    """Return the indices of the labelled and of the test images. Trial 0 labels the first image of each class."""
    members = [np.roll(np.flatnonzero(np.equal(classes, index)), -trial).tolist() for index in range(max(classes) + 1)]
    order = np.random.default_rng(trial).permutation(len(members)).tolist()
    frequent_classes = {
        "half of the classes rare": order[::2],
        "one class frequent": order[:1],
        "best class frequent": [best_class],
    }.get(scenario, order)
    labeled = [members[index][0] for index in sorted(order[:5] if scenario == "five labels" else order)]
    counts = [len(entry) if index in frequent_classes else len(entry) // 10 for index, entry in enumerate(members)]
    return labeled, [index for entry, count in zip(members, counts, strict=True) for index in entry[1 : 1 + count]]


def run_trials(
    model: Model, images: list[Any], classes: list[int], scenario: str, trial_count: int
) -> Iterator[dict[str, float]]:
    baseline = ttafit.predict(model, images)
    recalls = [scores["recall"] for scores in ttafit.evaluate(baseline, classes).class_means.values()]
    for trial in range(trial_count):
        labeled, tested = split_cohort(classes, scenario, trial, int(np.argmax(recalls)))
        test_images, test_classes = [images[index] for index in tested], [classes[index] for index in tested]
        policy = ttafit.fit(
            model, [images[index] for index in labeled], [classes[index] for index in labeled], unlabelled=test_images
        )
        before, after = (
            ttafit.evaluate(result, test_classes).mean
            for result in (baseline.select_images(tested), ttafit.predict(model, test_images, policy))
        )
        yield {
            "baseline": before["accuracy"],
            "policy": after["accuracy"],
            "calibration error before": before["calibration_error"],
            "after": after["calibration_error"],
            "views": len(policy.views),
            "evaluations": policy.fit.evaluations,
            "improved": policy.fit.verdict == "improved",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=Path, default=Path(__file__).parents[2] / "shared" / "suite")
    parser.add_argument("--cohorts", nargs="+", choices=COHORTS, default=COHORTS)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--trials", type=int, default=3, help="each labels other images")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="cache the outputs of the ResNet here")
    arguments = parser.parse_args()
    columns = ["baseline", "policy", "calibration error before", "after"]
    print_header("cohort", ["scenario", *columns, "worst change", "improved", "most views", "most evaluations"])
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    with shelve.open(arguments.keep / "outputs") if arguments.keep else nullcontext({}) as cache:
        for name in arguments.cohorts:
            cohort = load_cohort(name, arguments, cache)
            for scenario in arguments.scenarios:
                trials = list(run_trials(*cohort, scenario, arguments.trials))
                cells = [
                    *(fmean(trial[key] for trial in trials) for key in columns),
                    f"{min(trial['policy'] - trial['baseline'] for trial in trials):+.3f}",
                    f"{sum(trial['improved'] for trial in trials)} of {len(trials)}",
                    *(f"{max(trial[key] for trial in trials):,}" for key in ("views", "evaluations")),
                ]
                print_row(name, [scenario, *cells])


if __name__ == "__main__":
    main()
