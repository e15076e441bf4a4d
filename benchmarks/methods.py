"""Each method's Dice against its budget, on tasks of the suite: python benchmarks/methods.py"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from method_runs import LABEL_FREE_METHODS, METHOD_TITLES, Experiment, add_run_arguments
from protocol import Result, Task, create_parser, print_header, print_row

import ttafit

TASK_NAMES = ["heart-lge", "prostate-hk", "prostate-bidmc", "retina-chase"]
BUDGETS = dict.fromkeys(("opttta", "sagtta", "osatta"), (2000, 6000, 20_000)) | {"search": (1000, 2000, 4500)}
_COLORS = {"opttta": "#E69F00", "sagtta": "#CC79A7", "osatta": "#009E73", "search": "#0072B2"}

type Curves = dict[tuple[str, int | None, bool], list[Result | None]]
"""The result of each task, by method, budget (None is the published schedule) and use of exploitation."""


def create_experiment(name: str, arguments: argparse.Namespace) -> Experiment:
    task = Task(name, arguments.suite)
    load_model = partial(ttafit.load_model, task.get_card_path("-torch"))
    return Experiment(name, load_model, task.list_files("images"), task.list_files("labels"), arguments)


def print_table(names: list[str], baselines: list[Result | None], curves: Curves) -> None:
    def format_cells(results: list[Result | None]) -> list[float | str]:
        scores = [result["dice"] for result in results if result]
        mean = fmean(scores) if len(scores) == len(results) else ""
        return [*(result["dice"] if result else "not run" for result in results), mean]

    print_header("method", ["budget", *names, "mean"])
    print_row("baseline", ["", *format_cells(baselines)])
    for (method, budget, exploit), results in curves.items():
        if any(results):
            title = METHOD_TITLES[method] + ", with exploitation" * exploit
            print_row(title, [f"{budget:,}" if budget else "as published", *format_cells(results)])


def plot_curves(names: list[str], baselines: list[Result | None], curves: Curves) -> Figure:
    figure = Figure((2.8 * len(names), 3.4), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(names), sharey=True, squeeze=False)[0]):
        if baseline := baselines[index]:
            axes.axhline(baseline["dice"], color="grey", linestyle="--", label="baseline")
        for method, title in METHOD_TITLES.items():
            results = [row[index] for key, row in curves.items() if key[0] == method and not key[2]]
            if points := [(result["evaluations"], result["dice"]) for result in results if result]:
                axes.plot(*zip(*points, strict=True), "o-", color=_COLORS[method], label=title, markersize=4)
        axes.set(xscale="log", xlabel="evaluations of the fit", title=names[index], ylim=(-0.03, 0.9))
    figure.axes[0].set_ylabel("Dice on the test cases")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def create_method_parser() -> argparse.ArgumentParser:
    argument_parser = create_parser(__doc__, TASK_NAMES)
    add_run_arguments(argument_parser, view_count=24)
    argument_parser.add_argument("--full", action="store_true", help="add the published schedules, for a GPU")
    argument_parser.add_argument("--plot", type=Path, default=Path("methods-budget.png"), help="the figure to write")
    return argument_parser


def main() -> None:
    arguments = create_method_parser().parse_args()
    experiments = [create_experiment(name, arguments) for name in arguments.tasks]
    baselines, curves = [experiment.measure_baseline() for experiment in experiments], {}
    for method, budgets in BUDGETS.items():
        for budget in budgets + (None,) * (arguments.full and method != "search"):
            for exploit in (False, True) if method in LABEL_FREE_METHODS and budget is None else (False,):
                curves[method, budget, exploit] = [
                    experiment.measure_method(method, budget, exploit=exploit) for experiment in experiments
                ]
    print_table(arguments.tasks, baselines, curves)
    plot_curves(arguments.tasks, baselines, curves).savefig(arguments.plot, dpi=90)


if __name__ == "__main__":
    main()
