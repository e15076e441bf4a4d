"""The images of a fit, and the model's cached output for their views."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from ttafit.inference.case import Case
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.transforms import View
from ttafit.transforms.class_bias import compute_log_probabilities

MAX_IMAGE_COUNT = 256
_REQUESTS_PER_CALL = 128


def order_by_class_rank(classes: Sequence[int], rng: np.random.Generator) -> list[int]:
    """Return the indices of `classes` in a random order in which every prefix is as balanced as possible."""
    counts, ranks = Counter[int](), {}
    for index in rng.permutation(len(classes)).tolist():
        ranks[index] = counts[classes[index]]
        counts[classes[index]] += 1
    return sorted(ranks, key=ranks.__getitem__)


@dataclass
class CohortSample:
    """The first of `cases` are labelled, with the class indices `classes`. Each step of the fit uses a prefix."""

    predictor: ViewPredictor
    cases: Sequence[Case]
    classes: Tensor
    _outputs: dict[View, list[Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def image_costs(self) -> list[float]:
        """The evaluations of one view of each image."""
        return [self.predictor.count_evaluations([ViewRequest(case, case.box, View())]) for case in self.cases]

    def predict_view(self, view: View, image_count: int) -> Tensor:
        """Return (image_count, classes) log-probabilities less their mean. No image is predicted twice."""
        outputs = self._outputs.setdefault(view, [])
        for cases in batched(self.cases[len(outputs) : image_count], _REQUESTS_PER_CALL):
            predictions = self.predictor.predict_views([ViewRequest(case, case.box, view) for case in cases])
            outputs += [compute_log_probabilities(entry.probabilities).flatten().cpu() for entry in predictions]
        values = torch.stack(outputs[:image_count]).double()
        return values - values.mean(1, keepdim=True)

    def predict_ensemble(self, views: Sequence[View], image_count: int) -> Tensor:
        return torch.stack([self.predict_view(view, image_count) for view in views]).mean(0)
