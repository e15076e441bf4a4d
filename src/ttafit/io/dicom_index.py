"""Grouping of the DICOM files of a directory into cases, from their headers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ttafit.core.extras import import_extra

SUFFIXES = (".seg.dcm", ".dcm", ".dicom", ".ima")
_ORIENTATION_TOLERANCE = 1e-3

type DicomContentType = Literal["image", "localizer", "segmentation", "structure_set", "other", "damaged"]
_CONTENT_BY_MODALITY: dict[str, DicomContentType] = {
    "SEG": "segmentation",
    "RTSTRUCT": "structure_set",
    "RTDOSE": "other",
}


@dataclass(frozen=True)
class DicomInstance:
    """The header fields of one file that determine its case. `orientation` is set for a slice of a volume."""

    path: Path
    content: DicomContentType
    series_uid: str = ""
    series_name: str = ""
    orientation: tuple[float, ...] | None = None
    size: tuple[int, int] = (0, 0)
    is_multi_frame: bool = False
    referenced_series_uid: str = ""

    @property
    def is_label(self) -> bool:
        return self.content in ("segmentation", "structure_set")


def is_dicom_file(path: Path) -> bool:
    """Scanners often write files without a suffix, which the prefix of DICOM PS3.10 identifies."""
    if path.name.startswith(".") or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    if path.name.lower().endswith(SUFFIXES):
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_dataset(path: Path, *, with_pixels: bool = False) -> Any:
    pydicom = import_extra("pydicom", "itk", path)
    dataset = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # Treatment planning systems omit the file meta information.
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return dataset


def read_instance(path: Path) -> DicomInstance:
    import_extra("pydicom", "itk", path)
    try:
        dataset = read_dataset(path)
        is_multi_frame = int(dataset.get("NumberOfFrames") or 1) > 1
        is_slice = not is_multi_frame and dataset.get("ImagePositionPatient") and dataset.get("ImageOrientationPatient")
        series_name = f"series {dataset.get('SeriesNumber') or ''} {dataset.get('SeriesDescription') or ''}"
        return DicomInstance(
            path,
            _classify_content(dataset),
            str(dataset.get("SeriesInstanceUID", "")),
            "_".join(re.findall(r"\w+", series_name)),
            tuple(map(float, dataset.ImageOrientationPatient)) if is_slice else None,
            (dataset.get("Rows", 0), dataset.get("Columns", 0)),
            is_multi_frame,
            _find_referenced_series_uid(dataset),
        )
    except Exception:  # The error is reported when the case of this file is read.
        return DicomInstance(path, "damaged")


def _classify_content(dataset: Any) -> DicomContentType:
    if content := _CONTENT_BY_MODALITY.get(dataset.get("Modality")):
        return content
    if dataset.get("Rows") and dataset.get("Columns") and dataset.get("BitsAllocated"):
        return "localizer" if "LOCALIZER" in (dataset.get("ImageType") or ()) else "image"
    is_complete = "SOPInstanceUID" in dataset and "Image Storage" not in dataset.SOPClassUID.name
    return "other" if is_complete else "damaged"


def _find_referenced_series_uid(dataset: Any) -> str:
    references = [
        series
        for frame_of_reference in dataset.get("ReferencedFrameOfReferenceSequence", ())
        for study in frame_of_reference.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
    ] or (dataset.get("ReferencedSeriesSequence") if dataset.get("Modality") == "SEG" else None)
    return str(references[0].get("SeriesInstanceUID", "")) if references else ""


def index_directory(directory: Path) -> list[DicomInstance]:
    return [read_instance(path) for path in sorted(directory.iterdir()) if is_dicom_file(path)]


def group_images(instances: Sequence[DicomInstance]) -> list[list[DicomInstance]]:
    """Return the cases among `instances`: each stack of parallel slices of a series, and each other image.

    Localizers are cases only where there is no volume.
    """
    cases = _group_stacks(instance for instance in instances if instance.content == "image")
    if not any(map(is_volume, cases)):
        cases += _group_stacks(instance for instance in instances if instance.content == "localizer")
    stacks = [case for case in cases if len(case) > 1]
    for instance in (instance for instance in instances if instance.content == "damaged"):
        # It may be the first or last slice of a stack, whose absence would leave no gap. Its UID may be truncated.
        candidate_stacks = [stack for stack in stacks if stack[0].series_uid.startswith(instance.series_uid)]
        for stack in candidate_stacks:
            stack.append(instance)
        if not candidate_stacks:
            cases.append([instance])
    return cases


def is_volume(case: Sequence[DicomInstance]) -> bool:
    return len(case) > 1 or case[0].is_multi_frame


def _group_stacks(instances: Iterable[DicomInstance]) -> list[list[DicomInstance]]:
    stacks_by_series: dict[object, list[list[DicomInstance]]] = {}
    for instance in instances:
        key = (instance.series_uid, instance.size) if instance.orientation else instance.path
        stacks = stacks_by_series.setdefault(key, [])
        for stack in stacks:
            if np.allclose(stack[0].orientation or (), instance.orientation or (), atol=_ORIENTATION_TOLERANCE):
                stack.append(instance)
                break
        else:
            stacks.append([instance])
    return [stack for stacks in stacks_by_series.values() for stack in stacks]
