"""Simulate one round of the correction loop: correct the two cases that ttafit ranks first, or two at random.

A policy is fitted on one labelled case. Two of the cases 4 to 15 are then replaced by their labels, and the fit is
resumed on all three. Two gains in mean Dice over the first policy are reported:

- delivered: on the whole cohort, as the user would save them, in which a corrected case has a Dice of 1;
- uncorrected: on the cases that neither the ranked nor the random choice corrected, which isolates the new policy.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from protocol import TASKS

import ttafit

COHORT = slice(3, 15)
CORRECTION_COUNT = 2


def simulate_round(suite: Path, task: str, first_index: int, budget: int | None, draw_count: int) -> dict:
    """Return the Dice of each cohort case under the first policy, and after each choice of cases to correct."""
    model_name, cohort_name = TASKS[task]
    model = ttafit.load_model(suite / "models" / f"{model_name}.toml")
    images, labels = (sorted((suite / "data" / cohort_name / name).iterdir()) for name in ("images", "labels"))
    cohort_images, cohort_labels = images[COHORT], labels[COHORT]

    def fit_policy(corrected: list[int], resume_from: ttafit.Policy | None = None) -> ttafit.Policy:
        fit_labels = [labels[first_index], *(cohort_labels[index] for index in corrected)]
        return ttafit.fit(
            model,
            [images[first_index], *cohort_images],
            fit_labels,
            budget=budget,
            complete=True,
            resume_from=resume_from,
        )

    def score_policy(policy: ttafit.Policy) -> list[float]:
        result = ttafit.evaluate(ttafit.predict(model, cohort_images, policy), cohort_labels, model=model)
        return [case.scores["dice"] for case in result.cases]

    first_policy = fit_policy([])
    review_order = [item.name for item in ttafit.report(model, first_policy, cohort_images).review_items]
    names = [path.name.partition(".")[0] for path in cohort_images]
    rng = np.random.default_rng([first_index, *task.encode()])
    choices = [[names.index(name) for name in review_order[:CORRECTION_COUNT]]]
    choices += [rng.choice(len(names), CORRECTION_COUNT, replace=False).tolist() for _ in range(draw_count)]
    ranked, *draws = (
        {"corrected": choice, "dice": score_policy(fit_policy(choice, first_policy))} for choice in choices
    )
    return {"first": score_policy(first_policy), "ranked": ranked, "random": draws}


def compute_gains(result: dict) -> np.ndarray:
    """Return the delivered gains (ranked, random) and the uncorrected gains (ranked, random), averaged over draws."""
    first_dice, gains = np.array(result["first"]), []
    for draw in result["random"]:
        choices = (result["ranked"], draw)
        is_corrected = [np.isin(np.arange(len(first_dice)), choice["corrected"]) for choice in choices]
        delivered = [np.where(mask, 1, choice["dice"]) for mask, choice in zip(is_corrected, choices, strict=True)]
        changes, is_uncorrected = np.array(delivered) - first_dice, ~np.logical_or(*is_corrected)
        gains.append([*changes.mean(1), *changes[:, is_uncorrected].mean(1)])
    return np.mean(gains, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", type=Path, default=Path(__file__).parents[2] / "shared" / "suite", help="the suite")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    parser.add_argument("--cases", nargs="+", type=int, default=[1, 2, 3], help="the first labelled case of each run")
    parser.add_argument("--draws", type=int, default=3, help="random choices per run (default 3)")
    parser.add_argument("--budget", type=int, help="model evaluations per fit (default: that of fit)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="store each run here, and reuse stored runs")
    arguments = parser.parse_args()
    print("| task | delivered, ranked | delivered, random | uncorrected, ranked | uncorrected, random |")
    print("|---" * 5 + "|")
    task_gains = []
    for task in arguments.tasks:
        gains = []
        for case_number in arguments.cases:
            path = arguments.keep and arguments.keep / f"{task}-{case_number}-{arguments.budget}-{arguments.draws}.json"
            if path and path.exists():
                result = json.loads(path.read_text())
            else:
                result = simulate_round(arguments.suite, task, case_number - 1, arguments.budget, arguments.draws)
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(result))
            gains.append(compute_gains(result))
        task_gains.append(np.mean(gains, 0))
        print_gains(task, task_gains[-1])
    print_gains("**mean**", np.mean(task_gains, 0))


def print_gains(title: str, gains: np.ndarray) -> None:
    print(f"| {title} | {' | '.join(f'{gain:+.3f}' for gain in gains)} |", flush=True)


if __name__ == "__main__":
    main()
