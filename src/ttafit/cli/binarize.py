"""Convert scanned pages to black ink on white."""

from argparse import ArgumentParser, Namespace

import ttafit
from ttafit.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pages", nargs="+", metavar="PATH", help="image files, PDF files or directories")
    options.add_model_options(parser, default="pages")
    options.add_prediction_options(parser)


def run_command(arguments: Namespace) -> int:
    model = options.load_model_from_arguments(arguments)
    with terminal.show_progress() as progress:
        result = ttafit.binarize(
            arguments.pages, model=model, progress=progress, **options.select_prediction_arguments(arguments)
        )
    return terminal.print_cohort_result(result, arguments.out)
