"""Train a small page model, the selectional auto-encoder, from as little as one patch."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

import ttafit
from ttafit.cli import options, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_path_option(parser, "--images", "scanned pages")
    options.add_path_option(parser, "--labels", "their ground truth, black ink on white, paired by name")
    parser.add_argument("--out", required=True, metavar="DIR", help="the directory for model.toml and its weights")
    parser.add_argument("--patches", type=int, metavar="N", help="train on only the first N patches that contain ink")
    parser.add_argument(
        "--init",
        metavar="WEIGHTS",
        help="the initial weights: meta (the default), random, or an earlier model.safetensors",
    )
    parser.add_argument(
        "--augment", action=BooleanOptionalAction, default=True, help="flip, rotate and zoom the patches"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="the maximum number of optimizer steps (default 1,500)")
    options.add_seed_option(parser)
    options.add_force_option(parser)


def run_command(arguments: Namespace) -> None:
    keywords = {
        name: value
        for name, value in options.select_arguments(
            arguments, "out", "patches", "init", "augment", "steps", "seed", "force"
        ).items()
        if value is not None
    }
    with terminal.show_progress() as progress:
        print(ttafit.train(arguments.images, arguments.labels, progress=progress, **keywords))
