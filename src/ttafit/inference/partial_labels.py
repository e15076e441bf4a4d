"""Detection of a label that covers only part of its case, before the rest is learned as background."""

import numpy as np
from scipy import ndimage

from ttafit.core.errors import InputError
from ttafit.core.image import Array
from ttafit.inference.case import Case
from ttafit.metrics.overlap import compute_dice
from ttafit.metrics.surface import compute_bounding_slices

_MAX_PIXELS = 2**22


def check_label_completeness(case: Case, label: Array, source_name: str) -> None:
    foreground = label > 0
    detect = _detect_missing_slices if len(label) > 1 else _detect_missing_area
    if foreground.any() and (evidence := detect(foreground, case)):
        raise InputError(
            f"{source_name}: this label looks partial: {evidence}. Set the unlabelled voxels to a value of their own "
            "and pass it as --ignore-label, or pass --complete if the rest really is background."
        )


def _detect_missing_slices(foreground: Array, case: Case) -> str | None:
    """Real structures taper, whereas selected slices are wide and have empty neighbours."""
    areas = foreground.sum((1, 2))
    runs = [areas[run] for (run,) in ndimage.find_objects(ndimage.label(areas > 0)[0])]
    depth, height, width = case.grid.voxel_size.tolist()
    diameter, run_length, slices = (
        2 * np.sqrt(areas.max() * height * width / np.pi),
        max(map(len, runs)),
        foreground[areas > 0],
    )
    is_flat = run_length * depth < diameter / 2.5 and np.median([run.min() / run.max() for run in runs]) > 0.5
    is_striped = (
        len(runs) >= 3 and run_length <= 2 and areas.max() > 50 and (compute_dice(slices[1:], slices[:-1]) or 0) > 0.5
    )
    if (is_flat or is_striped) and len(slices) <= 0.55 * len(areas) and len(areas) >= 4:
        return f"the foreground starts and stops abruptly, on {len(slices)} of its {len(areas)} slices"
    return None


def _detect_missing_area(foreground: Array, case: Case) -> str | None:
    """Many small components in one part of the image, and as many similar pixels elsewhere."""
    step = int(np.ceil(np.sqrt(foreground.size / _MAX_PIXELS)))
    foreground = foreground[0, ::step, ::step]
    inside = np.zeros_like(foreground)
    inside[compute_bounding_slices(foreground) if foreground.any() else ()] = True
    if inside.mean() > 0.6 or ndimage.label(foreground)[1] < 6:
        return None
    values = case.voxels[0, :, ::step, ::step]
    intensity = (values if isinstance(values, np.ndarray) else values.numpy(force=True)).mean(0, dtype=np.float32)
    high_pass = intensity - ndimage.uniform_filter(intensity, 41)
    foreground_level, background_level = np.median(high_pass[foreground]), np.median(high_pass[inside & ~foreground])
    is_similar = np.abs(high_pass - foreground_level) < np.abs(high_pass - background_level)
    if (
        (compute_dice(is_similar & inside, foreground) or 0) > 0.6
        and np.count_nonzero(is_similar & ~inside) > 0.6 * np.count_nonzero(foreground)
        and is_similar[~inside].mean() > 0.25 * foreground[inside].mean()
    ):
        return f"its foreground lies within {inside.mean():.0%} of the image, and similar structures lie outside"
    return None
