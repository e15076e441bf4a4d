"""The two architectures of most MONAI bundles, in plain PyTorch, because MONAI does not import on current PyTorch.

Arguments and state dict keys are those of `monai.networks.nets.UNet` and `SegResNet`, so their weights load unchanged.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

type LayerSpecification = str | Sequence[Any] | None
"""A name, or a pair of a name and keyword arguments."""
type PerAxis = int | Sequence[int]

_ACTIVATIONS = {
    activation.__name__.lower(): activation
    for activation in (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ReLU6, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.Mish)
} | {"swish": nn.SiLU, "memswish": nn.SiLU}


def _parse_layer(specification: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(specification, str):
        return specification.lower(), {}
    return specification[0].lower(), specification[1]


def _build_activation(specification: LayerSpecification) -> nn.Module:
    if not specification:
        return nn.Identity()
    name, arguments = _parse_layer(specification)
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name](**arguments)


def _build_norm(specification: LayerSpecification, dimensions: int, channel_count: int) -> nn.Module:
    if not specification:
        return nn.Identity()
    name, arguments = _parse_layer(specification)
    if name == "group":
        return nn.GroupNorm(num_channels=channel_count, **arguments)
    if name not in ("batch", "instance"):
        raise ValueError(f"the normalization layer {name!r} is not supported")
    return getattr(nn, f"{name.title()}Norm{dimensions}d")(**{"num_features": channel_count} | arguments)


def _build_convolution(
    dimensions: int, widths: tuple[int, int], kernel: PerAxis, stride: PerAxis = 1, *, bias: bool, up: bool = False
) -> nn.Module:
    """Return a convolution that divides the size by `stride`, or a transposed one that multiplies it if `up`."""
    padding, output_padding = (np.array(kernel) // 2).tolist(), (np.array(stride) - 1).tolist()
    if up:
        return getattr(nn, f"ConvTranspose{dimensions}d")(*widths, kernel, stride, padding, output_padding, bias=bias)
    return getattr(nn, f"Conv{dimensions}d")(*widths, kernel, stride, padding, bias=bias)


def _chain_layers(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.conv, self.residual = branch, shortcut

    def forward(self, features: Tensor) -> Tensor:
        return self.conv(features) + self.residual(features)


class _Concatenation(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.submodule = branch

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, self.submodule(features)], 1)


class UNet(nn.Module):
    """The residual U-Net of Kerfoot et al. (2019), for inference: `dropout` has no effect."""

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        channels: Sequence[int],
        strides: Sequence[PerAxis],
        kernel_size: PerAxis = 3,
        up_kernel_size: PerAxis = 3,
        num_res_units: int = 0,
        act: LayerSpecification = "prelu",
        norm: LayerSpecification = "instance",
        dropout: float = 0.0,
        bias: bool = True,
        adn_ordering: str = "NDA",
    ) -> None:
        super().__init__()
        convolve = partial(_build_convolution, spatial_dims, bias=bias)

        def build_unit(convolution: nn.Module, width: int, *, is_linear: bool = False) -> nn.Module:
            layers = {"N": _build_norm(norm, spatial_dims, width), "A": _build_activation(act)}
            ordered_layers = {key: layers[key] for key in adn_ordering.upper() if key in layers and not is_linear}
            return _chain_layers(conv=convolution, adn=_chain_layers(**ordered_layers))

        def build_encoder_stage(input_width: int, width: int, stride: PerAxis) -> nn.Module:
            units = [build_unit(convolve((input_width, width), kernel_size, stride), width)]
            if not num_res_units:
                return units[0]
            units += [build_unit(convolve((width, width), kernel_size), width) for _ in range(num_res_units - 1)]
            shortcut: nn.Module = nn.Identity()
            if (is_strided := np.prod(stride) > 1) or input_width != width:
                shortcut = convolve((input_width, width), kernel_size if is_strided else 1, stride)
            return _Residual(_chain_layers(**{f"unit{index}": unit for index, unit in enumerate(units)}), shortcut)

        def build_decoder_stage(input_width: int, width: int, stride: PerAxis, *, is_last: bool) -> nn.Module:
            upsampling = convolve((input_width, width), up_kernel_size, stride, up=True)
            if not num_res_units:
                return build_unit(upsampling, width, is_linear=is_last)
            branch = _chain_layers(unit0=build_unit(convolve((width, width), kernel_size), width, is_linear=is_last))
            return nn.Sequential(build_unit(upsampling, width), _Residual(branch, nn.Identity()))

        self.model, inner_width = build_encoder_stage(channels[-2], channels[-1], 1), channels[-1]
        for level in reversed(range(len(channels) - 1)):
            input_width, output_width = [channels[level - 1]] * 2 if level else (in_channels, out_channels)
            self.model = nn.Sequential(
                build_encoder_stage(input_width, channels[level], strides[level]),
                _Concatenation(self.model),
                build_decoder_stage(channels[level] + inner_width, output_width, strides[level], is_last=not level),
            )
            inner_width = output_width

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(pixels)


class _PreActivationBlock(nn.ModuleDict):
    def forward(self, features: Tensor) -> Tensor:
        hidden = self["conv1"](self["act"](self["norm1"](features)))
        return features + self["conv2"](self["act"](self["norm2"](hidden)))


class SegResNet(nn.Module):
    """The network of Myronenko (2018) without its autoencoder branch, for inference: `dropout_prob` has no effect."""

    def __init__(
        self,
        spatial_dims: int = 3,
        init_filters: int = 8,
        in_channels: int = 1,
        out_channels: int = 2,
        dropout_prob: float | None = None,
        act: LayerSpecification = "relu",
        norm: LayerSpecification = ("group", {"num_groups": 8}),
        blocks_down: Sequence[int] = (1, 2, 2, 4),
        blocks_up: Sequence[int] = (1, 1, 1),
        upsample_mode: str = "nontrainable",
    ) -> None:
        super().__init__()
        if upsample_mode not in ("nontrainable", "deconv"):
            raise ValueError(f"upsample_mode {upsample_mode!r} is not supported")
        self.act_mod = _build_activation(act)

        def convolve(input_width: int, width: int, kernel: int = 3, stride: int = 1, bias: bool = False) -> nn.Module:
            return _chain_layers(conv=_build_convolution(spatial_dims, (input_width, width), kernel, stride, bias=bias))

        def build_block(width: int) -> nn.Module:
            layers = {name: _build_norm(norm, spatial_dims, width) for name in ("norm1", "norm2")}
            layers |= {name: convolve(width, width) for name in ("conv1", "conv2")}
            return _PreActivationBlock(layers | {"act": _build_activation(act)})

        def build_upsampling(width: int) -> nn.Module:
            if upsample_mode == "deconv":
                return _chain_layers(deconv=getattr(nn, f"ConvTranspose{spatial_dims}d")(width, width, 2, 2))
            return nn.Upsample(scale_factor=2, mode="trilinear" if spatial_dims == 3 else "bilinear")

        widths = [init_filters * 2**level for level in range(len(blocks_down))]
        self.convInit = convolve(in_channels, init_filters)
        self.down_layers, self.up_samples, self.up_layers = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for width, block_count in zip(widths, blocks_down, strict=True):
            downsampling = convolve(width // 2, width, stride=2) if width > init_filters else nn.Identity()
            self.down_layers.append(nn.Sequential(downsampling, *(build_block(width) for _ in range(block_count))))
        for width, block_count in zip(widths[-2::-1], blocks_up, strict=True):
            self.up_samples.append(nn.Sequential(convolve(2 * width, width, 1), build_upsampling(width)))
            self.up_layers.append(nn.Sequential(*(build_block(width) for _ in range(block_count))))
        head = convolve(init_filters, out_channels, 1, bias=True)
        self.conv_final = nn.Sequential(_build_norm(norm, spatial_dims, init_filters), self.act_mod, head)

    def forward(self, pixels: Tensor) -> Tensor:
        skips = [self.convInit(pixels)]
        for stage in self.down_layers:
            skips.append(stage(skips[-1]))
        features = skips.pop()
        for upsampling, stage in zip(self.up_samples, self.up_layers, strict=True):
            features = stage(upsampling(features) + skips.pop())
        return self.conv_final(features)
