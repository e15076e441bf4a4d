"""Segmentation into mutually exclusive classes, with the background at channel 0."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError, ModelError
from ttafit.core.grid import BoundingBox, Size
from ttafit.core.image import Array
from ttafit.core.messages import format_count
from ttafit.io.labels import IGNORE_INDEX
from ttafit.metrics.overlap import compute_dice
from ttafit.tasks.aggregation import ClassAggregator, decode_labels, normalize_scores, scale_background
from ttafit.tasks.base import TASKS, Prediction, RequestedOutputs, ViewMapping, ViewPrediction
from ttafit.tasks.outputs import convert_to_channels_first, infer_output_type, is_softmax
from ttafit.tasks.quality import DiceEstimator
from ttafit.transforms.affine import compute_determinant
from ttafit.transforms.resampling import compute_valid_mask, resample, resize


@TASKS.register
class SegmentationTask:
    tag = "segmentation"

    def __init__(self, card: ModelCard, model_name: str) -> None:
        self._card, self._model_name, self._classes = card, model_name, card.labels or ()

    def infer_card_keys(self, output: Tensor, input_shape: Size) -> dict[str, Any]:
        output = self.convert_output_layout(output, input_shape)
        is_unit_range = output.shape[1] > 1 and output.min() >= 0 and output.max() <= 1
        is_declared = self._classes or self._card.output == "logits" or "task" in self._card.model_fields_set
        if is_unit_range and not is_declared and not is_softmax(output):
            raise ModelError(
                f"{self._model_name}: its {output.shape[1]} channels lie in [0, 1] and do not sum to 1, as independent "
                'sigmoids do. Set `task = "multilabel"` in the card, or `labels` if channel 0 is the background.'
            )
        output_type = self._card.output or infer_output_type(output) or ("labels" if self._classes else "probabilities")
        default_labels = None if output_type == "labels" else tuple(range(max(output.shape[1], 2)))
        return {"output": output_type, "labels": self._classes or default_labels}

    def convert_output_layout(self, output: Tensor, input_shape: Size) -> Tensor:
        return convert_to_channels_first(output, input_shape, self._card, self._model_name)

    def activate_output(self, output: Tensor, input_shape: Size) -> Tensor:
        output, size = self.convert_output_layout(output, input_shape), input_shape[2:]
        if not is_exporting():
            self._check_output(output)
        if self._card.output == "labels":
            classes = torch.arange(len(self._classes), device=output.device).reshape(-1, *[1] * len(size))
            return resize((output.long() == classes).float(), size)
        return self._activate_scores(resize(output.float().contiguous(), size))

    def _activate_scores(self, output: Tensor) -> Tensor:
        """Return probabilities in which the card's `threshold` has moved to 0.5."""
        if self._card.output == "logits":
            output = output[:, 1:] - output[:, :1] if output.shape[1] == 2 else output  # A sigmoid is faster.
            output = output.sigmoid() if output.shape[1] == 1 else output.softmax(1)
        output = torch.cat([1 - output, output], 1) if output.shape[1] == 1 else output
        if (threshold := self._card.threshold) is None:
            return output
        return normalize_scores(torch.cat([output[:, :1] * threshold, output[:, 1:] * (1 - threshold)], 1))

    def _check_output(self, output: Tensor) -> None:
        name, class_count, channel_count = self._model_name, len(self._classes), output.shape[1]
        if self._card.output == "labels":
            if channel_count != 1 or (output.long() != output).any() or output.min() < 0 or output.max() >= class_count:
                raise ModelError(
                    f"{name}: a model of labels must return one channel of class indices from 0 to {class_count - 1}, "
                    f"not {channel_count} with values from {output.min():g} to {output.max():g}. "
                    "Correct the card's `output` or `labels`."
                )
        elif max(channel_count, 2) != class_count:
            raise ModelError(
                f"{name}: the model returns {format_count(channel_count, 'channel')}, which is {max(channel_count, 2)} "
                f"classes, but `labels` lists {class_count}. Correct the card's `labels` or `output`."
                + ' For one sigmoid per class, set `task = "multilabel"`.'
                * (channel_count == class_count - 1)
            )
        elif self._card.output == "logits":
            if is_softmax(output[..., ::8, ::8]):
                raise ModelError(
                    f'{name}: it returns probabilities, not logits. Set `output = "probabilities"` in the card.'
                )
        else:
            self._check_probability_range(output)

    def _check_probability_range(self, output: Tensor) -> None:
        if output.min() < -1e-3 or output.max() > 1 + 1e-3:
            raise ModelError(
                f'{self._model_name}: its outputs are outside [0, 1]. Set `output = "logits"` in the card.'
            )

    def invert_prediction(self, probabilities: Tensor, mapping: ViewMapping) -> ViewPrediction:
        to_input, size, spatial_dims = mapping.to_input, mapping.region_size, mapping.spatial_dims
        probabilities = resample(probabilities, to_input, size, spatial_dims)
        probabilities = self.swap_mirrored_classes(probabilities, to_input, mapping.left_right_axis)
        probabilities = mapping.view.adjust_prediction(probabilities)
        if mapping.covers_region:
            return ViewPrediction(probabilities)
        valid_mask = compute_valid_mask(to_input, mapping.input_size, size, spatial_dims, probabilities)
        return ViewPrediction(probabilities, valid_mask)

    def swap_mirrored_classes(self, probabilities: Tensor, matrix: Tensor, left_right_axis: int) -> Tensor:
        """Swap the card's `mirror_pairs` where `matrix` reverses left and right."""
        if not (pairs := self._card.mirror_pairs):
            return probabilities
        if not {value for pair in pairs for value in pair} <= set(self._classes):
            raise InputError(
                f"{self._model_name}: `mirror_pairs` must hold values of {list(self._classes)}. Correct the card."
            )
        partners = dict(pairs) | {second: first for first, second in pairs}
        partner_indices = [self._classes.index(partners.get(value, value)) for value in self._classes]
        swapped = probabilities[:, self._map_mirrored_classes(partner_indices)]
        # After a 90° rotation the axis has no direction, and the handedness decides.
        is_reversed = matrix[:, left_right_axis, left_right_axis] + 1e-6 * compute_determinant(matrix) < 0
        return torch.where(is_reversed.reshape(-1, 1, 1, 1).to(swapped.device), swapped, probabilities)

    def _map_mirrored_classes(self, partner_indices: Sequence[int]) -> list[int]:
        return list(partner_indices)

    def create_aggregator(
        self, mode: str, background_weight: float | Tensor, outputs: RequestedOutputs
    ) -> ClassAggregator:
        return ClassAggregator(mode, background_weight, with_uncertainty=outputs.uncertainty)

    def create_buffer(self, shape: Size, outputs: RequestedOutputs) -> "SegmentationBuffer":
        is_raw = self._card.normalize == "none" and self._card.output == "logits"
        return SegmentationBuffer(shape, outputs, DiceEstimator(penalizes_saturation=is_raw))

    def convert_to_probabilities(self, prediction: Prediction) -> Tensor:
        scores, labels = prediction.scores, prediction.labels.int()[:, None]
        assert scores is not None
        one_hot = (labels == torch.arange(scores.shape[1])[:, None, None]).float()
        return torch.where(decode_labels(scores).int()[:, None] == labels, scores, one_hot)

    def convert_to_label_values(self, labels: Array) -> Array:
        values = np.array(self._classes, np.uint8 if max(self._classes) < 256 else np.uint16)
        if self._classes == tuple(range(len(values))):
            return labels.astype(values.dtype, copy=False)
        if len(values) == 2:  # Modular arithmetic avoids the 64-bit copy that indexing makes.
            differences = labels.astype(values.dtype, copy=False) * np.diff(values)[0]
            return np.add(differences, values[0], out=differences)
        return np.stack([values[plane] for plane in labels])

    def compute_score(self, prediction: Array, target: Array, classes: Sequence[int]) -> float:
        is_labeled = target != IGNORE_INDEX
        scores = [compute_dice((prediction == index) & is_labeled, target == index) for index in classes]
        return fmean([score for score in scores if score is not None] or [1.0])


