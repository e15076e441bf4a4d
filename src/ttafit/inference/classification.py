"""Classification of a cohort. An invalid file fails alone."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain, islice

import numpy as np
import torch
from torch import Tensor

from ttafit.core.errors import InputError, TtafitError
from ttafit.core.progress import ProgressCallback
from ttafit.evaluation.classification import ClassificationResult
from ttafit.inference.case import Case, prepare_case
from ttafit.inference.cluster import Cluster
from ttafit.inference.pipeline import InferencePlan, run_pipeline
from ttafit.inference.predictor import Predictor
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.io.sources import ImageSource
from ttafit.models.model import Model
from ttafit.policy.policy import Policy

_IMAGES_PER_GROUP = 32


def get_class_names(model: Model) -> tuple[str, ...]:
    return model.card.class_names or tuple(map(str, model.classes))


def read_classifier_case(source: ImageSource, model: Model) -> Case:
    """Return the image of `source` at the model's size. Raise `InputError` unless it is one 2D image."""
    image, *other_pages = islice(source.read_pages(channels=model.channels), 2)
    if other_pages or image.shape[0] > 1:
        raise InputError(f"{source.source_name}: it has several slices or pages. Save each as one 2D image.")
    case = prepare_case(image, model)
    # No mask is mapped back, so the full-size pixels are released.
    return replace(case, image=replace(case.image, pixels=case.image.pixels[..., :1, :1].copy(), nodata=None))


def classify_cases(predictor: ViewPredictor, pairs: Sequence[tuple[Case, Policy]]) -> Tensor:
    """Return (cases, classes) probabilities. The views of all cases share the model's calls."""
    keys = list(dict.fromkeys((case, view) for case, policy in pairs for view in policy.views))
    requests = [ViewRequest(case, case.box, view) for case, view in keys]
    cache, task = dict(zip(keys, predictor.predict_views(requests), strict=True)), predictor.task
    predictions = (
        run_pipeline(
            case,
            policy,
            task,
            lambda requests: [cache[request.case, request.view] for request in requests],
            InferencePlan([case.box], len(predictor.model.classes)),
        )
        for case, policy in pairs
    )
    return torch.cat([task.convert_to_probabilities(prediction) for prediction in predictions])


def classify_sources(
    predictor: Predictor, sources: Sequence[ImageSource], progress: ProgressCallback, cluster: Cluster | None = None
) -> ClassificationResult:
    """Raise the first error if no image can be classified, and `ModelError` if the model fails."""
    groups, rows = list(batched(sources, _IMAGES_PER_GROUP)), []
    progress("Predicting", 0.0)
    if cluster:
        groups = [tuple(source.make_absolute() for source in group) for group in groups]
        rows = list(chain.from_iterable(cluster.map_items(_classify_group, predictor, groups)))
    else:
        for group in groups:
            rows += _classify_group(predictor, group)
            progress("Predicting", len(rows) / len(sources))
    errors = [row for row in rows if isinstance(row, TtafitError)]
    if len(errors) == len(rows):
        raise errors[0]
    names, probabilities = zip(
        *((source.name.as_posix(), row) for source, row in zip(sources, rows, strict=True) if isinstance(row, Tensor)),
        strict=True,
    )
    class_names = get_class_names(predictor.model)
    return ClassificationResult(list(names), class_names, np.stack(probabilities), list(map(str, errors)))


def _classify_group(predictor: Predictor, sources: Sequence[ImageSource]) -> list[Tensor | TtafitError]:
    cases: list[Case | TtafitError] = []
    for source in sources:
        try:
            cases.append(read_classifier_case(source, predictor.model))
        except InputError as error:
            cases.append(error.with_traceback(None))
    pairs = [(case, predictor.get_case_policy(case)) for case in cases if isinstance(case, Case)]
    rows = iter(classify_cases(predictor.view_predictor, pairs) if pairs else ())
    return [next(rows).clone() if isinstance(case, Case) else case for case in cases]
