"""The published loss terms. Probabilities are (images, classes, *spatial), and terms have one value per image."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional

_EPSILON = 1e-6
_QUADRATURE = ((0.0, 1 / 6), (1 / 3, 2 / 6), (2 / 3, 2 / 6), (1.0, 1 / 6))
"""The positions on the path of the integrated gradients, with their weights."""


def compute_dice_loss(probabilities: Tensor, one_hot: Tensor, batch_count: int = 1) -> Tensor:
    """Return the sum over all classes of 1 - Dice, for each of `batch_count` consecutive batches of equal size."""
    overlap, total = (
        values.flatten(2).sum(2).unflatten(0, (batch_count, -1)).sum(1)
        for values in (probabilities * one_hot, probabilities + one_hot)
    )
    return (1 - (2 * overlap + _EPSILON) / (total + _EPSILON)).sum(1)


def compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + _EPSILON).log()).sum(1).flatten(1).mean(1)


def compute_class_marginal(probabilities: Tensor) -> Tensor:
    """Return the negative entropy of the mean probabilities, which is lowest if all classes are equally frequent."""
    return -compute_entropy(probabilities.flatten(2).mean(2, keepdim=True))


def compute_nuclear_norm(probabilities: Tensor) -> Tensor:
    """Return that of the pixels-by-classes matrix after 4 × 4 max pooling, scaled to an image of 256 × 256."""
    pooled = functional.max_pool2d(probabilities.flatten(1, -3), 4).reshape(*probabilities.shape[:2], -1)
    pooled = pooled.cpu().double()  # CUDA decomposes many small matrices slowly.
    singular_values = torch.linalg.eigvalsh(pooled @ pooled.mT).clamp_min(1e-24).sqrt()
    return singular_values.sum(1).to(probabilities) * 256 / probabilities[0, 0].numel() ** 0.5


def compute_saliency_similarity(pixels: Tensor, network: Callable[[Tensor], Tensor], class_count: int) -> Tensor:
    """Return the mean cosine between the integrated gradients of each pair of foreground classes.

    As in the reference code, the gradients of `network` are constants.
    """
    difference = pixels - pixels.flatten(1).amin(1).reshape(-1, *[1] * (pixels.ndim - 1))
    gradients = pixels.new_zeros(class_count - 1, *pixels.shape)
    for position, weight in _QUADRATURE:
        point = (pixels - (1 - position) * difference).detach().requires_grad_()
        totals = network(point).flatten(2).sum((0, 2))
        for index in range(1, class_count):
            (gradient,) = torch.autograd.grad(totals[index], point, retain_graph=index < class_count - 1)
            gradients[index - 1] += weight * gradient
    cosines = [
        (first * second).sum(1) / (first.norm(dim=1) * second.norm(dim=1)).clamp_min(1e-7)
        for first, second in combinations((difference * gradients).flatten(2), 2)
    ]
    return torch.stack(cosines).mean(0)
