"""Reading of PyTorch weight files, without running code from them."""

import importlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception

EXPORT_CALL = '`torch.export.save(torch.export.export(network.eval(), (example,)), "model.pt2")`'
TORCHSCRIPT_REMEDY = (
    f"PyTorch no longer loads TorchScript. Export the original network with {EXPORT_CALL}, and pass model.pt2."
)
# Training frameworks nest the state dict under one of these keys, and wrappers add one of these prefixes.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "network_weights", "model", "network", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "network.", "net.")


def is_torchscript(path: Path) -> bool:
    """Return whether `path` is an archive from `torch.jit.save`."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def read_checkpoint(path: Path) -> Any:
    """Return the contents of a safetensors file or of a `torch.save` file, on the CPU.

    Raises:
        InputError: the file is unreadable, is TorchScript, or pickles anything but tensors and plain data.
    """
    if is_torchscript(path):
        raise InputError(f"{path}: this is a TorchScript file. {TORCHSCRIPT_REMEDY}")
    # Training logs in checkpoints hold NumPy scalars, whose constructor has another module path before NumPy 2.
    scalar = importlib.import_module("numpy._core.multiarray").scalar
    dtype_classes = [type(np.dtype(code)) for code in "?bBhHiIlLefd"]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(
            [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *dtype_classes]
        ):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        cause = (
            format_exception(error) if "weights_only" not in str(error) else "it is corrupt or pickles Python objects"
        )
        raise InputError(
            f"{path}: cannot be read as weights ({cause}). Save them with `torch.save(network.state_dict(), path)`."
        ) from error


def load_weights(network: nn.Module, checkpoint: Any, path: Path) -> nn.Module:
    """Load the state dict in `checkpoint`, which was read from `path`, into `network`, and return `network`.

    Raises:
        InputError: a tensor is missing, unexpected, or of another shape.
    """
    while isinstance(checkpoint, Mapping) and (
        key := next((key for key in _STATE_DICT_KEYS if isinstance(checkpoint.get(key), Mapping)), None)
    ):
        checkpoint = checkpoint[key]
    if not isinstance(checkpoint, Mapping) or not any(isinstance(value, Tensor) for value in checkpoint.values()):
        raise InputError(f"{path}: it contains no state dict. Save one with `torch.save(network.state_dict(), path)`.")
    state_dict, expected_names = dict(checkpoint), network.state_dict().keys()
    while not expected_names & state_dict.keys() and (
        prefix := next((prefix for prefix in _WRAPPER_PREFIXES if any(n.startswith(prefix) for n in state_dict)), None)
    ):
        state_dict = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
    try:
        network.load_state_dict(state_dict)
    except RuntimeError as error:
        raise InputError(
            f"{path}: the weights do not match {type(network).__name__} ({format_exception(error)}). "
            "Check the architecture and its arguments."
        ) from error
    return network
