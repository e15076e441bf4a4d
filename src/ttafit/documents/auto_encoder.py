"""The selectional auto-encoder of Calvo-Zaragoza and Gallego, in the small form used for few-shot binarization."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

_FILTER_COUNT, _DEPTH = 32, 4
STRIDE = 2**_DEPTH
META_LEARNED_WEIGHTS = Path(__file__).with_suffix(".safetensors")
_DROPOUT_THRESHOLD = 51  # Of 256.


class _Dropout(nn.Module):
    """Dropout with p = 0.2 from one random byte per value. `nn.Dropout` would take a third of the training time."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        words = features.new_empty(features.numel() // 8, dtype=torch.int64)
        random_bytes = words.random_(-(2**63), None).view(torch.uint8)
        scale = random_bytes.float().ge_(_DROPOUT_THRESHOLD).mul_(256 / (256 - _DROPOUT_THRESHOLD))
        return features * scale.view(features.movedim(1, -1).shape).movedim(-1, 1)


def _create_block(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    nn.init.xavier_uniform_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(_FILTER_COUNT), nn.ReLU(inplace=True), _Dropout())


class AutoEncoder(nn.Module):
    """Map RGB (N, 3, H, W) in [0, 1] to the logit of ink."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            _create_block(nn.Conv2d(_FILTER_COUNT if level else 3, _FILTER_COUNT, 3, 2, 1)) for level in range(_DEPTH)
        )
        self.up = nn.ModuleList(
            _create_block(nn.ConvTranspose2d(_FILTER_COUNT, _FILTER_COUNT, 3, 2, 1, 1)) for _ in range(_DEPTH)
        )
        self.head = nn.Conv2d(_FILTER_COUNT, 1, 3, padding=1)
        nn.init.xavier_uniform_(self.head.weight)

    def forward(self, page: Tensor) -> Tensor:
        skips = [1 - page]
        for block in self.down:
            skips.append(block(skips[-1]))
        features = skips.pop()
        for block in self.up:
            features = block(features) + skips.pop() if len(skips) > 1 else block(features)
        return self.head(features)

    def get_hidden_kernels(self) -> list[Tensor]:
        return [weight for name, weight in self.named_parameters() if weight.ndim == 4 and not name.startswith("head")]


def load(weights: str) -> AutoEncoder:
    """Load the network from the safetensors file `weights`."""
    network = AutoEncoder()
    network.load_state_dict(load_file(weights))
    return network
