"""A small U-Net, which the demo and the bundled page model both use."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _create_block(*widths: int) -> nn.Sequential:
    pairs = pairwise(widths)
    return nn.Sequential(
        *(
            layer
            for input_count, output_count in pairs
            for layer in (
                nn.Conv2d(input_count, output_count, 3, padding=1, bias=False),
                nn.BatchNorm2d(output_count),
                nn.ReLU(inplace=True),
            )
        )
    )


class UNet(nn.Module):
    """Skips are added, not concatenated, which spares a CPU the widest convolutions at the finest scale."""

    def __init__(self, channel_count: int, output_count: int, widths: Sequence[int]) -> None:
        super().__init__()
        width_pairs = list(pairwise(widths))
        self.first = _create_block(channel_count, widths[0])
        self.down = nn.ModuleList(_create_block(fine, coarse, coarse) for fine, coarse in width_pairs)
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in width_pairs)
        self.up = nn.ModuleList(_create_block(fine, fine) for fine, _ in width_pairs)
        self.head = nn.Conv2d(widths[0], output_count, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        skips = [self.first(pixels)]
        for block in self.down:
            skips.append(block(torch.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for narrow, block in zip(reversed(self.narrow), reversed(self.up), strict=True):
            features = block(functional.interpolate(narrow(features), scale_factor=2.0).add_(skips.pop()))
        return self.head(features)
