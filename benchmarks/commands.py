"""Each command beside its Python function: python benchmarks/commands.py"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from processes import TTAFIT, copy_cohort, measure_process
from protocol import Task, create_parser, print_header, print_row

import ttafit

_TASKS, _CASE_COUNTS = ("wnet-chase", "pages-phibd"), (2, 20)


def list_calls(task: Task, count: int, directory: Path) -> list[tuple[str, str, dict[str, Any]]]:
    """Return each call's title, command and arguments. Later calls read the outputs of earlier ones."""
    images, labels = copy_cohort(task, count, directory)
    inputs = {"model": task.get_card_path(), "images": images}
    policy, is_page = directory / "cli" / "policy.json", task.name.startswith("pages")
    scoring = {"predictions": directory / "cli" / "masks", "labels": labels}
    return [
        ("suggest", "suggest", inputs),
        ("fit", "fit", inputs | {"labels": min(labels.iterdir()), "out": "policy.json"}),
        ("predict", "predict", inputs | {"out": "baseline"}),
        ("predict --policy", "predict", inputs | {"policy": policy, "out": "masks"}),
        (
            "evaluate" + " --documents" * is_page,
            "evaluate",
            scoring | ({"documents": True} if is_page else {"model": task.get_card_path()}),
        ),
        ("measure", "measure", {"predictions": scoring["predictions"], "model": task.get_card_path()}),
        ("report", "report", inputs | {"policy": policy, "labels": labels, "out": "report.html"}),
        ("export", "export", {"model": task.get_card_path(), "policy": policy, "out": "adapted.onnx"}),
        *[("binarize", "binarize", {"pages": images, "out": "clean"})] * is_page,
        *[("train --steps 50", "train", {"images": images, "labels": labels, "steps": 50, "out": "model"})] * is_page,
    ]


def time_both_interfaces(command_name: str, arguments: dict[str, Any], directory: Path) -> str:
    def get_arguments(interface: str) -> dict[str, Any]:
        (directory / interface).mkdir(exist_ok=True)
        return arguments | ({"out": directory / interface / arguments["out"]} if "out" in arguments else {})

    command_line = [
        token for key, value in get_arguments("cli").items() for token in (f"--{key}", value) if token is not True
    ]
    command_seconds, _ = measure_process(*TTAFIT, command_name, *command_line[command_name == "binarize" :])
    function, keywords = getattr(ttafit, command_name), get_arguments("python")
    start_time = time.perf_counter()
    function(**keywords)
    return f"{command_seconds:.1f} / {time.perf_counter() - start_time:.1f}"


def main() -> None:
    argument_parser = create_parser(__doc__, _TASKS)
    argument_parser.add_argument("--cases", type=int, nargs="+", default=_CASE_COUNTS, help="cohort sizes")
    arguments = argument_parser.parse_args()
    ratio = measure_process(sys.executable, "-c", "import torch")[0] / measure_process(*TTAFIT, "--help")[0]
    with tempfile.TemporaryDirectory() as temporary_directory:
        demo, _ = measure_process(*TTAFIT, "demo", "--out", Path(temporary_directory, "demo"))
    print(f"`import torch` takes {ratio:.0f} times as long as --help. The demo takes {demo:.0f} s.\n")
    columns: dict[str, dict[str, str]] = {}
    for name in arguments.tasks:
        for count in arguments.cases:
            with tempfile.TemporaryDirectory() as temporary_directory:
                columns[f"{name}, {count} cases"] = {
                    title: time_both_interfaces(command_name, arguments, Path(temporary_directory))
                    for title, command_name, arguments in list_calls(
                        Task(name, arguments.suite), count, Path(temporary_directory)
                    )
                }
    print_header("seconds", list(columns))
    for title in dict.fromkeys(title for column in columns.values() for title in column):
        print_row(f"`{title}`", [column.get(title, "") for column in columns.values()])


if __name__ == "__main__":
    main()
