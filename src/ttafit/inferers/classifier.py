"""Inference for classifiers, which take each view of an image whole and at one size."""

import torch
from torch import Tensor

from ttafit.core.grid import Grid, Size
from ttafit.inferers.base import INFERERS
from ttafit.inferers.simple import SimpleInferer
from ttafit.models.model import Model


@INFERERS.register
class ClassifierInferer(SimpleInferer):
    """The input is the centre of the view, with the card's `size` or else the image's."""

    tag = "classifier"
    requires_whole_case = True
    reflects_borders = False  # A reduced view would contain further copies of the object.

    @staticmethod
    def supports_model(model: Model) -> bool:
        return model.card.task == "classification"

    def plan_input(self, required: Tensor, limit: Tensor, grid: Grid, halo: Size, is_patch: bool) -> Tensor:
        lengths = grid.lengths
        size = torch.cat([lengths[:1], lengths.new_tensor(self.window_size[1:])]) if self.window_size else lengths
        start = ((lengths - size) / 2).floor()
        return torch.stack([start, start + size])
