"""The DIBCO metrics of one page, with the contest's pseudo-F weight files where they exist."""

from pathlib import Path

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Array
from ttafit.core.messages import format_exception
from ttafit.metrics.documents import compute_drd, compute_f_measure, compute_pseudo_f, compute_psnr

_WEIGHT_FILE_SUFFIXES = (
    ("_RWeights.dat", "_PWeights.dat"),
    ("_recall_weights.dat", "_precision_weights.dat"),
    ("_recall_weights.dat.gz", "_precision_weights.dat.gz"),
)


def score_page(
    prediction: Array, label: Array, label_path: Path | None, weights_directory: Path | None
) -> tuple[dict[str, float], str]:
    """Return the scores of two boolean (H, W) pages in which True is ink, and the name of the pseudo-F form."""
    weights = _find_weights(label_path, label.shape, weights_directory) if label_path else None
    scores = {
        "f_measure": compute_f_measure(prediction, label),
        "pseudo_f": compute_pseudo_f(prediction, label, weights),
        "psnr": compute_psnr(prediction, label),
        "drd": compute_drd(prediction, label),
    }
    return scores, "weighted" if weights else "skeleton"


def _find_weights(label_path: Path, shape: tuple[int, ...], directory: Path | None) -> tuple[Array, Array] | None:
    for stem in (label_path.stem, label_path.stem.rpartition("_")[0]):
        for suffixes in _WEIGHT_FILE_SUFFIXES:
            recall_path, precision_path = ((directory or label_path.parent) / (stem + suffix) for suffix in suffixes)
            if recall_path.is_file() and precision_path.is_file():
                return _read_weights(recall_path, shape), _read_weights(precision_path, shape)
    if directory:
        raise InputError(
            f"{directory}: {label_path.stem}_RWeights.dat and {label_path.stem}_PWeights.dat are missing. "
            "Add them, or omit --weights."
        )
    return None


def _read_weights(path: Path, shape: tuple[int, ...]) -> Array:
    try:
        return np.loadtxt(path).reshape(shape)
    except (OSError, EOFError, ValueError) as error:
        raise InputError(
            f"{path}: the file does not contain weights of shape {shape} ({format_exception(error)}). Replace it."
        ) from error
