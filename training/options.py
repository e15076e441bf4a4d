"""The command-line options that the training scripts share."""

import argparse
import random
from pathlib import Path

import torch


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that contains the corpora")
    parser.add_argument("fonts", type=Path, help="a directory that is searched for .ttf and .otf files")
    parser.add_argument("out", type=Path, help="the output path")
    parser.add_argument("--batch-size", type=int, default=24, help="samples per optimizer step")
    parser.add_argument("--text-pages", type=int, default=300, help="the number of pages to typeset")
    return parser


def configure_torch() -> None:
    """Seed the generators, and make the GPU the default device if there is one."""
    random.seed(0)
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cuda.matmul.allow_tf32 = True
