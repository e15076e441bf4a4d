"""An evolution strategy that estimates the gradient from antithetic pairs of vectors on shared patches."""

import math
from collections.abc import Sequence
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from ttafit.core.image import Array
from ttafit.fitting.budget import Budget
from ttafit.fitting.objectives import Objective
from ttafit.fitting.search.candidates import Candidate, CandidateBatch, Trial, reserve_trials, run_trials
from ttafit.fitting.search.patch_sampler import Patch, SamplePatches

_SIGMA = 0.9  # Large, so that the score of a whole neighbourhood is maximized, which generalizes better.
_MIN_PATCHES, _MIN_PAIRS, _MAX_PAIRS = 2, 2, 12
_STEP_SCALE, _WEIGHT_DECAY = 1.3, 0.02


class EvolutionStrategy:
    """Alternate `propose_trials` and `update_vector`, at most `generation_count` times."""

    def __init__(
        self,
        initial: Candidate,
        sample_patches: SamplePatches,
        budget: Budget,
        generation_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._space, self._path, self._sample_patches = initial.space, [initial.vector], sample_patches
        self._budget, self._remaining_generations, self._rng = budget, generation_count, rng
        self._pair_cost, self._pairs_per_patch = 0.0, 0
        self._directions: Array = np.empty(0)
        self._mean_terms: Tensor | None = None
        self._mean_square: float | None = None

    def get_result(self) -> Candidate:
        """Return the mean of the last third of the path."""
        return Candidate(self._space, np.mean(self._path[len(self._path) * 2 // 3 :], axis=0))

    def propose_trials(self) -> list[Trial]:
        """Return the next generation and reserve its cost. It is empty when the budget or the generations are spent."""
        if not self._remaining_generations:
            return []
        generation_budget = self._budget.remaining_evaluations / self._remaining_generations
        if not self._pair_cost:
            directions = self._sample_directions(1, _MIN_PAIRS)[0]
            self._pair_cost = self._create_trial(directions, self._sample_patches(1)[0]).cost / _MIN_PAIRS
            # Orthogonal pairs are as informative on one patch as on several, and on one they share computation.
            self._pairs_per_patch = int(
                np.clip(generation_budget / _MIN_PATCHES / self._pair_cost, _MIN_PAIRS, _MAX_PAIRS)
            )
        patch_count = max(_MIN_PATCHES, round(generation_budget / self._pairs_per_patch / self._pair_cost))
        self._directions = self._sample_directions(patch_count, self._pairs_per_patch)
        trials = list(map(self._create_trial, self._directions, self._sample_patches(patch_count)))
        while trials and not reserve_trials(trials, self._budget):
            trials.pop()
        self._remaining_generations = self._remaining_generations - 1 if trials else 0
        if trials:
            self._pair_cost = sum(trial.cost for trial in trials) / len(trials) / self._pairs_per_patch
        return trials

    def update_vector(self, terms: Tensor) -> None:
        """`terms` are (trials, candidates, 2, ratios), for the trials that were last proposed."""
        mean = terms.mean((0, 1))
        self._mean_terms = mean if self._mean_terms is None else torch.lerp(self._mean_terms, mean, 0.15)
        # A patch's first-order effect on the whole case's score: the Dice of one slice alone would mislead.
        numerator, denominator = self._mean_terms[0], self._mean_terms[1] + 0.01 * self._mean_terms[1].mean() + 1e-9
        effects = ((terms[:, :, 0] - terms[:, :, 1] * numerator / denominator) / denominator).mean(2).numpy()
        differences = effects[:, : self._pairs_per_patch] - effects[:, self._pairs_per_patch :]
        differences = np.sign(differences) * np.sqrt(np.abs(differences))  # Limits the influence of an outlier.
        square = float(np.mean(differences**2))
        self._mean_square = square if self._mean_square is None else 0.7 * self._mean_square + 0.3 * square
        gradient = (differences[..., None] * self._directions[: len(terms)]).sum((0, 1)) / math.sqrt(
            self._mean_square + 1e-18
        )
        # The step shrinks with the total number of pairs, so that noise moves the vector equally far at any budget.
        total, remaining = self._budget.total_evaluations, self._budget.remaining_evaluations
        learning_rate = _STEP_SCALE / math.sqrt(max(total / self._pair_cost, 40)) * (0.4 + remaining / total)
        self._path.append(
            (self._path[-1] + learning_rate * gradient) * (1 - _WEIGHT_DECAY * learning_rate * differences.size)
        )

    def _create_trial(self, directions: Array, patch: Patch) -> Trial:
        return Trial(
            CandidateBatch(self._space, self._path[-1] + _SIGMA * np.concatenate([directions, -directions])), patch
        )

    def _sample_directions(self, patch_count: int, pair_count: int) -> Array:
        """Return (patches, pairs, parameters) directions of typical length, orthogonal as far as possible."""
        size = len(self._path[0])
        patches_per_basis = size // pair_count
        bases = np.linalg.qr(self._rng.normal(size=(math.ceil(patch_count / patches_per_basis), size, size)))[0]
        return bases[:, : patches_per_basis * pair_count].reshape(-1, pair_count, size)[:patch_count] * math.sqrt(size)


def run_evolution_strategies(strategies: Sequence[EvolutionStrategy], objective: Objective) -> list[Candidate]:
    """Advance all strategies together, so that one generation of all is one call of the model."""
    while any(proposals := [strategy.propose_trials() for strategy in strategies]):
        terms = iter(run_trials(list(chain.from_iterable(proposals)), objective))
        for strategy, trials in zip(strategies, proposals, strict=True):
            if trials:
                strategy.update_vector(torch.stack(list(islice(terms, len(trials)))))
    return [strategy.get_result() for strategy in strategies]
