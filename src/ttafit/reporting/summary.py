"""The verdict and the methods paragraph of a report."""

import json
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import ttafit
from ttafit.core.messages import format_count
from ttafit.policy.description import describe_policy
from ttafit.reporting.results import ComparisonResult, PairedScores

type Status = Literal["positive", "neutral", "negative"]

_MIN_REPORTED_SIZE_BIAS = 0.1
_MAX_REPORTED_BIASES = 5


@dataclass(frozen=True)
class ReportConclusion:
    """The conclusion of a report. `status` selects its colour, and `details` are causes of failure and warnings."""

    status: Status
    headline: str
    evidence: str
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join((f"{self.headline} {self.evidence}", *self.details))


def compute_verdict(result: ComparisonResult) -> ReportConclusion:
    """Return the conclusion from the held-out labels, or from the fit where there are none."""
    fit, evidence = result.policy.fit, _describe_evidence(result)
    if fit and fit.verdict == "failed":
        return ReportConclusion(
            "negative", "The fit failed: the model does not work on this data.", evidence, fit.notes
        )
    notes = fit.notes if fit and not result.held_out_cases else ()  # Held-out labels supersede the fit's warnings.
    return ReportConclusion(*_select_headline(result), evidence, (*_describe_size_biases(result), *notes))


def _select_headline(result: ComparisonResult) -> tuple[Status, str]:
    if result.policy.is_baseline:
        return "neutral", "The policy leaves the model unchanged."
    if scores := result.get_paired_scores():
        low, high = scores.confidence_interval or (0, 0)
        if low > 0:
            return "positive", "The policy improves the masks."
        if high < 0:
            return "negative", "The policy makes the masks worse."
        return "neutral", "These labels do not show whether the policy helps."
    if result.policy.fit and result.policy.fit.verdict == "improved":
        return "neutral", "The fit found an improvement, which no other label confirms yet."
    return "neutral", "No held-out label shows whether the policy helps."


def _describe_size_biases(result: ComparisonResult) -> tuple[str, ...]:
    """Return a sentence for each class with a large and significant bias in size, which a high Dice can hide."""
    biases = {}
    for label in result.label_values[1:]:
        sizes = result.get_sizes(label)
        if any(sizes.get("label", ())):
            paired = PairedScores(sizes["label"], sizes["after"])
            (low, high), bias = paired.confidence_interval or (0, 0), paired.mean_change / paired.means[0]
            if low * high > 0 and abs(bias) >= _MIN_REPORTED_SIZE_BIAS:
                biases[result.get_class_name(label)] = bias
    return tuple(
        f"The masks of {name} are {abs(bias):.0%} {'larger' if bias > 0 else 'smaller'} than the labels on average."
        for name, bias in sorted(biases.items(), key=lambda item: -abs(item[1]))[:_MAX_REPORTED_BIASES]
    )


def _describe_evidence(result: ComparisonResult) -> str:
    flagged_count = sum(bool(item.reasons) for item in result.review_items)
    review = f"Flagged for review: {flagged_count} of {format_count(len(result.cases), 'case')}."
    if (fit := result.policy.fit) and fit.verdict:
        review += f' The verdict of the fit is "{fit.verdict}".'
    if not (scores := result.get_paired_scores()):
        estimate = ""
        if fit and (folds := fit.cross_validation):
            estimate = (
                f"The cross-validated {fit.measure} of its views is {folds.mean:.3f} "
                f"(95% interval {folds.low:.3f} to {folds.high:.3f}). "
            )
        return f"The gain is not measured: that requires labels that the policy was not fitted on. {estimate}{review}"
    (before, after), interval = scores.means, scores.confidence_interval
    return (
        f"Mean Dice went from {before:.3f} to {after:.3f} on {format_count(len(scores.before), 'labelled case')} that "
        f"the policy was not fitted on: a change of {scores.mean_change:+.3f}"
        + (f" (95% confidence interval {interval[0]:+.3f} to {interval[1]:+.3f}). " if interval else ". ")
        + f"Worse than before: {format_count(len(result.worsened_cases), 'case')}. {review}"
    )


def describe_methods(result: ComparisonResult) -> str:
    """Return a paragraph for a paper, with the versions and the settings of the fit and of the statistics."""
    policy = result.policy
    sentences = [
        f"Images (n = {len(result.cases)}) were segmented with the model {Path(result.model_name).name}, whose weights "
        f"were not changed, using ttafit {ttafit.__version__} (Python {platform.python_version()}, "
        f"PyTorch {version('torch')}, SciPy {version('scipy')})."
    ]
    if policy.model and policy.model.keys:
        settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in policy.model.keys.items())
        sentences.append(f"The model's input settings were {settings}.")
    if fit := policy.fit:
        sentences.append(
            f'A test-time augmentation policy was fitted with the method "{fit.method}" (seed {fit.seed}, '
            f"{fit.evaluations:,} model evaluations of 128 × 128 pixels) on "
            f"{format_count(len(fit.cases), 'labelled case')} and {format_count(fit.unlabelled, 'unlabelled case')}."
        )
    sentences.append(
        f'It has {format_count(len(policy.views), "view")}, the aggregation mode "{policy.merge}" and a threshold of '
        f"{policy.threshold:.2f}."
    )
    policy_lines, *_ = describe_policy(policy).values()
    sentences += [line for line in policy_lines if not line.startswith(("View ", "There are "))]
    if cases := result.held_out_cases:
        tolerances = " or ".join(sorted({case.scores["after"].notes["surface_dice_tolerance"] for case in cases}))
        sentences.append(
            f"Masks were compared with those of the unadapted model on {format_count(len(cases), 'labelled case')} "
            "that the policy was not fitted on, by the Dice coefficient, the 95th percentile of the Hausdorff "
            f"distance, the surface Dice at a tolerance of {tolerances}, precision and recall. Confidence intervals "
            "are those of the paired t-test. Limits of agreement are the mean difference in size ± 1.96 standard "
            "deviations (Bland and Altman)."
        )
    return " ".join(sentences)