class SegmentationBuffer:
    """Decodes each region as it is written, so that a case holds one byte per voxel and output."""

    def __init__(self, shape: Size, outputs: RequestedOutputs, estimator: DiceEstimator) -> None:
        self._shape, self._outputs, self._estimator = shape, outputs, estimator
        self._tensors: dict[str, Tensor] = {}

    def write_region(self, region: BoundingBox, aggregator: ClassAggregator) -> None:
        tensors = {"labels": aggregator.decode_labels()}
        if self._outputs.confidence:
            tensors["confidence"] = (aggregator.compute_confidence() * 255).round_().byte()
        if self._outputs.uncertainty:
            tensors["uncertainty"] = (aggregator.compute_uncertainty() * 255).round_().byte()
        if self._outputs.scores:
            tensors["scores"] = scale_background(aggregator.scores, aggregator.background_weight)
        if is_exporting():
            self._tensors = tensors
            return
        self._estimator.add_region(aggregator.scores, aggregator.background_weight, tensors["labels"])
        for name, values in tensors.items():
            if name not in self._tensors:
                self._tensors[name] = torch.zeros(
                    self._shape[0], *values.shape[1:-2], *self._shape[1:], dtype=values.dtype
                )
            self._tensors[name][region.channel_slices if values.ndim == 4 else region.slices] = values

    def get_prediction(self) -> Prediction:
        return Prediction(quality=self._estimator.compute_estimate(), is_out_of_range=False, **self._tensors)
