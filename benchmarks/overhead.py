"""The fraction of time outside the model, from files to files and start-up aside: python benchmarks/overhead.py"""

import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from protocol import TASKS, UNSEEN_TASKS, Task, create_parser, print_header, print_row

import ttafit
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model


def wrap_as_function(model: Model) -> Model:
    """On one core. It stands for a server or a GPU, which leave cores free too."""
    keys = model.card.model_dump(exclude_unset=True, exclude={"model"})
    return ttafit.load_model(lambda batch: model.backend.run_batches([Batch(torch.from_numpy(batch))])[0], **keys)


def measure_overhead(model: Model, work: Callable[[], object]) -> str:
    """Return the fraction of CPU time for a thread-safe model, and otherwise of elapsed time."""
    model_clock, total_clock = (
        (time.thread_time, time.process_time) if model.backend.capabilities.is_thread_safe else [time.monotonic] * 2
    )
    run_batches, lock, model_seconds = model.backend.run_batches, threading.Lock(), [0.0]

    def run_timed(batches: Sequence[Any]) -> Any:
        start_time = model_clock()
        results = run_batches(batches)
        with lock:
            model_seconds[0] += model_clock() - start_time
        return results

    model.backend.run_batches, start_time = run_timed, total_clock()
    work()
    model.backend.run_batches = run_batches
    return f"{1 - model_seconds[0] / (total_clock() - start_time):.0%}"


def measure_task(task: Task, model: Model, directory: Path) -> list[str]:
    images, policy = task.list_files("images"), directory / "policy.json"
    ttafit.fit(model, images[:4], task.list_files("labels")[0], budget=300)  # Start-up.
    results = [measure_overhead(model, partial(task.fit, model, [1], out=policy))]
    for index, options in enumerate(({}, {"tta": "d4"}, {"policy": policy})):
        predict = partial(ttafit.predict, model, images[3:], out=directory / str(index), **options)
        results.append(measure_overhead(model, predict))
    return results


def main() -> None:
    options = create_parser(__doc__, TASKS | UNSEEN_TASKS)
    options.add_argument("--function", action="store_true", help="pass the model as a NumPy function")
    arguments = options.parse_args()
    print_header("task", ["`fit`", "`predict`", "`--tta d4`", "`--policy`"])
    for task in (Task(name, arguments.suite) for name in arguments.tasks):
        with tempfile.TemporaryDirectory() as directory:
            print_row(
                task.name,
                measure_task(
                    task,
                    wrap_as_function(task.load_model()) if arguments.function else task.load_model(),
                    Path(directory),
                ),
            )


if __name__ == "__main__":
    main()
