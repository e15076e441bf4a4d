"""Segmentation with one independent sigmoid channel per structure, so that structures may overlap.

Each combination of structures is one exclusive class, whose index has bit k set if it includes channel k. The most
probable combination is the one that thresholds each channel, and fitting and post-processing apply unchanged.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.errors import ModelError
from ttafit.core.grid import Size
from ttafit.core.image import Array
from ttafit.io.labels import IGNORE_INDEX
from ttafit.tasks.base import TASKS, Prediction
from ttafit.tasks.segmentation import SegmentationTask
from ttafit.transforms.resampling import resize

MAX_CHANNEL_COUNT = 8


@TASKS.register
class MultilabelTask(SegmentationTask):
    tag = "multilabel"

    def infer_card_keys(self, output: Tensor, input_shape: Size) -> dict[str, Any]:
        output = self.convert_output_layout(output, input_shape)
        output_type = self._card.output or ("probabilities" if 0 <= output.min() <= output.max() <= 1 else "logits")
        return {"output": output_type, "labels": self._classes or tuple(range(output.shape[1] + 1))}

    def activate_output(self, output: Tensor, input_shape: Size) -> Tensor:
        output = self.convert_output_layout(output, input_shape).float()
        if not is_exporting():
            self._check_output(output)
        output = resize(output.contiguous(), input_shape[2:])
        combinations = torch.ones_like(output[:, :1])
        for channel in output.split(1, 1):
            absent, present = self._activate_scores(channel).split(1, 1)
            combinations = torch.cat([combinations * absent, combinations * present], 1)
        return combinations

    def _check_output(self, output: Tensor) -> None:
        channel_count = output.shape[1]
        if channel_count > MAX_CHANNEL_COUNT:
            raise ModelError(
                f"{self._model_name}: it returns {channel_count} channels, and the multilabel task supports "
                f"{MAX_CHANNEL_COUNT}. Wrap it in a function that returns the channels that you need."
            )
        if channel_count + 1 != len(self._classes):
            raise ModelError(
                f"{self._model_name}: it returns {channel_count} channels, but `labels` lists {len(self._classes)} "
                "values. List the background's value, then one per channel."
            )
        if self._card.output != "logits":
            self._check_probability_range(output)

    def _map_mirrored_classes(self, partner_indices: Sequence[int]) -> list[int]:
        bits = [1 << (index - 1) for index in partner_indices[1:]]
        return [
            sum(bit for channel, bit in enumerate(bits) if combination >> channel & 1)
            for combination in range(2 ** len(bits))
        ]

    def convert_to_probabilities(self, prediction: Prediction) -> Tensor:
        """Return (slices, K, H, W) probabilities, which exceed 0.5 where the mask has the channel's structure."""
        combinations, channel_count = super().convert_to_probabilities(prediction), len(self._classes) - 1
        membership = torch.tensor(
            [[index >> bit & 1 for bit in range(channel_count)] for index in range(2**channel_count)]
        )
        marginals = (combinations.movedim(1, -1) @ membership.to(combinations)).movedim(-1, 1)
        masks = membership[prediction.labels.long()].movedim(-1, 1).to(marginals)
        return torch.where((marginals > 0.5) == (masks > 0.5), marginals, masks)

    def convert_to_label_values(self, labels: Array) -> Array:
        """Return (slices, K, H, W) masks, each with its channel's label value on the background's."""
        background, *values = np.array(self._classes, np.uint8 if max(self._classes) < 256 else np.uint16)
        return np.stack([np.where(labels >> bit & 1, value, background) for bit, value in enumerate(values)], 1)

    def compute_score(self, prediction: Array, target: Array, classes: Sequence[int]) -> float:
        """Return the mean Dice of the channels that the combinations `classes` include."""
        included_bits, is_ignored = reduce(or_, classes, 0), target == IGNORE_INDEX
        bits = [bit for bit in range(len(self._classes) - 1) if included_bits >> bit & 1]
        pairs = [(prediction >> bit & 1, np.where(is_ignored, IGNORE_INDEX, target >> bit & 1)) for bit in bits]
        scores = [
            SegmentationTask.compute_score(self, *pair, [1]) for pair in pairs if pair[0].any() or (pair[1] > 0).any()
        ]
        return float(np.mean(scores or [1.0]))
