"""Fits with bare ONNX files beside fits with their correct cards: python benchmarks/input_configuration.py"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from protocol import Task, compute_cached, create_parser, print_header, print_row

import ttafit
from ttafit.core.card import read_card
from ttafit.fitting.input_configuration import configure_input
from ttafit.inference.dataset import read_dataset
from ttafit.inference.probing import probe_model
from ttafit.models.model import Model

BUDGET, TOLERANCE = 4500, 0.03


@dataclass(frozen=True)
class BareTask(Task):
    """With a `reordered_directory`, its volumes are stored there with their axes permuted, and two reversed."""

    reordered_directory: Path | None = None

    def load_model(self, *, labels_only: bool = False) -> Model:
        card_path = self.get_card_path()
        return ttafit.load_model(card_path.with_name(read_card(str(card_path))[0].model))

    def list_files(self, directory_name: str) -> list[Path]:
        paths = super().list_files(directory_name)
        if not self.reordered_directory:
            return paths
        if not (directory := self.reordered_directory / directory_name).exists():
            directory.mkdir()
            for path in paths:
                volume = nibabel.load(path).as_reoriented(np.array([[1, -1], [2, 1], [0, -1]]))
                nibabel.save(volume, directory / path.name)
        return [directory / path.name for path in paths]


def compare_baselines(task: Task, bare_task: BareTask) -> tuple[float, float, dict[str, Any]]:
    """Return the baseline's Dice on cases 4 to 6 with the card and with the keys that case 1 selects, and the keys."""
    images, labels, model = bare_task.list_files("images"), bare_task.list_files("labels"), bare_task.load_model()
    dataset = read_dataset(model, images[0], labels[0], images[3:7])
    keys = configure_input(probe_model(model, dataset.first_image)[0].model, (), dataset, None, BUDGET).keys
    card_dice, bare_dice = (
        ttafit.evaluate(ttafit.predict(entry, images[3:6]), labels[3:6], model=task.get_card_path()).mean["dice"]
        for entry in (task.load_model(), ttafit.load_model(model, **keys))
    )
    return card_dice, bare_dice, keys


def compare_fits(task: Task, bare_task: BareTask, cache_directory: Path | None) -> tuple[float, float, dict[str, Any]]:
    name = f"{task.name} bare" + " reordered" * bool(bare_task.reordered_directory)
    bare = compute_cached(cache_directory, name, bare_task.fit_and_test, [1])
    return task.get_case_result(cache_directory, 1)["dice"], bare["dice"], bare["policy"]["model"]["keys"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--reorder", action="store_true", help="only volumes, stored in another axis order")
    parser.add_argument("--baseline", action="store_true", help="compare the baselines, without a fit")
    arguments, differences = parser.parse_args(), []
    print_header("task", ["card", "bare", "selected keys"])
    for task in (Task(name, arguments.suite) for name in arguments.tasks):
        if arguments.reorder and ".nii" not in task.list_files("images")[0].name:
            continue
        with tempfile.TemporaryDirectory() as directory:
            bare_task = BareTask(task.name, task.suite, Path(directory) if arguments.reorder else None)
            card_dice, bare_dice, keys = (
                compare_baselines(task, bare_task)
                if arguments.baseline
                else compare_fits(task, bare_task, arguments.keep)
            )
        print_row(task.name, [card_dice, bare_dice, json.dumps(keys)])
        differences.append(bare_dice - card_dice)
    print(f"\nAt most {TOLERANCE} below the card: {np.sum(np.array(differences) >= -TOLERANCE)} of {len(differences)}.")


if __name__ == "__main__":
    main()
