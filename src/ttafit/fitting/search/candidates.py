"""Candidate views, and their evaluation on patches."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import repeat

import torch
from torch import Tensor

from ttafit.core.image import Array
from ttafit.fitting.budget import Budget, predict_groups
from ttafit.fitting.objectives import Objective
from ttafit.fitting.search.patch_sampler import Patch
from ttafit.fitting.search.search_space import SearchSpace
from ttafit.inference.prediction_cache import get_patch_halo
from ttafit.inference.view_request import ViewRequest
from ttafit.policy.schema import CandidateRecord
from ttafit.transforms import Flip, IntensityStandardization, Transform, View


@dataclass(frozen=True)
class Candidate:
    """A parameter `vector` of a space. Its `score` must exceed the others' by its `score_penalty`."""

    space: SearchSpace
    vector: Array
    score_penalty: float = 0.0
    score: float = 0.0

    @classmethod
    def from_record(cls, record: CandidateRecord, space: SearchSpace) -> "Candidate":
        """Parameters that `space` lacks, or has in another size, start at the identity."""
        vector = space.create_vector()
        for name, index in space.parameter_slices.items():
            if len(values := record.parameters.get(name, ())) == index.stop - index.start:
                vector[index] = values
        transforms = [Transform.from_json(entry) for entry in record.transforms]
        standardization = next((step for step in transforms if isinstance(step, IntensityStandardization)), None)
        fixed_transforms = tuple(step for step in transforms if step is not standardization)
        return cls(replace(space, fixed_transforms=fixed_transforms, standardization=standardization), vector)

    def to_record(self) -> CandidateRecord:
        space = self.space
        return CandidateRecord(
            parameters={name: self.vector[index].round(3).tolist() for name, index in space.parameter_slices.items()},
            transforms=tuple(step.to_json() for step in (*space.fixed_transforms, space.standardization) if step),
        )

    def create_view(self) -> View:
        is_identity = not (self.vector.any() or self.space.fixed_transforms or self.space.standardization)
        return View() if is_identity else self.space.create_view(self.vector).round_parameters()


@dataclass(frozen=True)
class CandidateBatch:
    """(N, parameters) `vectors` of one space, each with its own flip if there are `flips`."""

    space: SearchSpace
    vectors: Array
    flips: Sequence[Flip] = ()

    @cached_property
    def _batched_view(self) -> View:
        if not self.flips:
            return self.space.create_view(self.vectors)
        is_one_vector = (self.vectors == self.vectors[0]).all()  # Its intensities are then computed once.
        view = (
            self.space.create_view(self.vectors[0]).round_parameters()
            if is_one_vector
            else self.space.create_view(self.vectors)
        )
        return View((Flip(*torch.tensor([astuple(flip) for flip in self.flips]).T), *view.transforms))

    @cached_property
    def _separate_views(self) -> list[View]:
        pairs = zip(self.flips or repeat(Flip()), self.vectors, strict=False)
        return [View((flip, *self.space.create_view(vector).transforms)).round_parameters() for flip, vector in pairs]

    def create_requests(self, patch: Patch) -> list[ViewRequest]:
        """Return one request for all vectors where that is possible, which is much faster than one for each."""
        predictor, region = self.space.predictor, patch.region
        is_batched = len(self.vectors) > 1 and region.size[0] == 1 and predictor.inferer.supports_batched_views
        if self.space.has_fixed_field_of_view and len(set(self.flips)) > 1:  # Flips move a patch to different corners.
            is_batched &= region.size[1:] == patch.case.shape[1:]
        return [
            ViewRequest(
                patch.case,
                region,
                View(view.transforms + patch.jitter),
                get_patch_halo(predictor),
                True,
                patch.subsampling_offset,
            )
            for view in ([self._batched_view] if is_batched else self._separate_views)
        ]


@dataclass(frozen=True)
class Trial:
    """A batch of candidates on one patch."""

    batch: CandidateBatch
    patch: Patch

    @cached_property
    def requests(self) -> list[ViewRequest]:
        return self.batch.create_requests(self.patch)

    @cached_property
    def cost(self) -> float:
        return self.batch.space.predictor.count_evaluations(self.requests)


def reserve_trials(trials: Sequence[Trial], budget: Budget) -> bool:
    return budget.reserve_evaluations(sum(trial.cost for trial in trials))


def run_trials(trials: Sequence[Trial], objective: Objective) -> list[Tensor]:
    """Return each trial's weighted terms, with a row for each candidate, from one call of the model."""
    vectors = b"".join(trial.batch.vectors.tobytes() for trial in trials)
    terms = trials[0].batch.space.checkpoint.replay_terms(vectors, partial(_compute_terms, trials, objective))
    return list(terms.split([len(trial.batch.vectors) for trial in trials]))


def _compute_terms(trials: Sequence[Trial], objective: Objective) -> Tensor:
    terms = []
    groups = predict_groups(trials[0].batch.space.predictor, [trial.requests for trial in trials])
    for trial, predictions in zip(trials, groups, strict=True):
        parts = [prediction.masked_probabilities for prediction in predictions]
        probabilities = (torch.cat(parts) if len(parts) > 1 else parts[0]).unflatten(0, (len(trial.batch.vectors), -1))
        terms.append(trial.patch.weight * objective.compute_terms(probabilities, trial.patch.label))
    return torch.cat(terms).cpu()
