"""The sliding window of nnU-Net. Instance normalization makes a network's output depend on where its windows lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.grid import Grid, Size
from ttafit.inferers.base import INFERERS, RunNetwork
from ttafit.inferers.sliding_window import SlidingWindowInferer
from ttafit.models.backends.base import Batch
from ttafit.models.logits import activate_logits, recover_logits
from ttafit.models.model import Model


@INFERERS.register
class NnUnetInferer(SlidingWindowInferer):
    """Windows are evenly spaced and overlap by at least half, padding is zero, and logits are blended."""

    tag = "nnunet"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._has_regions = bool(model.card.nnunet and model.card.nnunet.has_regions)

    @staticmethod
    def supports_model(model: Model) -> bool:
        return bool(model.card.nnunet and model.output_size and not model.card.whole_case)

    def plan_input(self, required: Tensor, limit: Tensor, grid: Grid, halo: Size, is_patch: bool) -> Tensor:
        margin = torch.tensor(halo)
        bounds = torch.stack([required[0] - margin, required[1] + margin])
        if is_patch:
            bounds = super().plan_input(required, limit, grid, halo, is_patch)
        start = torch.minimum(torch.maximum(bounds[0], limit[0]), limit[1] - 1)
        return torch.stack([start, torch.maximum(torch.minimum(bounds[1], limit[1]), start + 1)])

    def count_evaluations(self, size: Size) -> float:
        return super().count_evaluations(tuple(map(max, size, self._window)))

    def _get_stride(self, window: int) -> int:
        return max(1, window // 2)

    def _get_gaussian_center(self, window: int) -> float:
        return window // 2

    def _compute_starts(self, length: int, window: int, stride: int) -> Tensor:
        indices = torch.arange(self._count_windows(length, window, stride)).double()
        return (torch.tensor(length - window) / indices[-1].clamp_min(1) * indices).round().long()

    def _infer_images(self, batches: Sequence[Batch], network: RunNetwork) -> list[Tensor]:
        skips_windows = any(batch.has_mask_channel for batch in batches)

        def compute_logits(windows: Sequence[Batch]) -> list[Tensor]:
            outputs = [recover_logits(probabilities, self._has_regions) for probabilities in network(windows)]
            if skips_windows:  # A channel of ones blends to the total weight of the windows that were not skipped.
                return [torch.cat([logits, torch.ones_like(logits[:, :1])], 1) for logits in outputs]
            return outputs

        padded_batches = [replace(batch, pixels=self._pad_to_window(batch.pixels)) for batch in batches]
        outputs = []
        for logits, batch in zip(super()._infer_images(padded_batches, compute_logits), batches, strict=True):
            for axis, length in enumerate(batch.pixels.shape[2:], 2):
                logits = logits.narrow(axis, (logits.shape[axis] - length) // 2, length)
            if skips_windows:
                logits, weight = logits[:, :-1], logits[:, -1:]
                outputs.append(activate_logits(logits / weight.clamp_min(1e-12), self._has_regions) * weight)
            else:
                outputs.append(activate_logits(logits, self._has_regions))
        return outputs

    def _pad_to_window(self, images: Tensor) -> Tensor:
        padding: list[Any] = []
        for axis in range(-1, 1 - images.ndim, -1):
            deficit = torch.sym_max(self._window[axis] - images.shape[axis], 0)
            padding += [deficit // 2, deficit - deficit // 2]
        return functional.pad(images, padding)
