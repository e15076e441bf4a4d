"""DICOM RT Structure Sets, rasterized on the grid of their image."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from ttafit.core.errors import InputError
from ttafit.core.image import LPS_TO_RAS, Array, Image, check_size_limit
from ttafit.io.dicom_index import read_dataset
from ttafit.io.segments import pack_segments

type Structure = tuple[str, list[Array]]
"""A name, and contours of shape (points, 3) in LPS millimetres."""

_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_MAX_PLANE_DISTANCE_VOXELS = 0.25
_BOUNDARY_TOLERANCE_PIXELS = 0.02  # Coordinates are stored as rounded decimals.


def read_structures(path: Path, reference: Image | None) -> Image:
    """Return a segment for each structure with closed contours. Raises `InputError` if they miss `reference`."""
    if reference is None or reference.affine is None:
        raise InputError(
            f"{path}: an RTSTRUCT has contours but no voxel grid. "
            "Pass it as the label of a DICOM series or a volume file."
        )
    dataset = read_dataset(path)
    element = dataset.get_item("ROIContourSequence")
    if element is not None and element.is_raw and len(element.value or b"") < element.length:  # pydicom accepts this.
        raise InputError(f"{path}: its contours are truncated. Copy or export it again.")
    if not (structures := _read_contours(dataset)):
        raise InputError(f"{path}: this RTSTRUCT has no closed contours. Export it again with its structures.")
    if reference.segments:  # A DICOM SEG omits its empty slices.
        points = np.concatenate([contour for _, contours in structures for contour in contours])
        slice_indices = np.rint(_convert_to_indices(points, reference)[:, 0]).astype(int)
        before, after = max(0, -slice_indices.min()), max(0, slice_indices.max() + 1 - reference.shape[0])
        check_size_limit(path, (before + after, *reference.shape[1:]))
        reference = reference.pad(np.array([before, 0, 0]), np.array([after, 0, 0]))
    pixels, segments = pack_segments(reference.shape, _rasterize_structures(path, structures, reference))
    label = reference.replace_pixels_with_mask(pixels)
    return replace(label, name=path.name, path=path, header=None, segments=segments)


def _read_contours(dataset: Any) -> list[Structure]:
    contours_by_number = {
        item.ReferencedROINumber: [
            np.array(contour.ContourData, float).reshape(-1, 3)
            for contour in item.get("ContourSequence", ())
            if contour.ContourGeometricType in _CLOSED_CONTOUR_TYPES and len(contour.ContourData) >= 9
        ]
        for item in dataset.get("ROIContourSequence", ())
    }
    return [
        (str(structure.get("ROIName", "")), contours)
        for structure in dataset.get("StructureSetROISequence", ())
        if (contours := contours_by_number.get(structure.ROINumber))
    ]


def _convert_to_indices(points: Array, reference: Image) -> Array:
    return apply_affine(np.linalg.inv(LPS_TO_RAS @ np.asarray(reference.affine)), points)


def _rasterize_structures(
    path: Path, structures: Sequence[Structure], reference: Image
) -> Iterator[tuple[str, int, dict[int, Array]]]:
    for value, (name, contours) in enumerate(structures, 1):
        polygons_by_plane = defaultdict(list)
        for contour in contours:
            points = _convert_to_indices(contour, reference)
            axis, index = _locate_contour(path, name, points, reference)
            polygons_by_plane[axis, index].append(np.delete(points, axis, 1))
        volume = np.zeros(reference.shape, bool)
        for (axis, index), polygons in polygons_by_plane.items():
            plane = np.moveaxis(volume, axis, 0)[index]
            plane |= fill_polygons(polygons, plane.shape)
        yield name, value, {index: plane for index, plane in enumerate(volume) if plane.any()}


def _locate_contour(path: Path, name: str, points: Array, reference: Image) -> tuple[int, int]:
    """Return the axis of `reference` that is normal to the contour `points`, and its index along that axis."""
    axis = int(np.ptp(points, axis=0).round(2).argmin())
    index = round(points[:, axis].mean())
    is_inside = (points.max(0) > -0.5).all() and (points.min(0) < np.subtract(reference.shape, 0.5)).all()
    if not is_inside or np.abs(points[:, axis] - index).max() > _MAX_PLANE_DISTANCE_VOXELS:
        raise InputError(
            f"{path}: a contour of {name!r} lies on no slice of {reference.source_name}. "
            "Check that the structures were drawn on this series."
        )
    return axis, index


def fill_polygons(polygons: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Return the pixels whose centre is inside or on `polygons`, each (vertices, 2), under the even-odd rule.

    This scan conversion is linear in the area; `skimage.draw.polygon` takes minutes on the body outline of a CT.
    """
    starts, ends = np.concatenate(polygons), np.concatenate([np.roll(polygon, -1, 0) for polygon in polygons])
    mask, rows = np.zeros(shape, bool), np.arange(shape[0])[:, None]
    for row_shift in (-_BOUNDARY_TOLERANCE_PIXELS, _BOUNDARY_TOLERANCE_PIXELS):
        row_indices, edge_indices = np.nonzero((starts[:, 0] <= rows + row_shift) != (ends[:, 0] <= rows + row_shift))
        start, direction = starts[edge_indices], (ends - starts)[edge_indices]
        columns = start[:, 1] + direction[:, 1] * (row_indices - start[:, 0]) / direction[:, 0]
        order = np.lexsort((columns, row_indices))  # Consecutive crossings of a row delimit an inside run.
        first_columns = np.ceil(columns[order[::2]] - _BOUNDARY_TOLERANCE_PIXELS).clip(0).astype(int)
        stop_columns = np.floor(columns[order[1::2]] + _BOUNDARY_TOLERANCE_PIXELS + 1).clip(0).astype(int)
        for row, first_column, stop_column in zip(row_indices[order[::2]], first_columns, stop_columns, strict=True):
            mask[row, first_column:stop_column] = True
    return mask
