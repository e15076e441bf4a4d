"""Conversion between class probabilities and the logits in which nnU-Net blends and interpolates."""

import torch
from torch import Tensor

_MIN_PROBABILITY = 1e-37


def convert_region_logits(logits: Tensor) -> Tensor:
    """Return (N, K + 1, ...) class logits whose arg max is the last of K overlapping regions with a positive logit."""
    best = torch.zeros_like(logits[:, 0])
    class_logits = [best]
    for region_logits in logits.unbind(1):
        class_logits.append(best + region_logits)
        best = torch.maximum(best, class_logits[-1])
    return torch.stack(class_logits, 1)


def recover_logits(probabilities: Tensor, has_regions: bool) -> Tensor:
    """Return the network's logits, the inverse of `activate_logits`."""
    logits = probabilities.clamp_min(_MIN_PROBABILITY).log()
    if not has_regions:
        return logits
    return torch.stack([logits[:, index] - logits[:, :index].amax(1) for index in range(1, logits.shape[1])], 1)


def activate_logits(logits: Tensor, has_regions: bool) -> Tensor:
    """Return the probabilities of exclusive classes for (N, C, ...) `logits` of classes or of regions."""
    return (convert_region_logits(logits) if has_regions else logits).softmax(1)
