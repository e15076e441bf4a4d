"""Copies of a PyTorch network that compute the same output faster."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ttafit.models.backends.winograd import convolve_winograd, supports_winograd

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BATCH_NORM_BY_CONVOLUTION: dict[type, type] = {nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}
_INSTANCE_NORMS: dict[type, int] = {nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()


def copy_network(network: nn.Module, *, share_weights: bool = False) -> nn.Module:
    """Return a deep copy of `network`, without the wrappers of `torch.compile` and data parallelism."""
    memo: dict[int, Any] = {}
    for layer in network.modules():
        # Pruning and weight normalization cache a computed weight, and `deepcopy` rejects tensors with a `grad_fn`.
        cached_tensors = [value for value in vars(layer).values() if isinstance(value, Tensor) and not value.is_leaf]
        memo |= {id(tensor): tensor.detach().clone() for tensor in cached_tensors}
    if share_weights:
        memo |= {id(weight): nn.Parameter(weight.data, False) for weight in network.parameters()}
    for layer in reversed(list(network.modules())):  # Children come first, so that wrappers can be nested.
        if isinstance(layer, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in layer._modules:
            memo[id(layer)] = copy.deepcopy(next(layer.children()), memo)
    return copy.deepcopy(network, memo)


def convert_memory_format(network: nn.Module, *, channels_last: bool) -> nn.Module:
    """Return a copy of `network` that shares the weights whose memory format is unchanged."""
    network = copy_network(network, share_weights=True)
    for weight in network.parameters():
        if weight.ndim in CHANNELS_LAST and channels_last:
            weight.data = weight.data.to(memory_format=CHANNELS_LAST[weight.ndim])
    return network


def optimize_for_inference(network: Any, *, is_half: bool = False) -> None:
    """Fuse the layers of `network` in place. No layer is removed, because a network may index into a `Sequential`.

    With `is_half`, the copy is for float16 autocast on a GPU.
    """
    for layer in list(network.modules()):
        is_sequential = isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward
        if is_sequential and _has_class_forward(layer) and None not in layer:
            layer.forward = partial(_run_layers, list(layer), list(_fuse_layers(layer, is_half)))
        _enable_onednn(layer)
        if _uses_instance_statistics(layer):
            layer.forward = partial(_normalize_instances, layer)


def _run_layers(layers: Sequence[nn.Module], fused_layers: Sequence[nn.Module], input: Any) -> Any:
    has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers)
    for layer in layers if has_hooks else fused_layers:
        input = layer(input)
    return input


def _fuse_layers(sequential: Iterable[Any], is_half: bool) -> Iterator[nn.Module]:
    """Yield the layers, with batch norms folded into the preceding convolutions and the following ReLUs in place."""
    layers = list(sequential)

    def is_next_layer(layer_class: type | None) -> bool:
        return bool(layers) and type(layers[0]) is layer_class and _has_class_forward(layers[0])

    while layers:
        layer = layers.pop(0)
        # Pruning and weight normalization are pre-hooks.
        is_fusible = _has_class_forward(layer) and not layer._forward_pre_hooks
        batch_norm_class = _BATCH_NORM_BY_CONVOLUTION.get(type(layer))
        if is_fusible and is_next_layer(batch_norm_class) and layers[0].running_mean is not None:
            _enable_onednn(layer := nn.utils.fuse_conv_bn_eval(layer, layers.pop(0)))
        if is_half and is_fusible and _is_plain_convolution(layer) and layer.weight.is_cuda and is_next_layer(nn.ReLU):
            layers.pop(0)
            layer = _ConvolutionRelu(layer)
        allocates_output = type(layer) in (*_BATCH_NORM_BY_CONVOLUTION, *_BATCH_NORM_BY_CONVOLUTION.values())
        if allocates_output and is_next_layer(nn.ReLU):
            layers[0] = nn.ReLU(inplace=True)
        if allocates_output and layers and _uses_instance_statistics(layers[0]):
            layers[0] = copy.copy(layers[0])
            layers[0].forward = partial(_normalize_instances, layers[0], inplace=True)
        yield layer


class _ConvolutionRelu(nn.Module):
    """Convolution, bias and ReLU as one float16 cuDNN kernel, in place of three passes over the output."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self._weight, self._bias = (
            convolution.weight.half(),
            None if convolution.bias is None else convolution.bias.half(),
        )
        self._arguments = convolution.stride, convolution.padding, convolution.dilation, convolution.groups

    def forward(self, input: Tensor) -> Tensor:
        return torch.cudnn_convolution_relu(input.half(), self._weight, self._bias, *self._arguments)


def _uses_instance_statistics(layer: Any) -> bool:
    return type(layer) in _INSTANCE_NORMS and _has_class_forward(layer) and not layer.track_running_stats


def _normalize_instances(layer: Any, input: Tensor, *, inplace: bool = False) -> Tensor:
    """PyTorch's instance norm converts channels-last input to contiguous, and the next convolution converts it back."""
    if input.ndim != _INSTANCE_NORMS[type(layer)] or input.is_contiguous() or torch.compiler.is_compiling():
        return type(layer).forward(layer, input)
    if inplace and input.is_cpu and input.dtype == torch.float32 and not input.requires_grad:
        for image in input.split(1):  # The page faults of a new tensor take longer than the normalization.
            out = image, input.new_empty(0), input.new_empty(0)
            torch.native_batch_norm(image, layer.weight, layer.bias, None, None, True, 0.0, layer.eps, out=out)
        return input
    outputs = [
        functional.batch_norm(image, None, None, layer.weight, layer.bias, True, 0.0, layer.eps)
        for image in input.split(1)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _is_plain_convolution(layer: Any) -> bool:
    is_convolution = type(layer) in _BATCH_NORM_BY_CONVOLUTION
    return is_convolution and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _has_class_forward(layer: object) -> bool:
    return "forward" not in vars(layer)


def _enable_onednn(layer: Any) -> None:
    """PyTorch skips oneDNN for a batch of one with few channels or rows, which makes volumes four times slower."""
    if not (_HAS_ONEDNN and _is_plain_convolution(layer) and _has_class_forward(layer)):
        return
    # oneDNN crashes on the smallest inputs of such layers.
    is_strided_and_dilated = max(layer.stride) > 1 and max(layer.dilation) > 1
    if not is_strided_and_dilated and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
        layer.forward = partial(_convolve_with_onednn, layer)


def _convolve_with_onednn(layer: Any, input: Tensor) -> Tensor:
    if input.ndim != layer.weight.ndim or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, input)
    if layer.weight.is_contiguous(memory_format=CHANNELS_LAST[input.ndim]) and supports_winograd(layer, input):
        return convolve_winograd(input, layer.weight, layer.bias)
    return torch.mkldnn_convolution(
        input, layer.weight, layer.bias, layer.padding, layer.stride, layer.dilation, layer.groups
    )
