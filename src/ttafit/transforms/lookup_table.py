"""Piecewise linear intensity curves, whose cost does not depend on how many transforms they combine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ttafit.transforms.base import IlluminationField, IntensityFunction

_MIN_INTENSITY, _POINTS_PER_UNIT, _POINT_COUNT = -0.5, 256, 513


class LookupTable:
    """Linear interpolation of (N or 1, C or 1, points) values, with extrapolation past both ends."""

    def __init__(self, values: Tensor) -> None:
        self._segment_count = values.shape[-1] - 1
        self._slopes = values[..., 1:] - values[..., :-1]
        self._intercepts = values[..., :-1] - self._slopes * torch.arange(self._segment_count, device=values.device)

    def interpolate(self, positions: Tensor) -> Tensor:
        """`positions` are (N or 1, C, H, W) fractional indices into the table."""
        flat = positions.flatten(2)
        flat = flat if len(self._slopes) == 1 else flat.expand(len(self._slopes), -1, -1)
        indices = flat.clamp(0, self._segment_count - 1).int().long()  # Faster than a direct cast.
        tables = (table.expand(*flat.shape[:2], -1) for table in (self._intercepts, self._slopes))
        intercepts, slopes = (table.gather(2, indices) for table in tables)
        return intercepts.addcmul_(slopes, flat).unflatten(2, positions.shape[2:])


def tabulate_curves(curves: Sequence[IntensityFunction], sample: Tensor, field: IlluminationField) -> IntensityFunction:
    """Return the composition of `curves` as one table, exact at each multiple of 1/256 from -0.5 to 1.5."""
    values = torch.arange(_POINT_COUNT).to(sample) / _POINTS_PER_UNIT + _MIN_INTENSITY
    values = values.expand(1, sample.shape[1], 1, -1)
    for curve in curves:
        values = curve(values, field)
    table = LookupTable(values[:, :, 0])
    return lambda image, _: table.interpolate((image - _MIN_INTENSITY).mul_(_POINTS_PER_UNIT))
