"""Shape statistics of the labelled foreground, which determine how it is sampled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ttafit.core.image import Array
from ttafit.metrics.surface import compute_bounding_slices

_MIN_COMPACTNESS = 0.15


@dataclass(frozen=True)
class LabelStatistics:
    """Of all foreground classes together, in voxels.

    Attributes:
        radius: Twice the area over the perimeter.
        compactness: That over the root of a slice's area: 0.6 for a disc, 0.3 for two lungs, under 0.1 for vessels.
        extent: The size of the bounding box.
    """

    radius: float
    compactness: float
    extent: tuple[int, ...]

    @property
    def is_compact(self) -> bool:
        return self.compactness >= _MIN_COMPACTNESS


def compute_label_statistics(labels: Sequence[Array]) -> LabelStatistics:
    """Return those of the least compact label, so that one regular case does not stand for a varied cohort."""
    statistics = (_compute_mask_statistics(label > 0) for label in labels if (label > 0).any())
    return min(statistics, key=lambda entry: entry.compactness)


def _compute_mask_statistics(mask: Array) -> LabelStatistics:
    mask = mask[compute_bounding_slices(mask)]
    padded = np.pad(mask, ((0, 0), (1, 1), (1, 1)))
    interior = padded[:, 2:, 1:-1] & padded[:, :-2, 1:-1] & padded[:, 1:-1, 2:] & padded[:, 1:-1, :-2]
    area = int(np.count_nonzero(mask))
    radius = 2 * area / int(np.count_nonzero(mask & ~interior))
    compactness = radius / (area / int(np.count_nonzero(mask.any((1, 2))))) ** 0.5
    return LabelStatistics(radius, compactness, mask.shape)
