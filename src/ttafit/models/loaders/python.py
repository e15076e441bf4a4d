"""`file.py:name` or `package.module:name`: a function that returns a model, or an architecture with a state dict."""

import importlib
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError, TtafitError
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import Backend, BackendCapabilities
from ttafit.models.backends.function import FunctionBackend
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.checkpoints import TORCHSCRIPT_REMEDY, is_torchscript, load_weights, read_checkpoint
from ttafit.models.loaders.base import LOADERS, LoadRequest


@LOADERS.register
class PythonLoader:
    tag = "python"

    def supports_request(self, request: LoadRequest) -> bool:
        return re.fullmatch(r"(?!hf:|https?://)(.+\.py|[\w.]+):\w+", request.reference) is not None

    def load_backend(self, request: LoadRequest) -> Backend:
        card, (module_name, _, attribute) = request.card, request.reference.rpartition(":")
        weights_path = request.resolve_path(card.weights) if card.weights else None
        try:
            if module_name.endswith(".py"):
                module = import_file(request.resolve_path(module_name))
            else:
                module = importlib.import_module(module_name)
            factory = getattr(module, attribute)
            if weights_path is None:
                model = factory(**card.arguments or {})
            elif card.arguments is not None or _is_architecture(factory):
                model = load_weights(factory(**card.arguments or {}), read_checkpoint(weights_path), weights_path)
            else:
                model = factory(str(weights_path))
        except TtafitError:
            raise
        except Exception as error:
            uses_torchscript = "torch.jit" in str(error) or (weights_path and is_torchscript(weights_path))
            remedy = TORCHSCRIPT_REMEDY if uses_torchscript else "Check the card's `model`, `arguments` and `weights`."
            raise InputError(
                f"{request.name}: loading {request.reference} failed ({format_exception(error)}). {remedy}"
            ) from error
        return create_backend(model, card, request.name)


def _is_architecture(factory: Any) -> bool:
    """Return whether `factory` is a module class without required arguments, or takes no argument at all."""
    parameters = inspect.signature(factory).parameters.values()
    if isinstance(factory, type) and issubclass(factory, nn.Module):
        variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return all(entry.default is not entry.empty or entry.kind in variadic_kinds for entry in parameters)
    return not parameters


def create_backend(model: object, card: ModelCard, name: str) -> Backend:
    """Return the back end for an in-memory `model`, or raise an `InputError` if it is not callable."""
    if isinstance(model, nn.Module):
        return TorchBackend(model, card, BackendCapabilities(defaults=_get_timm_defaults(model, card)))
    if callable(model):
        return FunctionBackend(model, card)
    raise InputError(f"{name}: a {type(model).__name__} is not a valid model. Pass a torch.nn.Module or a function.")


def _get_timm_defaults(module: nn.Module, card: ModelCard) -> dict[str, Any]:
    """Return the preprocessing that a timm classifier declares, or nothing for any other module."""
    config = getattr(module, "pretrained_cfg", None)
    is_classifier = card.task == "classification" or "task" not in card.model_fields_set
    if not (is_classifier and isinstance(config, dict) and hasattr(module, "get_classifier")):
        return {}
    channel_count = card.channels or getattr(module, "in_chans", config["input_size"][0])
    keys = {"task": "classification", "output": "logits", "channels": channel_count, "size": config["input_size"][1:]}
    return keys | ({"mean": config["mean"], "std": config["std"]} if channel_count == len(config["mean"]) else {})


def import_file(path: Path) -> ModuleType:
    """Execute `path` as a module that can import from its own directory, as a script can."""
    spec = importlib.util.spec_from_file_location(f"_ttafit_model_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (directory := str(path.parent.resolve())) not in sys.path:
        sys.path.append(directory)
    spec.loader.exec_module(module)
    return module
