"""Removal of connected components, by their size or their confidence."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import scipy  # Its submodules load on first use.
import torch
from pydantic import Field
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.image import Array
from ttafit.core.symbolic import convert_to_sizes, find_flat_indices
from ttafit.postprocessing.base import MAX_BAND_VOXELS, POSTPROCESSORS, CasePostprocessor, find_foreground_box

MIN_CONFIDENCE = 230
"""Of 255: the foreground probability from which a voxel counts in full towards the weight of its component."""
_LOW_CONFIDENCE_WEIGHT = 1e-3


def label_bands(bands: Sequence[Array]) -> tuple[list[Array], int]:
    """Return the component id of each non-zero element of each of `bands`, and one more than the largest id.

    `bands` are consecutive along their first axis, and elements that share a face are connected.
    """
    ids, edges, id_count, previous = [], [], 1, np.zeros(bands[0].shape[1:], np.int32)
    for band in bands:
        components, component_count = scipy.ndimage.label(mask := band > 0)
        components[mask] += id_count - 1
        edges.append(np.stack([previous, components[0]])[:, (previous > 0) & mask[0]])
        ids.append(components[mask])
        id_count, previous = id_count + component_count, components[-1]
    pairs = np.concatenate(edges, 1)
    graph = scipy.sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (id_count, id_count))
    joined_count, joined_ids = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return [joined_ids[band_ids] for band_ids in ids], joined_count


def _split_bands(values: Tensor) -> list[Array]:
    """Return views of (slices, H, W) `values`, split across slices, or across the rows of a single slice."""
    planes = values.squeeze(0)
    return [band.numpy() for band in planes.split(max(1, MAX_BAND_VOXELS // planes[0].numel()))]


class ComponentFilter(CasePostprocessor):
    """Removes the foreground components that `select_components` rejects."""

    min_fraction: float = Field(ge=0, le=1)

    @abstractmethod
    def measure_components(self, ids: Tensor, classes: Tensor, confidence: Tensor, counts: tuple[int, int]) -> Tensor:
        """Return sums over each component's voxels, from one value per voxel and (component, class) `counts`."""

    @abstractmethod
    def select_components(self, sums: Tensor) -> Tensor:
        """Return 1 for each component id to keep, else 0."""

    def process_labels(self, labels: Tensor, confidence: Tensor, class_count: int) -> Tensor:
        if is_exporting():
            return self._process_symbolic_labels(labels, confidence, class_count)
        if not (box := find_foreground_box(labels)):
            return labels
        result = labels.clone()
        bands = _split_bands(result[box])
        ids_by_band, id_count = label_bands(bands)
        sums = torch.zeros((), dtype=torch.long)
        for ids, band, band_confidence in zip(ids_by_band, bands, _split_bands(confidence[box]), strict=True):
            mask = band > 0
            voxel_ids, classes, confidences = (
                torch.from_numpy(values).long() for values in (ids, band[mask], band_confidence[mask])
            )
            sums = sums + self.measure_components(voxel_ids, classes, confidences, (id_count, class_count))
        is_kept = self.select_components(sums).bool().numpy()
        for ids, band in zip(ids_by_band, bands, strict=True):
            band[band > 0] *= is_kept[ids]
        return result

    def _process_symbolic_labels(self, labels: Tensor, confidence: Tensor, class_count: int) -> Tensor:
        """exporting/onnx_functions.py defines the operator that labels the components."""
        foreground = labels > 0
        components = torch.onnx.ops.symbolic(
            "ttafit::label_components", (foreground,), dtype=torch.long, shape=foreground.shape, version=1
        )
        indices = find_flat_indices(foreground)
        ids, classes, confidence = (values.flatten()[indices].long() for values in (components, labels, confidence))
        (id_count,) = convert_to_sizes(ids.amax(0, keepdim=True) + 2)
        is_kept = self.select_components(self.measure_components(ids, classes, confidence, (id_count, class_count)))
        return (labels * is_kept[components]).to(labels.dtype)


@POSTPROCESSORS.register
class SmallComponentFilter(ComponentFilter):
    """Keeps a foreground component if, in some class, it has `min_fraction` of the weight of the heaviest one."""

    tag = "small_component_filter"

    def measure_components(self, ids: Tensor, classes: Tensor, confidence: Tensor, counts: tuple[int, int]) -> Tensor:
        component_count, class_count = counts
        voxel_weights = (confidence >= MIN_CONFIDENCE).float() + _LOW_CONFIDENCE_WEIGHT
        weights = torch.zeros(component_count * class_count).scatter_add(0, ids * class_count + classes, voxel_weights)
        return weights.reshape(component_count, class_count)[:, 1:]

    def select_components(self, sums: Tensor) -> Tensor:
        return ((sums >= self.min_fraction * sums.amax(0)) & (sums > 0)).int().amax(1)


@POSTPROCESSORS.register
class LowConfidenceFilter(ComponentFilter):
    """Keeps a component, whatever its size, if its mean confidence is `min_fraction` of the largest component's."""

    tag = "low_confidence_filter"

    def measure_components(self, ids: Tensor, classes: Tensor, confidence: Tensor, counts: tuple[int, int]) -> Tensor:
        zeros = torch.zeros(counts[0], dtype=torch.long)
        return torch.stack([zeros.scatter_add(0, ids, values) for values in (confidence, torch.ones_like(ids))])

    def select_components(self, sums: Tensor) -> Tensor:
        totals, sizes = sums.unbind()
        means = totals / sizes.clamp_min(1)
        reference = means.index_select(0, totals.argmax(0, keepdim=True)).clamp_min(128)
        return (means >= self.min_fraction * reference).int()
