"""NIfTI-1 and NIfTI-2 volumes, through nibabel. Axes after the third are channels."""

import gzip
import io
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from ttafit.core.image import Array, Image, check_size_limit
from ttafit.io.base import ReadOptions, get_single_page

TAG = "nifti"
SUFFIXES = (".nii.gz", ".nii")
_MILLIMETRES_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_SLAB_VOXEL_COUNT = 2**22


def read(path: Path, options: ReadOptions) -> Iterator[Image]:
    open_file = gzip.open if path.name.lower().endswith(".gz") else open
    with open_file(path, "rb") as stream:
        is_version_2 = nibabel.Nifti2Header.may_contain_header(stream.read(nibabel.Nifti2Header.sizeof_hdr))
        stream.seek(0)
        volume = (nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image).from_stream(stream)
        check_size_limit(path, volume.shape)
        column_count, row_count, slice_count = (*volume.shape, 1, 1)[:3]
        planes = _read_planes(volume.dataobj, column_count, row_count)
        stream.read(1)  # gzip verifies its checksum at the end of the stream.
    if is_rgb := planes.dtype.names is not None:
        pixels = np.moveaxis(structured_to_unstructured(planes)[..., :3], -1, 1)
    else:
        pixels = planes.reshape(-1, slice_count, row_count, column_count).swapaxes(0, 1)
    scale = _MILLIMETRES_PER_UNIT.get(volume.header.get_xyzt_units()[0], 1.0)
    affine = np.diag([scale, scale, scale, 1]) @ volume.affine
    yield Image.from_volume_file(path, pixels, affine, header=volume.header, is_rgb=is_rgb)


def _read_planes(proxy: Any, column_count: int, row_count: int) -> Array:
    """Return (k, j, i). Reading in slabs avoids whole copies for decompression, byte order and float64 scaling."""
    proxy = proxy.reshape((column_count, row_count, -1))
    is_scaled = (proxy.slope, proxy.inter) != (1, 0) and proxy.dtype.kind in "iuf"
    planes = np.empty(proxy.shape[::-1], np.float32 if is_scaled else proxy.dtype.newbyteorder("="))
    slab_size = max(1, _SLAB_VOXEL_COUNT // (column_count * row_count))
    for start in range(0, len(planes), slab_size):
        planes[start : start + slab_size] = proxy[:, :, start : start + slab_size].T
    return planes


def get_mask_suffix(suffix: str) -> str:
    return suffix


def encode(pages: Iterable[Image], path: Path) -> bytes:
    image = get_single_page(pages, path)
    voxels = image.pixels[:, 0].T if image.channel_count == 1 else image.pixels.transpose(3, 2, 0, 1)
    voxels = voxels.view(np.uint8) if voxels.dtype == bool else voxels
    if isinstance(image.header, nibabel.Nifti1Header):
        header = image.header.copy()
        header.set_data_dtype(voxels.dtype)
        header["cal_min"] = header["cal_max"] = 0  # The image's display window would hide the mask.
        header.set_intent("none")
        if image.channel_count == 1 == math.prod(header.get_data_shape()[3:]):
            voxels = voxels.reshape(header.get_data_shape())
        image_class = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
        volume = image_class(voxels, None, header)  # Without an affine, nibabel keeps the qform, sform and codes.
    else:
        volume = nibabel.Nifti1Image(voxels, image.file_affine, dtype=voxels.dtype)
        volume.set_qform(image.file_affine, "scanner")
        volume.header.set_xyzt_units("mm")
    if not path.name.lower().endswith(".gz"):
        return volume.to_bytes()
    content = io.BytesIO()
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as stream:
        volume.to_stream(stream)
    return content.getvalue()
