"""Checks that a policy belongs to a model."""

from collections.abc import Callable

from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.inference.fingerprint import compute_fingerprint, match_fingerprints
from ttafit.inference.probing import complete_card
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.model import Model
from ttafit.policy.schema import ModelMetadata, PolicySchema
from ttafit.postprocessing import ClassCalibration, build_postprocessors
from ttafit.transforms import ClassBias, View

_REMEDY = "Fit a policy for this model, or pass --any-model to use it regardless."


def apply_fitted_keys(model: Model, fitted: ModelMetadata, policy_name: str, any_model: bool) -> Model:
    """Return `model` with the card keys of the fit that the user has not set. Raise `InputError` if any conflict."""
    capabilities = model.backend.capabilities
    if capabilities.requires_files:
        return model
    user_keys = model.user_card.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    for key, value in fitted.keys.items():
        if not any_model and key != "labels" and user_keys.get(key, value) != value:
            raise InputError(
                f"{policy_name}: it was fitted with {key} = {value}, and the card has {user_keys[key]}. {_REMEDY}"
            )
    return model.extend_card(
        **{key: value for key, value in fitted.keys.items() if key not in {*user_keys, *capabilities.keys}}
    )


def check_fingerprint(
    model: Model, fitted: ModelMetadata, policy_name: str, read_reference: Callable[[], Image | None]
) -> Model:
    """Return `model` with a complete card. Raise `InputError` if the policy was fitted for another model."""
    expected = fitted.fingerprint
    channel_count, *size = expected.probe
    if (
        model.channels in (None, channel_count)
        and model.output_size in (None, tuple(size))
        and model.spatial_dims == len(size)
    ):
        predictor = ViewPredictor(complete_card(model, expected.probe))
        reference = read_reference() if predictor.inferer.requires_whole_case else None
        if match_fingerprints(expected, compute_fingerprint(predictor, expected.probe, reference, expected.file)):
            return predictor.model
    raise InputError(
        f"{policy_name}: it was fitted for another model ({fitted.name}) than {model.name}, or another version of it. "
        f"{_REMEDY}"
    )


def check_mask_support(model: Model, operation: str) -> None:
    """Raise `InputError` if `model` is a classifier, which has no masks for `operation`."""
    if model.card.task == "classification":
        raise InputError(
            f"{model.name}: it is a classifier, and {operation} requires masks. See docs/classification.md."
        )


def check_policy_task(model: Model, policy: PolicySchema, policy_name: str) -> None:
    """Raise `InputError` if `policy` has a step that does not apply to the task of `model`."""
    is_calibration = [record.postprocessor == ClassCalibration.tag for record in policy.postprocessors]
    views_only = policy.model_copy(update={"views": (View(),), "postprocessors": ()})
    if model.card.task != "classification":
        if any(is_calibration):
            raise InputError(f'{policy_name}: it is for a classifier. Set `task = "classification"` in the card.')
    elif not (views_only.is_baseline and all(is_calibration)):
        raise InputError(
            f"{model.name}: it is a classifier, whose views are always averaged. "
            "Remove --merge, and pass only a policy that was fitted for a classifier."
        )


def check_class_count(model: Model, policy: PolicySchema, policy_name: str) -> None:
    """Raise `InputError` if a part of `policy` is invalid, or is for another number of classes than `model` has."""
    try:
        counts = {postprocessor.class_count for postprocessor in build_postprocessors(policy)}
    except InputError as error:
        raise InputError(f"{policy_name}: {error}. Correct it, or fit the policy again.") from error
    biases = (transform for view in policy.views for transform in view.transforms if isinstance(transform, ClassBias))
    counts |= {len(bias.log_odds) + 1 for bias in biases if len(bias.log_odds)}
    counts.add(len(policy.model.classes) if policy.model else None)
    if mismatches := counts - {None, len(model.classes)}:
        raise InputError(
            f"{policy_name}: it is for {mismatches.pop()} classes, and {model.name} has {len(model.classes)}. "
            "Fit a policy for this model."
        )
