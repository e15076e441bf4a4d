"""Inference for models that take any size: slice by slice in 2D, or on a whole region in 3D."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.execution import map_parallel
from ttafit.core.grid import Grid, Size
from ttafit.inferers.base import INFERERS, Inferer, RunNetwork
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model


@INFERERS.register
class SimpleInferer(Inferer):
    tag = "simple"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._alignment: Size = (1, *[model.card.multiple_of] * model.spatial_dims)[-3:]

    @staticmethod
    def supports_model(model: Model) -> bool:
        return True

    def can_skip_images(self, size: Size) -> bool:
        return bool(self.window_size) or (self.spatial_dims == 2 and size[0] > 1)

    def plan_input(self, required: Tensor, limit: Tensor, grid: Grid, halo: Size, is_patch: bool) -> Tensor:
        (low, high), margin, alignment = limit.unbind(), torch.tensor(halo), torch.tensor(self._alignment)
        start = torch.minimum(torch.maximum(required[0] - margin, low), high - 1)
        stop = torch.maximum(torch.minimum(required[1] + margin, high), start + 1)
        if (
            not is_patch
        ):  # Inputs on one pooling grid give the same output where they overlap, so regions have no seams.
            start = low + ((start - low) / alignment).floor() * alignment
        return torch.stack([start, start - ((start - stop) / alignment).floor() * alignment])

    def infer_batches(self, batches: Sequence[Batch], network: RunNetwork) -> list[Tensor]:
        if self.spatial_dims == 2:
            return self._infer_images(batches, network)
        volumes = [replace(batch, pixels=batch.pixels.transpose(0, 1)[None]) for batch in batches]
        return [output[0].transpose(0, 1) for output in self._infer_images(volumes, network)]

    def _infer_images(self, batches: Sequence[Batch], network: RunNetwork) -> list[Tensor]:
        """Regroup (N, C, *spatial) batches into calls of the preferred size."""
        if is_exporting():
            return network(batches)
        selections = [_select_required_images(batch) for batch in batches]
        outputs = self._run_calls([pixels for pixels, _ in selections], network)
        return [
            output
            if indices is None
            else output.new_zeros(len(batch.pixels), *output.shape[1:]).index_copy_(0, indices, output)
            for batch, (_, indices), output in zip(batches, selections, outputs, strict=True)
        ]

    def _run_calls(self, batches: Sequence[Tensor], network: RunNetwork) -> list[Tensor]:
        indices_by_shape: dict[Size, list[int]] = defaultdict(list)
        for index, batch in enumerate(batches):
            indices_by_shape[batch.shape[1:]].append(index)
        outputs: dict[int, Tensor] = {}
        for shape, indices in indices_by_shape.items():
            inputs = [batches[index] for index in indices]
            image_cost = self.count_batch_evaluations(1, shape[1:])
            batch_size = self._model.card.batch or max(1, int(self.evaluations_per_call / image_cost))
            calls = [[Batch(pixels)] for pixels in _concatenate(inputs).split(batch_size)]
            is_thread_safe = self._model.backend.capabilities.is_thread_safe
            results = map_parallel(network, calls) if is_thread_safe else map(network, calls)
            joined = _concatenate([output for (output,) in results])
            outputs.update(zip(indices, joined.split([len(pixels) for pixels in inputs]), strict=True))
        return [outputs[index] for index in range(len(batches))]


def _select_required_images(batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Return the images to predict, of which there is at least one, and their indices unless that is all of them."""
    if not batch.has_mask_channel:
        return batch.pixels, None
    maxima, pixels = batch.pixels[:, -1].flatten(1).amax(1), batch.pixels[:, :-1]
    indices = ((maxima > 0) | (torch.arange(len(maxima), device=maxima.device) == maxima.argmax())).nonzero()[:, 0]
    return (pixels, None) if len(indices) == len(pixels) else (pixels[indices], indices)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
