"""From a card, a file, a directory or a Python object to a `Model`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ttafit.core.card import BUNDLED_CARD_PATHS, create_card, read_card
from ttafit.core.errors import InputError
from ttafit.models.backends.base import Backend
from ttafit.models.checkpoints import EXPORT_CALL, TORCHSCRIPT_REMEDY, is_torchscript
from ttafit.models.loaders.base import LOADERS, LoadRequest
from ttafit.models.loaders.python import create_backend
from ttafit.models.model import Model

type ModelSource = Model | str | os.PathLike[str] | Callable[..., Any]

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")


def load_model(source: ModelSource, **keys: Any) -> Model:
    """Load a model. docs/models.md has a recipe for each kind.

    Args:
        source: a TOML card; an `.onnx` or `.pt2` file; an nnU-Net, MONAI or Hugging Face directory; a server's URL;
            `hf:OWNER/NAME`; a `torch.nn.Module`; or a function from a NumPy batch to a NumPy batch.
        **keys: card keys, such as `normalize="percentile"`. They override those of a card file.

    Raises:
        InputError: the model cannot be loaded, or a key is invalid.
    """
    if isinstance(source, Model):
        return source.reload(**source.user_keys | keys) if keys else source
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        card, directory = read_card(name, **keys)
        absolute_name = str(Path(name).absolute()) if name not in BUNDLED_CARD_PATHS and Path(name).exists() else name
        return Model(
            _load_backend(LoadRequest(card, directory, name)), card, name, directory, partial(load_model, absolute_name)
        )
    name = getattr(source, "__name__", type(source).__name__)
    card = create_card(name, keys)
    return Model(create_backend(source, card, name), card, name, None, partial(load_model, source))


def _load_backend(request: LoadRequest) -> Backend:
    for loader_class in LOADERS.values():
        if (loader := loader_class()).supports_request(request):
            return loader.load_backend(request)
    raise InputError(_describe_unsupported_model(request))


def _describe_unsupported_model(request: LoadRequest) -> str:
    path = request.path
    if is_torchscript(path):
        return f"{path}: this is a TorchScript file. {TORCHSCRIPT_REMEDY}"
    if path.is_file() and path.suffix.lower() in _WEIGHTS_SUFFIXES:
        return (
            f'{path}: weights alone do not define a network. Write a card with `model = "package.module:Class"`, '
            f'its `arguments` and `weights = "{path.name}"`, or export the network with {EXPORT_CALL}.'
        )
    if request.reference and path.is_dir():
        return (
            f"{path}: this directory is not a model. Pass an nnU-Net model directory (with plans.json), "
            "a MONAI bundle (with configs/inference.json) or a Hugging Face directory (with config.json)."
        )
    return (
        f"{request.name}: {request.reference!r} is not a valid model. Pass a .toml card, an .onnx or .pt2 file, "
        "a model directory, `file.py:name`, `package.module:name`, a server's URL or `hf:OWNER/NAME`."
    )
