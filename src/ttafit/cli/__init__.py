"""The command line: one module per command, each a thin layer over the library."""

import argparse
import io
import sys
from collections.abc import Sequence

import ttafit
from ttafit.cli import binarize, demo, evaluate, export, fit, measure, predict, report, suggest, train
from ttafit.cli.process import configure_process
from ttafit.core.errors import TtafitError
from ttafit.core.messages import format_exception

_COMMANDS = (demo, suggest, fit, predict, measure, evaluate, report, export, binarize, train)


def run_program() -> int:
    """The entry point of the `ttafit` command, which may change process-wide settings."""
    configure_process()
    return main()


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ttafit", description=(ttafit.__doc__ or "").partition("\n")[0], allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"ttafit {ttafit.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run_command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 for success, 1 if some files failed, and 2 for an invalid argument or input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may not cover a file name.
    arguments = create_parser().parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except TtafitError as error:
        print(f"error: {error}", file=sys.stderr)
    except BrokenPipeError:
        return 1
    except OSError as error:
        print(
            f"error: {error.filename}: {format_exception(error)}. Check that path and its permissions.", file=sys.stderr
        )
    except KeyboardInterrupt:
        print("Interrupted. No file was left half written.", file=sys.stderr)
        return 130
    return 2
