"""Inference for external commands and exported models, which take each case whole."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ttafit.core.grid import Grid, Size
from ttafit.inferers.base import INFERERS, Inferer, RunNetwork
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model


@INFERERS.register
class WholeCaseInferer(Inferer):
    tag = "whole_case"
    requires_whole_case = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.spatial_dims = 2
        if model.backend.capabilities.requires_files:  # Each call starts a process.
            self.evaluations_per_call = math.inf

    @staticmethod
    def supports_model(model: Model) -> bool:
        return model.backend.capabilities.requires_files or (
            model.card.whole_case and model.card.task != "classification"
        )

    def plan_input(self, required: Tensor, limit: Tensor, grid: Grid, halo: Size, is_patch: bool) -> Tensor:
        return torch.stack([torch.zeros_like(grid.lengths), grid.lengths])

    def infer_batches(self, batches: Sequence[Batch], network: RunNetwork) -> list[Tensor]:
        inputs = [
            replace(batch, pixels=batch.pixels.transpose(0, 1)[None]) if self._takes_volume(batch) else batch
            for batch in batches
        ]
        return [output[0].transpose(0, 1) if output.ndim == 5 else output for output in network(inputs)]

    def _takes_volume(self, batch: Batch) -> bool:
        is_volume_file = (
            self._model.backend.capabilities.requires_files and batch.reference and batch.reference.is_volume
        )
        return self._model.spatial_dims == 3 or bool(is_volume_file)
