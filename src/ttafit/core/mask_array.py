"""A predicted mask that is a NumPy array, and that keeps its case's name and geometry."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ttafit.core.image import Array, Image


class MaskArray(np.ndarray[Any, Any]):
    """The array that `predict` returns. `evaluate` and `measure` read its name and spacing.

    Derived arrays of the same shape, such as `mask == 1` and `mask.copy()`, keep both. Arrays of any other shape lose
    them, and so does `np.asarray(mask)`.

    Attributes:
        case_name: The name of the image's file without its suffix, or None if the image was an array.
    """

    case_name: str | None = None
    _grid: Image
    _grid_shape: tuple[int, ...] | None = None

    @classmethod
    def from_image(cls, mask: Image, case_name: str | None) -> MaskArray:
        array = np.ascontiguousarray(mask.mask_array()).view(cls)
        # The grid holds the shape without the memory. Its header can be a whole DICOM series.
        array._grid = replace(mask, pixels=np.broadcast_to(False, mask.pixels.shape), header=None, segments=())
        array._grid_shape, array.case_name = array.shape, case_name
        return array

    @property
    def has_grid(self) -> bool:
        return self.shape == self._grid_shape

    def to_image(self) -> Image:
        """Return the current values on the case's grid. This requires `has_grid`."""
        image = replace(self._grid, pixels=np.empty(self._grid.pixels.shape, self.dtype))
        image.mask_array()[...] = self  # `mask_array` returns a view.
        return image

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, MaskArray) and self.shape == source._grid_shape:
            self.__dict__.update(source.__dict__)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        """Return the result of a reduction as a plain scalar or array."""
        if array.shape == self.shape:
            return super().__array_wrap__(array, context, return_scalar)
        return array[()] if return_scalar else array
