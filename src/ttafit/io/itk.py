"""NRRD and MetaImage volumes, through SimpleITK. Vector components and a fourth axis are channels."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ttafit.core.extras import import_extra
from ttafit.core.image import LPS_TO_RAS, Image, check_size_limit
from ttafit.io.base import ReadOptions, get_single_page

TAG = "itk"
SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")


@dataclass(frozen=True)
class ItkHeader:
    dimension_count: int
    metadata: dict[str, str]


def import_simpleitk(path: Path) -> Any:
    sitk = import_extra("SimpleITK", "itk", path)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    return sitk


def read(path: Path, options: ReadOptions) -> Iterator[Image]:
    yield read_volume(path)


def read_volume(path: Path) -> Image:
    sitk = import_simpleitk(path)
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    size, component_count = reader.GetSize(), reader.GetNumberOfComponents()
    check_size_limit(path, (*size, component_count))
    axis_count = min(len(size), 3)
    axis_vectors = np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:axis_count, :axis_count] = axis_vectors[:axis_count, :axis_count]
    affine[:axis_count, 3] = reader.GetOrigin()[:axis_count]
    spatial_shape = (*size, 1, 1)[2::-1]
    voxels = sitk.GetArrayFromImage(reader.Execute()).reshape(-1, *spatial_shape, component_count)
    pixels = voxels.transpose(1, 0, 4, 2, 3).reshape(spatial_shape[0], -1, *spatial_shape[1:])
    header = ItkHeader(axis_count, {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()})
    is_rgb = component_count == 3 and pixels.dtype == np.uint8
    return Image.from_volume_file(path, pixels, LPS_TO_RAS @ affine, header=header, is_rgb=is_rgb)


def get_mask_suffix(suffix: str) -> str:
    return {".nhdr": ".nrrd", ".mhd": ".mha"}.get(suffix.lower(), suffix)


def encode(pages: Iterable[Image], path: Path) -> bytes:
    image = get_single_page(pages, path)
    return encode_volume(image, path, image.header.dimension_count if isinstance(image.header, ItkHeader) else 3, {})


def encode_volume(image: Image, path: Path, dimension_count: int, metadata: Mapping[str, str]) -> bytes:
    """Return the content of `path` with `dimension_count` spatial axes and the header fields `metadata`."""
    sitk, affine, is_vector = import_simpleitk(path), LPS_TO_RAS @ image.file_affine, image.channel_count > 1
    voxels = np.moveaxis(image.pixels, 1, -1) if is_vector else image.pixels[:, 0]
    volume = sitk.GetImageFromArray(voxels if dimension_count == 3 else voxels[0], isVector=is_vector)
    axis_vectors = affine[:dimension_count, :dimension_count]
    spacing = np.linalg.norm(axis_vectors, axis=0)
    volume.SetSpacing(spacing.tolist())
    volume.SetDirection((axis_vectors / spacing).ravel().tolist())
    volume.SetOrigin(affine[:dimension_count, 3].tolist())
    for key, value in metadata.items():
        volume.SetMetaData(key, value)
    with tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "volume" + path.suffix.lower())
        sitk.WriteImage(volume, str(temporary_path), useCompression=True, compressionLevel=1)
        return temporary_path.read_bytes()
