"""Selection, on the labelled cases, of the card keys that the user has not set. It runs before any fit method."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ttafit.core.card import create_card
from ttafit.core.image import Array, Image
from ttafit.fitting.budget import Budget
from ttafit.fitting.class_mapping import complete_labels, infer_class_indices
from ttafit.fitting.input_candidates import CardKeyGroup, CardOverrides, list_key_groups
from ttafit.fitting.input_scoring import InputScore, InputScorer, compute_agreement, compute_confidence
from ttafit.inference.dataset import Dataset, decode_model_label
from ttafit.inferers import create_inferer
from ttafit.io.labels import IGNORE_INDEX, find_unique_values, get_label_values
from ttafit.models.model import Model

_BUDGET_FRACTION, _DESCRIBED_BUDGET_FRACTION, _CANDIDATE_COUNT = 0.16, 0.05, 48
_UNLIMITED_BUDGET, _FAILURE_FRACTION = 4500, 0.25
_MAX_LABELED_CASES, _MAX_UNLABELED_CASES, _PASS_COUNT = 3, 4, 2
_LARGE_IMPROVEMENT, _CONFIDENCE_MARGIN, _AGREEMENT_MARGIN = 0.35, 0.02, 0.2


@dataclass(frozen=True)
class InputConfiguration:
    """The selected card `keys`, `notes` on the user's keys that score far below others, and the model `evaluations`."""

    keys: CardOverrides
    notes: Sequence[str] = ()
    evaluations: float = 0.0


