"""Selection of the format module for a file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ttafit.core.errors import InputError, TtafitError
from ttafit.core.image import Image
from ttafit.core.messages import format_exception
from ttafit.io import dicom, dicom_index, dicom_seg, itk, nifti, pdf, raster, rtstruct, slicer, tiff
from ttafit.io.base import ImageFormat, ReadOptions

_FORMATS: tuple[ImageFormat, ...] = (nifti, itk, slicer, dicom_seg, tiff, raster, pdf)
_FORMAT_BY_SUFFIX = {suffix: module for module in _FORMATS for suffix in module.SUFFIXES}
SUFFIXES = tuple(sorted({*_FORMAT_BY_SUFFIX, *dicom_index.SUFFIXES}, key=lambda suffix: (-len(suffix), suffix)))
OUTPUT_SUFFIX_BY_TAG = {module.TAG: module.SUFFIXES[0] for module in (nifti, slicer, dicom_seg)}
"""The formats that `predict` writes on request."""


def split_suffix(name: str) -> tuple[str, str]:
    """Return ("scan.1", ".Nii.gz") for "scan.1.Nii.gz". The suffix is empty unless it is in `SUFFIXES`."""
    lowercase_name = name.lower()
    index = len(name) - next((len(suffix) for suffix in SUFFIXES if lowercase_name.endswith(suffix)), 0)
    return name[:index], name[index:]


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, or a directory, which is read as a series."""
    suffix = split_suffix(path.name)[1].lower()
    return path.is_dir() or (suffix in dicom_index.SUFFIXES if suffix else dicom_index.is_dicom_file(path))


def _get_format(path: Path) -> ImageFormat:
    if module := _FORMAT_BY_SUFFIX.get(split_suffix(path.name)[1].lower()):
        return module
    raise InputError(f"{path}: this file format is not supported. Convert it to NIfTI, NRRD, TIFF or PNG.")


def read_pages(path: Path, options: ReadOptions = ReadOptions(), slice_paths: Sequence[Path] = ()) -> Iterator[Image]:  # noqa: B008
    """Yield each page of the file `path`, or the DICOM series of `slice_paths` or of the directory `path`.

    Raises `InputError` if the format is not supported or the file is damaged.
    """
    try:
        if is_dicom(path):
            yield from _read_dicom(path, options, slice_paths)
            return
        module = _get_format(path)
        if module in (tiff, raster):  # Scanning software often saves one under the suffix of the other.
            module = tiff if tiff.is_tiff(path) else raster
        yield from module.read(path, options)
    except (TtafitError, MemoryError):
        raise
    except Exception as error:  # Decoders report damage with many exception types.
        raise InputError(
            f"{path}: cannot be read ({format_exception(error)}). "
            "If it is truncated or damaged, copy or export it again."
        ) from error


def _read_dicom(path: Path, options: ReadOptions, slice_paths: Sequence[Path]) -> Iterable[Image]:
    if path.is_dir() and not slice_paths:
        if len(cases := dicom_index.group_images(dicom_index.index_directory(path))) != 1:
            raise InputError(f"{path}: expected one DICOM series, and found {len(cases)}. Pass a file of the series.")
        slice_paths = [instance.path for instance in cases[0]]
    file_paths = slice_paths or [path]
    content = dicom_index.read_instance(file_paths[0]).content
    if content == "segmentation":
        return dicom_seg.read(file_paths[0], options)
    if content == "structure_set":
        return [rtstruct.read_structures(file_paths[0], options.reference)]
    return [dicom.read_image(path, file_paths)]


def get_mask_suffix(path: Path, *, multilabel: bool = False) -> str:
    """Return the suffix of the prediction for the image `path`. A `multilabel` mask does not fit in a PNG."""
    suffix = dicom.MASK_SUFFIX if is_dicom(path) else _get_format(path).get_mask_suffix(split_suffix(path.name)[1])
    return ".tif" if multilabel and suffix.lower() == ".png" else suffix


def encode(pages: Iterable[Image], path: Path) -> bytes:
    """Return the content of a file of `pages`, in the format that the suffix of `path` selects.

    Raises `InputError` if the format cannot store them.
    """
    try:
        return _get_format(path).encode(pages, path)
    except (TtafitError, MemoryError):
        raise
    except Exception as error:  # Encoders reject metadata with many exception types.
        raise InputError(f"{path}: cannot be encoded ({format_exception(error)}). Pass another --format.") from error
