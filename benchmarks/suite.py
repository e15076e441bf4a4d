"""The default method under the suite's protocol: python benchmarks/suite.py [--cases 1] [--budget 500]"""

from collections.abc import Sequence

import numpy as np
from protocol import PUBLISHED_TASKS, Result, Task, compute_cached, compute_mean, create_parser, print_header, print_row
from scipy.stats import spearmanr


def pool_values(results: Sequence[Result], key: str) -> list[float]:
    return [value for result in results for value in result[key]]


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--seed", type=int, default=0, help="the seed of every fit")
    argument_parser.add_argument("--budget", type=int, help="model evaluations per fit")
    argument_parser.add_argument("--cases", type=int, nargs="+", default=[1, 2, 3], help="the case to fit on, in turn")
    argument_parser.add_argument("--labels-only", action="store_true", help="hide the model's probabilities")
    arguments = argument_parser.parse_args()
    options = {"seed": arguments.seed, "budget": arguments.budget, "labels_only": arguments.labels_only}
    titles = ["baseline", "fitted", *(f"case {case}" for case in arguments.cases), "views", "median volume / label"]
    print_header("task", titles)
    rows, all_fits, gains = {}, [], []
    for task in (Task(name, arguments.suite) for name in arguments.tasks):
        baseline = compute_cached(arguments.keep, f"{task.name} baseline", task.test, task.load_model())["dice"]
        fits = [task.get_case_result(arguments.keep, case, **options) for case in arguments.cases]
        volume_ratio = 1 + float(np.median(pool_values(fits, "volume_errors"))) / 100
        scores = [fit["dice"] for fit in fits]
        rows[task.name] = [baseline, compute_mean(fits, "dice"), *scores, compute_mean(fits, "views"), volume_ratio]
        print_row(task.name, rows[task.name])
        all_fits += fits
        gains += [score - baseline for score in scores]
    for title, is_published in (("small models", False), ("published models", True)):
        if group := [row for name, row in rows.items() if (name in PUBLISHED_TASKS) == is_published]:
            print_row(f"**mean, {title}**", np.mean(group, axis=0))
    correlation = spearmanr(pool_values(all_fits, "cases"), pool_values(all_fits, "qualities")).statistic
    print(f"\nLowest gain over the baseline: {min(gains):+.3f}.")
    print(f"Rank correlation of the quality estimate with Dice, pooled: {correlation:.3f}.")
    print(f"Longest fit: {max(fit['fit_seconds'] for fit in all_fits):.0f} s of CPU time, with the model's.")


if __name__ == "__main__":
    main()
