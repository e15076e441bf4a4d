"""DICOM images: a series of slices, a multi-frame file or a single 2D image.

pydicom reads all headers and multi-frame pixels. SimpleITK decodes single frames, in every transfer syntax.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import LPS_TO_RAS, Array, Image, check_size_limit
from ttafit.io.dicom_index import read_dataset, read_instance
from ttafit.io.itk import import_simpleitk

MASK_SUFFIX = ".nii.gz"
_DUPLICATE_DISTANCE_MM = 1e-4
_SPACING_TOLERANCE = 0.1


@dataclass(frozen=True)
class DicomHeader:
    """The source files, and for each slice the index of its file, or of its frame in a multi-frame file."""

    paths: tuple[Path, ...]
    frame_order: tuple[int, ...]


@dataclass(frozen=True)
class Frame:
    """One plane of `dataset`, whose attributes may be in per-frame or shared functional groups."""

    dataset: Any
    index: int = 0

    def get_attribute(self, group_keyword: str, keyword: str) -> Any:
        """Return `keyword` from the functional group `group_keyword`, else from the top level, else None."""
        per_frame_groups = self.dataset.get("PerFrameFunctionalGroupsSequence")
        candidates = [per_frame_groups[self.index]] if per_frame_groups else []
        for groups in (*candidates, *self.dataset.get("SharedFunctionalGroupsSequence", ())):
            if (items := groups.get(group_keyword)) and keyword in items[0]:
                return items[0].get(keyword)
        return self.dataset.get(keyword)

    @property
    def position(self) -> Array | None:
        """LPS millimetres of the first pixel, if the frame has a position and an orientation."""
        position = self.get_attribute("PlanePositionSequence", "ImagePositionPatient")
        orientation = self.get_attribute("PlaneOrientationSequence", "ImageOrientationPatient")
        return np.array(position, float) if position and orientation else None

    @property
    def directions(self) -> Array:
        """A matrix whose columns are the LPS directions of increasing column, row and slice index."""
        cosines = self.get_attribute("PlaneOrientationSequence", "ImageOrientationPatient") or (1, 0, 0, 0, 1, 0)
        in_plane = np.array(cosines, float).reshape(2, 3)
        return np.column_stack([*in_plane, np.cross(*in_plane)])

    @property
    def pixel_spacing(self) -> tuple[float, float] | None:
        """Distances between rows and between columns, in millimetres."""
        spacing = self.get_attribute("PixelMeasuresSequence", "PixelSpacing") or self.dataset.get("ImagerPixelSpacing")
        return (float(spacing[0]), float(spacing[1])) if spacing and min(spacing) > 0 else None

    @property
    def nominal_slice_spacing(self) -> float:
        values = (
            self.get_attribute("PixelMeasuresSequence", key) for key in ("SpacingBetweenSlices", "SliceThickness")
        )
        return abs(float(next(filter(None, values), 1)))

    @property
    def rescale(self) -> tuple[float, float]:
        slope, intercept = (
            self.get_attribute("PixelValueTransformationSequence", key) for key in ("RescaleSlope", "RescaleIntercept")
        )
        return float(slope or 1), float(intercept or 0)

    def compute_file_affine(self, slice_step: Array | None = None) -> Array:
        """Return the map from (column, row, slice) to RAS, for a volume that starts at this frame."""
        row_spacing, column_spacing = self.pixel_spacing or (1, 1)
        affine = np.eye(4)
        affine[:3, :3] = self.directions * (column_spacing, row_spacing, self.nominal_slice_spacing)
        affine[:3, 2] = affine[:3, 2] if slice_step is None else slice_step
        affine[:3, 3] = 0 if self.position is None else self.position
        return LPS_TO_RAS @ affine


def list_frames(dataset: Any) -> list[Frame]:
    return [Frame(dataset, index) for index in range(int(dataset.get("NumberOfFrames") or 1))]


def read_image(path: Path, file_paths: Sequence[Path]) -> Image:
    """Return the image that `file_paths` form, named `path`. Raises `InputError` unless its slices are regular."""
    datasets = [_read_image_header(file_path) for file_path in file_paths]
    dataset, frames = datasets[0], [frame for dataset in datasets for frame in list_frames(dataset)]
    check_size_limit(path, (len(frames), dataset.Rows, dataset.Columns, dataset.get("SamplesPerPixel", 1)))
    is_multi_frame = len(frames) > len(datasets)
    frame_order, slice_step = list(range(len(frames))), None
    has_frame_positions = not is_multi_frame or "PerFrameFunctionalGroupsSequence" in dataset
    if len(frames) > 1 and frames[0].position is not None and has_frame_positions:
        frame_order, slice_step = _sort_frames(path, frames)
    planes = _decode_frames(file_paths[0], frames) if is_multi_frame else map(_decode_file, file_paths)
    pixels = _stack_planes(planes, np.argsort(frame_order))
    first_frame, header = frames[frame_order[0]], DicomHeader(tuple(file_paths), tuple(frame_order))
    affine = first_frame.compute_file_affine(slice_step)
    image = Image.from_volume_file(path, pixels, affine, header=header, is_rgb=pixels.shape[1] == 3)
    bits = dataset.get("BitsStored", 0)
    return replace(
        image,
        is_volume=len(frames) > 1 or first_frame.position is not None,
        spacing=image.spacing if first_frame.pixel_spacing else None,
        bits=bits if 8 < bits < 16 and pixels.dtype.kind == "u" and first_frame.rescale == (1, 0) else None,
    )


def _read_image_header(path: Path) -> Any:
    try:
        dataset = read_dataset(path)
        if dataset.get("BitsAllocated"):
            return dataset
    except InputError:
        raise
    except Exception:  # pydicom reports a truncated header with many exception types.
        pass
    cause = "is truncated or damaged" if read_instance(path).content == "damaged" else "contains no image"
    raise InputError(f"{path}: this DICOM file {cause}. Export the whole series again, or remove the file.")


def _sort_frames(path: Path, frames: Sequence[Frame]) -> tuple[list[int], Array]:
    """Return the indices of `frames` along their normal, and the LPS offset between consecutive slices."""
    positions, directions = np.array([frame.position for frame in frames]), frames[0].directions
    order = np.argsort(depths := positions @ directions[:, 2], kind="stable").tolist()
    steps = np.diff(depths[order])
    if steps.min() < _DUPLICATE_DISTANCE_MM or not np.allclose(frames[-1].directions, directions, atol=0.01):
        raise InputError(
            f"{path}: its slices repeat a position or are not parallel, as with several phases, echoes or stacks. "
            "Export each volume as a separate series, or convert the series with dcm2niix."
        )
    median_step = float(np.quantile(steps, 0.5, method="lower"))
    if abs(steps[gap_index := np.abs(steps - median_step).argmax()] - median_step) > _SPACING_TOLERANCE * median_step:
        frame = frames[order[gap_index]]
        is_multi_frame = frames[0].dataset is frames[1].dataset
        frame_name = f"frame {frame.index + 1}" if is_multi_frame else Path(frame.dataset.filename).name
        raise InputError(
            f"{path}: a slice is missing after {frame_name}: the next slice is {steps[gap_index]:.4g} mm away, and "
            f"the slice spacing is {median_step:.4g} mm. Export the whole series again."
        )
    # With a tilted gantry, this offset is not parallel to the normal.
    return order, (positions[order[-1]] - positions[order[0]]) / (len(frames) - 1)


def _decode_file(path: Path) -> Array:
    """SimpleITK applies the rescale, the palette and the inversion of MONOCHROME1."""
    sitk = import_simpleitk(path)
    try:
        return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))[0]
    except RuntimeError as error:
        raise InputError(f"{path}: its pixel data is truncated or damaged. Export the file again.") from error


def _decode_frames(path: Path, frames: Sequence[Frame]) -> Iterator[Array]:
    from pydicom.pixels import apply_color_lut, iter_pixels

    dataset = frames[0].dataset
    for frame, plane in zip(frames, iter_pixels(path), strict=True):
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            plane = apply_color_lut(plane, dataset)[..., :3]
        elif dataset.PhotometricInterpretation == "MONOCHROME1":
            plane = ~plane if plane.dtype.kind == "i" else 2**dataset.BitsStored - 1 - plane
        slope, intercept = frame.rescale
        yield plane if (slope, intercept) == (1, 0) else plane * slope + intercept


def _stack_planes(planes: Iterator[Array], slice_indices: Array) -> Array:
    """Return (slices, channels, rows, columns). Rescaled planes are narrowed to int16 or float32."""
    pixels = None
    for slice_index, plane in zip(slice_indices, planes, strict=True):
        dtype = np.dtype(np.float32) if plane.dtype.kind == "f" else plane.dtype
        if dtype == np.int32 and plane.min() >= -(2**15) and plane.max() < 2**15:
            dtype = np.dtype(np.int16)
        channels = np.moveaxis(np.atleast_3d(plane), -1, 0)
        if pixels is None:
            pixels = np.zeros((len(slice_indices), *channels.shape), dtype)
        elif not np.can_cast(dtype, pixels.dtype):
            pixels = pixels.astype(np.float32)
        pixels[slice_index] = channels
    assert pixels is not None
    return pixels
