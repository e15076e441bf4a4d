"""Ranking of the explored sub-policies, and the comparison of the result with the baseline."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from ttafit.fitting.base import FitContext
from ttafit.fitting.budget import Budget
from ttafit.fitting.evaluation_set import EvaluationCase, populate_caches
from ttafit.fitting.objectives import DiceObjective, reduce_terms
from ttafit.fitting.published.operations import create_views, sample_noise
from ttafit.fitting.published.optimizer import SubPolicyOptimizer
from ttafit.policy.policy import Policy
from ttafit.policy.schema import SubPolicy
from ttafit.tasks.base import RequestedOutputs
from ttafit.transforms import View

SELECTION_VIEW_COUNT, SCORED_VIEW_COUNT = 4, 12
_BASELINE_BATCH_COUNT = 4


def rank_by_dice(
    context: FitContext, sub_policies: Sequence[SubPolicy], cases: Sequence[EvaluationCase], budget: Budget
) -> list[SubPolicy]:
    """Rank by the soft Dice of a small ensemble on the grid of `cases`, where a crop cannot hide errors.

    Sub-policies that `budget` does not cover keep their order, after the others.
    """
    objective = DiceObjective(context.predictor.task, tuple(range(len(context.model.classes))))
    noise = sample_noise(SELECTION_VIEW_COUNT // 2, context.create_rng(1))
    noise = torch.cat([noise, -noise])  # With antithetic noise, each flip occurs in exactly half of the views.
    scores: dict[int, float] = {}
    for index, sub_policy in enumerate(sub_policies):
        policy = Policy(views=create_views([sub_policy], noise))
        if not populate_caches([case.cache for case in cases], policy.views, budget):
            break
        terms = []
        for case in cases:
            probabilities = case.cache.predict(policy, RequestedOutputs(scores=True)).scores
            assert probabilities is not None
            terms.append(objective.compute_terms(probabilities[None], torch.from_numpy(case.label)))
            case.cache.predictions.clear()
        scores[index] = float(reduce_terms(torch.cat(terms).sum(0)))
    return [sub_policies[index] for index in sorted(range(len(sub_policies)), key=lambda i: -scores.get(i, -1))]


def improves_loss(optimizer: SubPolicyOptimizer, sub_policy: SubPolicy, budget: Budget) -> bool:
    """Return False if the baseline's loss on the same batches is no higher than that of `sub_policy`."""
    batch_count = int(min(_BASELINE_BATCH_COUNT, budget.remaining_evaluations / 4 / optimizer.step_cost))
    if batch_count < 1:
        return True
    budget.reserve_evaluations(2 * batch_count * optimizer.step_cost)
    frozen_optimizer = replace(optimizer, learning_rate=0.0)
    baseline_loss, adapted_loss = (
        fmean(frozen_optimizer.run_steps([candidate], batch_count)[0][1])
        for candidate in (SubPolicy(parameters={}, steps_taken=sub_policy.steps_taken), sub_policy)
    )
    return adapted_loss < baseline_loss


def cache_first_views(policy: Policy, cases: Sequence[EvaluationCase], budget: Budget) -> Policy | None:
    """Predict the baseline and as many of the first views of `policy` as `budget` covers, and return those views."""
    for count in range(min(SCORED_VIEW_COUNT, len(policy.views)), 0, -1):
        if populate_caches([case.cache for case in cases], [View(), *policy.views[:count]], budget):
            return Policy(views=policy.views[:count])
    return None
