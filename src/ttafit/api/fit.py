"""`fit`: from files to a policy, by any method."""

import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ttafit.api.classification import fit_classifier, reject_options
from ttafit.core.errors import InputError
from ttafit.core.progress import ProgressCallback, ignore_progress
from ttafit.fitting import FIT_METHODS, FitContext
from ttafit.fitting.budget import make_budget_error
from ttafit.fitting.input_configuration import InputConfiguration, configure_input
from ttafit.fitting.objectives import ScoreFunction
from ttafit.inference.case import prepare_case
from ttafit.inference.compatibility import apply_fitted_keys
from ttafit.inference.dataset import prepare_labeled_cases, read_dataset
from ttafit.inference.fingerprint import compute_fingerprint, get_probe_shape, match_fingerprints
from ttafit.inference.probing import probe_model
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inferers import create_inferer
from ttafit.io.sources import Images
from ttafit.models.loading import ModelSource, load_model
from ttafit.models.model import Model
from ttafit.policy.policy import Policy, PolicySource, check_policy_path, load_policy
from ttafit.policy.schema import FitMetadata, ModelMetadata

_INPUT_KEYS = {
    "normalize",
    "window",
    "axes",
    "size",
    "other_sizes",
    "channels",
    "mean",
    "std",
    "channel_order",
    "spacing",
    "scale",
    "threshold",
}
"""The card keys that shape the model's input, which a policy records."""


