"""Measure masks: volume or area, voxel count and component count, per case and class."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import ttafit
from ttafit.cli import options, terminal
from ttafit.cli.result_options import add_result_options

if TYPE_CHECKING:
    from ttafit.evaluation.measurement import Measurement


def add_arguments(parser: ArgumentParser) -> None:
    options.add_path_option(parser, "--predictions", "mask files or directories")
    add_result_options(parser, "pages with black ink: measure the ink")
    parser.add_argument(
        "--spacing",
        type=float,
        nargs="+",
        metavar="MM",
        help="the voxel size of masks that store none, such as PNG files: one value, or [slice] row column",
    )


def run_command(arguments: Namespace) -> int:
    from ttafit.evaluation.measurement import Measurement

    if arguments.csv:
        Measurement.check_csv_path(arguments.csv, force=arguments.force)
    result = ttafit.measure(
        arguments.predictions,
        model=arguments.model,
        documents=arguments.documents,
        background=arguments.background,
        spacing=arguments.spacing,
    )
    if arguments.csv:
        result.to_csv(arguments.csv, force=arguments.force)
    if arguments.json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        terminal.print_table(_format_rows(result))
    if unknown := [row["name"] for row in result.to_rows() if not row.keys() & {"volume_ml", "area_mm2"}]:
        terminal.print_message(
            f"Masks without a spacing, such as {unknown[0]}, have no volume or area. Pass --spacing."
        )
    return terminal.print_failures(result.failures)


def _format_rows(result: Measurement) -> list[dict[str, str]]:
    from ttafit.evaluation.measurement import QUANTITY_TITLES, format_size

    rows = result.to_rows()
    quantities = [quantity for quantity in QUANTITY_TITLES if any(quantity in row for row in rows)]
    return [
        {"case": row["name"], "class": row["class_name"] or str(row["label"])}
        | {QUANTITY_TITLES[quantity]: format_size(row[quantity]) if quantity in row else "-" for quantity in quantities}
        | {"components": format_size(row["component_count"])}
        for row in rows
    ]
