"""The definitions, in standard ONNX, of the operators that the captured pipeline leaves open."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir
from onnx import TensorProto, compose, helper, inliner, numpy_helper, version_converter
from onnx_ir.passes import common as passes

from ttafit.core.card import ModelCard
from ttafit.core.errors import ModelError
from ttafit.core.grid import Size
from ttafit.core.messages import format_exception
from ttafit.exporting.onnx_functions import DOMAIN, FUNCTIONS

OPSET = 20


@dataclass(frozen=True)
class NetworkGraph:
    """The model's graph, and the layout of its output for a probe.

    Attributes:
        graph: The model's own graph.
        output_name: The output to use.
        card: The model's card.
        output_rank: The number of axes of that output.
        output_shape: Its shape as (N, channels, *spatial).
        is_channels_last: Whether its channels are its last axis.
        input_shape: The shape of the probe, without the card's `border`.
    """

    graph: onnx.ModelProto
    output_name: str
    card: ModelCard
    output_rank: int
    output_shape: Size
    is_channels_last: bool
    input_shape: Size


def compose_graphs(pipeline: onnx.ModelProto, network: NetworkGraph) -> onnx.ModelProto:
    """Return `pipeline` with standard operators only. Raise `ModelError` if the opsets cannot be matched."""
    inner = inliner.inline_local_functions(network.graph)
    opset = max(OPSET, _get_opset(inner))
    try:
        inner = version_converter.convert_version(inner, opset) if _get_opset(inner) < opset else inner
    except RuntimeError as error:
        raise ModelError(
            f"The model cannot be converted to ONNX opset {opset} ({format_exception(error)}). Export it at that opset."
        ) from error
    inner = compose.add_prefix(inner, "model/")
    other_opsets = [entry for entry in inner.opset_import if entry.domain not in ("", "ai.onnx")]
    weights = [weight.name for weight in inner.graph.initializer]
    for node in pipeline.graph.node:
        node.input.extend(weights if node.op_type == "run_model" else [])  # All calls share one copy.
    pipeline.graph.initializer.extend(inner.graph.initializer)
    pipeline.functions.extend([*FUNCTIONS, _define_run_model(network, inner.graph, weights)])
    for function in pipeline.functions:
        function.ClearField("opset_import")
        function.opset_import.extend([helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)])
    pipeline = inliner.inline_local_functions(pipeline)
    # Later opsets only add data types to the operators that the pipeline uses.
    pipeline.ClearField("opset_import")
    pipeline.opset_import.extend([helper.make_opsetid("", opset), *other_opsets])
    pipeline.ir_version = max(pipeline.ir_version, inner.ir_version)
    _remove_annotations(pipeline.graph)
    return pipeline


def remove_redundant_nodes(model: onnx_ir.Model) -> None:
    """Without this, onnxruntime takes a minute to load the graph; ONNX Script's full optimizer is as slow."""
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)


def _get_opset(model: onnx.ModelProto) -> int:
    return next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _remove_annotations(graph: onnx.GraphProto) -> None:
    """Stack traces name paths on the exporting machine, and inferred shapes assume that no size is 1."""
    for field in ("value_info", "metadata_props"):
        graph.ClearField(field)
    for entry in (*graph.node, *graph.input, *graph.output):
        entry.ClearField("metadata_props")
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _remove_annotations(attribute.g)


def _define_run_model(network: NetworkGraph, graph: onnx.GraphProto, weights: list[str]) -> onnx.FunctionProto:
    """A loop over single images, so that memory does not grow with the slices and a fixed batch size is met."""
    (graph_input,) = (entry for entry in graph.input if entry.name not in weights)
    card, rank, node = network.card, len(network.input_shape), helper.make_node
    input_order = [0, *range(2, rank), 1] if card.channels_last else list(range(rank))
    output_order = [rank - 2, *range(rank - 2)] if network.is_channels_last else list(range(rank - 1))
    body_nodes = [
        node("Identity", ["condition"], ["next_condition"]),
        node("Add", ["copies", "index"], ["indices"]),
        node("Gather", ["pixels", "indices"], ["batch"]),
        node("Transpose", ["batch"], ["ordered"], perm=input_order),
        node("Cast", ["ordered"], [graph_input.name], to=graph_input.type.tensor_type.elem_type),
        *graph.node,
        node("Gather", ["model/" + network.output_name, "zero"], ["first"]),
        node("Cast", ["first"], ["first_float"], to=TensorProto.FLOAT),
        node("Transpose", ["first_float"], ["image_output"], perm=output_order)
        if network.output_rank == rank
        else node("Unsqueeze", ["first_float", "first_axis"], ["image_output"]),
    ]
    if is_classifier := card.task == "classification":
        body_nodes[-1] = node("Reshape", ["first_float", "flat_shape"], ["image_output"])
    scalar = helper.make_tensor_value_info
    body = helper.make_graph(
        body_nodes,
        "body",
        [scalar("index", TensorProto.INT64, []), scalar("condition", TensorProto.BOOL, [])],
        [scalar("next_condition", TensorProto.BOOL, []), scalar("image_output", TensorProto.FLOAT, None)],
    )
    constants = {
        "copies": [0] * (card.batch or 1),
        "zero": 0,
        "first_axis": [0],
        "flat_shape": [-1],
        "true": True,
        "border": 2 * card.border,
    }
    nodes = [
        node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))
        for name, value in constants.items()
    ]
    nodes += [
        node("Shape", ["pixels"], ["shape"]),
        node("Gather", ["shape", "zero"], ["count"]),
        node("Loop", ["count", "true"], ["outputs"], body=body),
    ]
    if network.output_shape[2:] != network.input_shape[2:] and not is_classifier:
        nodes += [
            node("Shape", ["outputs"], ["leading"], end=2),
            node("Shape", ["pixels"], ["padded_size"], start=2),
            node("Sub", ["padded_size", "border"], ["size"]),
            node("Concat", ["leading", "size"], ["full_shape"], axis=0),
            node(
                "Resize",
                ["outputs", "", "", "full_shape"],
                ["resized"],
                mode="nearest" if card.output == "labels" else "linear",
            ),
        ]
    return helper.make_function(DOMAIN, "run_model", ["pixels", *weights], [nodes[-1].output[0]], nodes, [])
