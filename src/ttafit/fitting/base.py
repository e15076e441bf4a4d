"""The `FitMethod` base class, and what a method receives and returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ValidationError

from ttafit.core.errors import InputError
from ttafit.core.messages import format_validation_error
from ttafit.core.progress import ProgressCallback
from ttafit.core.registry import Registry
from ttafit.fitting.evaluation_set import EvaluationCase
from ttafit.fitting.objectives import CustomObjective, DiceObjective, Objective, ScoreFunction
from ttafit.inference.case import Case
from ttafit.inference.dataset import LabeledCase
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.io.labels import find_unique_values
from ttafit.models.model import Model
from ttafit.policy.policy import Policy
from ttafit.policy.schema import CaseScoreRecord, FitMetadata


@dataclass(frozen=True)
class FitContext:
    """`budget` is the evaluations that probing left. `identity` changes whenever the model or a case does.

    `previous` is the record of an earlier fit, to resume from.
    """

    predictor: ViewPredictor
    labeled: Sequence[LabeledCase]
    unlabeled: Sequence[Case]
    budget: float | None
    seed: int
    score: ScoreFunction | None
    identity: str
    output_path: Path | None
    progress: ProgressCallback
    workers: int | None
    scheduler: str | None
    previous: FitMetadata | None = None
    views_only: bool = False

    @property
    def model(self) -> Model:
        return self.predictor.model

    @property
    def first_case(self) -> Case:
        return self.labeled[0].case if self.labeled else self.unlabeled[0]

    def create_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    @cached_property
    def labeled_classes(self) -> tuple[int, ...]:
        return tuple(sorted({index for case in self.labeled for index in find_unique_values(case.label) if index > 0}))

    @cached_property
    def unlabeled_classes(self) -> tuple[int, ...]:
        return tuple(index for index in range(1, len(self.model.classes)) if index not in self.labeled_classes)

    @cached_property
    def objective(self) -> Objective:
        return CustomObjective(self.score) if self.score else DiceObjective(self.predictor.task, self.labeled_classes)

    def record_scores(self, case: EvaluationCase, policy: Policy) -> CaseScoreRecord:
        scores = (case.compute_score(candidate, self.objective) for candidate in (Policy(), policy))
        before, after = (round(float(np.nan_to_num(score, posinf=1e9, neginf=-1e9)), 4) for score in scores)
        name, checksum = case.labeled.name, case.labeled.checksum
        return CaseScoreRecord(name=name, checksum=checksum, before=before, after=after, share=round(case.fraction, 3))


@dataclass(frozen=True)
class FitResult:
    """`metadata` holds further fields of `FitMetadata`."""

    policy: Policy
    cases: Sequence[CaseScoreRecord] = ()
    held_out: CaseScoreRecord | None = None
    notes: Sequence[str] = ()
    evaluations: float = 0.0
    metadata: Mapping[str, Any] = field(default_factory=dict)


class FitMethod[Options: BaseModel](ABC):
    """`tag` is the value of `--method`, and `options_class` validates the `options` of `fit`."""

    tag: ClassVar[str]
    options_class: type[Options]
    default_budget: ClassVar[int | None] = None
    resumed_budget: ClassVar[int | None] = None  # None if it cannot resume from a policy.
    requires_labels: ClassVar[bool] = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        try:
            self.options = self.options_class.model_validate(options)
        except ValidationError as error:
            cause = format_validation_error(error, self.options_class.model_fields)
            raise InputError(f"The options of {self.tag}: {cause}. Correct or remove it.") from error

    @abstractmethod
    def check_support(self, model: Model, *, has_score: bool, has_workers: bool) -> None:
        """Raise `InputError`, before any file is read, if the method cannot work with these arguments."""

    @abstractmethod
    def fit_policy(self, context: FitContext) -> FitResult: ...


FIT_METHODS = Registry[type[FitMethod[Any]]]("method", "ttafit.methods")
