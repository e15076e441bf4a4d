"""What `fit`, `predict` and `report` do for a model whose card has `task = "classification"`."""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ttafit.core.errors import InputError
from ttafit.core.progress import ProgressCallback
from ttafit.evaluation.classification import PREDICTION_TABLE_NAME, ClassificationResult
from ttafit.fitting.classification.input_scaling import select_input_scaling
from ttafit.fitting.classification.method import fit_classifier_policy
from ttafit.fitting.classification.sample import MAX_IMAGE_COUNT, CohortSample, order_by_class_rank
from ttafit.inference.case import Case
from ttafit.inference.classification import classify_sources, get_class_names, read_classifier_case
from ttafit.inference.cluster import open_cluster
from ttafit.inference.fingerprint import compute_fingerprint, get_probe_shape
from ttafit.inference.predictor import Predictor
from ttafit.inference.probing import complete_card, is_card_complete
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.io.atomic import write_atomically
from ttafit.io.class_labels import ClassLabels, get_directory_classes, match_class_labels
from ttafit.io.csv_writer import encode_csv
from ttafit.io.output_directory import OutputDirectory, lock_output_directory
from ttafit.io.sources import Images, ImageSource, collect_sources
from ttafit.models.model import Model
from ttafit.policy.description import CLASSIFICATION_MEASURE
from ttafit.policy.policy import Policy
from ttafit.policy.schema import CaseScoreRecord, FitMetadata, ModelMetadata

if TYPE_CHECKING:
    from ttafit.reporting.classification import ClassificationComparison


def reject_options(**options: object) -> None:
    """Raise `InputError` for the first of `options` that is set."""
    if name := next(
        (name for name, value in options.items() if value is not None and value is not False and value != {}), None
    ):
        raise InputError(f"`{name}` does not apply to a classifier. Remove that option.")


def fit_classifier(
    model: Model,
    images: Images,
    labels: ClassLabels | None,
    unlabelled: Images | None,
    budget: int | None,
    seed: int,
    views_only: bool,
    recorded_keys: Collection[str],
    progress: ProgressCallback,
) -> Policy:
    """The parameters are those of `fit`. `recorded_keys` are the card keys that the policy stores."""
    progress("Reading", 0.0)
    sources, rng = collect_sources(images, channels=model.channels), np.random.default_rng(seed)
    _check_unique_names(sources)
    other_sources = [] if unlabelled is None else collect_sources(unlabelled, channels=model.channels)
    predictor, probe_shape = _probe_classifier(model, sources)
    model = predictor.model
    if not (classes := _match_labels(model, sources, labels, is_strict=True)):
        raise InputError(
            "No image has a label. Pass a CSV file with the columns name,label as --labels, or put the images in "
            f"directories named after the card's `class_names`, such as {get_class_names(model)[0]!r}."
        )
    order = [list(classes)[index] for index in order_by_class_rank(list(classes.values()), rng)][:MAX_IMAGE_COUNT]
    cases = [read_classifier_case(sources[index], model) for index in order]
    remaining = [source for index, source in enumerate(sources) if index not in classes] + other_sources
    cases, notes = _add_unlabeled_cases(cases, [remaining[index] for index in rng.permutation(len(remaining))], model)
    sample = CohortSample(predictor, cases, torch.tensor([classes[index] for index in order]))
    sample, selected_keys = select_input_scaling(sample, budget or math.inf)
    predictor, model = sample.predictor, sample.predictor.model
    fingerprint = compute_fingerprint(predictor, probe_shape)
    result = fit_classifier_policy(sample, (budget or math.inf) - predictor.evaluation_count, views_only, progress)
    keys = model.user_card.model_dump(mode="json", include=set(recorded_keys), exclude_unset=True, exclude_none=True)
    return result.policy.replace(
        model=ModelMetadata(
            name=Path(model.name).name,
            classes=model.classes,
            keys=keys,
            fingerprint=fingerprint,
            selected_keys=tuple(selected_keys),
        ),
        fit=FitMetadata(
            method="search",
            seed=seed,
            evaluations=math.ceil(predictor.evaluation_count),
            measure=CLASSIFICATION_MEASURE,
            cases=tuple(
                CaseScoreRecord(
                    name=sources[index].name.as_posix(), before=before, after=after, checksum=_compute_checksum(case)
                )
                for index, case, (before, after) in zip(order, cases, result.is_correct, strict=False)
            ),
            unlabelled=result.image_count - len(result.is_correct),
            notes=(result.note, *notes),
            verdict=result.verdict,
        ),
    )


