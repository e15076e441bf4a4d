"""The first calls of a model, which complete its card before it is used."""

from collections.abc import Callable
from contextlib import suppress

import torch

from ttafit.core.errors import ModelError
from ttafit.core.grid import Size
from ttafit.core.image import Image
from ttafit.inference.case import Case, prepare_case
from ttafit.inference.fingerprint import compute_fingerprint, create_probe, get_probe_shape
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inferers import create_inferer
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model
from ttafit.policy.schema import Fingerprint, ProbeImageProperties


def is_card_complete(model: Model) -> bool:
    return bool(model.card.labels and model.card.output)


@torch.no_grad()
def complete_card(model: Model, shape: Size) -> Model:
    """Return `model` with the `labels` and `output` that its output for a (C, *spatial) probe implies."""
    if is_card_complete(model):
        return model
    probe = create_probe(shape)
    keys = ViewPredictor(model).task.infer_card_keys(model.run_backend([Batch(probe)])[0], probe.shape)
    return model.extend_card(**keys)


def complete_card_for_image(model: Model, image: Image) -> Model:
    """As `complete_card`, with the channels of `image`, and its size if the model rejects the probe's."""
    return _try_probe_shapes(model, image, lambda shape: complete_card(model, shape))


def probe_model(model: Model, image: Image) -> tuple[ViewPredictor, Fingerprint]:
    """Return a predictor whose card is complete, with a `size` if the model takes only one, and the fingerprint.

    Its `evaluation_count` is the cost of probing.
    """
    predictor, case = ViewPredictor(complete_card_for_image(model, image)), prepare_case(image, model)
    file = _describe_file(case) if model.backend.capabilities.requires_files else None
    fingerprint = _try_probe_shapes(model, image, lambda shape: compute_fingerprint(predictor, shape, image, file))
    *leading, width = shape = fingerprint.probe
    if not is_card_complete(model):
        predictor.evaluation_count *= 2
    if model.output_size or predictor.inferer.requires_whole_case:
        return predictor, fingerprint
    if shape == get_probe_shape(model, case.channel_count):
        with suppress(ModelError):
            compute_fingerprint(predictor, (*leading, width // 2 + -(width // 2) % model.card.multiple_of))
            return predictor, fingerprint
    sized = ViewPredictor(predictor.model.extend_card(size=shape[1:]))
    sized.evaluation_count = predictor.evaluation_count
    return sized, fingerprint


def _try_probe_shapes[Result](model: Model, image: Image, function: Callable[[Size], Result]) -> Result:
    shape = get_probe_shape(model, model.channels or image.pixels.shape[1])
    try:
        return function(shape)
    except ModelError:
        image_shape = (shape[0], *image.reorient(model.card.axes).shape[1 - len(shape) :])
        if not (model.output_size or create_inferer(model).requires_whole_case or image_shape == shape):
            with suppress(ModelError):
                return function(image_shape)
        raise


def _describe_file(case: Case) -> ProbeImageProperties:
    gain, offset = case.normalization.gain[0].item(), case.normalization.offset[0].item()
    return ProbeImageProperties(low=offset, high=offset + gain, spacing=case.image.spacing or (1, 1, 1))
