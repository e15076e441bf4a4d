"""Ranking of candidates on shared patches, with more patches for the best candidates."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from torch import Tensor

from ttafit.fitting.budget import Budget
from ttafit.fitting.objectives import Objective, reduce_terms
from ttafit.fitting.search.candidates import Candidate, CandidateBatch, Trial, reserve_trials, run_trials
from ttafit.fitting.search.patch_sampler import SamplePatches
from ttafit.fitting.search.search_space import SearchSpace
from ttafit.transforms import Flip

_ELIMINATION_MARGIN = 0.2


def run_successive_halving(
    candidates: Sequence[Candidate], objective: Objective, sample_patches: SamplePatches, budget: Budget
) -> list[Candidate]:
    """Return `candidates` with their scores, best first. The best third goes on to a second round."""
    cost = 1.15 * Trial(CandidateBatch(candidates[0].space, candidates[0].vector[None]), sample_patches(1)[0]).cost
    active = list(range(len(candidates)))[: max(1, int(budget.remaining_evaluations / cost))]
    eliminated = list(range(len(active), len(candidates)))
    totals: dict[int, Tensor] = {}
    scores = dict.fromkeys(range(len(candidates)), -np.inf)
    for fraction, max_kept in ((0.55, max(3, len(candidates) // 3)), (1.0, 0)):
        if len(active) == 1 and totals:
            break
        patches = sample_patches(max(1, int(fraction * budget.remaining_evaluations / cost / len(active))))
        batches = _group_candidates(candidates, active)
        trials = [Trial(batch, patch) for patch, batch in product(patches, batches.values())]
        while trials and not reserve_trials(trials, budget):
            del trials[-len(batches) :]
        if not trials:
            break
        for indices, terms in zip(list(batches) * len(patches), run_trials(trials, objective), strict=False):
            totals |= {index: totals.get(index, 0) + row for index, row in zip(indices, terms, strict=True)}
        scores |= {index: float(reduce_terms(totals[index])) for index in active}
        active.sort(key=lambda index: candidates[index].score_penalty - scores[index])
        if count := min(max_kept, sum(scores[index] >= scores[active[0]] - _ELIMINATION_MARGIN for index in active)):
            active, eliminated = active[:count], active[count:] + eliminated
    return [replace(candidates[index], score=scores[index]) for index in active + eliminated]


def _group_candidates(candidates: Sequence[Candidate], indices: Sequence[int]) -> dict[tuple[int, ...], CandidateBatch]:
    """Candidates share a batch whatever their flips, but without a fixed field of view each zoom has its own size."""
    groups: dict[tuple[SearchSpace, bytes], dict[int, Flip]] = {}
    for index in indices:
        space, vector = candidates[index].space, candidates[index].vector
        unflipped = replace(
            space, fixed_transforms=tuple(step for step in space.fixed_transforms if not isinstance(step, Flip))
        )
        zoom = b"" if space.has_fixed_field_of_view else vector[space.parameter_slices["zoom"]].tobytes()
        groups.setdefault((unflipped, zoom), {})[index] = next(
            (step for step in space.fixed_transforms if isinstance(step, Flip)), Flip()
        )
    return {
        tuple(flips): CandidateBatch(
            space, np.stack([candidates[index].vector for index in flips]), list(flips.values())
        )
        for (space, _), flips in groups.items()
    }
