"""The size and the component count of each class in a mask."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from scipy import ndimage

from ttafit.core.image import Array, Image
from ttafit.evaluation.classes import ClassDefinition
from ttafit.evaluation.tabular import TabularResult
from ttafit.io.bitmask import select_structure

QUANTITY_TITLES = {"volume_ml": "volume (mL)", "area_mm2": "area (mm²)", "voxel_count": "voxels"}
_CUBIC_MILLIMETERS_PER_MILLILITER = 1000


@dataclass(frozen=True)
class VoxelSize:
    """The size of one voxel: a volume in mL, an area in mm², or 1 where the spacing is unknown."""

    quantity: Literal["volume_ml", "area_mm2", "voxel_count"]
    value: float


@dataclass(frozen=True)
class ClassMeasurement:
    """One class in one case. `volume_ml` is set for a volume and `area_mm2` for a 2D image, if the spacing is known."""

    label: int
    class_name: str | None
    volume_ml: float | None = None
    area_mm2: float | None = None
    voxel_count: int = 0
    component_count: int = 0

    @property
    def quantity(self) -> str:
        """The first key of `QUANTITY_TITLES` that is set."""
        return next(quantity for quantity in QUANTITY_TITLES if getattr(self, quantity) is not None)

    @property
    def size(self) -> float:
        """The value of `quantity`."""
        return getattr(self, self.quantity)

    def to_json(self) -> dict[str, Any]:
        """Return the fields, without the sizes that are not set."""
        return {key: value for key, value in asdict(self).items() if value is not None or key == "class_name"}


@dataclass(frozen=True)
class CaseMeasurement:
    """The foreground classes of one case, including those that are absent from it."""

    name: str
    classes: list[ClassMeasurement]


@dataclass(frozen=True)
class Measurement(TabularResult):
    """The result of `ttafit.measure`. `failures` has one message per file that could not be measured."""

    csv_signature = b"voxel_count,component_count"

    cases: list[CaseMeasurement]
    failures: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return what `ttafit measure --json` prints."""
        cases = [{"name": case.name, "classes": [entry.to_json() for entry in case.classes]} for case in self.cases]
        return {"cases": cases, "failures": self.failures}

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one row per case and class."""
        return [{"name": case.name, **entry.to_json()} for case in self.cases for entry in case.classes]


def compute_voxel_size(image: Image) -> VoxelSize:
    """Return the size of a voxel of `image`. An image with a single slice, along any axis, has an area."""
    if image.spacing is None:
        return VoxelSize("voxel_count", 1.0)
    edges = np.diag(image.spacing) if image.affine is None else image.affine[:3, :3]
    if 1 in image.shape:
        edges = np.delete(edges, image.shape.index(1), axis=1)
    # The Gram determinant is exact on sheared grids, where the product of the spacings is too large.
    size = float(np.sqrt(np.linalg.det(edges.T @ edges)))
    if 1 in image.shape:
        return VoxelSize("area_mm2", size)
    return VoxelSize("volume_ml", size / _CUBIC_MILLIMETERS_PER_MILLILITER)


def format_size(size: float) -> str:
    """Return a count in full, and a volume or an area with at least three significant digits."""
    if isinstance(size, int) or abs(size) >= 1000 or not size:
        return f"{size:,.0f}"
    return f"{size:.2f}" if abs(size) >= 1 else f"{size:#.3g}"


def count_voxels_and_components(
    indices: Array, values: tuple[int, ...], is_multilabel: bool = False
) -> dict[int, tuple[int, int]]:
    """Return both counts for each foreground class in the array of class `indices`, keyed by its entry in `values`.

    Voxels that share a face, an edge or a corner are connected.
    """
    counts: dict[int, tuple[int, int]] = {}
    if is_multilabel:
        for bit, value in enumerate(values[1:]):
            counts |= count_voxels_and_components(select_structure(indices, bit).view(np.uint8), (0, value))
        return counts
    for index, box in enumerate(ndimage.find_objects(indices), 1):
        if box is not None:
            mask = indices[box] == index
            counts[values[index]] = (int(np.count_nonzero(mask)), ndimage.label(mask, np.ones((3,) * mask.ndim))[1])
    return counts


def build_case_measurement(
    name: str, counts: dict[int, tuple[int, int]], voxel_size: VoxelSize, classes: ClassDefinition
) -> CaseMeasurement:
    """Return an entry for each foreground class of `classes`, with zeros for those that `counts` lacks."""
    entries = []
    for value in classes.values[1:]:
        voxel_count, component_count = counts.get(value, (0, 0))
        size = voxel_count * voxel_size.value
        entries.append(
            ClassMeasurement(
                label=value,
                class_name=classes.names.get(value),
                volume_ml=size if voxel_size.quantity == "volume_ml" else None,
                area_mm2=size if voxel_size.quantity == "area_mm2" else None,
                voxel_count=voxel_count,
                component_count=component_count,
            )
        )
    return CaseMeasurement(name, entries)
