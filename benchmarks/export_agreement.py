"""How well an export agrees with `predict`, for policies fitted on case 1: python benchmarks/export_agreement.py"""

import tempfile
from pathlib import Path

from protocol import Task, create_parser, print_header, print_row

import ttafit


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--cases", type=int, default=3)
    arguments = argument_parser.parse_args()
    print_header("task", ["mean Dice", "worst case"])
    for task in (Task(name, arguments.suite) for name in arguments.tasks):
        model, images = task.load_model(), task.list_files("images")[3 : 3 + arguments.cases]
        with tempfile.TemporaryDirectory() as directory:
            policy = task.get_policy(arguments.keep)
            exported = ttafit.predict(ttafit.export(model, policy, Path(directory, "adapted.onnx")), images)
            result = ttafit.evaluate(exported, ttafit.predict(model, images, policy), model=model)
        print_row(
            task.name,
            [f"{score:.4f}" for score in (result.mean["dice"], min(case.scores["dice"] for case in result.cases))],
        )


if __name__ == "__main__":
    main()
