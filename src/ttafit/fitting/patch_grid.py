"""A labelled case divided into patches, which are selected with a preference for foreground."""

from collections.abc import Sequence

import numpy as np

from ttafit.core.grid import BoundingBox, Size
from ttafit.core.image import Array
from ttafit.inference.dataset import LabeledCase
from ttafit.io.labels import IGNORE_INDEX


class PatchGrid:
    """Half of all selections go to patches with foreground, or all of them with `foreground_only`."""

    def __init__(self, labeled: LabeledCase, size: Size, *, foreground_only: bool = False) -> None:
        self.labeled, self._size = labeled, tuple(map(min, size, labeled.label.shape))
        labeled_counts, foreground_counts = map(self._sum_patches, (labeled.label != IGNORE_INDEX, labeled.label > 0))
        self._grid_shape = labeled_counts.shape
        uniform = labeled_counts.ravel() / labeled_counts.sum()
        # Patches with very little foreground say little. The others count alike, as models fail at small ends.
        preference = np.minimum(foreground_counts.ravel() / max(foreground_counts.max(), 1), 0.1)
        odds = uniform if not preference.any() else preference / preference.sum() + (0 if foreground_only else uniform)
        self._order = np.argsort(foreground_counts.ravel(), kind="stable")
        self._cumulative = np.cumsum(odds[self._order] / odds.sum())
        self._weights = np.maximum(uniform * odds.sum() / np.maximum(odds, 1e-12), 0.25)

    def _sum_patches(self, mask: Array) -> Array:
        for axis in (2, 1, 0):
            mask = np.add.reduceat(mask, np.arange(0, mask.shape[axis], self._size[axis]), axis, dtype=np.int32)
        return mask

    def select_patch(self, quantile: float, jitter: Sequence[float] = (0, 0, 0)) -> tuple[BoundingBox, float]:
        """Return the patch at a `quantile` of foreground, moved by `jitter` of its size, and its weight."""
        index = self._order[min(int(np.searchsorted(self._cumulative, quantile, "right")), len(self._order) - 1)]
        start = np.rint((np.array(np.unravel_index(index, self._grid_shape)) + jitter) * self._size)
        start = start.clip(0, np.subtract(self.labeled.label.shape, self._size))
        return BoundingBox.create(start, self._size), float(self._weights[index])

    def select_evenly(self, count: int) -> list[BoundingBox]:
        return sorted(
            {self.select_patch((index + 0.5) / count)[0] for index in range(count)}, key=lambda box: box.start
        )
