"""Capture of the pipeline with `torch.export`, as an ONNX graph in which the model's own graph is embedded."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from ttafit.core.card import ModelCard, create_card
from ttafit.core.errors import InputError, ModelError
from ttafit.core.grid import Size
from ttafit.core.messages import format_exception
from ttafit.exporting.adapted_model import AdaptedModel
from ttafit.exporting.onnx_composition import OPSET, NetworkGraph, compose_graphs, remove_redundant_nodes
from ttafit.exporting.onnx_functions import DOMAIN
from ttafit.inference.fingerprint import create_probe
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.backends.base import BackendCapabilities, Batch, select_output
from ttafit.models.backends.onnx import OnnxBackend
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.model import Model
from ttafit.transforms import Rotate, Rotate3d, TargetSpacing


def export_graph(adapted: AdaptedModel, probe_shape: Size) -> onnx.ModelProto:
    """Return the graph from `image`, and `spacing` if the policy needs it, to `probabilities`.

    Raises:
        InputError: The model has no graph.
        ModelError: PyTorch or ONNX cannot convert the model.
    """
    model, probe = adapted.predictor.model, create_probe(probe_shape)
    graph, output_name = _load_network_graph(model, probe_shape)
    (output,) = model.run_backend([Batch(probe)])
    converted = adapted.predictor.task.convert_output_layout(output, probe.shape)
    is_channels_last = output.ndim == converted.ndim and output.stride() != converted.stride()
    network = NetworkGraph(graph, output_name, model.card, output.ndim, converted.shape, is_channels_last, probe.shape)
    # The embedded graph handles the layout and a fixed batch size.
    keys = model.card.model_dump(exclude_unset=True, exclude={"batch", "channels_last", "device"})
    placeholder = replace(
        model,
        backend=_PlaceholderBackend(converted.shape[1], model.card),
        user_card=create_card(model.name, keys),
    )
    traced = AdaptedModel(ViewPredictor(placeholder), adapted.policy)
    classes = {type(transform) for view in adapted.policy.views for transform in view.transforms}
    # A policy that was fitted on cases with a spacing holds a target spacing. Any other rotates square pixels.
    needs_spacing = TargetSpacing in classes or bool(classes & {Rotate, Rotate3d} and not adapted.policy.fit)
    inputs = {"image": torch.zeros(5, probe_shape[0], 250, 290)} | (
        {"spacing": torch.zeros(3)} if needs_spacing else {}
    )
    module = _FunctionModule(
        lambda image, spacing=None: traced.predict_case(image, torch.zeros(3) if spacing is None else spacing)
    )
    pipeline = _convert_module(module, inputs, {0: "slices", 2: "rows", 3: "columns"}, "probabilities")
    if model.card.task == "classification" and adapted.pools_statistics:  # Its first axis holds unrelated images.
        pipeline.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    return compose_graphs(pipeline, network)


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *submodules: nn.Module) -> None:
        super().__init__()
        self.function, self.submodules = function, nn.ModuleList(submodules)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class _PlaceholderBackend:
    """Records each call of the model as one operator, which `compose_graphs` defines."""

    capabilities = BackendCapabilities()

    def __init__(self, channel_count: int, card: ModelCard) -> None:
        self._channel_count, self._border, self._is_dense = channel_count, card.border, card.task != "classification"

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        outputs = []
        for batch in batches:
            batch_size, _, *size = batch.pixels.shape
            shape = [batch_size, self._channel_count, *(length - 2 * self._border for length in size if self._is_dense)]
            outputs.append(
                torch.onnx.ops.symbolic(
                    f"{DOMAIN}::run_model", (batch.pixels,), dtype=torch.float32, shape=shape, version=1
                )
            )
        return outputs


def _convert_module(
    module: nn.Module, inputs: dict[str, Tensor], free_axes: dict[int, str], output_name: str, *, optimize: bool = False
) -> onnx.ModelProto:
    dynamic_shapes = (dict.fromkeys(free_axes, Dim.DYNAMIC), *[None] * (len(inputs) - 1))
    with torch.no_grad():
        program = torch.export.export(module.eval(), tuple(inputs.values()), dynamic_shapes=(dynamic_shapes,))
        converted: Any = torch.onnx.export(
            program,
            input_names=list(inputs),
            output_names=[output_name],
            opset_version=OPSET,
            optimize=optimize,
            verbose=False,
        )
    remove_redundant_nodes(converted.model)
    graph: onnx.ModelProto = converted.model_proto
    for axis, name in free_axes.items():
        graph.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return graph


def _load_network_graph(model: Model, probe_shape: Size) -> tuple[onnx.ModelProto, str]:
    backend, card = model.backend, model.card
    if isinstance(backend, OnnxBackend):
        return onnx.load(backend.path), backend.output_name
    if not isinstance(backend, TorchBackend):
        raise InputError(
            f"{model.name}: a function or a server has no graph to export. Pass its ONNX or PyTorch model."
        )
    network = copy.deepcopy(backend.module).to("cpu", torch.float32)
    example = torch.zeros(card.batch or 1, probe_shape[0], *(length + 2 * card.border for length in probe_shape[1:]))
    first_axis = 1 if card.channels_last else 2
    free_axes = {} if card.size else {first_axis + axis: f"axis{axis}" for axis in range(model.spatial_dims)}
    module = _FunctionModule(lambda pixels: select_output(network(pixels), card.output_name), network)
    try:
        inputs = {"pixels": example.movedim(1, -1) if card.channels_last else example}
        # Without the optimizer, a 3D convolution that has no bias is converted wrongly.
        return _convert_module(module, inputs, free_axes, "output", optimize=True), "output"
    except Exception as error:
        raise ModelError(
            f"{model.name}: `torch.export` cannot capture it ({format_exception(error)}). Pass it as an ONNX file."
        ) from error
