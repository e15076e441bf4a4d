"""A policy's summary, for the terminal, notebooks and the report."""

import json
from statistics import fmean

from ttafit.core.messages import format_count
from ttafit.policy.schema import CaseScoreRecord, FitMetadata, PolicySchema, StepRecord

CLASSIFICATION_MEASURE = "top-1 accuracy"
_MAX_LISTED_VIEWS = 6
_VERDICTS = {
    "improved": "this policy passed validation against the baseline.",
    "unchanged": "no step passed validation, so the policy is the baseline.",
    "failed": "the model does not work on this data, adapted or not.",
}
_POSTPROCESSORS = {
    "class_calibration": "The class scores are recalibrated for this cohort.",
    "learned_corrector": "A small trained network corrects the probabilities, from them and the image.",
    "low_confidence_filter": "Connected components of low confidence are removed, whatever their size.",
    "label_smoother": "Masks are smoothed across and within slices.",
}
_QUORUMS = {
    "maximum": "any view",
    "vote50": "half of the views",
    "vote75": "three quarters of the views",
    "vote100": "every view",
}


def describe_policy(policy: PolicySchema) -> dict[str, list[str]]:
    """Return sentences by their heading."""
    sections = {"Policy": _describe_steps(policy)}
    if (model := policy.model) and model.selected_keys:
        sections["Model card"] = [
            f"{key} = {json.dumps(value)}" + "  # selected on the labelled case" * (key in model.selected_keys)
            for key, value in model.keys.items()
        ]
    if fit := policy.fit:
        sections |= {
            "Scores": _describe_scores(fit, policy.is_baseline),
            "Cost": _describe_cost(fit, len(policy.views)),
            "Validation": [_describe_validation(record, fit.measure) for record in fit.steps],
            "Verdict": [f"{fit.verdict}: {_VERDICTS[fit.verdict]}", *fit.notes] if fit.verdict else [],
        }
    return {title: lines for title, lines in sections.items() if lines}


def _describe_steps(policy: PolicySchema) -> list[str]:
    if policy.is_baseline:
        return ["The baseline: the model without augmentation."]
    lines = [f"View {index}: {view.describe()}." for index, view in enumerate(policy.views[:_MAX_LISTED_VIEWS], 1)]
    steps = {
        f"There are {len(policy.views) - _MAX_LISTED_VIEWS} more views.": len(policy.views) > _MAX_LISTED_VIEWS,
        "For each case, the views are weighted by the model's confidence.": policy.temperature,
        "A case on which the views disagree is flagged, and gets the baseline's mask.": policy.min_agreement,
        "Only the first view is used on cases where the others agree with it.": policy.plain_above is not None,
        f"A voxel is foreground if it is so in {_QUORUMS.get(policy.merge)}.": policy.merge != "average",
        f"Foreground requires a probability above {policy.threshold:.2f}.": policy.threshold != 0.5,
        "The foreground threshold falls with a case's uncertainty.": policy.growth >= 5,
        "A small network refines uncertain voxels from the intensities around them.": policy.refiner,
        f"Connected components below {policy.islands:.0%} of the largest are removed.": policy.islands,
        f"The views are optimized on each image for {policy.tuning and policy.tuning.steps} steps.": policy.tuning,
        "Masks are smoothed across slices.": any(policy.smoothing),
        "A small network corrects the organ's shape, such as at its ends.": policy.shaper,
    }
    lines += [sentence for sentence, applies in steps.items() if applies]
    tags = (record.postprocessor for record in policy.postprocessors)
    return lines + [_POSTPROCESSORS.get(tag, f"Post-processing: {tag.replace('_', ' ')}.") for tag in tags]


def _describe_validation(record: StepRecord, measure: str) -> str:
    risk = f", of which {record.risk:.3f} may not generalize to the cohort" if record.risk >= 0.0005 else ""
    return (
        f"{record.step.capitalize()}: {'kept' if record.accepted else 'rejected'}. {measure} {record.gain:+.3f}{risk}."
    )


def _describe_scores(fit: FitMetadata, is_baseline: bool) -> list[str]:
    if fit.measure == CLASSIFICATION_MEASURE:
        before, after = (round(sum(getattr(case, key) for case in fit.cases)) for key in ("before", "after"))
        return [f"Correct among {format_count(len(fit.cases), 'labelled image')}: {before} before, {after} after."]
    lines = [f"{case.name} (labelled): {_format_scores(case, fit.measure)}." for case in fit.cases]
    if folds := fit.cross_validation:
        lines.append(
            f"Cross-validated estimate for the views, on {format_count(len(folds.cases), 'held-out case')}: "
            f"{fit.measure} {folds.mean:.3f} (95% interval {folds.low:.3f} to {folds.high:.3f}), "
            f"against {fmean(case.before for case in folds.cases):.3f} for the baseline."
        )
    elif case := fit.held_out:
        lines.append(f"Held-out estimate, on {case.name} before it was fitted on: {_format_scores(case, fit.measure)}.")
    if fit.cases and not is_baseline:
        advice = "" if len(fit.cases) > 1 else " Label a second case for a held-out estimate."
        lines.append(f"The score of a case that was fitted on overstates the cohort's.{advice}")
    return lines if fit.verdict else lines + list(fit.notes)


def _format_scores(record: CaseScoreRecord, measure: str) -> str:
    sample = f", on a sample of {record.share:.0%} of it" if record.share < 0.995 else ""
    return f"{measure} {record.before:.3f} before, {record.after:.3f} after{sample}"


def _describe_cost(fit: FitMetadata, view_count: int) -> list[str]:
    return [
        f"Fitting took {fit.evaluations:,} model evaluations of 128 × 128 pixels, "
        f"with {format_count(fit.unlabelled, 'unlabelled case')}.",
        f"Prediction runs the model on up to {format_count(view_count, 'view')} of each image.",
    ]
