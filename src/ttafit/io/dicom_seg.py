"""DICOM Segmentation objects: read with pydicom, and written with highdicom."""

import hashlib
import importlib.metadata
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.extras import import_extra
from ttafit.core.image import GRID_TOLERANCE_VOXELS, LPS_TO_RAS, Array, Image, check_size_limit
from ttafit.io.base import ReadOptions, get_single_page
from ttafit.io.dicom import DicomHeader, Frame, list_frames
from ttafit.io.dicom_index import read_dataset
from ttafit.io.segments import get_segment_color, pack_segments

TAG = "dicom-seg"
SUFFIXES = (".seg.dcm",)
_MAX_LABEL_LENGTH = 64
# Type 2 attributes, which highdicom copies from the source and which anonymizers often delete.
_COPIED_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def read(path: Path, options: ReadOptions) -> Iterator[Image]:
    """Yield the slices from the first to the last stored frame. Frames that the file omits are empty."""
    dataset = read_dataset(path, with_pixels=True)
    frames = list_frames(dataset)
    has_positions = frames[0].position is not None
    slice_indices, affine = (
        _locate_frames(path, frames, options.reference) if has_positions else ([0] * len(frames), None)
    )
    shape = (max(slice_indices) + 1, dataset.Rows, dataset.Columns)
    check_size_limit(path, shape)
    pixels, segments = pack_segments(shape, _decode_segments(dataset, frames, slice_indices))
    if affine is None:
        yield Image(pixels, path.name, path=path, segments=segments, independent_channels=True)
    else:
        yield replace(Image.from_volume_file(path, pixels, affine), segments=segments)


def _locate_frames(path: Path, frames: Sequence[Frame], reference: Image | None) -> tuple[list[int], Array]:
    """Return the slice index of each frame, and the file affine."""
    positions, normal = np.array([frame.position for frame in frames]), frames[0].directions[:, 2]
    depths = positions @ normal
    offsets = positions - positions[depths.argmin()]
    if reference is not None and reference.affine is not None:  # Omitted frames can hide the slice spacing.
        axis_vectors = (LPS_TO_RAS @ reference.affine)[:3, :3].T
        step = axis_vectors[np.abs(axis_vectors @ normal).argmax()]
        step = step * np.sign(step @ normal)
    else:
        gaps = np.diff(np.unique(depths.round(3)))
        spacing = frames[0].get_attribute("PixelMeasuresSequence", "SpacingBetweenSlices")
        spacing = abs(float(spacing or (gaps.min() if len(gaps) else frames[0].nominal_slice_spacing)))
        step_count = round(np.ptp(depths) / spacing)
        step = offsets[depths.argmax()] / step_count if step_count else normal * spacing
    slice_indices = np.rint(offsets @ normal / (step @ normal)).astype(int)
    if np.abs(offsets - slice_indices[:, None] * step).max() > GRID_TOLERANCE_VOXELS * np.linalg.norm(step):
        raise InputError(
            f"{path}: its frames are not on a grid of slices {np.linalg.norm(step):.4g} mm apart. "
            "Check that it belongs to this image, or export it again with the image as its reference."
        )
    return slice_indices.tolist(), frames[depths.argmin()].compute_file_affine(step)


def _decode_segments(
    dataset: Any, frames: Sequence[Frame], slice_indices: Sequence[int]
) -> Iterator[tuple[str, int, dict[int, Array]]]:
    from pydicom.pixels import pixel_array

    numbers = [frame.get_attribute("SegmentIdentificationSequence", "ReferencedSegmentNumber") for frame in frames]
    is_label_map = dataset.SegmentationType == "LABELMAP"
    threshold = dataset.MaximumFractionalValue / 2 if dataset.SegmentationType == "FRACTIONAL" else 0
    # A 1-bit frame need not start at a byte boundary, and pydicom decodes such frames only as a whole.
    is_unaligned = dataset.BitsAllocated == 1 and dataset.Rows * dataset.Columns % 8
    planes = pixel_array(dataset).reshape(-1, dataset.Rows, dataset.Columns) if is_label_map or is_unaligned else None
    for description in dataset.SegmentSequence:
        number, masks = description.SegmentNumber, {}
        for frame, slice_index in zip(frames, slice_indices, strict=True):
            if is_label_map or numbers[frame.index] == number:
                plane = pixel_array(dataset, index=frame.index) if planes is None else planes[frame.index]
                masks[slice_index] = plane == number if is_label_map else plane > threshold
        if number:  # In a label map, segment 0 is the background.
            yield str(description.get("SegmentLabel", "")), number, masks


