"""The default method with one part turned off at a time, fitted on case 1: python benchmarks/ablation.py"""

from typing import Any

from protocol import Task, compute_cached, compute_mean, create_parser, print_header, print_row

from ttafit.fitting.search.options import SearchOptions

_TASKS = ("prostate-hk", "pages-smadi")
_VARIANTS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "corrector": {"options": {"corrector_steps": 0}},
    "post-processing": {"views_only": True},
} | {
    name.removeprefix("use_").replace("_", " "): {"options": {name: False}}
    for name in SearchOptions.model_fields
    if name.startswith("use_")
}


def main() -> None:
    arguments = create_parser(__doc__, _TASKS).parse_args()
    tasks = [Task(name, arguments.suite) for name in arguments.tasks]
    print_header("without", [*arguments.tasks, "mean"])
    for part, options in _VARIANTS.items():
        row = [
            compute_cached(arguments.keep, f"{task.name} without {part}", task.fit_and_test, [1], **options)
            for task in tasks
        ]
        print_row(part, [*(result["dice"] for result in row), compute_mean(row, "dice")])


if __name__ == "__main__":
    main()
