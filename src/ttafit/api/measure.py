"""`ttafit.measure`."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ttafit.core.card import read_card
from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.evaluation.classes import (
    PAGE_CLASSES,
    ClassDefinition,
    ClassSource,
    infer_classes,
    read_class_definition,
)
from ttafit.evaluation.measurement import (
    Measurement,
    VoxelSize,
    build_case_measurement,
    compute_voxel_size,
    count_voxels_and_components,
)
from ttafit.evaluation.predictions import collect_predictions, process_cases
from ttafit.io.sources import Images, ImageSource


class _CaseCounts(NamedTuple):
    name: str
    counts: dict[int, tuple[int, int]]
    voxel_size: VoxelSize
    classes: ClassDefinition


def measure(
    predictions: Images,
    *,
    model: ClassSource | None = None,
    documents: bool = False,
    background: int | None = None,
    spacing: float | Sequence[float] | None = None,
) -> Measurement:
    """Measure each class in each mask: volume in mL or area in mm², voxel count and component count.

    Args:
        predictions: Files, directories, the result of `predict`, or arrays of shape (H, W) or (slices, H, W).
        model: A model card, model directory or loaded model, which defines the label values and class names.
            It is not run. Without it, the classes are the values that occur in any of the masks.
        documents: Treat the masks as pages with black ink.
        background: The background value if there is no `model`; 0 by default.
        spacing: The voxel size in millimetres of masks that store none, such as PNG files: one value, or one per axis
            in the order (slices, rows, columns). A spacing that a mask stores is never overridden.

    Returns:
        The measurements, with `cases`, `failures`, `to_dataframe()` and `to_csv(path)`.

    Raises:
        InputError: `spacing` is invalid, or no mask can be measured.
    """
    default_spacing = () if spacing is None else (spacing,) if isinstance(spacing, int | float) else tuple(spacing)
    if not all(0 < length < math.inf for length in default_spacing):
        raise InputError(f"--spacing {spacing}: the values are not valid lengths. Pass positive millimetres.")
    classes = ClassDefinition(PAGE_CLASSES) if documents else read_class_definition(_load_model_directory(model))

    def count_source(source: ImageSource) -> Iterator[_CaseCounts]:
        for page_number, mask in enumerate(source.read_pages(as_mask=True), 1):
            case_classes = classes if classes.values else infer_classes(mask, background=background)
            counts = count_voxels_and_components(
                case_classes.decode_mask(mask), case_classes.values, case_classes.is_multilabel
            )
            voxel_size = compute_voxel_size(_set_default_spacing(mask, default_spacing))
            yield _CaseCounts(source.get_page_name(page_number), counts, voxel_size, case_classes)

    cases, failures = process_cases(count_source, collect_predictions(predictions))
    foreground_values = sorted({value for case in cases for value in case.classes.values[1:]})
    values = classes.values or (background or 0, *(foreground_values or [int(not background)]))
    measurements = [
        build_case_measurement(case.name, case.counts, case.voxel_size, replace(case.classes, values=values))
        for case in cases
    ]
    return Measurement(measurements, failures)


def _load_model_directory(model: ClassSource | None) -> ClassSource | None:
    """Load `model` if it is a model directory, or a card for one without `class_names`: only its loader has them."""
    if not isinstance(model, str | os.PathLike):
        return model
    card, directory = read_card(os.fspath(model))
    if card.class_names or not card.model or not (directory / card.model).is_dir():
        return model
    from ttafit.models.loading import load_model

    return load_model(model)


def _set_default_spacing(mask: Image, spacing: tuple[float, ...]) -> Image:
    if mask.spacing or not spacing:
        return mask
    axis_count = 3 if mask.is_volume else 2
    if len(spacing) not in (1, axis_count):
        raise InputError(
            f"{mask.source_name}: the mask has {axis_count} axes, and --spacing has {len(spacing)} values. "
            f"Pass 1 or {axis_count} values."
        )
    depth, height, width = spacing * 3 if len(spacing) == 1 else (1.0, *spacing)[-3:]
    return replace(mask, spacing=(depth, height, width))