def configure_input(
    model: Model, user_keys: Collection[str], dataset: Dataset, ignore_label: int | None, budget: float | None
) -> InputConfiguration:
    """Select the normalization, axes, channel order, scale and label values under which the baseline scores best.

    Args:
        model: The probed model.
        user_keys: The card keys that the user set. Neither they nor the keys that the back end declares are changed.
        dataset: The cases of the fit. Without a labelled one, nothing is selected.
        ignore_label: The label value of voxels that are not labelled.
        budget: The evaluations of the whole fit, of which a small fraction is spent, or None if it has no limit.
    """
    if not dataset.labeled or model.card.task == "classification" or create_inferer(model).requires_whole_case:
        return InputConfiguration({})
    backend_keys = {*model.backend.capabilities.keys, *model.backend.capabilities.defaults}
    declared_keys = backend_keys | set(user_keys)
    values = None if "labels" in declared_keys else _find_label_values(model, dataset, ignore_label)
    labeled, class_indices = _read_labels(model, dataset, ignore_label, values)
    if not labeled:
        return InputConfiguration({})
    is_described = bool(declared_keys & {"normalize", "mean", "std"})
    groups = [group for group in list_key_groups(model, labeled[0][0]) if backend_keys.isdisjoint(group.key_names)]
    if is_described:  # Whoever describes the intensities knows the model, so only a failure overrules their defaults.
        groups = [
            group
            if "axes" in group.key_names
            else replace(group, min_improvement=_LARGE_IMPROVEMENT, max_default_fraction=_FAILURE_FRACTION)
            for group in groups
        ]
    free_groups = [group for group in groups if declared_keys.isdisjoint(group.key_names)]
    is_mostly_declared = is_described and not any("axes" in group.key_names for group in free_groups)
    sub_budget = Budget(
        (budget or _UNLIMITED_BUDGET) * (_DESCRIBED_BUDGET_FRACTION if is_mostly_declared else _BUDGET_FRACTION)
    )
    evaluations_per_score = sub_budget.total_evaluations / (_CANDIDATE_COUNT // (1 + is_mostly_declared))
    scorer = InputScorer(labeled, class_indices, values is not None, sub_budget, evaluations_per_score)
    search = _CoordinateSearch(model, scorer, free_groups)
    search.improve_selection()
    search.restore_defaults(dataset.unlabeled[:_MAX_UNLABELED_CASES])
    notes = [search.describe_better_keys(group) for group in groups if group not in free_groups]
    keys, score = search.get_keys(), search.score_selection()
    if values is not None:
        keys["labels"] = complete_labels(values, score.class_indices or class_indices, len(model.classes))
    elif "labels" in user_keys and model.card.task == "segmentation":
        notes.append(search.describe_better_labels())
    keys = _convert_scale_to_spacing(keys, model, labeled[0][0])
    return InputConfiguration(keys, [note for note in notes if note], sub_budget.spent_evaluations)


def _find_label_values(model: Model, dataset: Dataset, ignore_label: int | None) -> list[int] | None:
    """Return the labels' values by decreasing frequency, or None if the model's classes cannot be assigned to them."""
    if model.card.task != "segmentation" or any(mask.segments for _, _, mask in dataset.labeled):
        return None
    labels = [get_label_values(mask) for _, _, mask in dataset.labeled]
    values = {value for label in labels for value in find_unique_values(label)} - {ignore_label}
    if not 2 <= len(values) <= len(model.classes) or min(values) < 0 or max(values) >= 2**16:
        return None
    return sorted(values, key=lambda value: -sum(np.count_nonzero(label == value) for label in labels))


def _read_labels(
    model: Model, dataset: Dataset, ignore_label: int | None, values: Sequence[int] | None
) -> tuple[list[tuple[Image, Array]], list[int]]:
    """Return the cases that have foreground, each with its voxels' indices into a list of classes, and that list."""
    if values is None:
        labels = [decode_model_label(mask, model, ignore_label) for _, _, mask in dataset.labeled]
        class_indices = sorted({index for label in labels for index in find_unique_values(label) if index >= 0})
        values = class_indices
    else:
        labels = [get_label_values(mask) for _, _, mask in dataset.labeled]
        class_indices = infer_class_indices(values, len(model.classes))
    labeled: list[tuple[Image, Array]] = []
    for (_, image, _), label in zip(dataset.labeled, labels, strict=True):
        indices = np.full(label.shape, IGNORE_INDEX, np.int16)
        for index, value in enumerate(values):
            indices[label == value] = index
        if len(labeled) < _MAX_LABELED_CASES and len(set(find_unique_values(indices)) - {IGNORE_INDEX}) > 1:
            labeled.append((image, indices))
    return labeled, class_indices


class _CoordinateSearch:
    """Changes one group at a time. `selection` holds the keys of each of `groups`."""

    def __init__(self, model: Model, scorer: InputScorer, groups: Sequence[CardKeyGroup]) -> None:
        self._model, self._scorer, self._groups = model, scorer, groups
        self._selection = {group.key_names: group.default for group in groups}
        self._scores: dict[str, InputScore] = {}

    def get_keys(self, group: CardKeyGroup | None = None, alternative: CardOverrides | None = None) -> CardOverrides:
        """Return the selected keys, with `alternative` for those of `group`."""
        selection = self._selection | ({group.key_names: alternative or {}} if group else {})
        return {name: value for keys in selection.values() for name, value in keys.items()}

    def score_selection(
        self, group: CardKeyGroup | None = None, alternative: CardOverrides | None = None
    ) -> InputScore:
        """A selection that cannot be scored has a correlation of minus infinity."""
        model = self._create_model(group, alternative)
        if (cache_key := model.card.model_dump_json()) not in self._scores:
            self._scores[cache_key] = self._scorer.score_model(model) or InputScore(-np.inf)
        return self._scores[cache_key]

    def improve_selection(self) -> None:
        """Follow small improvements too, because two wrong groups hide each other's effect."""
        for group in list(self._groups) * _PASS_COUNT:
            current = self.score_selection().correlation
            is_default = self._selection[group.key_names] == group.default
            if current == -np.inf or (is_default and current + group.min_improvement > 1):
                continue
            alternative, correlation = self._find_best_alternative(group)
            if correlation > current + 0.02 * abs(current):
                self._selection[group.key_names] = alternative

    def restore_defaults(self, unlabeled: Sequence[Image]) -> None:
        """Undo each change that gains less than its `min_improvement`, or that the `unlabeled` cases contradict."""
        for group in sorted(self._groups, key=lambda group: -group.min_improvement):
            selected, default = self.score_selection(), self.score_selection(group, group.default)
            has_gain = selected.correlation >= max(default.correlation, 0) + group.min_improvement
            has_gain &= default.correlation <= group.max_default_fraction * selected.correlation
            if not has_gain or self._is_contradicted(group, selected, default, unlabeled):
                self._selection[group.key_names] = group.default

    def _is_contradicted(
        self, group: CardKeyGroup, selected: InputScore, default: InputScore, unlabeled: Sequence[Image]
    ) -> bool:
        """Return whether the gain of `group` comes from a labelled case that is unlike the `unlabeled` ones."""
        if "scale" in group.key_names or not unlabeled or selected.correlation <= max(default.correlation, 0):
            return False
        axes = [keys.get("axes", "") for keys in (self.get_keys(), self.get_keys(group, group.default))]
        if len({codes[:1].translate(str.maketrans("LPI", "RAS")) for codes in axes}) > 1:
            return False  # Confidence on another plane says nothing about a flip.
        selected_output, default_output = (
            self._scorer.predict_centers(model, unlabeled)
            for model in (self._create_model(), self._create_model(group, group.default))
        )
        if selected_output is None or default_output is None:
            return False
        if "axes" in group.key_names:  # A case that is flipped against its header reverses the order of confidence.
            confidence_difference = compute_confidence(default_output) - compute_confidence(selected_output)
            return selected.confidence > default.confidence and confidence_difference > _CONFIDENCE_MARGIN
        # A wrong setting changes the masks of all cases alike. A fault of one case is left to the fitted views.
        labeled_agreement = max(default.correlation / selected.correlation, 0)
        return compute_agreement(selected_output, default_output) > max(labeled_agreement + _AGREEMENT_MARGIN, 0.5)

    def describe_better_keys(self, group: CardKeyGroup) -> str | None:
        """Return a note if the user's keys of `group` score far below an alternative."""
        current = self.score_selection().correlation
        if not -np.inf < current < 1 - _LARGE_IMPROVEMENT:
            return None
        user_keys = {name: value for name, value in self._model.user_keys.items() if name in group.key_names}
        return _describe_alternative(user_keys, current, *self._find_best_alternative(group))

    def describe_better_labels(self) -> str | None:
        """Return a note if the user's `labels` score far below another assignment of the same values."""
        current, classes = self.score_selection().correlation, self._model.classes
        if not -np.inf < current < 1 - _LARGE_IMPROVEMENT:
            return None
        if not (score := replace(self._scorer, selects_classes=True).score_model(self._create_model())):
            return None
        labels = complete_labels(
            [classes[index] for index in self._scorer.class_indices], score.class_indices, len(classes)
        )
        return _describe_alternative({"labels": classes}, current, {"labels": labels}, score.correlation)

    def _find_best_alternative(self, group: CardKeyGroup) -> tuple[CardOverrides, float]:
        alternatives = [group.default, *group.list_alternatives(self._selection.get(group.key_names, {}))]
        scores = [self.score_selection(group, alternative).correlation for alternative in alternatives]
        return alternatives[int(np.argmax(scores))], max(scores)

    def _create_model(self, group: CardKeyGroup | None = None, alternative: CardOverrides | None = None) -> Model:
        replaced_names = group.key_names if group else ()
        keys = {name: value for name, value in self._model.user_keys.items() if name not in replaced_names}
        return replace(self._model, user_card=create_card(self._model.name, keys | self.get_keys(group, alternative)))


def _describe_alternative(
    keys: CardOverrides, score: float, alternative: CardOverrides, alternative_score: float
) -> str | None:
    if alternative_score < score + _LARGE_IMPROVEMENT:
        return None
    user_setting, better_setting = (
        ", ".join(f"{name} = {json.dumps(value)}" for name, value in entry.items()) for entry in (keys, alternative)
    )
    return (
        f"The card's `{user_setting}` scores far below `{better_setting or 'the default'}` on the labelled case "
        f"(correlation {score:.2f} against {alternative_score:.2f}). It was kept, which is right if the model was "
        "trained with it."
    )


def _convert_scale_to_spacing(keys: CardOverrides, model: Model, image: Image) -> CardOverrides:
    """A spacing also suits the cases whose voxel size differs from that of `image`."""
    spacing = image.reorient(keys.get("axes", model.card.axes)).spacing
    if "scale" not in keys or not (image.is_volume and spacing):
        return keys
    scale = keys.pop("scale")[0]
    return keys | {"spacing": tuple(round(length / scale, 4) for length in spacing[-model.spatial_dims :])}
