"""`suggest`: which cases to review and label."""

from dataclasses import dataclass

import numpy as np

from ttafit.api.predictor_factory import create_predictor
from ttafit.core.errors import InputError, TtafitError
from ttafit.core.progress import ProgressCallback, ignore_progress
from ttafit.fitting.quality_estimation import estimate_case_quality
from ttafit.inference.case import prepare_case
from ttafit.inference.compatibility import check_mask_support
from ttafit.io.sources import Images, collect_sources, read_first_image
from ttafit.models.loading import ModelSource, load_model
from ttafit.policy.policy import PolicySource


@dataclass(frozen=True)
class Suggestion:
    """A cohort's cases by their estimated quality.

    Attributes:
        ranking: Their names, with the case that most needs review first.
        failures: Messages on those that could not be read.
        qualities: The estimate for each of `ranking`, from 0 to 1.
        typical: The case whose estimate is nearest to the cohort's median, which suits a first fit.
    """

    ranking: list[str]
    failures: list[str]
    qualities: list[float]
    typical: str


def suggest(
    model: ModelSource,
    images: Images,
    *,
    unlabelled: Images | None = None,
    policy: PolicySource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Suggestion:
    """Rank cases by how much their masks need review.

    Args:
        model: A loaded model, or anything that `load_model` takes.
        images: The cases to rank.
        unlabelled: More cases of the cohort, which are not ranked but count towards the median.
        policy: A policy or its file, whose masks are ranked instead of the baseline's.
        progress: Called with the stage and the completed fraction.

    Raises:
        InputError: None of `images` can be read.
    """
    loaded = load_model(model)
    check_mask_support(loaded, "`suggest`")
    candidates = collect_sources(images, channels=loaded.channels)
    sources = candidates + (collect_sources(unlabelled, channels=loaded.channels) if unlabelled is not None else [])
    predictor = create_predictor(loaded, policy, read_reference=lambda: read_first_image(sources))
    names, qualities, failures = [], [], []
    for index, source in enumerate(sources):
        progress("Sampling the cohort", index / len(sources))
        try:
            for number, page in enumerate(
                source.read_pages(channels=loaded.channels, as_volume=loaded.spatial_dims == 3), 1
            ):
                case = prepare_case(page, predictor.model)
                qualities.append(estimate_case_quality(predictor.view_predictor, case, predictor.policy))
                names += [source.source_name + f" page {number}" * (number > 1)] * (index < len(candidates))
        except TtafitError as error:
            failures.append(str(error))
    if not names:
        raise InputError(failures[0])
    estimates = np.array(qualities[: len(names)])
    order, typical = estimates.argsort(kind="stable"), np.abs(estimates - np.median(qualities)).argmin()
    return Suggestion([names[index] for index in order], failures, estimates[order].tolist(), names[typical])
