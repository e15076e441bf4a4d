"""The network of the boundary refiner and the shape corrector."""

import torch
from torch import Tensor
from torch.nn import functional

from ttafit.policy.schema import ResidualMlpWeights

type Layers = tuple[Tensor, Tensor]


def convert_weights(weights: ResidualMlpWeights, device: torch.device) -> Layers:
    return torch.tensor(weights.hidden).to(device), torch.tensor(weights.output).to(device)


def compute_logit_offsets(features: Tensor, layers: Layers, max_offset: float) -> Tensor:
    """Return (..., classes, voxels) offsets for (..., features, voxels). The background's are 0."""
    hidden, output = layers
    offsets = output @ torch.cat([features, (hidden @ features).relu()], -2)
    return functional.pad(max_offset * (offsets / max_offset).tanh(), (0, 0, 1, 0))
