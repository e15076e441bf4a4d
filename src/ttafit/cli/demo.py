"""Fit and apply a policy on a synthetic cohort, with no download."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ttafit.cli import terminal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", default="ttafit-demo", metavar="DIR", help="the output directory (default ttafit-demo)"
    )


def run_command(arguments: Namespace) -> None:
    from ttafit.api.demo import run_demo

    with terminal.show_progress() as progress:
        summary = run_demo(Path(arguments.out), progress)
    print(summary)