def fit(
    model: ModelSource,
    images: Images,
    labels: Images | None = None,
    *,
    unlabelled: Images | None = None,
    out: str | os.PathLike[str] | None = None,
    method: str = "search",
    budget: int | None = None,
    seed: int = 0,
    ignore_label: int | None = None,
    complete: bool = False,
    resume_from: PolicySource | None = None,
    views_only: bool = False,
    score: ScoreFunction | None = None,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
    workers: int | None = None,
    scheduler: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Policy:
    """Fit a policy on labelled cases, with the help of the unlabelled cohort.

    Args:
        model: A loaded model, or anything that `load_model` takes.
        images: Files, directories or arrays. Those without a label count as unlabelled.
        labels: Their masks, paired by name; arrays pair in order. For a classifier, a CSV file with the columns `name`
            and `label`, a mapping or a sequence of classes, or None if the images lie in one directory per class.
        unlabelled: More cases of the cohort.
        out: A file to save the policy to.
        method: "search", "osatta", "opttta" or "sagtta".
        budget: The most model evaluations of 128 × 128 pixels.
        seed: The same seed gives the same policy.
        ignore_label: The label value of voxels that are not labelled.
        complete: Declares that a label which looks partial is complete.
        resume_from: An earlier policy or its file, whose search continues at half the default budget. Pass the earlier
            labelled cases again, with the new ones.
        views_only: Fit pure test-time augmentation, without a corrector or other post-processing.
        score: Replaces Dice: a function of predicted and true class indices. Higher is better.
        force: Overwrite a file at `out` that is not a policy.
        progress: Called with the stage and the completed fraction.
        workers: The number of local worker processes, for a published method.
        scheduler: The address of a Dask scheduler, for a published method.
        options: The method's own options.

    Returns:
        The policy. Its `fit.verdict` is "improved", "unchanged" or "failed"; a failed fit raises no error.

    Raises:
        InputError: An input or option is invalid, or the method does not support the model.
        ModelError: The model failed.
    """
    loaded, fit_method = load_model(model), FIT_METHODS.get(method)(options or {})
    fit_method.check_support(loaded, has_score=score is not None, has_workers=bool(workers or scheduler))
    is_classifier = loaded.card.task == "classification"
    if labels is None and fit_method.requires_labels and not is_classifier:
        raise InputError(f"The method {method} requires a labelled case. Pass its mask with --labels.")
    if seed < 0 or (budget is not None and budget < 1):
        raise InputError("`budget` must be 1 or more, and `seed` 0 or more. Correct that option.")
    if output_path := None if out is None else Path(out):
        check_policy_path(output_path, force=force)
    if is_classifier:
        reject_options(ignore_label=ignore_label, resume_from=resume_from, score=score, options=options)
        policy = fit_classifier(loaded, images, labels, unlabelled, budget, seed, views_only, _INPUT_KEYS, progress)
        if output_path:
            policy.save(output_path, force=force)
        return policy
    previous = None if resume_from is None else load_policy(resume_from)
    if previous and not fit_method.resumed_budget:
        raise InputError(f"The method {method} cannot resume from a policy. Remove --resume-from.")
    if previous and previous.model:
        loaded = apply_fitted_keys(loaded, previous.model, "--resume-from", any_model=False)
    previous_fit = previous.fit if previous and previous.fit and previous.fit.search_state else None
    if budget := budget or (fit_method.resumed_budget if previous_fit else fit_method.default_budget):
        _check_budget(loaded, budget)
    progress("Reading", 0.0)
    dataset = read_dataset(loaded, images, labels, unlabelled)
    predictor, fingerprint = probe_model(loaded, dataset.first_image)
    if previous and previous.model:  # Its views were fitted under its keys.
        selected_names = [name for name in previous.model.selected_keys if name in loaded.user_keys]
        configuration = InputConfiguration({name: loaded.user_keys[name] for name in selected_names})
    else:
        configuration = configure_input(predictor.model, loaded.user_keys, dataset, ignore_label, budget)
    probe_cost = predictor.evaluation_count + configuration.evaluations
    if configuration.keys:
        predictor = ViewPredictor(predictor.model.extend_card(**configuration.keys))
    if configuration.keys.keys() & {"mean", "std", "channel_order"}:  # These apply to the probe too.
        fingerprint = compute_fingerprint(predictor, fingerprint.probe)
        probe_cost += predictor.evaluation_count
    probed = predictor.model
    if previous and previous.model and not match_fingerprints(previous.model.fingerprint, fingerprint):
        raise InputError(
            f"--resume-from: that policy was fitted for another model ({previous.model.name}), or with another card. "
            "Fit without it."
        )
    labeled = prepare_labeled_cases(dataset, probed, ignore_label, complete)
    unlabeled = [prepare_case(image, probed) for image in dataset.unlabeled]
    checksums = [(case.checksum, zlib.crc32(case.label.tobytes())) for case in labeled]
    identity = ascii((fingerprint, probed.card, checksums, [case.checksum for case in unlabeled[:1]]))
    remaining = budget and budget - probe_cost
    context = FitContext(
        predictor,
        labeled,
        unlabeled,
        remaining,
        seed,
        score,
        identity,
        output_path,
        progress,
        workers,
        scheduler,
        previous_fit,
        views_only,
    )
    result = fit_method.fit_policy(context)
    keys = probed.user_card.model_dump(
        mode="json", include={*_INPUT_KEYS, *configuration.keys}, exclude_unset=True, exclude_none=True
    )
    policy = result.policy.replace(
        model=ModelMetadata(
            name=Path(probed.name).name,
            classes=probed.classes,
            keys=keys,
            fingerprint=fingerprint,
            selected_keys=tuple(configuration.keys),
        ),
        fit=FitMetadata(
            method=method,
            seed=seed,
            evaluations=math.ceil(probe_cost + result.evaluations),
            measure=context.objective.name,
            cases=tuple(result.cases),
            held_out=result.held_out,
            unlabelled=len(unlabeled),
            notes=(*result.notes, *configuration.notes, *dataset.notes),
            **result.metadata,
        ),
    )
    if output_path:
        policy.save(output_path, force=force)
    return policy


def _check_budget(model: Model, budget: int) -> None:
    inferer = create_inferer(model)
    probe_cost = inferer.count_batch_evaluations(1, get_probe_shape(model, 1)[1:])
    if (required := (4 + 8 * inferer.requires_whole_case) * probe_cost) > budget:
        raise make_budget_error(budget, required)
