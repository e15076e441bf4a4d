"""The distance between the input statistics of batch-norm layers and their running statistics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class LayerMoments(NamedTuple):
    """The (images, channels) mean and biased variance of a layer's input, each over `value_count` values."""

    layer: Any
    mean: Tensor
    variance: Tensor
    value_count: int


def find_batch_norm_layers(network: nn.Module) -> list[nn.Module]:
    layers = (layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm))
    return [layer for layer in layers if layer.running_mean is not None]


@contextmanager
def record_moments(network: nn.Module, image_count: int) -> Iterator[list[LayerMoments]]:
    """Yield a list that receives the moments of each batch-norm layer that runs on a batch of `image_count` images."""
    moments: list[LayerMoments] = []

    def record_layer(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features = inputs[0].unflatten(0, (image_count, -1))  # A network may fold positions into the batch axis.
        mean, variance = (values.flatten(1) for values in _ChannelMoments.apply(features))
        moments.append(LayerMoments(layer, mean, variance, features.numel() // mean.numel()))

    hooks = [layer.register_forward_pre_hook(record_layer) for layer in find_batch_norm_layers(network)]
    try:
        yield moments
    finally:
        for hook in hooks:
            hook.remove()


def compute_batch_norm_loss(calls: Sequence[Sequence[LayerMoments]], image_count: int, batch_size: int) -> Tensor:
    """Return the sum over layers of the mean squared errors of mean and unbiased variance, for each batch.

    Args:
        calls: The moments from each call of the network.
        image_count: The number of images in all calls, without the padding of the last.
        batch_size: The number of consecutive images whose statistics are pooled.
    """
    # All layers are concatenated along the channels, because each operation on a GPU has a fixed overhead.
    means = torch.cat([torch.cat([entry.mean for entry in call], 1) for call in calls])
    variances = torch.cat([torch.cat([entry.variance for entry in call], 1) for call in calls])
    means, variances = (values[:image_count].unflatten(0, (-1, batch_size)) for values in (means, variances))
    running_mean = torch.cat([entry.layer.running_mean for entry in calls[0]])
    running_variance = torch.cat([entry.layer.running_var for entry in calls[0]])
    sizes = [(entry.mean.shape[1], entry.value_count * batch_size) for entry in calls[0]]
    factors = [torch.tensor([1 / width, count / max(count - 1, 1)]).expand(width, 2) for width, count in sizes]
    weight, bessel_correction = torch.cat(factors).to(means).T
    mean = means.mean(1)
    variance = (variances + (means - mean[:, None]).square()).mean(1) * bessel_correction
    return (((mean - running_mean).square() + (variance - running_variance).square()) * weight).sum(1)


class _ChannelMoments(torch.autograd.Function):
    """Over all axes of (images, positions, channels, *spatial) but 0 and 2. The backward pass is one operation."""

    @staticmethod
    def forward(context: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        axes = [1, *range(3, features.ndim)]
        if features.is_cuda:
            variance, mean = torch.var_mean(features, axes, correction=0, keepdim=True)
        else:  # `var_mean` is not vectorized on a CPU.
            mean = features.mean(axes, keepdim=True)
            variance = (features - mean).square_().mean(axes, keepdim=True)
        mean, variance = mean.float(), variance.float()
        context.save_for_backward(features, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        features, mean = context.saved_tensors
        mean_gradient, variance_gradient = (gradient * (mean.numel() / features.numel()) for gradient in gradients)
        gradient_scale = 2 * variance_gradient
        return torch.addcmul(
            (mean_gradient - gradient_scale * mean).to(features), features, gradient_scale.to(features)
        )
