"""The network of the bundled page model. training/train_pages.py trains it."""

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from ttafit.networks.high_pass import compute_high_pass
from ttafit.networks.unet import UNet

STRIDE = 16


class PageNetwork(nn.Module):
    """Map grayscale (N, 1, H, W) in [0, 1] to the logit of ink. The U-Net runs at half resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet(8, 4, (32, 48, 64, 96))

    def forward(self, page: Tensor) -> Tensor:
        # Ink absorbs a fraction of the light, so its contrast in the logarithm is the same on any paper.
        high_pass = compute_high_pass((page + 0.04).log(), STRIDE)
        blocks = functional.pixel_unshuffle(torch.cat([2 * page - 1, 3 * high_pass], 1), 2)
        return functional.pixel_shuffle(self.unet(blocks.contiguous(memory_format=torch.channels_last)), 2)


def load(weights: str) -> PageNetwork:
    """Load the network from the safetensors file `weights`."""
    network = PageNetwork()
    network.load_state_dict(load_file(weights))
    return network
