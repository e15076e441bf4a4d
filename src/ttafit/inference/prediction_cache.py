"""Each view's prediction on a case or a sample of it, from which any policy is predicted without the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ttafit.core.grid import BoundingBox, Size
from ttafit.inference.case import Case
from ttafit.inference.pipeline import InferencePlan, run_pipeline
from ttafit.inference.regions import compute_max_depth
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.inference.view_weights import compute_confidence, compute_view_weights, stack_predictions
from ttafit.policy.policy import Policy
from ttafit.postprocessing import MaskSmoother
from ttafit.tasks.base import Prediction, RequestedOutputs, ViewPrediction
from ttafit.transforms import Transform, View


def get_patch_halo(predictor: ViewPredictor) -> Size:
    return tuple(min(length, 6) for length in predictor.inferer.halo)


@dataclass(eq=False)
class PredictionCache:
    """`regions` have one size. Their predictions are concatenated along the slices, on the CPU.

    `perturbation` is appended to each view, to simulate a shift.
    """

    predictor: ViewPredictor
    case: Case
    regions: list[BoundingBox]
    predictions: dict[View, ViewPrediction] = field(default_factory=dict)
    perturbation: tuple[Transform, ...] = ()

    @property
    def is_whole_case(self) -> bool:
        return self.regions == [self.case.box]

    @cached_property
    def montage(self) -> Case:
        """The normalized regions as one case."""
        return Case.from_tensor(torch.cat([self.case.read_region(region) for region in self.regions]).cpu())

    def create_requests(self, view: View) -> list[ViewRequest]:
        inferer, class_count = self.predictor.inferer, len(self.predictor.model.classes)
        view = View(view.transforms + self.perturbation)
        if not self.is_whole_case:
            return [
                ViewRequest(self.case, region, view, get_patch_halo(self.predictor), True) for region in self.regions
            ]
        depth, *plane = self.case.shape
        if inferer.supports_batched_views:
            depth = compute_max_depth(inferer, tuple(plane), class_count)
        return [ViewRequest(self.case, region, view) for region in self.case.box.split((depth, *plane))]

    def store_predictions(self, view: View, predictions: Sequence[ViewPrediction]) -> None:
        """`predictions` are those for `create_requests(view)`."""
        valid_mask = None
        if any(prediction.valid_mask is not None for prediction in predictions):
            masks = ((p.probabilities[:, :1], 1 if p.valid_mask is None else p.valid_mask) for p in predictions)
            valid_mask = torch.cat([torch.ones_like(channel) * mask for channel, mask in masks]).cpu()
        self.predictions[view] = ViewPrediction(torch.cat([p.probabilities for p in predictions]).cpu(), valid_mask)

    def compute_agreement(self, policy: Policy) -> float:
        """Return the weighted agreement of the views of `policy`."""
        return float(compute_view_weights(self._stack_views(policy), policy)[-1])

    def compute_reliability(self, policy: Policy) -> float:
        """Return the weighted confidence of the views of `policy`, or for a model of labels their agreement."""
        if self.predictor.model.card.output == "labels":
            return self.compute_agreement(policy)
        weights = compute_view_weights(probabilities := self._stack_views(policy), policy)[:-2]
        return float(compute_confidence(probabilities) @ weights / weights.sum())

    def predict(self, policy: Policy, outputs: RequestedOutputs = RequestedOutputs()) -> Prediction:  # noqa: B008
        """Run the pipeline on the cached views. A sample has no adjacent slices, so it is not smoothed."""
        if not self.is_whole_case:
            steps = [record for record in policy.postprocessors if record.postprocessor != MaskSmoother.tag]
            policy = policy.replace(postprocessors=steps)
        plan = InferencePlan([self.montage.box], len(self.predictor.model.classes))
        return run_pipeline(self.montage, policy, self.predictor.task, self._get_predictions, plan, outputs)

    def _stack_views(self, policy: Policy) -> Tensor:
        return stack_predictions([[self.predictions[view]] for view in policy.views])

    def _get_predictions(self, requests: Sequence[ViewRequest]) -> list[ViewPrediction]:
        return [self.predictions[request.view] for request in requests]
