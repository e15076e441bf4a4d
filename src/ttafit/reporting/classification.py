"""The report for a classifier: scores, a confusion matrix, and the least confident images."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
from scipy.stats import binomtest

from ttafit.core.messages import format_count
from ttafit.evaluation.classification import SCORE_TITLES, ClassificationEvaluation, ClassificationResult
from ttafit.inference.case import Case
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest, apply_view, plan_view
from ttafit.policy.description import describe_policy
from ttafit.policy.policy import Policy
from ttafit.reporting.html_report import render_template
from ttafit.reporting.overlays import compute_display_size, render_image
from ttafit.reporting.summary import ReportConclusion
from ttafit.transforms import View

_REVIEW_IMAGE_COUNT, _MAX_CLASS_COUNT, _MAX_VIEW_COUNT, _SIDE_LENGTH = 24, 30, 6, 160


@dataclass(frozen=True)
class ClassificationComparison:
    """The result of `ttafit.report` for a classifier.

    Attributes:
        policy: The policy.
        before: The baseline's predictions.
        after: The policy's predictions, for the same images.
        labels: The class index of each labelled image, by its index.
        fitted_indices: The labelled images that the policy was fitted on, which are not scored.
    """

    policy: Policy
    before: ClassificationResult
    after: ClassificationResult
    labels: dict[int, int]
    fitted_indices: frozenset[int]

    @property
    def failures(self) -> list[str]:
        return self.after.failures

    @property
    def evaluations(self) -> list[ClassificationEvaluation]:
        """The scores before and after on the held-out labelled images, or nothing if there are none."""
        indices = sorted(self.labels.keys() - self.fitted_indices)
        expected = np.array([self.labels[index] for index in indices])
        results = (self.before, self.after) if indices else ()
        return [ClassificationEvaluation(result.select_images(indices), expected) for result in results]

    @property
    def verdict(self) -> ReportConclusion:
        """The conclusion, by McNemar's exact test at the 5% level."""
        evidence = "The gain is not measured, which requires labels of images that the policy was not fitted on."
        net_count, p_value = 0, 1.0
        if evaluations := self.evaluations:
            before, after = (evaluation.is_correct for evaluation in evaluations)
            fixed_count, broken_count = int((after & ~before).sum()), int((before & ~after).sum())
            if net_count := fixed_count - broken_count:
                p_value = binomtest(fixed_count, fixed_count + broken_count).pvalue
            evidence = (
                f"Accuracy went from {before.mean():.3f} to {after.mean():.3f} on "
                f"{format_count(len(before), 'labelled image')} that the policy was not fitted on: {fixed_count} "
                f"became correct and {broken_count} wrong (McNemar's exact test, p = {p_value:.2g})."
            )
        if self.policy.fit and self.policy.fit.verdict == "failed":
            return ReportConclusion(
                "negative", "The fit failed: the model does not work on this data.", evidence, self.policy.fit.notes
            )
        if self.policy.is_baseline:
            return ReportConclusion("neutral", "The policy leaves the model unchanged.", evidence)
        if p_value >= 0.05:
            return ReportConclusion("neutral", "The held-out labels do not show whether the policy helps.", evidence)
        if net_count > 0:
            return ReportConclusion("positive", "The policy improves the accuracy.", evidence)
        return ReportConclusion("negative", "The policy lowers the accuracy.", evidence)


def render_classification_report(
    result: ClassificationComparison, predictor: ViewPredictor, read_case: Callable[[int], Case], title: str
) -> bytes:
    """Return the HTML file. `read_case` returns an image by its index in `result`."""
    review_indices = np.argsort(result.after.confidences, kind="stable")[:_REVIEW_IMAGE_COUNT].tolist()
    evaluations, example = result.evaluations, read_case(0)
    counts = [Counter(predictions.labels) for predictions in (result.before, result.after)]
    matrix, class_indices = None, []
    if evaluations:
        matrix = evaluations[1].confusion_matrix
        totals = matrix.sum(1) + matrix.sum(0)
        class_indices = sorted(np.argsort(-totals, kind="stable")[: min(_MAX_CLASS_COUNT, np.count_nonzero(totals))])
    views = dict.fromkeys([View(), *result.policy.views[:_MAX_VIEW_COUNT]])
    return render_template(
        "classification.html",
        title=title,
        result=result,
        verdict=result.verdict,
        model_name=Path(predictor.model.name).name,
        scores={title: [entry.mean[key] for entry in evaluations] for key, title in SCORE_TITLES.items()},
        matrix=matrix,
        class_indices=class_indices,
        class_counts={name: [count[name] for count in counts] for name, _ in (counts[0] + counts[1]).most_common()},
        review_images={index: _render_view(predictor, read_case(index), View()) for index in review_indices},
        labels_before=result.before.labels,
        labels_after=result.after.labels,
        view_images={view.describe(): _render_view(predictor, example, view) for view in views},
        policy_sections=describe_policy(result.policy),
    )


def _render_view(predictor: ViewPredictor, case: Case, view: View) -> PIL.Image.Image:
    pixels = apply_view(plan_view(ViewRequest(case, case.box, view), predictor.inferer), False).pixels[0]
    pixels = (pixels - case.normalization.offset) / case.normalization.gain
    return render_image(pixels.numpy(force=True), compute_display_size(pixels.shape[1:], (1, 1), _SIDE_LENGTH))
