"""A budget of model evaluations, and predictions that are charged to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, islice

from ttafit.core.errors import InputError
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.tasks.base import ViewPrediction


class Budget:
    """What a sub-budget spends is also charged to its `parent`. `on_spend` receives the spent fraction."""

    def __init__(
        self, evaluations: float, parent: Budget | None = None, on_spend: Callable[[float], None] | None = None
    ) -> None:
        self.total_evaluations, self.spent_evaluations = evaluations, 0.0
        self._parent, self._on_spend = parent, on_spend

    @property
    def remaining_evaluations(self) -> float:
        remaining = self.total_evaluations - self.spent_evaluations
        return min(remaining, self._parent.remaining_evaluations) if self._parent else remaining

    def allocate_sub_budget(self, evaluations: float) -> Budget:
        return Budget(min(evaluations, self.remaining_evaluations), self)

    def reserve_evaluations(self, evaluations: float) -> bool:
        """Spend `evaluations` and return True, or spend nothing and return False if too few remain."""
        if evaluations > self.remaining_evaluations:
            return False
        budget: Budget | None = self
        while budget:
            if budget._on_spend:
                budget._on_spend(budget.spent_evaluations / budget.total_evaluations)
            budget.spent_evaluations += evaluations
            budget = budget._parent
        return True


def predict_groups(predictor: ViewPredictor, groups: Sequence[Sequence[ViewRequest]]) -> list[list[ViewPrediction]]:
    """Return the predictions of all `groups` from one call, grouped in the same way."""
    predictions = iter(predictor.predict_views(list(chain.from_iterable(groups))))
    return [list(islice(predictions, len(group))) for group in groups]


def make_budget_error(budget: float, required: float) -> InputError:
    return InputError(
        f"A budget of {budget:.0f} evaluations is too small for this model and case. Pass at least {required:.0f}."
    )
