"""Segment a cohort with the model alone, a policy or fixed augmentation."""

from argparse import ArgumentParser, Namespace
from typing import Any

import ttafit
from ttafit.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_path_option(parser, "--images", "image files or directories")
    options.add_prediction_options(parser)
    parser.add_argument(
        "--format",
        choices=("nifti", "seg-nrrd", "dicom-seg"),
        help="write NIfTI, 3D Slicer or DICOM SEG masks (default: each image's own format)",
    )
    parser.add_argument(
        "--uncertainty", action="store_true", help="also write maps of the views' disagreement, and quality.csv"
    )
    parser.add_argument(
        "--exploit",
        type=int,
        metavar="STEPS",
        help="optimization steps per image of an opttta or sagtta policy; 0 is off",
    )


def run_command(arguments: Namespace) -> int:
    model, keywords = options.load_model_from_arguments(arguments), options.select_prediction_arguments(arguments)
    with terminal.show_progress() as progress:
        result: Any = ttafit.predict(
            model,
            arguments.images,
            progress=progress,
            **keywords,
            **options.select_arguments(arguments, "format", "uncertainty", "exploit"),
        )
    if model.card.task == "classification":
        from ttafit.cli.classification import print_classification_result

        return print_classification_result(result, arguments.out)
    return terminal.print_cohort_result(result, arguments.out)
