"""The options that `evaluate` and `measure` share."""

from argparse import ArgumentParser

from ttafit.cli import options


def add_result_options(parser: ArgumentParser, documents_help: str) -> None:
    """Add the options that define the classes and the output format."""
    classes = parser.add_mutually_exclusive_group()
    classes.add_argument("--model", metavar="M", help="a model card, which defines the label values and class names")
    classes.add_argument("--documents", action="store_true", help=documents_help)
    classes.add_argument("--background", type=int, metavar="VALUE", help="the background value (default 0)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    parser.add_argument("--csv", metavar="FILE", help="also write a CSV file with one row per case and class")
    options.add_force_option(parser)