def predict_classes(
    build_predictor: Callable[[], Predictor],
    sources: Sequence[ImageSource],
    output_directory: Path | None,
    *,
    workers: int | None,
    scheduler: str | None,
    force: bool,
    progress: ProgressCallback,
) -> ClassificationResult:
    """The parameters are those of `predict`."""
    _check_unique_names(sources)
    if output_directory is None:
        return classify_sources(build_predictor(), sources, progress)
    with lock_output_directory(output_directory):
        directory, path = OutputDirectory(output_directory, [], force=force), output_directory / PREDICTION_TABLE_NAME
        directory.check_overwrite(path)
        if path.exists() and not force:
            names = {source.name.as_posix() for source in sources}
            if lost_name := next(
                (name for name in ClassificationResult.read_csv(path).names if name not in names), None
            ):
                raise InputError(
                    f"{path}: it has the results of other images, such as {lost_name}. "
                    "Pass another output directory, or --force to overwrite it."
                )
        predictor = build_predictor()
        with open_cluster(workers, scheduler) as cluster:
            result = classify_sources(predictor, sources, progress, cluster)
        directory.write(path, encode_csv(result.to_rows()))
    return result


def report_classifier(
    predictor: Predictor,
    sources: Sequence[ImageSource],
    labels: ClassLabels | None,
    out: str | os.PathLike[str] | None,
    title: str,
    progress: ProgressCallback,
) -> ClassificationComparison:
    """The parameters are those of `report`."""
    # `fit` and `predict` do not wait for the plotting libraries to load.
    from ttafit.reporting.classification import ClassificationComparison, render_classification_report

    _check_unique_names(sources)
    model, fit = predictor.model, predictor.policy.fit
    classes = _match_labels(model, sources, labels, is_strict=False)
    if labels is not None and not classes:
        raise InputError(f"No label has the name of an image, such as {sources[0].name}. Use the path below --images.")
    before = after = classify_sources(predictor, sources, progress)
    if not predictor.policy.is_baseline:
        baseline = replace(predictor, policy=Policy())
        before = classify_sources(baseline, sources, lambda _, fraction: progress("Predicting the baseline", fraction))
    index_by_name = {source.name.as_posix(): index for index, source in enumerate(sources)}
    source_indices = [index_by_name[name] for name in after.names]

    def read_case(index: int) -> Case:
        return read_classifier_case(sources[source_indices[index]], model)

    classes = {
        index: classes[source_index] for index, source_index in enumerate(source_indices) if source_index in classes
    }
    checksums = {case.checksum for case in fit.cases} if fit else set()
    fitted_indices = frozenset(index for index in classes if _compute_checksum(read_case(index)) in checksums)
    result = ClassificationComparison(predictor.policy, before, after, classes, fitted_indices)
    if out is not None:
        write_atomically(Path(out), render_classification_report(result, predictor.view_predictor, read_case, title))
    return result


def _check_unique_names(sources: Sequence[ImageSource]) -> None:
    source_by_name: dict[object, ImageSource] = {}
    for source in sources:
        if (other_source := source_by_name.setdefault(source.name, source)) is not source:
            raise InputError(
                f"{other_source.source_name} and {source.source_name} are both named {source.name}. "
                "Pass the directory that contains both."
            )


def _probe_classifier(model: Model, sources: Sequence[ImageSource]) -> tuple[ViewPredictor, tuple[int, ...]]:
    """Return a predictor whose card is complete, and the shape of a probe that the model takes."""
    case = read_classifier_case(sources[0], model)
    shape = (
        (case.channel_count, *case.shape[1:]) if max(case.shape) <= 512 else get_probe_shape(model, case.channel_count)
    )
    predictor = ViewPredictor(complete_card(model, shape))
    if not is_card_complete(model):
        predictor.evaluation_count = predictor.inferer.count_batch_evaluations(1, shape[1:])
    return predictor, shape


def _match_labels(
    model: Model, sources: Sequence[ImageSource], labels: ClassLabels | None, *, is_strict: bool
) -> dict[int, int]:
    """Without `labels`, the directories name the classes. With `is_strict`, a label without an image is an error."""
    class_names = get_class_names(model)
    labels = get_directory_classes(sources, class_names) if labels is None else labels
    match = match_class_labels([source.name.as_posix() for source in sources], labels, class_names, model.classes)
    if is_strict and match.unmatched:
        raise InputError(f"{match.unmatched[0]}: no image has this label's name. Use the image's path below --images.")
    return match.classes


def _add_unlabeled_cases(
    labeled: list[Case], sources: Sequence[ImageSource], model: Model
) -> tuple[list[Case], list[str]]:
    """Return `labeled` and those of `sources` that differ from them, and a note if any of them cannot be read."""
    cases, errors, checksums = list(labeled), [], set(map(_compute_checksum, labeled))
    for source in sources:
        if len(cases) == MAX_IMAGE_COUNT:
            break
        try:
            case = read_classifier_case(source, model)
        except InputError as error:
            errors.append(str(error))
            continue
        if (checksum := _compute_checksum(case)) not in checksums:
            checksums.add(checksum)
            cases.append(case)
    return cases, [f"Unlabelled images that were skipped: {len(errors)}. {errors[0]}"] if errors else []


def _compute_checksum(case: Case) -> str:
    """`Case.checksum` covers a sample of the pixels only, which may be all background in a sparse image."""
    return f"{zlib.crc32(np.ascontiguousarray(case.voxels)):08x}"
