"""`ttafit.report`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from ttafit.api.classification import reject_options, report_classifier
from ttafit.api.predictor_factory import create_predictor
from ttafit.core.errors import InputError
from ttafit.core.progress import ProgressCallback, ignore_progress
from ttafit.io.atomic import check_output_path, write_atomically
from ttafit.io.pairing import match_labels
from ttafit.io.sources import Images, collect_sources, read_first_image
from ttafit.models.loading import ModelSource, load_model
from ttafit.policy.policy import PolicySource
from ttafit.reporting.comparison import compare_with_baseline
from ttafit.reporting.html_report import REPORT_SIGNATURE, render_report
from ttafit.reporting.results import ComparisonResult


def report(
    model: ModelSource,
    policy: PolicySource,
    images: Images,
    labels: Images | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    title: str = "ttafit report",
    ignore_label: int | None = None,
    any_model: bool = False,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> ComparisonResult | Any:
    """Compare a policy with the model alone on a cohort, and write the comparison as one HTML file.

    Args:
        model: A loaded model, or anything that `load_model` takes.
        policy: A policy or its file.
        images: Files, directories, or arrays of (H, W), (H, W, 3), (slices, H, W) or (slices, C, H, W).
        labels: Masks for any of the images. Files are paired by name, and arrays in order.
        out: The HTML file to write.
        title: The title of the report.
        ignore_label: A label value that marks unlabelled voxels, which are not scored.
        any_model: Accept a policy that was fitted for another model.
        force: Overwrite `out` even if it is not a ttafit report.
        progress: Called with the stage and the completed fraction.

    Returns:
        The comparison, with `cases`, `review_items` and `failures`. `ttafit.reporting.figures` plots it.
        For a classifier, whose `labels` are as in `fit`, a `ClassificationComparison`.

    Raises:
        InputError: An input is invalid, `policy` belongs to another model, or no case can be processed.
        ModelError: The model failed on every case.
    """
    if out is not None:
        check_output_path(Path(out), REPORT_SIGNATURE, "report", force=force)
    loaded = load_model(model)
    sources = collect_sources(images, channels=loaded.channels)
    build_predictor = partial(
        create_predictor, loaded, policy, any_model=any_model, read_reference=lambda: read_first_image(sources)
    )
    if loaded.card.task == "classification":
        reject_options(ignore_label=ignore_label)
        return report_classifier(build_predictor(), sources, labels, out, title, progress)
    label_sources = [] if labels is None else collect_sources(labels, role="label")
    label_by_source = dict(match_labels(sources, label_sources)) if label_sources else {}
    if label_sources and not label_by_source:
        raise InputError(
            f"No label has the name of an image: compare {label_sources[0].source_name} with "
            f"{sources[0].source_name}. Name each label after its image."
        )
    result = compare_with_baseline(build_predictor(), sources, label_by_source, ignore_label, progress)
    if out is not None:
        write_atomically(Path(out), render_report(result, title))
    return result
