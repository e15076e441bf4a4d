"""Score masks against labels: Dice, HD95, surface Dice, precision, recall and volume error."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

import ttafit
from ttafit.cli import options, terminal
from ttafit.cli.result_options import add_result_options
from ttafit.core.messages import format_count

if TYPE_CHECKING:
    from ttafit.evaluation.scoring import Evaluation

# The title and the number format of each score. A title's fields are keys of `CaseScores.notes`.
_COMMON_COLUMNS = {"dice": ("Dice", "{:.3f}"), "hd95": ("HD95 ({hd95_unit})", "{:.2f}")}
_SEGMENTATION_COLUMNS = _COMMON_COLUMNS | {
    "surface_dice": ("surface Dice ({surface_dice_tolerance})", "{:.3f}"),
    "precision": ("precision", "{:.3f}"),
    "recall": ("recall", "{:.3f}"),
    "volume_error_percent": ("volume error", "{:+.1f}%"),
}
_DOCUMENT_COLUMNS = _COMMON_COLUMNS | {
    "f_measure": ("F-measure", "{:.2f}"),
    "pseudo_f": ("pseudo-F ({pseudo_f_form})", "{:.2f}"),
    "psnr": ("PSNR", "{:.2f}"),
    "drd": ("DRD", "{:.2f}"),
}


def add_arguments(parser: ArgumentParser) -> None:
    options.add_path_option(parser, "--predictions", "mask files or directories, or a classifier's predictions.csv")
    options.add_path_option(
        parser, "--labels", "the reference masks, paired by name; for a classifier, a CSV file or class directories"
    )
    add_result_options(parser, "pages with black ink: adds F-measure, pseudo-F, PSNR and DRD")
    options.add_ignore_label_option(parser)
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="DISTANCE",
        help="the tolerance of the surface Dice, in millimetres, or in pixels without a spacing (default 2)",
    )
    parser.add_argument("--weights", metavar="DIR", help="the DIBCO pseudo-F weight files, if not beside the labels")


def run_command(arguments: Namespace) -> int:
    from ttafit.cli.classification import print_classification_scores
    from ttafit.evaluation.classification import find_class_predictions
    from ttafit.evaluation.scoring import DEFAULT_TOLERANCE, Evaluation

    if predictions := find_class_predictions(arguments.predictions):
        scores: Any = ttafit.evaluate(predictions, arguments.labels, model=arguments.model)
        return print_classification_scores(scores, arguments)
    if arguments.csv:
        Evaluation.check_csv_path(arguments.csv, force=arguments.force)
    result = ttafit.evaluate(
        arguments.predictions,
        arguments.labels,
        model=arguments.model,
        documents=arguments.documents,
        background=arguments.background,
        ignore_label=arguments.ignore_label,
        tolerance=DEFAULT_TOLERANCE if arguments.tolerance is None else arguments.tolerance,
        weights=arguments.weights,
    )
    if arguments.csv:
        result.to_csv(arguments.csv, force=arguments.force)
    if arguments.json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        terminal.print_table(_format_rows(result, _DOCUMENT_COLUMNS if arguments.documents else _SEGMENTATION_COLUMNS))
    if result.unpaired:
        terminal.print_message(
            f"Not scored: {format_count(len(result.unpaired), 'unpaired file')}, such as {result.unpaired[0]}."
        )
    return terminal.print_failures(result.failures)


def _format_rows(result: Evaluation, columns: dict[str, tuple[str, str]]) -> list[dict[str, str]]:
    from ttafit.evaluation.classes import format_class_name

    notes = {key: "/".join(sorted({case.notes[key] for case in result.cases})) for key in result.cases[0].notes}
    class_means = result.class_means
    groups = [*((case.name, case.scores, case.classes) for case in result.cases), ("mean", result.mean, class_means)]
    entries = []
    for name, scores, classes in groups:
        entries.append((name, scores))
        if len(class_means) > 1:
            for value, class_scores in classes.items():
                entries.append((f"  {format_class_name(value, result.class_names.get(value))}", class_scores))
    return [
        {"case": name}
        | {
            title.format_map(notes): template.format(scores[key]) if key in scores else "-"
            for key, (title, template) in columns.items()
        }
        for name, scores in entries
    ]
