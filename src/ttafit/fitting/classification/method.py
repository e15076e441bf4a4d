"""The fit of a classifier's policy: search for views, calibrate on the cohort, and validate against the baseline."""

from dataclasses import dataclass, replace

import torch

from ttafit.core.messages import format_count
from ttafit.core.progress import ProgressCallback
from ttafit.fitting.budget import make_budget_error
from ttafit.fitting.classification.calibration import calibrate_outputs
from ttafit.fitting.classification.sample import CohortSample
from ttafit.fitting.classification.validation import MIN_ERROR_COUNT, Candidate, is_near_chance, select_candidate
from ttafit.fitting.classification.view_search import MAX_CANDIDATE_COUNT, MAX_VIEW_COUNT, search_views
from ttafit.policy.policy import Policy
from ttafit.policy.schema import Verdict
from ttafit.transforms import View

SEARCH_IMAGE_COUNT = 16
_COHORT_FRACTION = 0.55
_MIN_CANDIDATE_COUNT = 2


@dataclass(frozen=True)
class ClassifierFitResult:
    """`is_correct` has the result without and with `policy` for each labelled image among the `image_count` used."""

    policy: Policy
    verdict: Verdict
    is_correct: list[tuple[bool, bool]]
    image_count: int
    note: str


def fit_classifier_policy(
    sample: CohortSample, budget: float, views_only: bool, progress: ProgressCallback
) -> ClassifierFitResult:
    """Raise `InputError` if `budget`, in evaluations, does not cover the smallest search."""
    search_count, candidate_count, image_count = _plan_budget(sample, budget)
    classes = sample.classes[:image_count]
    best = baseline = Candidate(Policy(), sample.predict_view(View(), len(classes)), classes[:0])
    error_count, candidates = len(classes) - baseline.count_correct(classes), []
    if error_count:
        views = search_views(sample, search_count, candidate_count, progress)
        candidates = _create_candidates(sample, views, image_count, views_only, progress)
        if any(candidate.count_correct(classes) == len(classes) for candidate in candidates):
            # Only then can the baseline's predictions for the cohort count as evidence.
            predicted_classes = sample.predict_view(View(), image_count)[len(classes) :].argmax(1)
            baseline = replace(baseline, unlabeled_classes=predicted_classes)
        best = select_candidate(baseline, classes, *candidates)
    has_failed = all(is_near_chance(candidate, classes) for candidate in (baseline, *candidates))
    verdict: Verdict = "failed" if has_failed else "unchanged" if best.policy.is_baseline else "improved"
    is_correct = torch.stack([candidate.compute_ranks(classes) == 1 for candidate in (baseline, best)], 1).tolist()
    note = _explain_verdict(verdict, error_count, bool(best.policy.postprocessors))
    return ClassifierFitResult(best.policy, verdict, is_correct, image_count if error_count else len(classes), note)


def _create_candidates(
    sample: CohortSample, views: list[View], image_count: int, views_only: bool, progress: ProgressCallback
) -> list[Candidate]:
    """Return the views alone and, unless `views_only`, with a calibration."""
    for index, view in enumerate(views):
        progress("Predicting the cohort", index / len(views))
        sample.predict_view(view, image_count)
    outputs, classes = sample.predict_ensemble(views, image_count), sample.classes[:image_count]
    unlabeled_outputs = outputs[len(classes) :]
    candidates = [Candidate(Policy(views=tuple(views)), outputs[: len(classes)], unlabeled_outputs.argmax(1))]
    if not views_only:
        calibration, logits = calibrate_outputs(outputs, classes)
        policy = Policy(views=tuple(views), postprocessors=(calibration.to_record(),))
        candidates.append(Candidate(policy, logits, calibration.compute_logits(unlabeled_outputs).argmax(1)))
    return candidates


def _plan_budget(sample: CohortSample, budget: float) -> tuple[int, int, int]:
    """Return the number of images of the search, of its candidates, and of the images that the final views predict."""
    search_count = image_count = min(SEARCH_IMAGE_COUNT, len(sample.cases))
    search_cost, cohort_cost = sum(sample.image_costs[:search_count]), 0.0
    if (required := _MIN_CANDIDATE_COUNT * search_cost) > budget:
        raise make_budget_error(
            budget + sample.predictor.evaluation_count, 1 + required + sample.predictor.evaluation_count
        )
    for cost in sample.image_costs[search_count:]:
        if cohort_cost + (cost := (MAX_VIEW_COUNT + 1) * cost) > min(_COHORT_FRACTION * budget, budget - required):
            break
        image_count, cohort_cost = image_count + 1, cohort_cost + cost
    return search_count, int(min(MAX_CANDIDATE_COUNT, (budget - cohort_cost) / search_cost + 1e-9)), image_count


def _explain_verdict(verdict: Verdict, error_count: int, is_calibrated: bool) -> str:
    if verdict == "failed":
        return (
            "The accuracy on the labelled images is close to chance. Check the order of the card's `class_names`, its "
            "`normalize`, `mean`, `std` and `size`, and that the model was trained on these classes."
        )
    if verdict == "improved":
        scope = (
            "Each image's label was hidden from the calibration, but not from"
            if is_calibrated
            else "These images guided"
        )
        return f"{scope} the search for views, so the cohort's accuracy may be lower."
    if not error_count:
        return "The model classifies every labelled image correctly. If it errs on other images, label some of those."
    advice = f" Unless the model never predicts a class, that requires {MIN_ERROR_COUNT}." * (
        error_count < MIN_ERROR_COUNT
    )
    return (
        f"No policy corrected enough of the {format_count(error_count, 'error')} on the labelled images.{advice} "
        "Label more images, and pass the cohort with --unlabelled."
    )