def get_mask_suffix(suffix: str) -> str:
    return SUFFIXES[0]


def encode(pages: Iterable[Image], path: Path) -> bytes:
    """Return a binary segmentation in the study of the source images. Its UIDs are a function of its content."""
    highdicom, mask = import_extra("highdicom", "itk", path), get_single_page(pages, path)
    from pydicom.uid import generate_uid

    header: DicomHeader = mask.header
    source_datasets = [_read_source_dataset(source_path) for source_path in header.paths]
    voxels = mask.pixels[np.argsort(header.frame_order)]
    if mask.channel_count > 1:
        voxels = np.moveaxis(voxels, 1, -1)
    else:
        values = [0, *(segment.value for segment in mask.segments)]
        segment_numbers = np.zeros(max(values) + 1, np.min_scalar_type(len(values)))
        segment_numbers[values] = range(len(values))
        voxels = voxels[:, 0]
        for plane in voxels:
            plane[...] = segment_numbers[plane]
    digest = hashlib.sha256(np.ascontiguousarray(voxels).data).hexdigest()
    identity = [digest, ascii(mask.segments), *(dataset.SOPInstanceUID for dataset in source_datasets)]
    version = importlib.metadata.version("ttafit")
    # highdicom would print a warning with the patient's name, if that has no family and given component.
    patient_name, source_datasets[0].PatientName = source_datasets[0].PatientName, None
    segmentation = highdicom.seg.Segmentation(
        source_datasets,
        voxels,
        "BINARY",
        [_describe_segment(highdicom, index, segment.name, version) for index, segment in enumerate(mask.segments)],
        series_instance_uid=generate_uid(entropy_srcs=["series", *identity]),
        series_number=1000 + int(source_datasets[0].get("SeriesNumber") or 0) % 10**6,
        sop_instance_uid=generate_uid(entropy_srcs=["instance", *identity]),
        instance_number=1,
        manufacturer="ttafit",
        manufacturer_model_name="ttafit",
        software_versions=version,
        device_serial_number="0",
        series_description="ttafit segmentation",
        content_label="SEGMENTATION",
        specific_character_set="ISO_IR 192",
        omit_empty_frames=bool(voxels.any()),
    )
    segmentation.PatientName = patient_name
    segmentation.save_as(content := io.BytesIO())
    return content.getvalue()


def has_same_instance_uid(first_content: bytes, second_content: bytes) -> bool:
    """Return whether two files from `encode` differ at most in their creation time."""
    from pydicom import dcmread

    first_uid, second_uid = (
        dcmread(io.BytesIO(content), force=True, specific_tags=["SOPInstanceUID"]).get("SOPInstanceUID")
        for content in (first_content, second_content)
    )
    return first_uid == second_uid


def _read_source_dataset(path: Path) -> Any:
    from pydicom.uid import generate_uid

    dataset = read_dataset(path)
    dataset.decode()
    for keyword in _COPIED_KEYWORDS:
        dataset.setdefault(keyword, None)
    if dataset.get("ImagePositionPatient") or "PerFrameFunctionalGroupsSequence" in dataset:
        dataset.setdefault("FrameOfReferenceUID", generate_uid(entropy_srcs=[dataset.SeriesInstanceUID]))
        dataset.setdefault("SliceThickness", None)
    return dataset


def _describe_segment(highdicom: Any, index: int, name: str, version: str) -> Any:
    from pydicom.sr.coding import Code

    tissue = Code("85756007", "SCT", "Tissue")  # Class names have no codes, so this is 3D Slicer's default.
    algorithm_family = Code("123110", "DCM", "Artificial Intelligence")
    return highdicom.seg.SegmentDescription(
        index + 1,
        name.replace("\\", "/")[:_MAX_LABEL_LENGTH],
        tissue,
        tissue,
        "AUTOMATIC",
        highdicom.AlgorithmIdentificationSequence("ttafit", algorithm_family, version),
        display_color=highdicom.color.CIELabColor.from_rgb(*get_segment_color(index)),
    )
