"""The suite's tasks, and its protocol: fit on the first cases, and test on cases 4 to 15. Seconds are of CPU time."""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ttafit
from ttafit.api.predictor_factory import create_predictor
from ttafit.core.image import Array
from ttafit.inferers.base import PIXELS_PER_EVALUATION
from ttafit.io.formats import read_pages
from ttafit.models.model import Model

TASKS = {
    "prostate-hk": ("prostate", "prostate-hk"),
    "prostate-bidmc": ("prostate", "prostate-bidmc"),
    "robust-bidmc": ("prostate-robust", "prostate-bidmc"),
    "heart-lge": ("heart", "heart-lge"),
    "cells-cellavision": ("cells", "cells-cellavision"),
    "retina-chase": ("retina", "retina-chase"),
    "lungs-montgomery": ("lungs", "lungs-montgomery"),
    "pages-bickley": ("pages", "pages-bickley"),
    "pages-smadi": ("pages", "pages-smadi"),
    "pages-monk": ("pages", "pages-monk"),
    "pages-phibd": ("pages", "pages-phibd"),
    "wnet-chase": ("wnet", "fundus-chase"),
    "wnet-native-chase": ("wnet-native", "fundus-chase"),
    "deepseg-spinal": ("deepseg-gm", "spinal-gm"),
    "meshnet-ibsr": ("meshnet", "brain-ibsr"),
    "sinet-fudan": ("sinet", "people-fudan"),
}
UNSEEN_TASKS = {
    "robust-hk": ("prostate-robust", "prostate-hk"),
    "pages-dibco": ("pages", "pages-dibco"),
}
"""Pairings that no default was chosen on. Of pages-dibco, only the last ten pages are new to the model."""
PUBLISHED_TASKS = ("wnet-chase", "wnet-native-chase", "deepseg-spinal", "meshnet-ibsr", "sinet-fudan")
Result = dict[str, Any]


@dataclass(frozen=True)
class Task:
    name: str
    suite: Path

    def get_card_path(self, suffix: str = "") -> Path:
        return self.suite / "models" / f"{(TASKS | UNSEEN_TASKS)[self.name][0]}{suffix}.toml"

    def list_files(self, directory_name: str) -> list[Path]:
        paths = sorted((self.suite / "data" / (TASKS | UNSEEN_TASKS)[self.name][1] / directory_name).iterdir())
        return paths[-10:] if self.name == "pages-dibco" else paths[:15]

    def load_model(self, *, labels_only: bool = False) -> Model:
        model = ttafit.load_model(self.get_card_path())
        if labels_only:
            run = model.backend.run_batches
            model.backend.run_batches = lambda batches: [output.max(1).indices for output in run(batches)]  # type: ignore[method-assign]
            return model.extend_card(output="labels")
        return model

    def fit(self, model: Model, cases: Sequence[int], **options: Any) -> tuple[ttafit.Policy, Result]:
        images, labels = ([self.list_files(name)[case - 1] for case in cases] for name in ("images", "labels"))
        start_time = time.process_time()
        policy = ttafit.fit(model, images, labels, unlabelled=self.list_files("images")[3:], **options)
        assert policy.fit
        return policy, {"fit_seconds": time.process_time() - start_time, "evaluations": policy.fit.evaluations}

    def test(self, model: Model, policy: ttafit.Policy | None = None, **options: Any) -> Result:
        images = [next(read_pages(path)) for path in self.list_files("images")[3:]]
        predictor = create_predictor(model, policy, read_reference=lambda: images[0], **options)
        start_time, start_count = time.process_time(), predictor.view_predictor.evaluation_count
        predictions = [predictor.predict_images([predictor.prepare_image(image)])[0] for image in images]
        seconds = time.process_time() - start_time
        pixel_count = (predictor.view_predictor.evaluation_count - start_count) * PIXELS_PER_EVALUATION
        masks, labels = [entry.mask for entry in predictions], self.list_files("labels")[3:]
        cases = ttafit.evaluate(masks, labels, model=self.get_card_path()).cases
        dice = [case.scores["dice"] for case in cases]
        return {
            "dice": float(np.mean(dice)),
            "cases": dice,
            "qualities": [entry.quality for entry in predictions],
            "volume_errors": [case.scores["volume_error_percent"] for case in cases],
            "views": pixel_count / sum(int(np.prod(image.shape)) for image in images),
            "predict_seconds": seconds,
        }

    def fit_and_test(self, cases: Sequence[int], *, labels_only: bool = False, **options: Any) -> Result:
        model = self.load_model(labels_only=labels_only)
        policy, cost = self.fit(model, cases, **options)
        return cost | self.test(model, policy) | {"policy": policy.model_dump(mode="json")}

    def get_case_result(self, cache_directory: Path | None, case: int, **options: Any) -> Result:
        """Return `fit_and_test` on one case, from the cache if any benchmark has stored it."""
        name = " ".join([self.name, *(f"{key}={value}" for key, value in options.items() if value), f"case {case}"])
        return compute_cached(cache_directory, name, self.fit_and_test, [case], **options)

    def get_policy(self, cache_directory: Path | None) -> ttafit.Policy:
        """Return the default policy for case 1."""
        return ttafit.Policy.model_validate(self.get_case_result(cache_directory, 1)["policy"])


def create_parser(description: str | None, tasks: Iterable[str] = TASKS) -> argparse.ArgumentParser:
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("--suite", type=Path, default=Path(__file__).parents[2] / "shared" / "suite")
    argument_parser.add_argument(
        "--tasks", nargs="+", choices=TASKS | UNSEEN_TASKS, default=list(tasks), metavar="TASK"
    )
    argument_parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="cache each result here, and reuse cached ones"
    )
    return argument_parser


def compute_cached(
    directory: Path | None, name: str, measure: Callable[..., Result], *arguments: Any, **options: Any
) -> Result:
    if directory and (directory / f"{name}.json").exists():
        return json.loads((directory / f"{name}.json").read_text())
    result = measure(*arguments, **options)
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{name}.json").write_text(json.dumps(result))
    return result


def compute_mean(results: Iterable[Result], key: str) -> float:
    return float(np.nanmean([result[key] for result in results]))


def print_row(name: str, cells: Iterable[float | str] | Array) -> None:
    print(
        "|", name, "|", " | ".join(cell if isinstance(cell, str) else f"{cell:.3f}" for cell in cells), "|", flush=True
    )


def print_header(first: str, titles: Sequence[str]) -> None:
    print_row(first, titles)
    print("|---" * (1 + len(titles)) + "|")
