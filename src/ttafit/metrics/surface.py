"""Surface metrics of boolean masks, between the centres of boundary voxels, as MONAI defines them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from ttafit.core.image import Array

_MIN_PARALLEL_QUERY_SIZE = 10_000


@dataclass(frozen=True)
class SurfaceDistances:
    """The distance from each boundary voxel of one mask to the other's boundary; infinite if the other is empty."""

    from_prediction: Array
    from_label: Array
    image_diagonal: float


def compute_surface_distances(prediction: Array, label: Array, spacing: Sequence[float]) -> SurfaceDistances:
    """Return the directed distances between two masks, in the unit of `spacing`, which has one value per axis."""
    image_diagonal = float(np.linalg.norm(np.multiply(label.shape, spacing)))
    union = prediction | label
    if not union.any():
        return SurfaceDistances(np.empty(0), np.empty(0), image_diagonal)
    box = compute_bounding_slices(union)
    predicted_boundary, label_boundary = _extract_boundary(prediction[box]), _extract_boundary(label[box])
    return SurfaceDistances(
        _compute_directed_distances(predicted_boundary, label_boundary, spacing),
        _compute_directed_distances(label_boundary, predicted_boundary, spacing),
        image_diagonal,
    )


def compute_hd95(distances: SurfaceDistances) -> float:
    """Return the larger directed 95th percentile: the image diagonal if one mask is empty, and 0 if both are."""
    directions = [values for values in (distances.from_prediction, distances.from_label) if len(values)]
    if len(directions) == 1:
        return distances.image_diagonal
    return max((float(np.percentile(values, 95)) for values in directions), default=0.0)


def compute_surface_dice(distances: SurfaceDistances, tolerance: float) -> float:
    """Return the fraction of both boundaries within `tolerance` of the other one, and 1 if both masks are empty."""
    values = np.concatenate([distances.from_prediction, distances.from_label])
    # Headers store spacings as float32, whose rounding must not exclude a distance that equals the tolerance.
    return float(np.mean(values <= tolerance * (1 + 1e-6))) if len(values) else 1.0


def compute_bounding_slices(mask: Array) -> tuple[slice, ...]:
    """Return the bounding box of a non-empty `mask`, as one slice per axis."""
    all_axes = set(range(mask.ndim))
    indices_by_axis = (np.flatnonzero(mask.any(tuple(all_axes - {axis}))) for axis in range(mask.ndim))
    return tuple(slice(indices[0], indices[-1] + 1) for indices in indices_by_axis)


def _extract_boundary(mask: Array) -> Array:
    padded, interior = np.pad(mask, 1), mask.copy()
    for axis in range(mask.ndim):
        for shift in (slice(2, None), slice(None, -2)):
            interior &= padded[tuple(shift if index == axis else slice(1, -1) for index in range(mask.ndim))]
    return mask ^ interior


def _compute_directed_distances(source: Array, target: Array, spacing: Sequence[float]) -> Array:
    # A k-d tree of the boundary is much faster than a distance transform of the bounding box.
    distances = np.zeros(np.count_nonzero(source))
    points = np.argwhere(source & ~target) * spacing
    tree = scipy.spatial.KDTree(np.argwhere(target) * spacing, balanced_tree=False, compact_nodes=False)
    distances[: len(points)] = tree.query(points, workers=-1 if len(points) > _MIN_PARALLEL_QUERY_SIZE else 1)[0]
    return distances
