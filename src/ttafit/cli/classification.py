"""The output of `predict` and `evaluate` for a classifier."""

import json
from argparse import Namespace
from pathlib import Path

from ttafit.cli import terminal
from ttafit.core.messages import format_count
from ttafit.evaluation.classification import (
    PREDICTION_TABLE_NAME,
    SCORE_TITLES,
    ClassificationEvaluation,
    ClassificationResult,
)


def print_classification_result(result: ClassificationResult, output_directory: str) -> int:
    """Print what was classified and what failed, and return the exit status."""
    total = format_count(len(result.names) + len(result.failures), "image")
    print(f"Done: {len(result.names)} of {total}, in {Path(output_directory, PREDICTION_TABLE_NAME)}.")
    return terminal.print_failures(result.failures)


def print_classification_scores(result: ClassificationEvaluation, arguments: Namespace) -> int:
    """Print the scores as JSON or as a table, write the CSV file if there is one, and return the exit status."""
    if arguments.csv:
        result.to_csv(arguments.csv, force=arguments.force)
    if arguments.json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        terminal.print_table(
            [
                {"class": name, "images": str(scores["count"])}
                | {key: f"{scores[key]:.3f}" if key in scores else "-" for key in ("recall", "precision")}
                for name, scores in result.class_means.items()
            ]
        )
        scores = ", ".join(f"{SCORE_TITLES[key]} {value:.3f}" for key, value in result.mean.items())
        print(f"{format_count(len(result.expected), 'image')}: {scores}.")
    if result.unpaired:
        terminal.print_message(
            f"Not scored: {format_count(len(result.unpaired), 'unpaired name')}, such as {result.unpaired[0]}."
        )
    return 0
