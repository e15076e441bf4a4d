"""An affine map of a classifier's log-probabilities."""

from typing import Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import Tensor

from ttafit.postprocessing.base import POSTPROCESSORS, RegionPostprocessor
from ttafit.transforms.class_bias import compute_log_probabilities


@POSTPROCESSORS.register
class ClassCalibration(RegionPostprocessor):
    """With z the log-probabilities less their mean, class k gets the logit `bias[k] + weights[k] · z`.

    A class without an entry in `weights` gets `bias[k] + scale * z[k]`, which keeps the policy of a large model small.
    """

    tag = "class_calibration"
    halo = (0, 0, 0)

    scale: float
    bias: tuple[float, ...] = Field(min_length=2)
    weights: dict[NonNegativeInt, tuple[float, ...]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if any(index >= self.class_count or len(row) != self.class_count for index, row in self.weights.items()):
            raise ValueError(f"`weights` requires class indices below {self.class_count}, and that many values each")
        return self

    @property
    def class_count(self) -> int:
        return len(self.bias)

    def process_probabilities(
        self, probabilities: Tensor, background_weight: float | Tensor, *, image: Tensor, sample: Tensor
    ) -> Tensor:
        return self.compute_logits(compute_log_probabilities(probabilities).movedim(1, -1)).softmax(-1).movedim(-1, 1)

    def compute_logits(self, log_probabilities: Tensor) -> Tensor:
        """Map (..., classes) to (..., classes)."""
        centered = log_probabilities - log_probabilities.mean(-1, keepdim=True)
        logits = self.scale * centered
        if self.weights:
            columns = {index: self.class_count + row for row, index in enumerate(self.weights)}
            indices = torch.tensor([columns.get(index, index) for index in range(self.class_count)])
            weighted = centered @ torch.tensor(list(self.weights.values())).to(centered).T
            logits = torch.cat([logits, weighted], -1).index_select(-1, indices.to(centered.device))
        return logits + torch.tensor(self.bias).to(centered)
