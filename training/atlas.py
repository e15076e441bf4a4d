"""Images of different sizes in one tensor, so that one `grid_sample` call crops a whole batch."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from random_fields import Size, compute_coordinates, sample_uniform
from torch import Tensor
from torch.nn import functional


class TextureAtlas:
    """`images`, each (C, H, W), stacked vertically on the default device and sampled in proportion to `weights`."""

    def __init__(self, images: Sequence[Tensor], weights: Sequence[float] | None = None) -> None:
        heights, widths = ([image.shape[axis] for image in images] for axis in (1, 2))
        tops = list(accumulate(heights, initial=0))
        self.pixels = torch.zeros(1, len(images[0]), tops[-1], max(widths))
        for image, top in zip(images, tops, strict=False):
            self.pixels[0, :, top : top + image.shape[1], : image.shape[2]] = image
        self.boxes = torch.tensor([tops[:-1], heights, widths]).T.float()
        self.weights = torch.tensor(weights or [1.0] * len(images))

    def sample_crops(self, size: Size, zoom: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
        """Return random crops (N, C, *size), padded by reflection, and the mask (N, 1, *size) of unpadded pixels.

        Crops with a `zoom` of 1 and an `angle` of 0 are aligned with the source pixels.
        """
        count = len(zoom)
        indices = torch.multinomial(self.weights, count, replacement=True)
        top, height, width = self.boxes[indices].T[..., None, None, None]
        coordinates, valid_mask = [], torch.ones(count, 1, *size)
        for offsets, crop_length, length in zip(compute_coordinates(size, angle), size, (height, width), strict=True):
            # The center range exceeds the image slightly, so that the edges are sampled as often as the interior.
            slack = length - 0.9 * crop_length / zoom
            position = (length / 2 + sample_uniform(count, -0.5, 0.5) * slack).floor() + 0.5 + offsets / zoom
            valid_mask *= (position > -0.01) & (position < length - 0.99)
            coordinates.append(length - 1 - (position.remainder(2 * (length - 1)) - (length - 1)).abs())
        rows, columns = coordinates[0] + top, coordinates[1]
        grid = torch.stack([columns / (self.pixels.shape[3] - 1), rows / (self.pixels.shape[2] - 1)], -1) * 2 - 1
        crops = functional.grid_sample(
            self.pixels, grid.view(1, -1, size[1], 2), padding_mode="border", align_corners=True
        )
        return crops.view(-1, count, *size).transpose(0, 1), valid_mask
