"""`export` and `adapt`: a model and its policy as one ONNX file or one PyTorch module."""

import os
from pathlib import Path

from ttafit.api.predictor_factory import create_predictor
from ttafit.core.card import ModelCard, serialize_card
from ttafit.core.errors import InputError
from ttafit.core.extras import import_extra
from ttafit.exporting.adapted_model import AdaptedModel
from ttafit.inference.fingerprint import get_probe_shape
from ttafit.io.atomic import check_output_path, write_atomically
from ttafit.models.loading import ModelSource, load_model
from ttafit.policy.policy import PolicySource

_SIGNATURE = "ttafit export"
_PREPROCESSING_KEYS = {"normalize", "window", "bits", "axes", "spacing", "scale", "nnunet", "task", "class_names"}
"""The card keys that still apply to the exported model."""


def adapt(
    model: ModelSource, policy: PolicySource, *, views: int | None = None, any_model: bool = False
) -> AdaptedModel:
    """Return a module from normalized (N, C, H, W) or (N, C, D, H, W) images to class probabilities.

    Args:
        model: A loaded model, or anything that `load_model` takes.
        policy: A policy or its file.
        views: Use only the first `views` views.
        any_model: Accept a policy that was fitted for another model.

    Raises:
        InputError: The policy belongs to another model or optimizes on each image, or the model takes whole cases.
    """
    predictor = create_predictor(load_model(model), policy, views=views, any_model=any_model)
    if predictor.policy.tuning:
        raise InputError("This policy is optimized on each image, which cannot be exported. Fit it with --exploit 0.")
    if predictor.model.card.whole_case or predictor.model.backend.capabilities.requires_files:
        raise InputError(
            f"{predictor.model.name}: a command or an exported model cannot be wrapped. Pass the ONNX or PyTorch model."
        )
    return AdaptedModel(predictor.view_predictor, predictor.policy)


def export(
    model: ModelSource,
    policy: PolicySource,
    out: str | os.PathLike[str],
    *,
    views: int | None = None,
    any_model: bool = False,
    force: bool = False,
) -> Path:
    """Write an ONNX file that needs only onnxruntime, and return the path of the card that is written beside it.

    Args:
        model: An ONNX or PyTorch model, as `load_model` takes it.
        policy: A policy or its file.
        out: The `.onnx` file to write.
        views: Use only the first `views` views.
        any_model: Accept a policy that was fitted for another model.
        force: Overwrite files that `export` did not write.

    Raises:
        InputError: As in `adapt`, or the model has no graph, or `out` cannot be written.
        ModelError: The model cannot be converted.
    """
    path, card_path = Path(out), Path(out).with_suffix(".toml")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: the exported model is an ONNX file. Pass a name that ends in .onnx.")
    for file in (path, card_path):
        check_output_path(file, _SIGNATURE.encode(), "export", force=force)
    import_extra("onnxscript", "export", "export")
    from ttafit.exporting.onnx_export import export_graph

    adapted = adapt(model, policy, views=views, any_model=any_model)
    loaded, fitted = adapted.predictor.model, adapted.policy.model
    if not (channel_count := loaded.channels or (fitted and fitted.fingerprint.probe[0])):
        raise InputError(f"{loaded.name}: its number of input channels is unknown. Set `channels` in the card.")
    graph = export_graph(adapted, get_probe_shape(loaded, channel_count))
    graph.producer_name = _SIGNATURE
    keys = loaded.card.model_dump(include=_PREPROCESSING_KEYS)
    if loaded.output_size and loaded.card.other_sizes == "resize":  # The graph resizes, so these had no effect.
        keys |= {"spacing": None, "scale": None}
    card = ModelCard(model=path.name, whole_case=True, output="probabilities", labels=loaded.labels, **keys)
    write_atomically(path, graph.SerializeToString())
    write_atomically(card_path, f"# Written by {_SIGNATURE}.\n".encode() + serialize_card(card))
    return card_path
