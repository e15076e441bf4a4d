"""Predicts a cohort with the baseline and with a policy, and keeps what a report shows of each case."""

from collections.abc import Iterator
from functools import partial

from ttafit.core.image import Image
from ttafit.core.progress import ProgressCallback
from ttafit.evaluation.classes import read_class_definition
from ttafit.evaluation.measurement import build_case_measurement, compute_voxel_size, count_voxels_and_components
from ttafit.evaluation.predictions import process_cases
from ttafit.evaluation.review import ReviewCandidate, list_prediction_warnings, rank_for_review
from ttafit.evaluation.scoring import score_case
from ttafit.inference.case import prepare_case, restore_original_grid
from ttafit.inference.predictor import Predictor
from ttafit.io.bitmask import flatten_bitmask
from ttafit.io.labels import IGNORE_INDEX
from ttafit.io.pairing import read_labeled_pages
from ttafit.io.sources import ImageSource
from ttafit.models.model import Model
from ttafit.policy.policy import Policy
from ttafit.reporting.montage import MAX_SIDE_LENGTH, MontageEncoder, encode_montage
from ttafit.reporting.overlays import render_slices
from ttafit.reporting.results import CaseComparison, ComparisonResult
from ttafit.reporting.steps import TransformStep, render_transform_steps
from ttafit.tasks.quality import compute_quality_threshold

_MAX_RENDERED_VIEWS = 3
_ASSUMED_REMAINING_PAGES = 20  # The page count of a multi-page file is not known in advance.


def compare_with_baseline(
    predictor: Predictor,
    sources: list[ImageSource],
    label_by_source: dict[ImageSource, ImageSource],
    ignore_label: int | None,
    progress: ProgressCallback,
) -> ComparisonResult:
    """Compare all `sources`. One that fails is listed in the result; if all fail, the first error is raised."""
    model, comparer = predictor.model, _CaseComparer(predictor, ignore_label)

    def compare_source(index: int) -> Iterator[CaseComparison]:
        progress("Comparing before and after", index / len(sources))
        pages = _read_pages(sources[index], label_by_source.get(sources[index]), model)
        for page_index, (name, image, label) in enumerate(pages):
            remaining_count = len(sources) - index + (_ASSUMED_REMAINING_PAGES if page_index else 0)
            yield comparer.compare_case(name, image, label, remaining_count)

    cases, failures = process_cases(compare_source, range(len(sources)))
    threshold = compute_quality_threshold([case.quality for case in cases])
    candidates = [
        ReviewCandidate(
            case.measurements["after"],
            case.quality,
            list_prediction_warnings(case.quality < threshold, case.is_out_of_range),
        )
        for case in cases
    ]
    fitted_names = {case.name for case in cases if case.is_fitted}
    review_items = [item for item in rank_for_review(candidates) if item.name not in fitted_names]
    return ComparisonResult(
        predictor.policy,
        model.name,
        comparer.classes.values,
        comparer.classes.names,
        cases,
        review_items,
        failures,
        comparer.steps,
    )


class _CaseComparer:
    def __init__(self, predictor: Predictor, ignore_label: int | None) -> None:
        self._predictor, self._ignore_label, self._montage_encoder = predictor, ignore_label, MontageEncoder()
        self.classes = read_class_definition(predictor.model)
        self.steps: dict[int, list[TransformStep]] = {}

    def compare_case(self, name: str, image: Image, label: Image | None, remaining_count: int) -> CaseComparison:
        predictor, policy, values = self._predictor, self._predictor.policy, self.classes.values
        is_multilabel = self.classes.is_multilabel
        expected = self.classes.decode_mask(label, self._ignore_label) if label else None
        case = prepare_case(image, predictor.model)
        before, after = predictor.predict_cases([(case, Policy()), (case, predictor.get_case_policy(case))])
        indices = {
            stage: restore_original_grid(prediction.labels.numpy(), case, image).pixels[:, 0]
            for stage, prediction in {"before": before, "after": after}.items()
        }
        scores = {}
        if expected is not None:
            scores = {
                stage: score_case(name, mask, expected, values, image, is_multilabel=is_multilabel)
                for stage, mask in indices.items()
            }
            indices["label"] = expected
        voxel_size = compute_voxel_size(image)
        measurements = {
            stage: build_case_measurement(
                name, count_voxels_and_components(mask, values, is_multilabel), voxel_size, self.classes
            )
            for stage, mask in indices.items()
            if stage != "label" or IGNORE_INDEX not in mask
        }
        if not self.steps:
            views = [(number, view) for number, view in enumerate(policy.views, 1) if view.transforms]
            self.steps = {
                number: render_transform_steps(predictor.view_predictor, case, view, after.labels.numpy() > 0)
                for number, view in views[:_MAX_RENDERED_VIEWS]
            }
        masks = {
            stage: image.replace_pixels_with_mask(flatten_bitmask(mask) if is_multilabel else mask)
            for stage, mask in indices.items()
        }
        render = partial(render_slices, case, masks)
        return CaseComparison(
            name,
            after.quality,
            scores,
            measurements,
            is_out_of_range=after.is_out_of_range,
            is_fitted=any(record.checksum == case.checksum for record in (policy.fit.cases if policy.fit else ())),
            key_slice=encode_montage(render(MAX_SIDE_LENGTH, 1)),
            montage=self._montage_encoder.encode_case(render, remaining_count),
        )


def _read_pages(
    source: ImageSource, label: ImageSource | None, model: Model
) -> Iterator[tuple[str, Image, Image | None]]:
    if label:
        return read_labeled_pages(source, label, channels=model.channels, as_volume=model.spatial_dims == 3)
    pages = source.read_pages(channels=model.channels, as_volume=model.spatial_dims == 3)
    return ((source.get_page_name(number), page, None) for number, page in enumerate(pages, 1))
