"""Fitted policies beside ttach's eight views, start-up aside: uv run --with ttach benchmarks/policy_speed.py"""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from peer_process import create_peer_predictor
from protocol import Task, create_parser, print_header, print_row

import ttafit


def time_prediction(
    task: Task, predict: Callable[[Sequence[Path], Path], object], directory: Path
) -> tuple[float, float]:
    """Seconds and Dice, from files to files, after one case to warm up."""
    predict(task.list_files("images")[:1], directory / "first")
    start_time = time.perf_counter()
    predict(task.list_files("images")[3:], directory / "masks")
    seconds = time.perf_counter() - start_time
    return seconds, ttafit.evaluate(
        directory / "masks", task.list_files("labels")[3:], model=task.get_card_path()
    ).mean["dice"]


def compare_with_ttach(task: Task, cache_directory: Path | None, directory: Path) -> list[float]:
    policy = task.get_policy(cache_directory)
    predict = partial(ttafit.predict, ttafit.load_model(task.get_card_path("-torch")), policy=policy)
    ttafit_result = time_prediction(task, lambda images, out: predict(images, out=out), directory / "ttafit")
    peer_result = time_prediction(
        task, create_peer_predictor("ttach", task.get_card_path("-torch")), directory / "ttach"
    )
    return [ttafit_result[0], peer_result[0], ttafit_result[1], peer_result[1]]


def main() -> None:
    arguments, rows = create_parser(__doc__).parse_args(), []
    print_header("task", ["policy (s)", "ttach against it", "policy's Dice", "ttach's Dice"])
    for name in arguments.tasks:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(row := compare_with_ttach(Task(name, arguments.suite), arguments.keep, Path(directory)))
        print_row(name, [f"{row[0]:.1f}", f"{row[1] / row[0]:.1f}", *row[2:]])
    ttafit_result, peer_result, *dice = np.mean(rows, axis=0)
    print_row("**mean**", [f"{ttafit_result:.1f}", f"{peer_result / ttafit_result:.1f}", *dice])


if __name__ == "__main__":
    main()
