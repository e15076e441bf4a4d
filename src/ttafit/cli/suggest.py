"""Rank a cohort's cases by how much they need review."""

from argparse import ArgumentParser, Namespace

import ttafit
from ttafit.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_path_option(parser, "--images", "the cases to rank")
    options.add_path_option(parser, "--unlabelled", "more of the cohort, which you would not label", required=False)
    parser.add_argument("--policy", metavar="FILE", help="rank this policy's masks instead of the baseline's")


def run_command(arguments: Namespace) -> int:
    model = options.load_model_from_arguments(arguments)
    with terminal.show_progress() as progress:
        suggestion = ttafit.suggest(
            model, arguments.images, unlabelled=arguments.unlabelled, policy=arguments.policy, progress=progress
        )
    terminal.print_message("The cases that most need review come first:")
    print("\n".join(suggestion.ranking))
    if not arguments.policy:
        terminal.print_message(f"For a first fit, label a case of typical difficulty, such as {suggestion.typical}.")
    return terminal.print_failures(suggestion.failures)
