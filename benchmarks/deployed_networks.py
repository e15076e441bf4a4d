"""Networks of the size that users deploy, and synthetic data to train and time them on."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class UNet(nn.Module):
    """In 2D, the original U-Net with batch norm. In 3D, nnU-Net's, with instance norm and strided convolutions."""

    def __init__(self, spatial_dims: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        is_3d = spatial_dims == 3
        convolution, transposed = (nn.Conv3d, nn.ConvTranspose3d) if is_3d else (nn.Conv2d, nn.ConvTranspose2d)

        def create_block(input_count: int, width: int, stride: int = 1) -> nn.Sequential:
            layers: list[nn.Module] = [nn.MaxPool2d(2)] if stride > 1 and not is_3d else []
            for count, step in ((input_count, stride if is_3d else 1), (width, 1)):
                layers.append(convolution(count, width, 3, step, 1, bias=is_3d))
                layers.append(nn.InstanceNorm3d(width, affine=True) if is_3d else nn.BatchNorm2d(width))
                layers.append(nn.LeakyReLU(inplace=True) if is_3d else nn.ReLU(inplace=True))
            return nn.Sequential(*layers)

        pairs = list(pairwise(widths))
        self.encoder = nn.ModuleList([create_block(1, widths[0]), *(create_block(*pair, 2) for pair in pairs)])
        self.upsamplers = nn.ModuleList(transposed(coarse, fine, 2, 2) for fine, coarse in reversed(pairs))
        self.decoder = nn.ModuleList(create_block(2 * fine, fine) for fine, _ in reversed(pairs))
        self.head = convolution(widths[0], 2, 1)

    def forward(self, features: Tensor) -> Tensor:
        skips = [features := block(features) for block in self.encoder][:-1]
        for upsampler, block in zip(self.upsamplers, self.decoder, strict=True):
            features = block(torch.cat([upsampler(features), skips.pop()], 1))
        return self.head(features)


def _create_noise(shape: tuple[int, ...], cell_size: int, device: str) -> Tensor:
    coarse = torch.randn(1, 1, *(length // cell_size + 2 for length in shape), device=device)
    return functional.interpolate(coarse, shape, mode="trilinear" if len(shape) == 3 else "bicubic")[0, 0]


def create_page(shape: tuple[int, ...], device: str) -> tuple[Tensor, Tensor]:
    """Return intensities in [0, 1] and a label of strokes that cover the whole page."""
    label = _create_noise(shape, 12, device).abs() < 0.12
    return (
        0.7 + 0.08 * _create_noise(shape, 90, device) - 0.3 * label + 0.05 * torch.randn(shape, device=device)
    ).clamp(0, 1), label


def create_volume(shape: tuple[int, ...], device: str, window: int) -> tuple[Tensor, Tensor]:
    """Return intensities in [0, 1] and the label of one organ, 5/8 of a `window` across, at a random position."""
    axes = [torch.arange(length, device=device) - length * (0.2 + 0.6 * torch.rand(())) for length in shape]
    radius = torch.stack(torch.meshgrid(*axes, indexing="ij")).norm(dim=0) * 128 / window
    label = radius + 6 * _create_noise(shape, 3 * window // 16, device) < 40
    # Instance norm needs other tissues in every window, or it amplifies the noise of an empty one into foreground.
    tissues = 0.1 + 0.35 * (_create_noise(shape, window // 8, device) > 0)
    return (torch.where(label, 0.8, tissues) + 0.05 * torch.randn(shape, device=device)).clamp(0, 1), label


def create_volume_patch(device: str) -> tuple[Tensor, Tensor]:
    """Return a patch that is small enough to train on with a CPU. About half of them have no foreground."""
    start = int(torch.randint(161, ()))
    image, label = (values[start : start + 32] for values in create_volume((192, 64, 64), device, 64))
    return image, label


def train_network(
    network: UNet, create_patch: Callable[[], tuple[Tensor, Tensor]], batch_size: int, step_count: int
) -> None:
    """The head has a higher learning rate, so that a short training ends as confident as a deployed network is."""
    body = [weight for name, weight in network.train().named_parameters() if not name.startswith("head")]
    optimizer = torch.optim.Adam([{"params": body}, {"params": network.head.parameters()}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [2e-3, 5e-2], total_steps=step_count, pct_start=0.1)
    for _ in range(step_count):
        images, labels = map(torch.stack, zip(*(create_patch() for _ in range(batch_size)), strict=True))
        with torch.autocast(images.device.type, torch.bfloat16, images.is_cuda):
            logits = network(images[:, None])
        optimizer.zero_grad()
        functional.cross_entropy(logits.float(), labels.long()).backward()
        optimizer.step()
        schedule.step()
    torch.optim.swa_utils.update_bn([images[:, None]], network)  # The running statistics lag a short training.
    network.eval()
