"""Write one HTML file that compares a policy with the model alone, and lists the cases to review."""

from argparse import ArgumentParser, Namespace
from typing import Any

import ttafit
from ttafit.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser, takes_masks=True)
    parser.add_argument("--policy", required=True, metavar="FILE", help="a policy from `ttafit fit`")
    options.add_path_option(parser, "--images", "image files or directories")
    options.add_path_option(parser, "--labels", "masks for any of the images, paired by name", required=False)
    parser.add_argument("--out", required=True, metavar="FILE", help="the file to write, such as report.html")
    parser.add_argument("--title", default="ttafit report", metavar="TEXT", help="the title of the report")
    options.add_ignore_label_option(parser)
    options.add_any_model_option(parser)
    options.add_force_option(parser)


def run_command(arguments: Namespace) -> int:
    from ttafit.reporting.summary import compute_verdict

    model = options.load_model_from_arguments(arguments)
    keywords = options.select_arguments(arguments, "out", "title", "ignore_label", "any_model", "force")
    with terminal.show_progress() as progress:
        result: Any = ttafit.report(
            model, arguments.policy, arguments.images, arguments.labels, progress=progress, **keywords
        )
    verdict = result.verdict if model.card.task == "classification" else compute_verdict(result)
    print(f"{verdict}\nThe report is in {arguments.out}.")
    return terminal.print_failures(result.failures)
