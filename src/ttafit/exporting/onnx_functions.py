# mypy: ignore-errors
# ONNX Script converts literals and operators to ONNX nodes, which its type annotations do not express.
"""Connected component labelling in standard ONNX operators."""

from onnx import TensorProto
from onnxscript import BOOL, INT64, script, values
from onnxscript import opset20 as op

DOMAIN = "ttafit"


@script(values.Opset(DOMAIN, 1), default_opset=op)
def _compute_neighbor_maximum(ids: INT64, padded: INT64, before: INT64, after: INT64) -> INT64:
    shape = op.Shape(ids)
    return op.Max(ids, op.Slice(padded, before, before + shape), op.Slice(padded, after, after + shape))


@script(values.Opset(DOMAIN, 1), default_opset=op)
def label_components(mask: BOOL) -> INT64:
    # Each voxel takes the highest id among its neighbours, and then that voxel's id, until nothing changes.
    inside = op.Cast(mask, to=TensorProto.INT64)
    ids = op.Reshape(op.Range(1, op.Size(mask) + 1, 1), op.Shape(mask)) * inside
    has_changed = op.Cast(1, to=TensorProto.BOOL)
    while has_changed:
        padded = op.Pad(ids, [1, 1, 1, 1, 1, 1])
        spread = _compute_neighbor_maximum(ids, padded, [0, 1, 1], [2, 1, 1])
        spread = _compute_neighbor_maximum(spread, padded, [1, 0, 1], [1, 2, 1])
        spread = _compute_neighbor_maximum(spread, padded, [1, 1, 0], [1, 1, 2]) * inside
        spread = op.Gather(op.Pad(op.Reshape(spread, [-1]), [1, 0]), spread)
        has_changed = op.ReduceMax(spread - ids, keepdims=0) > 0
        ids = op.Identity(spread)
    return ids


FUNCTIONS = [function.to_function_proto() for function in (_compute_neighbor_maximum, label_components)]
