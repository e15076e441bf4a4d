"""A 3D network for the speed benchmarks, as the suite has none: one of its U-Nets, with 3 × 3 × 3 kernels.

The slice's own kernel is the middle plane of each, so it gives the 2D network's outputs at a 3D network's cost.
"""

import runpy
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


def _inflate_layer(layer: nn.Module) -> nn.Module:
    if isinstance(layer, nn.Sequential):
        return nn.Sequential(*map(_inflate_layer, layer))
    if isinstance(layer, nn.BatchNorm2d):
        norm = nn.BatchNorm3d(layer.num_features)
        norm.load_state_dict(layer.state_dict())
        return norm
    if isinstance(layer, nn.Conv2d):
        radius = layer.kernel_size[0] // 2
        convolution = nn.Conv3d(layer.in_channels, layer.out_channels, 2 * radius + 1, padding=radius)
        convolution.weight.data, convolution.bias = (
            functional.pad(layer.weight.data[:, :, None], (0, 0, 0, 0, radius, radius)),
            layer.bias,
        )
        return convolution
    return layer


class InflatedUNet(nn.Module):
    def __init__(self, network_2d: nn.Module) -> None:
        super().__init__()
        self.down, self.up = (nn.ModuleList(map(_inflate_layer, blocks)) for blocks in (network_2d.down, network_2d.up))
        self.head = _inflate_layer(network_2d.head)

    def forward(self, volume: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(functional.max_pool3d(skips[-1], (1, 2, 2)) if skips else volume))
        features = skips.pop()
        for block in self.up:
            features = block(torch.cat([functional.interpolate(features, scale_factor=(1, 2, 2)), skips.pop()], 1))
        return self.head(features)


def load(weights: str | Path) -> InflatedUNet:
    return InflatedUNet(runpy.run_path(str(Path(weights).parents[1] / "unet.py"))["load"](weights)).eval()
