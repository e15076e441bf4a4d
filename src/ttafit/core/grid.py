"""Voxel grids and bounding boxes. The axes are (slices, rows, columns); a 2D image has one slice."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ttafit.core.image import Array

type Size = tuple[int, ...]

# The three-dimensional golden-ratio sequence has low discrepancy, and does not alias with text lines.
_QUASI_RANDOM_STEP = np.array([0.8191725133961645, 0.6710436067037893, 0.5497004779019703])


@dataclass(frozen=True, eq=False)
class Grid:
    """`spacing` is a float64 vector in millimetres, and is 0 where it is unknown."""

    shape: Size
    spacing: Tensor

    @classmethod
    def create(cls, shape: Sequence[int], spacing: Sequence[float] | None = None) -> Grid:
        return cls(tuple(shape), torch.tensor(spacing or [0] * len(shape), dtype=torch.float64))

    @cached_property
    def lengths(self) -> Tensor:
        """`shape` as a float64 vector."""
        return torch.tensor(self.shape).double()

    @cached_property
    def voxel_size(self) -> Tensor:
        """`spacing`, with 1 where it is unknown."""
        return self.spacing + (self.spacing == 0)


@dataclass(frozen=True)
class BoundingBox:
    start: Size
    size: Size

    @classmethod
    def create(cls, start: Iterable[float], size: Iterable[int]) -> BoundingBox:
        return cls(tuple(map(int, start)), tuple(map(int, size)))

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> BoundingBox:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def from_bounds(cls, start: Iterable[int], stop: Iterable[int]) -> BoundingBox:
        start = tuple(map(int, start))
        return cls(start, tuple(int(end) - first for first, end in zip(start, stop, strict=True)))

    @property
    def stop(self) -> Size:
        return tuple(first + length for first, length in zip(self.start, self.size, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this box in an array of (slices, rows, columns)."""
        return tuple(map(slice, self.start, self.stop))

    @property
    def channel_slices(self) -> tuple[slice, ...]:
        """The index of this box in an array of (slices, channels, rows, columns)."""
        first, *others = self.slices
        return first, slice(None), *others

    @property
    def voxel_count(self) -> int:
        return math.prod(self.size)

    def expand(self, halo: Sequence[int], limit: BoundingBox) -> BoundingBox:
        """Return this box with `halo` voxels more on each side, clipped to `limit`. It keeps at least one voxel."""
        if self is limit:
            return self
        start = np.clip(np.subtract(self.start, halo), limit.start, np.subtract(limit.stop, 1))
        return self.from_bounds(start, np.clip(np.add(self.stop, halo), start + 1, limit.stop))

    def relative_to(self, outer: BoundingBox) -> BoundingBox:
        return BoundingBox(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.size)

    def split(self, size: Sequence[int]) -> list[BoundingBox]:
        """Return the boxes of at most `size` that tile this one, in row-major order."""
        starts = list(product(*map(range, self.start, self.stop, size)))
        if len(starts) == 1:
            return [self]
        return [self.from_bounds(start, np.minimum(np.add(start, size), self.stop)) for start in starts]


def generate_quasi_random_points(count: int) -> Array:
    """Return (count, 3) coordinates in [0, 1). Every prefix covers the cube evenly; stored checksums depend on it."""
    return (0.5 + np.arange(count)[:, None] * _QUASI_RANDOM_STEP) % 1
