"""The only path to the model: view requests in, probabilities on the case's grid out."""

import threading
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.errors import ModelError
from ttafit.core.execution import iterate_parallel, map_parallel
from ttafit.inference.view_request import ViewPlan, ViewRequest, apply_view, plan_view
from ttafit.inferers import create_inferer
from ttafit.models.backends.base import Batch
from ttafit.models.model import Model
from ttafit.tasks import TASKS
from ttafit.tasks.base import ViewPrediction

type PredictViews = Callable[[Sequence[ViewRequest]], list[ViewPrediction]]


class ViewPredictor:
    """A model with its inferer and its task. The card must have `labels` and `output`, which probing sets.

    `evaluation_count` is the number of pixels that the model has received, in units of 128 × 128.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.inferer = model, create_inferer(model)
        self.task = TASKS.get(model.card.task)(model.card, model.name)
        self.evaluation_count, self._count_lock = 0.0, threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Model]]:
        return type(self), (self.model,)

    def count_evaluations(self, requests: Iterable[ViewRequest]) -> float:
        """Return what `requests` would add to `evaluation_count`."""
        return sum(self.inferer.count_evaluations(plan_view(request, self.inferer).batch_size) for request in requests)

    @torch.no_grad()
    def predict_views(self, requests: Sequence[ViewRequest]) -> list[ViewPrediction]:
        """Return the prediction for each request.

        Raises:
            ModelError: The model failed, returned an invalid output, or its device ran out of memory.
        """
        try:
            if self.model.backend.capabilities.is_thread_safe:
                return map_parallel(self._predict_view, requests)
            # The model runs on the calling thread, while the pool prepares the next group and inverts the last.
            groups = self._group_plans([plan_view(request, self.inferer) for request in requests])
            prefetch_count = 2 * (len(groups) > 1 and self.model.device == "cpu")
            inputs = iterate_parallel(self._apply_views, groups, prefetch_count)
            outputs = (self.inferer.infer_batches(batches, self.run_network) for batches in inputs)
            results = iterate_parallel(
                lambda pair: self._invert(*pair), zip(groups, outputs, strict=True), prefetch_count
            )
            return [prediction for predictions in results for prediction in predictions]
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{self.model.name}: its views do not fit in the free memory of {self.model.device}. "
                "Stop other programs that use it, or choose another `device`."
            ) from error

    def run_network(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Return (N, classes, *spatial) probabilities with gradients, for batches that the model takes."""
        shapes = [batch.pixels.shape for batch in batches]
        if not is_exporting():
            with self._count_lock:
                self.evaluation_count += sum(
                    self.inferer.count_batch_evaluations(shape[0], shape[2:]) for shape in shapes
                )
        return list(map(self.task.activate_output, self.model.run_backend(batches), shapes))

    def _predict_view(self, request: ViewRequest) -> ViewPrediction:
        plans = [plan_view(request, self.inferer)]
        return self._invert(plans, self.inferer.infer_batches(self._apply_views(plans), self.run_network))[0]

    def _apply_views(self, plans: Sequence[ViewPlan]) -> list[Batch]:
        return [apply_view(plan, self.inferer.requires_whole_case) for plan in plans]

    def _invert(self, plans: Sequence[ViewPlan], outputs: Sequence[Tensor]) -> list[ViewPrediction]:
        return [self.task.invert_prediction(output, plan.mapping) for plan, output in zip(plans, outputs, strict=True)]

    def _group_plans(self, plans: Sequence[ViewPlan]) -> list[list[ViewPlan]]:
        """Return groups that fill one call each. With a fixed batch size, all share calls, to save padding."""
        capacity = torch.inf if (self.model.card.batch or 1) > 1 else self.inferer.evaluations_per_call
        groups: list[list[ViewPlan]] = []
        cost = 0.0
        for plan in plans:
            if not groups or cost >= capacity:
                groups.append([])
                cost = 0.0
            groups[-1].append(plan)
            cost += self.inferer.count_evaluations(plan.batch_size)
        return groups
