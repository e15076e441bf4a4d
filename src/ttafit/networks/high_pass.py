"""The high-pass input feature that the corrector and the bundled page model both use."""

from torch import Tensor
from torch.nn import functional


def compute_high_pass(image: Tensor, cell_size: int) -> Tensor:
    """Return (N, C, H, W) `image` less its local mean over 3 × 3 cells. H and W are multiples of `cell_size`."""
    means = functional.avg_pool2d(functional.avg_pool2d(image, cell_size), 3, 1, 1, count_include_pad=False)
    return image - functional.interpolate(means, scale_factor=float(cell_size), mode="bilinear")
