"""The labelled and unlabelled cases of a fit, read and checked."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ttafit.core.errors import InputError
from ttafit.core.grid import BoundingBox, Size
from ttafit.core.image import Array, Image
from ttafit.inference.case import Case, align_label, get_model_axes, prepare_case
from ttafit.inference.partial_labels import check_label_completeness
from ttafit.io.bitmask import pack_channels
from ttafit.io.labels import IGNORE_INDEX, decode_label, decode_multilabel
from ttafit.io.pairing import match_labels, read_labeled_pages
from ttafit.io.sources import Images, ImageSource, collect_sources
from ttafit.models.model import Model

MAX_UNLABELED_CASES = 16
_MAX_UNLABELED_VALUES = 2**29
_MIN_CROP_DEPTH = 32  # A 3D network pads a thinner crop, and predicts poorly on it.


@dataclass(frozen=True, eq=False)
class LabeledCase:
    """`label` holds a class index or `IGNORE_INDEX` for each voxel of `case`."""

    name: str
    case: Case
    label: Array
    checksum: str = ""

    def read_label(self, region: BoundingBox) -> Tensor:
        return torch.from_numpy(self.label[region.slices].copy())

    def crop_to_foreground(self, max_voxel_count: float, min_size: Size = (1, 1, 1)) -> "LabeledCase":
        """Return a case of at least `min_size` about the foreground, for a model that takes whole cases only."""
        shape = np.array(self.label.shape)
        if shape.prod() <= max_voxel_count or self.case.prompts is not None:
            return self
        size = shape.copy()
        size[0] = min(shape[0], max(_MIN_CROP_DEPTH, max_voxel_count // (shape[1] * shape[2])))
        size[1:] = np.ceil(shape[1:] * min(1, (max_voxel_count / size.prod()) ** 0.5))
        size = np.maximum(size, np.minimum(min_size, shape))
        points = np.argwhere(self.label > 0)
        center = points[np.abs(points - points.mean(0)).sum(1).argmin()] if len(points) else shape // 2
        box = BoundingBox.create(np.clip(center - size // 2, 0, shape - size), size)
        return replace(self, case=self.case.crop(box), label=self.label[box.slices])


@dataclass
class Dataset:
    """`labeled` holds names, images and masks as they were read. `notes` name unlabelled files that were skipped."""

    labeled: list[tuple[str, Image, Image]]
    unlabeled: list[Image] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def first_image(self) -> Image:
        return self.labeled[0][1] if self.labeled else self.unlabeled[0]


def read_dataset(model: Model, images: Images, labels: Images | None, unlabeled: Images | None) -> Dataset:
    """Those of `images` that have no label count as unlabelled."""
    sources = collect_sources(images, channels=model.channels)
    masks = collect_sources(labels, role="label") if labels is not None else []
    pairs = match_labels(sources, masks) if masks else []
    if unmatched := [mask for mask in masks if all(mask is not label for _, label in pairs)]:
        raise InputError(
            f"{unmatched[0].source_name}: no image has this label's name. Pass its image under the same name."
        )
    dataset = Dataset(
        [
            page
            for image, label in pairs
            for page in read_labeled_pages(image, label, channels=model.channels, as_volume=model.spatial_dims == 3)
        ]
    )
    sources += collect_sources(unlabeled, channels=model.channels) if unlabeled is not None else []
    remaining = {_get_identity(source): source for source in sources}
    for source in (source for pair in pairs for source in pair):
        remaining.pop(_get_identity(source), None)
    _read_unlabeled(dataset, list(remaining.values()), model)
    if not dataset.labeled and not dataset.unlabeled:
        raise InputError(dataset.notes[0])
    return dataset


def _get_identity(source: ImageSource) -> object:
    return source.paths[0].resolve() if source.paths else id(source.array)


def _read_unlabeled(dataset: Dataset, sources: list[ImageSource], model: Model) -> None:
    indices = np.unique(np.linspace(0, len(sources) - 1, min(len(sources), MAX_UNLABELED_CASES)).round().astype(int))
    for index in indices:
        try:
            for page in sources[index].read_pages(channels=model.channels, as_volume=model.spatial_dims == 3):
                prepare_case(page, model)
                value_count = sum(image.pixels.size for image in dataset.unlabeled)
                if len(dataset.unlabeled) == MAX_UNLABELED_CASES or value_count > _MAX_UNLABELED_VALUES:
                    return
                dataset.unlabeled.append(page)
        except InputError as error:
            dataset.notes.append(f"An unlabelled case was skipped. {error}")


def prepare_labeled_cases(
    dataset: Dataset, model: Model, ignore_label: int | None, is_complete: bool
) -> list[LabeledCase]:
    """Raise `InputError` for a label that is empty, has unknown values, or looks partial without `is_complete`."""
    if ignore_label in (model.labels or ()):
        raise InputError(
            f"--ignore-label {ignore_label} is one of the model's classes. Mark unlabelled voxels with another value."
        )
    cases = []
    for name, image, mask in dataset.labeled:
        case = prepare_case(image, model)
        label = align_label(decode_model_label(mask, model, ignore_label), image, case)
        if not is_complete and not (label == IGNORE_INDEX).any():
            check_label_completeness(case, label, mask.source_name)
        if (label != IGNORE_INDEX).any():
            cases.append(LabeledCase(name, case, label, case.checksum))
    if dataset.labeled and not any((case.label > 0).any() for case in cases):
        raise InputError(
            f"{dataset.labeled[0][2].source_name}: this label is empty, so there is nothing to learn from. "
            "Pass a case in which the foreground is labelled."
        )
    return cases


def decode_model_label(mask: Image, model: Model, ignore_label: int | None) -> Array:
    """Return the index in `model.classes`, or `IGNORE_INDEX`, of each voxel of `mask`."""
    card = model.card
    if card.task == "multilabel":
        return pack_channels(decode_multilabel(mask, card.labels or (), ignore_label, class_names=card.class_names))
    return decode_label(mask, model.classes, ignore_label, class_names=card.class_names)


def read_label(image: Image, mask: Image, model: Model, ignore_label: int | None) -> Array:
    """Return the class indices of `mask` in the model's axis order, with positive strides as PyTorch requires."""
    indices = image.replace_pixels_with_mask(decode_model_label(mask, model, ignore_label))
    return indices.reorient(get_model_axes(image, model.card)).pixels[:, 0].copy()
