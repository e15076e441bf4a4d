"""The demo's network, trained on the old scanner only."""

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from ttafit.core.progress import ProgressCallback
from ttafit.demo.phantoms import create_phantom
from ttafit.networks.unet import UNet

_STEP_COUNT, _BATCH_SIZE = 120, 6


def _create_network() -> UNet:
    return UNet(1, 3, (8, 16, 24))


def train_network(progress: ProgressCallback) -> UNet:
    rng = np.random.default_rng(0)
    images, labels = (
        torch.from_numpy(np.stack(arrays)) for arrays in zip(*(create_phantom(rng) for _ in range(48)), strict=True)
    )
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        network = _create_network()
        optimizer = torch.optim.Adam(network.parameters(), 0.02)
        for step in range(_STEP_COUNT):
            progress("Training a network on the old scanner", step / _STEP_COUNT)
            indices = torch.randint(len(images), (_BATCH_SIZE,))
            pixels = (images[indices, None] / 255).contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            functional.cross_entropy(network(pixels), labels[indices].long()).backward()
            optimizer.step()
    return network.eval()


def load(weights: str) -> UNet:
    """Stored cards name this function."""
    network = _create_network()
    network.load_state_dict(load_file(weights))
    return network
