"""Classification of whole images. A prediction is (images, classes, 1, 1): one voxel stands for the whole image."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError, ModelError
from ttafit.core.grid import BoundingBox, Size
from ttafit.core.image import Array
from ttafit.tasks.base import TASKS, Prediction, RequestedOutputs, ViewMapping, ViewPrediction
from ttafit.tasks.outputs import is_softmax
from ttafit.tasks.segmentation import SegmentationTask
from ttafit.transforms.class_bias import compute_log_probabilities


@TASKS.register
class ClassificationTask:
    tag = "classification"

    def __init__(self, card: ModelCard, model_name: str) -> None:
        self._card, self._model_name = card, model_name

    def infer_card_keys(self, output: Tensor, input_shape: Size) -> dict[str, Any]:
        output = self.convert_output_layout(output, input_shape)
        is_sigmoid = output.shape[1] == 1 and bool(((output >= 0) & (output <= 1)).all())
        if is_sigmoid and not self._card.output:
            raise InputError(
                f"{self._model_name}: its one output may be a logit or a probability. Set `output` in the card."
            )
        return {
            "output": self._card.output or ("probabilities" if is_softmax(output) else "logits"),
            "labels": self._card.labels or tuple(range(len(self._card.class_names or ()) or max(output.shape[1], 2))),
        }

    def convert_output_layout(self, output: Tensor, input_shape: Size) -> Tensor:
        if not is_exporting():
            if output.shape[:1] != input_shape[:1] or sum(length > 1 for length in output.shape[1:]) > 1:
                raise ModelError(
                    f"{self._model_name}: it returned shape {tuple(output.shape)} for {tuple(input_shape)}, and a "
                    f"classifier returns ({input_shape[0]}, classes). Correct the card's `task` or `output_name`."
                )
            if self._card.output == "labels" or not output.is_floating_point():
                raise ModelError(
                    f"{self._model_name}: classification requires logits or probabilities, not class indices. "
                    "Set `output` and `output_name` in the card to such an output."
                )
            if not (output < torch.inf).all():  # A logit of -inf is a probability of 0.
                raise ModelError(
                    f"{self._model_name}: it returned NaN or infinity. Check its weights and the card's `normalize`."
                )
        return output.reshape(output.shape[0], -1, 1, 1)

    def activate_output(self, output: Tensor, input_shape: Size) -> Tensor:
        output = self.convert_output_layout(output, input_shape).float()
        if not is_exporting():
            self._check_output(output)
        if output.shape[1] > 1:
            return output.softmax(1) if self._card.output == "logits" else output
        output = output.sigmoid() if self._card.output == "logits" else output
        threshold = self._card.threshold or 0.5
        scores = torch.cat([(1 - output) * threshold, output * (1 - threshold)], 1)
        return scores / scores.sum(1, keepdim=True)

    def _check_output(self, output: Tensor) -> None:
        name, class_count = self._model_name, len(self._card.labels or ())
        if max(output.shape[1], 2) != class_count:
            raise ModelError(
                f"{name}: it returns {max(output.shape[1], 2)} classes, and the card lists {class_count}. "
                "Correct the card's `class_names` or `labels`."
            )
        is_probability = is_softmax(output) if output.shape[1] > 1 else bool(((output >= 0) & (output <= 1)).all())
        if self._card.output == "probabilities" and not is_probability:
            raise ModelError(f'{name}: its outputs are not probabilities. Set `output = "logits"` in the card.')

    def invert_prediction(self, probabilities: Tensor, mapping: ViewMapping) -> ViewPrediction:
        segmentation = SegmentationTask(self._card, self._model_name)
        probabilities = segmentation.swap_mirrored_classes(probabilities, mapping.to_input, mapping.left_right_axis)
        return ViewPrediction(mapping.view.adjust_prediction(probabilities))

    def create_aggregator(
        self, mode: str, background_weight: float | Tensor, outputs: RequestedOutputs
    ) -> "GeometricMeanAggregator":
        return GeometricMeanAggregator()

    def create_buffer(self, shape: Size, outputs: RequestedOutputs) -> "ClassificationBuffer":
        return ClassificationBuffer()

    def convert_to_probabilities(self, prediction: Prediction) -> Tensor:
        """Return (images, classes)."""
        assert prediction.scores is not None
        return prediction.scores[:, :, 0, 0]

    def convert_to_label_values(self, labels: Array) -> Array:
        return np.array(self._card.labels)[labels]

    def compute_score(self, prediction: Array, target: Array, classes: Sequence[int]) -> float:
        """Return the accuracy on the images of `classes`."""
        return float((prediction == target)[np.isin(target, classes)].mean())


class GeometricMeanAggregator:
    """Averages log-probabilities. Every view covers the whole image, so there are no gaps and no grid to restore."""

    def __init__(self) -> None:
        self._total: float | Tensor = 0.0
        self._total_weight: float | Tensor = 0.0

    def add_prediction(self, prediction: ViewPrediction, weight: float | Tensor = 1.0) -> None:
        self._total = self._total + weight * compute_log_probabilities(prediction.probabilities)
        self._total_weight = self._total_weight + weight

    def find_unpredicted_voxels(self) -> None:
        return None

    def adjust_probabilities(self, function: Callable[[Tensor, float | Tensor], Tensor]) -> None:
        self._total, self._total_weight = compute_log_probabilities(function(self.compute_probabilities(), 1.0)), 1.0

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        pass

    def compute_probabilities(self) -> Tensor:
        assert isinstance(self._total, Tensor)
        return (self._total / self._total_weight).softmax(1)


class ClassificationBuffer:
    """An image is one region."""

    def write_region(self, region: BoundingBox, aggregator: GeometricMeanAggregator) -> None:
        self._probabilities = aggregator.compute_probabilities().cpu()

    def get_prediction(self) -> Prediction:
        return Prediction(self._probabilities.argmax(1), scores=self._probabilities)
