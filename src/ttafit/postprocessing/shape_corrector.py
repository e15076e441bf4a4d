"""A small network that corrects an organ's shape in a volume, from each voxel's position within the organ."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from ttafit.policy.schema import ShapeCorrectorWeights
from ttafit.postprocessing.base import POSTPROCESSORS, CasePostprocessor, find_foreground_box
from ttafit.postprocessing.residual_mlp import compute_logit_offsets, convert_weights
from ttafit.tasks.aggregation import decode_labels
from ttafit.transforms.filters import apply_gaussian_filter

MAX_OFFSET = 12.0
_LABEL_LOGIT = 4.0
_GRID_SHAPE, _GRID_RADIUS = (25, 32, 32), 4.5  # The radius is in standard deviations of the organ.
_MOMENT_ITERATIONS, _MOMENT_WINDOW = 4, 1.6
_MAX_CHUNK_VALUES = 2**23


@POSTPROCESSORS.register
class ShapeCorrector(CasePostprocessor):
    tag = "shape_corrector"
    weights: ShapeCorrectorWeights

    @property
    def class_count(self) -> int:
        return len(self.weights.output) + 1

    def process_labels(self, labels: Tensor, confidence: Tensor, class_count: int) -> Tensor:
        if not (box := find_foreground_box(labels)):
            return labels
        if not is_exporting():
            box = find_foreground_box(labels, [length // 2 + 3 for length in labels[box].shape]) or box
        grid = ControlPointGrid(labels[box], class_count - 1)
        offsets = compute_logit_offsets(
            grid.compute_features(), convert_weights(self.weights, labels.device), MAX_OFFSET
        )
        offsets = offsets[1:].reshape(-1, *_GRID_SHAPE)
        pairs = zip(grid.voxels, grid.points, strict=True)
        slices, rows, columns = (
            _compute_linear_weights(voxels, points, points[1] - points[0]) for voxels, points in pairs
        )
        chunks = []
        for weights, logits in zip(grid.split_slices(slices), grid.iterate_logits(), strict=True):
            field = rows @ torch.einsum("dk,ckhw->dchw", weights, offsets) @ columns.transpose(0, 1)
            chunks.append(decode_labels(functional.pad(logits + field, (0, 0, 0, 0, 1, 0))))
        result = labels.clone()
        result[box] = torch.cat(chunks)
        return torch.where((labels.int().max() > 0) & (torch.tensor(labels.shape[0]) > 1), result, labels)


class ControlPointGrid:
    """A grid over all foreground of a mask, so that the organ's position and size do not matter.

    Along each axis, `voxels` are the mask's coordinates and `points` the grid's.
    """

    def __init__(self, labels: Tensor, foreground_count: int) -> None:
        self._labels, self._foreground_count = labels, foreground_count
        self.voxels = [torch.arange(length).float() for length in labels.shape]
        center, self._deviation = self._compute_moments()
        self._units = [torch.linspace(-_GRID_RADIUS, _GRID_RADIUS, count) for count in _GRID_SHAPE]
        self.points = [center[axis] + self._deviation[axis] * self._units[axis] for axis in range(3)]

    def _compute_moments(self) -> tuple[Tensor, Tensor]:
        """Each iteration down-weights the outliers of the last, so that a false extension hardly moves the grid."""
        center, deviation = torch.zeros(3), torch.full((3,), 1e6)
        for _ in range(_MOMENT_ITERATIONS):
            offsets = [self.voxels[axis] - center[axis] for axis in range(3)]
            powers = [
                torch.stack([torch.ones_like(offset), offset, offset * offset])
                * _compute_gaussian(offset / (_MOMENT_WINDOW * deviation[axis]))
                for axis, offset in enumerate(offsets)
            ]
            sums = _project(
                (chunk[:, None].float().clamp_(max=1) for chunk in self.split_slices(self._labels)), powers
            )[0]
            _, first, second = (
                torch.stack([sums[:, 0, 0], sums[0, :, 0], sums[0, 0]], 1) / (sums[0, 0, 0] + 1e-6)
            ).unbind()
            center, deviation = center + first, ((second - first * first).clamp_min(0) + 0.1).sqrt()
        return center, deviation

    def split_slices(self, values: Tensor) -> Sequence[Tensor]:
        """Return chunks along the first axis, so that a large volume needs no float copy."""
        if is_exporting():
            return [values]
        return values.split(max(1, _MAX_CHUNK_VALUES // (self._foreground_count * math.prod(self._labels.shape[1:]))))

    def iterate_one_hot(self, labels: Tensor) -> Iterator[Tensor]:
        classes = torch.arange(1, self._foreground_count + 1)[:, None, None]
        return ((chunk[:, None].int() == classes).float() for chunk in self.split_slices(labels))

    def iterate_logits(self) -> Iterator[Tensor]:
        """Yield chunks of each foreground class's logit. The blur lets a boundary move by fractions of a voxel."""
        for chunk in self.iterate_one_hot(self._labels):
            fractions = apply_gaussian_filter(chunk, 1.0, 2)
            yield (fractions + (fractions.sum(1, keepdim=True) - 1)).mul_(_LABEL_LOGIT)

    def compute_features(self) -> Tensor:
        """Return (features, points) values of order 1. Stored weights depend on their order and scale."""
        sigmas = (0.15 * self._deviation).clamp_min(0.4)
        weights = [_compute_mean_weights(self.points[axis], self.voxels[axis], sigmas[axis]) for axis in range(3)]
        near = _project(self.iterate_one_hot(self._labels), weights)
        wide = [
            _project([near.transpose(0, 1)], [_compute_mean_weights(units, units, sigma) for units in self._units])
            for sigma in (0.5, 1)
        ]
        position = torch.stack(torch.meshgrid(*self._units, indexing="ij"))
        square = (position * position).sum(0, keepdim=True)
        features = [torch.ones_like(square), 2 * near - 1, *(2 * (mean - near) for mean in wide)]
        features += [(square.sqrt() - 2.2).clamp(max=2), position.clamp(-3, 3) / 2]
        return torch.cat([*features, ((position**2 - square / 3) / 3).clamp(-2, 2)]).flatten(1)


def _project(chunks: Iterable[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    """Map chunks of (slices, C, H, W) to (C, ...) through one matrix for each spatial axis."""
    slices, rows, columns = matrices
    planes = torch.cat([rows @ (chunk @ columns.transpose(0, 1)) for chunk in chunks])
    return torch.einsum("kd,dchw->ckhw", slices, planes)


def _compute_gaussian(distances: Tensor) -> Tensor:
    return (-0.5 * distances.clamp(-8, 8) ** 2).exp()  # The clamp avoids subnormal numbers, which are slow.


def _compute_mean_weights(targets: Tensor, sources: Tensor, sigma: float | Tensor) -> Tensor:
    clamped = torch.minimum(torch.maximum(targets, sources[0]), sources[-1])
    weights = _compute_gaussian((clamped[:, None] - sources) / sigma)
    return weights / weights.sum(1, keepdim=True)


def _compute_linear_weights(targets: Tensor, sources: Tensor, step: float | Tensor) -> Tensor:
    return (1 - ((targets[:, None] - sources) / step).abs()).clamp_min(0)
