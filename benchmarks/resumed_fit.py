"""A fit on case 1 that is resumed with case 2, beside a fresh fit on both: python benchmarks/resumed_fit.py"""

import numpy as np
from protocol import Task, compute_cached, create_parser, print_header, print_row

import ttafit


def main() -> None:
    arguments, rows = create_parser(__doc__).parse_args(), []
    print_header("task", ["case 1", "resumed", "fresh", "evaluations, resumed / fresh"])
    for task in (Task(name, arguments.suite) for name in arguments.tasks):
        first = task.get_case_result(arguments.keep, 1)
        policy = ttafit.Policy.model_validate(first["policy"])
        resumed = compute_cached(arguments.keep, f"{task.name} resumed", task.fit_and_test, [1, 2], resume_from=policy)
        fresh = compute_cached(arguments.keep, f"{task.name} fresh", task.fit_and_test, [1, 2])
        rows.append([first["dice"], resumed["dice"], fresh["dice"], resumed["evaluations"] / fresh["evaluations"]])
        print_row(task.name, rows[-1])
    print_row("**mean**", np.mean(rows, axis=0))


if __name__ == "__main__":
    main()
