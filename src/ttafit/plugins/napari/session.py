"""The state of a correction loop, kept in an output directory. It does not depend on Qt.

The directory has `predictions/baseline/`, one `predictions/policy-*/` per fitted policy, `corrections/`, `policy.json`,
and the final `masks/` and `volumes.csv`.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ttafit
from ttafit.api.predictor_factory import create_predictor
from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image
from ttafit.core.messages import format_count
from ttafit.core.progress import ProgressCallback
from ttafit.evaluation.classes import define_classes, format_class_name
from ttafit.evaluation.review import ReviewCandidate, ReviewItem, list_prediction_warnings, rank_for_review
from ttafit.io.atomic import write_atomically
from ttafit.io.formats import encode
from ttafit.io.labels import IGNORE_INDEX
from ttafit.io.output_directory import OutputDirectory, lock_output_directory
from ttafit.io.pairing import match_labels
from ttafit.io.sources import ImageSource, collect_sources, read_first_image
from ttafit.reporting.display import get_display_axes

_MAX_IGNORE_LABEL = 254  # 255 is the foreground of many binary masks.


@dataclass
class CaseData:
    """One case in display orientation. The masks are (slices, rows, columns) arrays of class indices.

    `correction` is `after` with the saved label applied. `is_labeled` is True for the voxels that this label covers.
    """

    name: str
    image: Image
    original_image: Image
    before: Array
    after: Array
    correction: Array
    is_labeled: Array


class ReviewSession:
    """Creating a session predicts the cohort, with the output directory's policy if it has one."""

    def __init__(
        self, model: str, images: str, labels: str | None, output_directory: Path, progress: ProgressCallback
    ) -> None:
        self._model, self._output_directory = ttafit.load_model(model), output_directory
        self._policy_path = output_directory / "policy.json"
        sources = collect_sources(images, channels=self._model.channels, skip=output_directory)
        self._sources = {source.case_name: source for source in sources}
        pairs = match_labels(sources, collect_sources(labels, role="label")) if labels else []
        if labels and not pairs:
            raise InputError(f"{labels}: no label has the name of an image. Name each label after its image.")
        self._existing_labels = {image.case_name: label for image, label in pairs}
        # Probing finds the classes of a card that does not list them. `fit` gets the card as the user wrote it.
        self._probed_model = create_predictor(self._model, read_reference=lambda: read_first_image(sources)).model
        if (task := self._probed_model.card.task) != "segmentation":
            raise InputError(f'{model}: the plugin does not support `task = "{task}"`. Use the command line.')
        self.policy: ttafit.Policy | None = None
        self.review_items: list[ReviewItem] = []
        self._masks: dict[str, ImageSource] = {}
        self._predict_cohort(None, progress)
        self._baseline_masks = self._masks
        if self._policy_path.exists():
            self._predict_cohort(ttafit.Policy.load(self._policy_path), progress)
        self._classes = classes = define_classes(self._probed_model.classes, self._model.card.class_names)
        self._values = self._probed_model.classes
        self._ignore_label = max(set(range(_MAX_IGNORE_LABEL + 1)) - set(self._values), default=max(self._values) + 1)
        self.class_names = [format_class_name(value, classes.names.get(value)) for value in self._values]
        self.class_names[0] = classes.names.get(self._values[0], "background")

    def describe(self) -> str:
        """Return the verdict, the cases that failed, and the policy's summary."""
        summary = str(self.policy) if self.policy else "No policy is fitted yet. Correct a case, then press Fit."
        fit = self.policy.fit if self.policy else None
        verdict = [f"Verdict: {fit.verdict}.", *fit.notes] if fit and fit.verdict else []
        return "\n".join([*verdict, *(f"Failed: {failure}" for failure in self._failures), summary])

    def has_label(self, name: str) -> bool:
        return self._find_label(name) is not None

    def load_case(self, name: str) -> CaseData:
        original_image = _get_only_page(
            self._sources[name].read_pages(channels=self._model.channels, as_volume=self._model.spatial_dims == 3)
        )
        image = original_image.reorient(get_display_axes(self._probed_model.card.axes or original_image.axes))

        def read_indices(source: ImageSource) -> Array:
            mask = _get_only_page(
                source.read_pages(as_mask=True, as_volume=image.shape[0] > 1, reference=original_image)
            )
            return self._classes.decode_mask(mask.align_to_grid(image, allow_subgrid=True), self._ignore_label)

        before, after = read_indices(self._baseline_masks[name]), read_indices(self._masks[name])
        source = self._find_label(name)
        label = read_indices(source) if source else np.full_like(after, IGNORE_INDEX)
        is_labeled = label != IGNORE_INDEX
        return CaseData(name, image, original_image, before, after, np.where(is_labeled, label, after), is_labeled)

    def save_correction(self, case: CaseData, indices: Array, slice_axis: int, accept_all: bool) -> None:
        """Add the slices in which `indices` differ from `case.correction` to its label; with `accept_all`, all slices.

        The other slices are stored as unlabelled, so that the fit does not learn the model's errors in them.
        """
        is_edited = (indices != case.correction).any(tuple({0, 1, 2} - {slice_axis}), keepdims=True) | accept_all
        if not is_edited.any():
            return
        if indices.min() < 0 or indices.max() >= len(self._values):
            raise InputError(
                f"{case.name}: the correction is not saved, because it has a label outside 0 to "
                f"{len(self._values) - 1}. Undo that stroke, or paint over it with one of the model's classes."
            )
        indices = indices.astype(case.correction.dtype)
        is_labeled, path = case.is_labeled | is_edited, self._get_correction_path(case.name)
        write_atomically(path, self._encode_mask(case, np.where(is_labeled, indices, IGNORE_INDEX), path))
        case.correction, case.is_labeled = indices, is_labeled

    def delete_correction(self, name: str) -> None:
        self._get_correction_path(name).unlink(missing_ok=True)

    def fit_policy(self, budget: int | None, progress: ProgressCallback) -> None:
        """Fit a policy to all labels, starting from the current one. Save it, and predict the cohort with it."""
        if not (labels := [label for name in self._masks if (label := self._find_label(name))]):
            raise InputError("No case is labelled. Paint a correction, or press Accept case.")
        policy = ttafit.fit(
            self._model,
            list(self._sources.values()),
            labels,
            out=self._policy_path,
            budget=budget,
            resume_from=self.policy if self.policy and self.policy.fit and self.policy.fit.search_state else None,
            ignore_label=self._ignore_label,
            complete=not self._existing_labels,
            progress=progress,
        )
        self._predict_cohort(policy, progress)

    def save_masks(self, progress: ProgressCallback) -> str:
        """Write each prediction with its correction applied, and the measurements. Return a message for the user."""
        directory, csv_path = self._output_directory / "masks", self._output_directory / "volumes.csv"
        saved_masks = [ImageSource(mask.name, (directory / mask.name,)) for mask in self._masks.values()]
        with lock_output_directory(directory):
            output = OutputDirectory(directory, [self._sources[name] for name in self._masks])
            for index, (name, mask) in enumerate(self._masks.items()):
                progress("Saving masks", index / len(self._masks))
                path = directory / mask.name
                if self.has_label(name):
                    case = self.load_case(name)
                    output.write(path, self._encode_mask(case, case.correction, path))
                else:
                    output.write(path, mask.paths[0].read_bytes())
        ttafit.measure(saved_masks, model=self._probed_model).to_csv(csv_path)
        return f"Saved {format_count(len(saved_masks), 'mask')} to {directory}, and their sizes to {csv_path}."

    def _predict_cohort(self, policy: ttafit.Policy | None, progress: ProgressCallback) -> None:
        # Each policy has its own directory, so that a cancelled run leaves the displayed masks consistent.
        name = f"policy-{zlib.crc32(policy.to_json().encode()):08x}" if policy else "baseline"
        directory = self._output_directory / "predictions" / name
        sources = [self._sources[name] for name in (self._baseline_masks if policy else self._sources)]
        run = ttafit.predict(self._model, sources, policy, out=directory, progress=progress)
        masks = {
            case.name: ImageSource(case.path.relative_to(directory), (case.path,)) for case in run.done if case.path
        }
        measurements = {
            case.name: case for case in ttafit.measure(list(masks.values()), model=self._probed_model).cases
        }
        low_quality_names = {case.name for case in run.low_quality}
        self.review_items = rank_for_review(
            [
                ReviewCandidate(
                    measurements[case.name], case.quality, list_prediction_warnings(case.name in low_quality_names)
                )
                for case in run.done
            ]
        )
        self.policy, self._masks, self._failures = policy, masks, [str(case.error) for case in run.failed]
        self.review_items.sort(key=lambda item: self.has_label(item.name))  # Labelled cases are last.

    def _get_correction_path(self, name: str) -> Path:
        return self._output_directory / "corrections" / self._masks[name].name

    def _find_label(self, name: str) -> ImageSource | None:
        path = self._get_correction_path(name)
        return ImageSource(self._masks[name].name, (path,)) if path.exists() else self._existing_labels.get(name)

    def _encode_mask(self, case: CaseData, indices: Array, path: Path) -> bytes:
        values = (*self._values, self._ignore_label)  # IGNORE_INDEX is -1, and selects the last value.
        mask = case.image.replace_pixels_with_mask(np.array(values, np.min_scalar_type(max(values)))[indices])
        pixels = mask.reorient(case.original_image.axes).pixels[:, 0]
        return encode([case.original_image.replace_pixels_with_mask(pixels)], path)


def _get_only_page(pages: Iterator[Image]) -> Image:
    image = next(pages)
    if next(pages, None):
        raise InputError(f"{image.source_name}: the plugin cannot show a file with several pages. Split it into pages.")
    return image
