"""A `.pt2` archive from `torch.export.save`."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import Backend, BackendCapabilities, parse_input_shape
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.checkpoints import EXPORT_CALL
from ttafit.models.loaders.base import LOADERS, LoadRequest


@LOADERS.register
class Pt2Loader:
    tag = "pt2"

    def supports_request(self, request: LoadRequest) -> bool:
        return request.reference.lower().endswith(".pt2") and "://" not in request.reference

    def load_backend(self, request: LoadRequest) -> Backend:
        network, keys = load_exported_network(request.resolve_path(request.reference), request.card)
        return TorchBackend(network, request.card, BackendCapabilities(keys))


class _ExportedNetwork(nn.Module):
    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph

    def train(self, mode: bool = True) -> Self:
        """An exported graph has the mode that it was traced in, and raises an error on `eval()`."""
        return self

    def forward(self, pixels: Tensor) -> Any:
        return self.graph(pixels)


def load_exported_network(path: Path, card: ModelCard) -> tuple[nn.Module, dict[str, Any]]:
    """Return the network in the archive `path`, and the card keys that its input shape implies.

    Raises:
        InputError: the archive is unreadable, has several inputs, or was exported in training mode.
    """
    from torch.export.passes import move_to_device_pass  # Slow to import.

    try:
        program = move_to_device_pass(torch.export.load(path), card.device or "cpu")
    except Exception as error:
        raise InputError(
            f"{path}: cannot be loaded as an exported program ({format_exception(error)}). Save it with {EXPORT_CALL}."
        ) from error
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or not inputs[0].is_floating_point():
        raise InputError(f"{path}: its inputs are not one float tensor. Export it with one image input.")
    if any(map(_is_in_training_mode, program.graph.nodes)):
        raise InputError(f"{path}: its dropout or batch norm is in training mode. Export it again with {EXPORT_CALL}.")
    # The guards reject the batch size 1 and the thin patches that export assumes away, although the graph runs them.
    network = _ExportedNetwork(program.module(check_guards=False))
    return network, parse_input_shape(list(inputs[0].shape), path, card.channels_last)


def _is_in_training_mode(node: torch.fx.Node) -> bool:
    operator = str(node.target)
    if operator == "aten.batch_norm.default":
        return node.args[3] is not None and bool(node.args[5])  # running_mean, training
    return operator.startswith("aten.") and "dropout" in operator and all(node.args[1:3])  # p, train
