"""Pixel data with its geometry."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from ttafit.core.errors import InputError

Array = NDArray[Any]
MAX_VOXELS = 2**31
GRID_TOLERANCE_VOXELS = 0.05
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


class Segment(NamedTuple):
    """A named structure in a mask: the voxels of channel `layer` that equal `value`."""

    name: str
    value: int
    layer: int = 0


@dataclass(frozen=True, eq=False)
class Image:
    """A 2D image, a volume or a mask.

    Attributes:
        pixels: (slices, channels, rows, columns), in the dtype of the file.
        spacing: Size of a voxel along slices, rows and columns, in millimetres.
        affine: Maps (slice, row, column) to RAS millimetres.
        header: Metadata that only the module of the file's format interprets, to write a mask.
        bits: Number of significant bits, if the file declares fewer than the dtype has.
        independent_channels: The channels are not RGB, so each is normalized separately.
        dpi: Horizontal and vertical resolution of a 2D image.
        nodata: Pixel value that marks missing data.
        segments: The named structures of a mask, if its format has names.
        is_lossy: The file's compression altered the pixel values.
    """

    pixels: Array
    name: str = "array"
    is_volume: bool = False
    spacing: tuple[float, float, float] | None = None
    affine: Array | None = None
    path: Path | None = None
    header: Any = None
    bits: int | None = None
    independent_channels: bool = False
    dpi: tuple[float, float] | None = None
    nodata: float | None = None
    segments: tuple[Segment, ...] = ()
    is_lossy: bool = False

    @classmethod
    def from_array(
        cls, array: Any, *, spacing: tuple[float, ...] | None = None, channels: int | None = None, name: str = "array"
    ) -> Image:
        """Wrap an array or tensor of shape (H, W), (H, W, 3), (slices, H, W) or (slices, C, H, W).

        (C, H, W) is a 2D image if C equals `channels`. `spacing` has one value per spatial axis, in millimetres.
        Raises `InputError` for any other shape, a non-numeric dtype or an invalid `spacing`.
        """
        pixels = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
        if pixels.ndim not in (2, 3, 4) or pixels.size == 0 or pixels.dtype.kind not in "biuf":
            raise InputError(
                f"{name}: a {pixels.dtype} array of shape {pixels.shape} is not a valid image. "
                "Pass a numeric array of shape (H, W), (H, W, 3), (slices, H, W) or (slices, channels, H, W)."
            )
        is_volume = False
        if pixels.ndim == 2:
            pixels = pixels[None, None]
        elif pixels.ndim == 3 and pixels.shape[-1] == 3:
            pixels = pixels.transpose(2, 0, 1)[None]
        elif pixels.ndim == 3 and pixels.shape[0] == channels != 1:
            pixels = pixels[None]
        else:
            pixels, is_volume = pixels[:, None] if pixels.ndim == 3 else pixels, True
        image = cls(pixels, name, is_volume, independent_channels=pixels.shape[1] != 3)
        if spacing is None:
            return image
        if len(spacing) != 2 + is_volume or min(spacing) <= 0:
            raise InputError(f"{name}: spacing={spacing} must have {2 + is_volume} positive values, in millimetres.")
        depth, height, width = map(float, (1.0, *spacing)[-3:])
        return replace(image, spacing=(depth, height, width))

    @classmethod
    def from_volume_file(
        cls, path: Path, pixels: Array, file_affine: Array, *, header: Any = None, is_rgb: bool = False
    ) -> Image:
        """Wrap `pixels` of shape (k, channels, j, i). `file_affine` maps (i, j, k) to RAS millimetres."""
        if pixels.dtype.kind not in "iuf":
            raise InputError(f"{path}: the voxel type {pixels.dtype} is not supported. Save it with real numbers.")
        if not np.isfinite(file_affine).all() or np.linalg.matrix_rank(file_affine) < 4:
            raise InputError(f"{path}: the affine is degenerate. Correct the header's voxel sizes and orientation.")
        affine = file_affine[:, [2, 1, 0, 3]]
        depth, height, width = np.linalg.norm(affine[:3, :3], axis=0).tolist()
        pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
        return cls(pixels, path.name, True, (depth, height, width), affine, path, header, None, not is_rgb)

    @property
    def file_affine(self) -> Array:
        """The matrix from a volume file's (i, j, k) to RAS millimetres."""
        if self.affine is not None:
            return self.affine[:, [2, 1, 0, 3]]
        scaling = np.diag([*(self.spacing or (1, 1, 1))[::-1], 1])
        return LPS_TO_RAS @ scaling if self.path else scaling  # ITK-based viewers load a PNG or TIFF as LPS.

    @property
    def shape(self) -> tuple[int, int, int]:
        """(slices, rows, columns)."""
        slice_count, _, row_count, column_count = self.pixels.shape
        return slice_count, row_count, column_count

    @property
    def channel_count(self) -> int:
        return self.pixels.shape[1]

    @property
    def source_name(self) -> str:
        """The name of this image in messages."""
        return str(self.path or self.name)

    @cached_property
    def axes(self) -> str | None:
        """Anatomical directions of increasing slice, row and column index, such as "SPL". None without `affine`."""
        return None if self.affine is None else "".join(orientations.aff2axcodes(self.affine))

    def replace_pixels_with_mask(self, mask: Array) -> Image:
        """Return `mask`, of shape (slices, rows, columns) or (slices, classes, rows, columns), on this grid."""
        pixels = mask[:, None] if mask.ndim == 3 else mask
        return replace(self, pixels=pixels, independent_channels=True, nodata=None, segments=(), is_lossy=False)

    def mask_array(self) -> Array:
        """Return the mask as (H, W), as an input array's (slices, H, W), or as a volume file's (i, j, k).

        With several channels, the shapes are (C, H, W), (slices, C, H, W) and (i, j, k, C).
        """
        if not self.is_volume:
            return self.pixels[0, 0] if self.channel_count == 1 else self.pixels[0]
        if self.affine is None:
            return self.pixels[:, 0] if self.channel_count == 1 else self.pixels
        return self.pixels[:, 0].T if self.channel_count == 1 else self.pixels.transpose(3, 2, 0, 1)

    def reorient(self, axes: str | None) -> Image:
        """Return a view of a volume whose slices, rows and columns run in the directions `axes`."""
        if axes is None or self.affine is None or self.spacing is None or not self.is_volume or axes == self.axes:
            return self
        change = orientations.ornt_transform(orientations.io_orientation(self.affine), orientations.axcodes2ornt(axes))
        pixels = orientations.apply_orientation(np.moveaxis(self.pixels, 1, -1), change)
        depth, height, width = (self.spacing[axis] for axis in np.argsort(change[:, 0]))
        affine = self.affine @ orientations.inv_ornt_aff(change, self.shape)
        return replace(self, pixels=np.moveaxis(pixels, -1, 1), spacing=(depth, height, width), affine=affine)

    def align_to_grid(self, reference: Image, *, allow_subgrid: bool = False) -> Image:
        """Return this image in the axis order of `reference`. Raises `InputError` if the grids differ.

        With `allow_subgrid`, an image that covers a part of the reference grid is padded with zeros.
        """
        aligned = self.reorient(reference.axes)
        # An array without an affine has the axis order (i, j, k) of the volume file that it accompanies.
        if aligned._is_bare_array and reference.affine is not None and reference.is_volume:
            aligned = replace(aligned, pixels=aligned.pixels.transpose(3, 1, 2, 0))
        elif reference._is_bare_array and aligned.affine is not None and aligned.is_volume:
            aligned = replace(aligned, pixels=aligned.pixels.transpose(3, 1, 2, 0), affine=None, spacing=None)
        start = aligned.find_start_index(reference)
        if start is not None and not start.any() and aligned.shape == reference.shape:
            return aligned
        if allow_subgrid and start is not None and aligned.affine is not None and reference.affine is not None:
            remainder = reference.shape - start - aligned.shape
            if min(*start, *remainder) >= 0:
                return aligned.pad(start, remainder)
        raise InputError(
            f"{self.source_name} is on another grid than {reference.source_name}: "
            f"{self._describe_grid()} against {reference._describe_grid()}. "
            "Check that they are the same case, or resample it onto that grid with nearest-neighbour interpolation."
        )

    def find_start_index(self, reference: Image) -> Array | None:
        """Return the index in `reference` of this image's first voxel, or None unless all voxel centres coincide."""
        if self.affine is None or reference.affine is None:
            return np.zeros(3, int)
        # The slice thickness of a single slice is often arbitrary, but its in-plane spacing is not.
        extents = np.where(np.equal(self.shape, 1), 0, self.shape)
        corners = np.array([[*(corner * extents), 1] for corner in np.ndindex(2, 2, 2)]).T
        offsets = (np.linalg.solve(reference.affine, self.affine @ corners) - corners)[:3].T
        start = np.rint(offsets[0]).astype(int)
        return start if np.abs(offsets - start).max() <= GRID_TOLERANCE_VOXELS else None

    def pad(self, before: Array, after: Array) -> Image:
        """Return a copy with `before` and `after` zeros along the slices, rows and columns."""
        pixels = np.pad(self.pixels, np.insert(np.column_stack([before, after]), 1, 0, axis=0))
        translation = np.eye(4)
        translation[:3, 3] = -before
        return replace(self, pixels=pixels, affine=None if self.affine is None else self.affine @ translation)

    @property
    def _is_bare_array(self) -> bool:
        return self.affine is None and self.path is None

    def _describe_grid(self) -> str:
        size = " × ".join(map(str, replace(self, pixels=self.pixels[:, :1]).mask_array().shape))
        if self.affine is None or self.spacing is None or self.axes is None:
            return f"{size} pixels"
        spacing = " × ".join(f"{step:.4g}" for step in self.spacing[::-1])
        origin = ", ".join(f"{value:.5g}" for value in self.affine[:3, 3])
        return f"{size} voxels of {spacing} mm, axes {self.axes[::-1]}, origin ({origin})"


def check_size_limit(path: Path, shape: tuple[int, ...]) -> None:
    """Raise `InputError` if a header declares a `shape` of more than `MAX_VOXELS` values. Call it before allocating."""
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        raise InputError(f"{path}: the header declares {shape}, above the limit of 2^31 values. Crop or split it.")
