"""Overlapping windows with Gaussian blending, for models that take one size only."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from ttafit.core.grid import Grid, Size
from ttafit.core.symbolic import is_known
from ttafit.inferers.base import INFERERS, RunNetwork
from ttafit.inferers.simple import SimpleInferer
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model
from ttafit.transforms.resampling import select_indices

_OVERLAP = 0.25
_MIN_REQUIRED_WEIGHT = 0.02  # Of one view at one voxel.


@INFERERS.register
class SlidingWindowInferer(SimpleInferer):
    """Windows are extracted and blended one axis at a time by indexing, so that an exported graph takes any size."""

    tag = "sliding_window"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._window = window = self.window_size or ()
        self._alignment = tuple(map(_get_window_alignment, (window[0], min(window[1:]), min(window[1:]))))
        self._strides = tuple(map(self._get_stride, window))
        # With this halo and alignment, the regions of a case need no more windows than the whole case would.
        self.halo = tuple((length - stride) // 2 for length, stride in zip(window, self._strides, strict=True))
        self.region_alignment = self._strides

    @staticmethod
    def supports_model(model: Model) -> bool:
        return model.output_size is not None and model.card.task != "classification"

    def plan_input(self, required: Tensor, limit: Tensor, grid: Grid, halo: Size, is_patch: bool) -> Tensor:
        window = torch.tensor(self._window).double()
        start, stop = super().plan_input(required, limit, grid, halo, is_patch).unbind()
        is_single = torch.minimum(stop, limit[1]) - start <= window
        single_start = torch.maximum(torch.minimum(start, limit[1] - window), limit[0])
        if is_patch:  # One window about its centre, whatever falls outside.
            low, high = torch.maximum(required[0], limit[0]), torch.minimum(required[1], limit[1])
            is_single, single_start = is_single | (window > 1), ((low + high - window) / 2).floor()
        fits = (grid.lengths <= window)[1] & (grid.lengths <= window)[2] & torch.tensor([False, True, True])
        single_start = torch.where(fits, ((grid.lengths - window) / 2).floor(), single_start)
        return torch.where(
            is_single | fits, torch.stack([single_start, single_start + window]), torch.stack([start, stop])
        )

    def count_evaluations(self, size: Size) -> float:
        window_count = math.prod(map(self._count_windows, size, self._window, self._strides))
        return self.count_batch_evaluations(window_count, self._window[-self.spatial_dims :])

    def _infer_images(self, batches: Sequence[Batch], network: RunNetwork) -> list[Tensor]:
        windows = [replace(batch, pixels=self._extract_windows(batch.pixels)) for batch in batches]
        for extracted, batch in zip(windows, batches, strict=True):
            if batch.has_mask_channel and self._list_axes(batch.pixels.shape):
                extracted.pixels[:, -1:] *= self._compute_window_weights(batch.pixels) > _MIN_REQUIRED_WEIGHT
        outputs = super()._infer_images(windows, network)
        return [self._blend_windows(output, batch.pixels.shape) for output, batch in zip(outputs, batches, strict=True)]

    def _list_axes(self, shape: Size) -> list[tuple[int, int, Tensor]]:
        """Return each axis of a (N, C, *spatial) `shape` that needs several windows, their length and their starts."""
        axes = []
        for axis in range(2, len(shape)):
            length, window, stride = shape[axis], self._window[axis - len(shape)], self._strides[axis - len(shape)]
            if not is_known(length == window):
                axes.append((axis, window, self._compute_starts(length, window, stride)))
        return axes

    def _get_stride(self, window: int) -> int:
        alignment = _get_window_alignment(window)
        return max(1, int(window * (1 - _OVERLAP)) // alignment * alignment)

    def _get_gaussian_center(self, window: int) -> float:
        return (window - 1) / 2

    def _count_windows(self, length: int, window: int, stride: int) -> int:
        return (length - window + stride - 1) // stride + 1

    def _compute_starts(self, length: int, window: int, stride: int) -> Tensor:
        starts = torch.arange(self._count_windows(length, window, stride)) * stride
        return torch.minimum(starts, torch.tensor(length) - window)

    def _extract_windows(self, images: Tensor) -> Tensor:
        for axis, window, starts in self._list_axes(images.shape):
            indices = (starts[:, None] + torch.arange(window)).flatten()
            images = select_indices(images, axis, indices).unflatten(axis, (starts.shape[0], window))
            images = images.movedim(axis, 0).flatten(0, 1)
        return images

    def _compute_window_weights(self, images: Tensor) -> Tensor:
        """Return the blending weight of each voxel of `_extract_windows(images)`, in one channel."""
        weights = images.new_ones(len(images), *[1] * (images.ndim - 1))
        for axis, window, starts in self._list_axes(images.shape):
            offsets = torch.arange(images.shape[axis]) - starts[:, None]
            gaussians = _compute_gaussians(offsets, window, self._get_gaussian_center(window))
            factors = (gaussians / gaussians.sum(0)).gather(1, starts[:, None] + torch.arange(window)).to(images)
            weights = (factors.view(-1, *[1] * axis, window, *[1] * (images.ndim - axis - 1)) * weights).flatten(0, 1)
        return weights

    def _blend_windows(self, windows: Tensor, shape: Size) -> Tensor:
        axes = self._list_axes(shape)
        counts = [starts.shape[0] for _, _, starts in reversed(axes)]
        windows = windows.reshape(*counts, shape[0], *windows.shape[1:])
        for axis, window, starts in reversed(axes):
            axis -= len(shape)
            joined = windows.movedim(0, axis - 1).flatten(axis - 1, axis)
            max_overlap = math.ceil(window / self._strides[axis]) + 1
            indices, weights = _compute_blending(
                shape[axis], window, self._get_gaussian_center(window), starts, max_overlap
            )
            indices, weights = indices.to(joined.device), weights.to(joined)[(..., *[None] * (-1 - axis))]
            windows = select_indices(joined, axis, indices[0]).mul_(weights[0])
            for rank in range(1, max_overlap):
                if is_exporting() or weights[rank].any():
                    windows.addcmul_(select_indices(joined, axis, indices[rank]), weights[rank])
        return windows


def _compute_blending(
    length: int, window: int, center: float, starts: Tensor, max_overlap: int
) -> tuple[Tensor, Tensor]:
    """Return (max_overlap, length) indices into the concatenated windows, and their normalized weights."""
    offsets = torch.arange(length) - functional.pad(starts, (0, max_overlap), value=-window)[:, None]
    weights, owners = _compute_gaussians(offsets, window, center).topk(max_overlap, 0)
    return (owners * window + offsets.gather(0, owners)) * (weights > 0), weights / weights.sum(0)


def _compute_gaussians(offsets: Tensor, window: int, center: float) -> Tensor:
    distances = (offsets - center) / (window / 8)
    return (-0.5 * distances**2).exp() * ((offsets >= 0) & (offsets < window))


def _get_window_alignment(window: int) -> int:
    """Pooling makes a network equivariant only to shifts by its stride, so windows start at multiples of this."""
    return 16 if window >= 128 else 8 if window >= 32 else 1
