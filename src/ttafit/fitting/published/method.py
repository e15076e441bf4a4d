"""A published method from start to end: explore the pool, select the top k sub-policies, and sample their views."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import ClassVar

import numpy as np

from ttafit.core.errors import InputError
from ttafit.fitting.base import FIT_METHODS, FitContext, FitMethod, FitResult
from ttafit.fitting.budget import Budget, make_budget_error
from ttafit.fitting.evaluation_set import EvaluationCase
from ttafit.fitting.published import selection
from ttafit.fitting.published.batches import BatchSampler
from ttafit.fitting.published.exploration import Checkpoint, explore_sub_policies
from ttafit.fitting.published.operations import create_views, enumerate_sub_policies, sample_noise
from ttafit.fitting.published.optimizer import MethodName, SubPolicyOptimizer, check_gradient_support
from ttafit.fitting.published.schedule import (
    GradientMethodOptions,
    Schedule,
    create_published_schedule,
    limit_schedule,
)
from ttafit.models.model import Model
from ttafit.policy.policy import Policy
from ttafit.policy.schema import AdaptationState, SubPolicy

_EXPLORATION_FRACTION = 0.85
_MAX_CASE_COST = 64
_MIN_STEP_COUNT = 12


class _GradientMethod(FitMethod[GradientMethodOptions]):
    tag: ClassVar[MethodName]
    options_class = GradientMethodOptions

    def check_support(self, model: Model, *, has_score: bool, has_workers: bool) -> None:
        check_gradient_support(model, self.tag)
        if has_score:
            raise InputError(f"The method {self.tag} has a fixed loss. Use the default method with `score`.")

    def fit_policy(self, context: FitContext) -> FitResult:
        optimizer = SubPolicyOptimizer(context.predictor, self.tag, self._create_sampler(context), context.seed)
        pool = enumerate_sub_policies(self.options.operations, group_orientations=not self.requires_labels)
        schedule = published = create_published_schedule(self.tag, self.options, len(pool))
        if context.budget is not None:
            max_image_count = _EXPLORATION_FRACTION * context.budget / optimizer.step_cost
            schedule = limit_schedule(published, self.options, max_image_count)
        optimizer = replace(optimizer, batch_size=schedule.batch_size, learning_rate=schedule.learning_rate)
        if not schedule.rounds:
            raise make_budget_error(context.budget or 0, _MIN_STEP_COUNT * optimizer.step_cost)
        if schedule.rounds[0][0] < len(pool):  # Only a random subset takes part.
            pool = [pool[index] for index in context.create_rng(0).permutation(len(pool))]
        checkpoint = self._create_checkpoint(context, schedule)
        states = explore_sub_policies(
            optimizer, pool, schedule, checkpoint, context.progress, context.workers, context.scheduler
        )
        # Worker processes and earlier runs have predictors of their own, so this cost is computed.
        exploration_cost = schedule.total_step_count * optimizer.step_cost
        budget = Budget(math.inf if context.budget is None else context.budget - exploration_cost)
        initial_count = context.predictor.evaluation_count
        result = self._select_policy(context, optimizer, [state.sub_policy for state in states], published, budget)
        if checkpoint:
            checkpoint.path.unlink(missing_ok=True)
        return replace(result, evaluations=exploration_cost + context.predictor.evaluation_count - initial_count)

    def _create_sampler(self, context: FitContext) -> BatchSampler:
        if not self.requires_labels:
            return BatchSampler(context.model, [context.first_case])
        cases, labels = zip(*((entry.case, entry.label) for entry in context.labeled), strict=True)
        return BatchSampler(context.model, cases, labels)

    def _create_checkpoint(self, context: FitContext, schedule: Schedule) -> Checkpoint | None:
        if not (path := context.output_path):
            return None
        identity = ascii((self.tag, self.options, schedule, context.seed, context.identity))
        return Checkpoint(path.with_name(f"{path.name}.checkpoint"), hashlib.sha256(identity.encode()).hexdigest())

    def _select_policy(
        self,
        context: FitContext,
        optimizer: SubPolicyOptimizer,
        sub_policies: list[SubPolicy],
        published: Schedule,
        budget: Budget,
    ) -> FitResult:
        pass_count = 1 + selection.SCORED_VIEW_COUNT
        pass_count += selection.SELECTION_VIEW_COUNT * len(sub_policies) if self.requires_labels else pass_count
        max_cost = min(_MAX_CASE_COST, budget.remaining_evaluations / pass_count / max(len(context.labeled), 1))
        patch_size = optimizer.sampler.patch_size
        cases = [EvaluationCase.create(entry, context.predictor, patch_size, max_cost) for entry in context.labeled]
        if self.requires_labels:
            sub_policies = selection.rank_by_dice(context, sub_policies, cases, budget)
        policy = Policy()
        if self.requires_labels or selection.improves_loss(optimizer, sub_policies[0], budget):
            policy = self._create_policy(context, sub_policies[: self.options.top], published)
        scored_policy = selection.cache_first_views(policy, cases, budget)
        scores = [context.record_scores(case, scored_policy) for case in cases] if scored_policy else []
        if self.requires_labels and scores and fmean(score.after - score.before for score in scores) <= 0:
            policy, scores = Policy(), [context.record_scores(case, Policy()) for case in cases]
        notes = []
        if scores and scored_policy and len(scored_policy.views) < len(policy.views):
            notes.append(f"The scores are those of the first {len(scored_policy.views)} views.")
        if self.tag == "sagtta" and not optimizer.has_saliency:
            notes.append("The saliency term was omitted, because it requires two foreground classes.")
        return FitResult(policy, scores, notes=notes)

    def _create_policy(self, context: FitContext, sub_policies: Sequence[SubPolicy], published: Schedule) -> Policy:
        noise = sample_noise(len(sub_policies) * self.options.samples, np.random.default_rng(context.seed))
        policy = Policy(views=create_views(sub_policies, noise))
        if self.tag == "osatta" or not self.options.exploit:
            return policy
        return policy.replace(
            tuning=AdaptationState(
                method=self.tag,
                steps=self.options.exploit,
                batch=published.batch_size,
                learning_rate=published.learning_rate,
                sub_policies=tuple(sub_policies),
                explored_on=context.first_case.checksum,
            )
        )


@FIT_METHODS.register
class Osatta(_GradientMethod):
    tag = "osatta"


@FIT_METHODS.register
class OptTta(_GradientMethod):
    tag = "opttta"
    requires_labels = False


@FIT_METHODS.register
class SagTta(_GradientMethod):
    tag = "sagtta"
    requires_labels = False
