"""Write a model and its policy as one ONNX file that needs only onnxruntime."""

from argparse import ArgumentParser, Namespace

import ttafit
from ttafit.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser)
    parser.add_argument("--policy", required=True, metavar="FILE", help="a policy from `ttafit fit`")
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="such as adapted.onnx; its card is written beside it"
    )
    parser.add_argument("--views", type=int, metavar="N", help="keep only the first N views")
    options.add_any_model_option(parser)
    options.add_force_option(parser)


def run_command(arguments: Namespace) -> None:
    keywords = options.select_arguments(arguments, "out", "views", "any_model", "force")
    card = ttafit.export(options.load_model_from_arguments(arguments), arguments.policy, **keywords)
    print(f"The model is in {arguments.out}, and its card in {card}.")
