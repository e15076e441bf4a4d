"""Options that several commands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

import ttafit

if TYPE_CHECKING:
    from ttafit.models.model import Model

_CARD_KEYS: dict[str, tuple[str, dict[str, Any]]] = {
    "task": ("what the model predicts", {"choices": ("segmentation", "multilabel", "classification")}),
    "normalize": (
        "how intensities are scaled",
        {"choices": ("percentile", "minmax", "zscore", "zscore_nonzero", "dtype", "window", "none")},
    ),
    "window": ("the bounds of `--normalize window`", {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")}),
    "bits": ("the bits in use, for `--normalize dtype`", {"type": int}),
    "mean": ("subtracted from each channel after scaling", {"type": float, "nargs": "+"}),
    "std": ("divides each channel after that", {"type": float, "nargs": "+"}),
    "channel_order": ("the order of the model's color channels", {"choices": ("rgb", "bgr")}),
    "channels": ("the number of input channels", {"type": int}),
    "axes": ("the directions of the model's slices, rows and columns, such as SPL", {}),
    "spacing": ("the voxel size that the model expects", {"type": float, "nargs": "+", "metavar": "MM"}),
    "dimensions": ("whether the model takes slices or volumes", {"type": int, "choices": (2, 3)}),
    "size": ("the only input size that the model takes", {"type": int, "nargs": "+"}),
    "other_sizes": ("how images of another size reach the model", {"choices": ("tile", "resize")}),
    "multiple_of": ("pad sizes to a multiple of this (default 32)", {"type": int}),
    "border": ("pixels that the model crops from each side", {"type": int}),
    "output": ("what the model returns", {"choices": ("logits", "probabilities", "labels")}),
    "output_name": ("which of several outputs to use", {}),
    "threshold": ("the probability above which a pixel is foreground (default 0.5)", {"type": float}),
    "class_names": ("one name per class, background first", {"nargs": "+", "metavar": "NAME"}),
    "timeout": ("the time limit of a request or a command", {"type": float, "metavar": "SECONDS"}),
    "device": ("where the model runs, such as cpu or cuda:1 (default: a GPU if there is one)", {}),
    "exact": ("run every view everywhere, in float32", {"action": "store_true", "default": None}),
}


def add_path_option(parser: ArgumentParser, flag: str, help: str, *, required: bool = True) -> None:
    parser.add_argument(flag, nargs="+", action="extend", required=required, metavar="PATH", help=help)


def add_model_options(parser: ArgumentParser, *, default: str | None = None, takes_masks: bool = False) -> None:
    """With `takes_masks`, --labels names the command's mask files, and the card's key is --label-values only."""
    parser.add_argument(
        "--model",
        required=default is None,
        default=default,
        metavar="M",
        help="a TOML card, an ONNX or .pt2 file, an nnU-Net or MONAI directory, a URL, hf:OWNER/NAME, or pages",
    )
    group = parser.add_argument_group("model card keys", "For a bare model, or to override a card. See docs/models.md.")
    for key, (help_text, settings) in _CARD_KEYS.items():
        group.add_argument("--" + key.replace("_", "-"), help=help_text, **settings)
    names = ["--label-values"] + ["--labels"] * (not takes_masks)
    group.add_argument(*names, type=int, nargs="+", metavar="VALUE", help="the card's `labels`, background first")


def load_model_from_arguments(arguments: Namespace) -> Model:
    keys = {key: getattr(arguments, key) for key in _CARD_KEYS} | {"labels": arguments.label_values}
    keys |= {key: keys[key][0] for key in ("size", "spacing") if keys[key] and len(keys[key]) == 1}
    return ttafit.load_model(arguments.model, **{key: value for key, value in keys.items() if value is not None})


def add_force_option(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace files that ttafit did not write")


def add_any_model_option(parser: ArgumentParser) -> None:
    parser.add_argument("--any-model", action="store_true", help="use a policy that was fitted for another model")


def add_seed_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="the same seed gives the same result (default 0)"
    )


def add_ignore_label_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ignore-label", type=int, metavar="VALUE", help="ignore the pixels that have this label value"
    )


def add_worker_options(parser: ArgumentParser) -> None:
    executors = parser.add_mutually_exclusive_group()
    executors.add_argument("--workers", type=int, metavar="N", help="the number of worker processes on this machine")
    executors.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler whose workers share the files")


def add_prediction_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory")
    views = parser.add_mutually_exclusive_group()
    views.add_argument("--policy", metavar="FILE", help="a policy from `ttafit fit`")
    views.add_argument("--tta", choices=("flips", "d4", "random"), help="augmentation that needs no fitting")
    parser.add_argument(
        "--merge",
        choices=("average", "maximum", "vote50", "vote75", "vote100"),
        help="how views are merged (default: the policy's, else average)",
    )
    parser.add_argument("--views", type=int, metavar="N", help="use the first N views; `random` defaults to 16")
    add_seed_option(parser)
    add_worker_options(parser)
    add_any_model_option(parser)
    add_force_option(parser)


def select_arguments(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def select_prediction_arguments(arguments: Namespace) -> dict[str, Any]:
    return select_arguments(
        arguments, "out", "policy", "tta", "merge", "views", "seed", "workers", "scheduler", "any_model", "force"
    )
