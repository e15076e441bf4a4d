"""The `Inferer` base class, and the selection of one for a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from ttafit.core.grid import Grid, Size
from ttafit.core.registry import Registry
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model

PIXELS_PER_EVALUATION = 128 * 128

type RunNetwork = Callable[[Sequence[Batch]], list[Tensor]]
"""Maps batches of a size that the model takes to (N, classes, *spatial) probabilities, in one call."""


class Inferer(ABC):
    """Sizes are (slices, rows, columns), and bounds are the (2, 3) start and stop in the view's voxels.

    Attributes:
        spatial_dims: 3 if a view may move voxels across slices, else 2.
        window_size: The one size that the model predicts for, if it has one.
        halo: The context that a region gets on each side.
        region_alignment: The regions of a case start at multiples of this.
        evaluations_per_call: The evaluations that one call of the back end should hold.
    """

    tag: ClassVar[str]
    requires_whole_case: ClassVar[bool] = False
    reflects_borders: ClassVar[bool] = True  # Otherwise the input is constant outside the image.

    def __init__(self, model: Model) -> None:
        self._model, self.spatial_dims = model, model.spatial_dims
        self.window_size: Size | None = model.output_size and (1, *model.output_size)[-3:]
        self.halo: Size = (16 if model.spatial_dims == 3 else 0, 48, 48)
        self.region_alignment: Size = (1, 32, 32)
        # Larger calls exceed a CPU's cache, of which concurrent calls each have only a part.
        is_thread_safe = model.backend.capabilities.is_thread_safe
        self.evaluations_per_call: float = 512 if model.device != "cpu" else 4 if is_thread_safe else 8

    @property
    def supports_batched_views(self) -> bool:
        """Whether one request may hold several parameter values for one slice."""
        return self.spatial_dims == 2 and not self.requires_whole_case

    def can_skip_images(self, size: Size) -> bool:
        """Whether an input of `size` consists of several slices or windows, of which a mask channel can skip some."""
        return False

    @staticmethod
    @abstractmethod
    def supports_model(model: Model) -> bool: ...

    @abstractmethod
    def plan_input(self, required: Tensor, limit: Tensor, grid: Grid, halo: Size, is_patch: bool) -> Tensor:
        """Return the bounds of the model's input for the `required` bounds, with a `halo` that stays within `limit`.

        `grid` is the view's. The input of a patch may be as small as possible, as no other region has to match it.
        """

    @abstractmethod
    def infer_batches(self, batches: Sequence[Batch], network: RunNetwork) -> list[Tensor]:
        """Return (slices, classes, H, W) probabilities for each (slices, C, H, W) batch of a planned size."""

    def count_evaluations(self, size: Size) -> float:
        """Return the cost of an input of `size`, in units of 128 × 128 pixels."""
        dims = self._model.spatial_dims
        return self.count_batch_evaluations(math.prod(size[:-dims]), size[-dims:])

    def count_batch_evaluations(self, image_count: int, size: Size) -> float:
        card = self._model.card
        padded_count = image_count + -image_count % (card.batch or 1)
        pixel_count = math.prod(length + 2 * card.border for length in size)
        return padded_count * (self._model.backend.capabilities.pixels_per_image or pixel_count) / PIXELS_PER_EVALUATION


INFERERS = Registry[type[Inferer]]("inferer", "ttafit.inferers")


def create_inferer(model: Model) -> Inferer:
    """Return the most recently registered inferer that supports `model`."""
    return next(inferer for inferer in reversed(INFERERS.values()) if inferer.supports_model(model))(model)
