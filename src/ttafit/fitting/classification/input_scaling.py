"""Selection of the `mean` and `std` of a classifier whose card does not set them."""

from dataclasses import replace
from typing import Any

from ttafit.fitting.classification.method import SEARCH_IMAGE_COUNT
from ttafit.fitting.classification.sample import CohortSample
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.transforms import View

_MEAN_STD_CANDIDATES: list[dict[str, Any]] = [
    {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    {"mean": (0.5,), "std": (0.5,)},
    {"mean": (0.0,), "std": (1 / 255,)},
]
"""ImageNet statistics, the range from -1 to 1, and the range from 0 to 255."""
_MIN_CORRECTED_COUNT = 3
_MAX_BUDGET_FRACTION = 0.25


def select_input_scaling(sample: CohortSample, budget: float) -> tuple[CohortSample, dict[str, Any]]:
    """Return the sample with the convention that corrects most labelled images, and its card keys, if one does.

    The cost of the other conventions is added to the `evaluation_count` of the returned sample's predictor.
    """
    model, classes = sample.predictor.model, sample.classes[:SEARCH_IMAGE_COUNT]
    conventions = [keys for keys in _MEAN_STD_CANDIDATES if len(keys["mean"]) in (1, sample.cases[0].channel_count)]
    is_within_budget = len(conventions) * sum(sample.image_costs[: len(classes)]) <= _MAX_BUDGET_FRACTION * budget
    if model.card.model_fields_set & {"normalize", "mean", "std"} or model.card.whole_case or not is_within_budget:
        return sample, {}

    def count_correct(candidate: CohortSample) -> int:
        return int((candidate.predict_view(View(), len(classes)).argmax(1) == classes).sum())

    if (min_count := count_correct(sample) + _MIN_CORRECTED_COUNT) > len(classes):
        return sample, {}
    candidates = [(replace(sample, predictor=ViewPredictor(model.extend_card(**keys))), keys) for keys in conventions]
    best, keys = max(candidates, key=lambda pair: count_correct(pair[0]))
    best, keys = (best, keys) if count_correct(best) >= min_count else (sample, {})
    predictors = [sample.predictor, *(candidate.predictor for candidate, _ in candidates)]
    best.predictor.evaluation_count = sum(predictor.evaluation_count for predictor in predictors)
    return best, keys
