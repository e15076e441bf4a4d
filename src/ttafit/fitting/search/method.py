"""The default method: search for views, then keep each step of a policy that passes validation."""

from functools import partial

import torch

from ttafit.core.cuda import use_deterministic_algorithms
from ttafit.core.errors import InputError
from ttafit.fitting.base import FIT_METHODS, FitContext, FitMethod, FitResult
from ttafit.fitting.corrector_training import train_corrector
from ttafit.fitting.cross_validation import summarize_folds
from ttafit.fitting.search.options import SearchOptions
from ttafit.fitting.search.view_search import ViewSearch
from ttafit.fitting.step_selection import select_corrector, select_decoding, select_views
from ttafit.fitting.validation import PolicyValidator
from ttafit.fitting.verdict import compute_quality_scale, decide_verdict, warn_of_easy_cases
from ttafit.models.model import Model
from ttafit.policy.policy import Policy

_STEPS_PER_EVALUATION, _MIN_STEPS, _MAX_STEPS = 0.27, 400, 1200


@FIT_METHODS.register
class SearchMethod(FitMethod[SearchOptions]):
    tag = "search"
    options_class = SearchOptions
    default_budget = 4500
    resumed_budget = 2150

    def check_support(self, model: Model, *, has_score: bool, has_workers: bool) -> None:
        if has_workers:
            raise InputError(
                "The default method uses every core. `workers` and `scheduler` are for osatta, opttta and sagtta."
            )

    @torch.no_grad()
    def fit_policy(self, context: FitContext) -> FitResult:
        search = ViewSearch(context, self.options)
        validator, candidate = search.search_views()
        policy = select_views(validator, candidate)
        if not (context.views_only or validator.is_atypical):
            policy = select_decoding(validator, policy, search.plan.statistics)
            policy = self._add_corrector(context, validator, policy)
        verdict, notes = decide_verdict(validator, policy)
        scale = compute_quality_scale(validator, policy)
        caches = [*(case.cache for case in validator.shifted), *validator.cohort] if search.held_out else []
        qualities = [scale * validator.predict(cache, policy).quality for cache in caches]
        search.checkpoint.delete_file()
        return FitResult(
            policy,
            [context.record_scores(case, policy) for case in validator.labeled],
            search.held_out[-1] if search.held_out else None,
            notes or warn_of_easy_cases(validator, policy),
            search.budget.spent_evaluations,
            {
                "verdict": verdict,
                "steps": validator.records,
                "quality_scale": scale,
                "cross_validation": summarize_folds(search.held_out, qualities, is_dice=validator.uses_dice),
                "search_state": [candidate.to_record() for candidate in search.candidates],
            },
        )

    def _add_corrector(self, context: FitContext, validator: PolicyValidator, policy: Policy) -> Policy:
        """A small budget asks for a quick fit, in which a network would not be trained enough to help."""
        step_count = self.options.corrector_steps
        if step_count is None:  # A resumed search needs half of the budget, but its corrector starts anew.
            step_count = min(
                int(_STEPS_PER_EVALUATION * (context.budget or 0) * (1 + bool(context.previous))), _MAX_STEPS
            )
            step_count *= step_count >= _MIN_STEPS
        if not step_count or policy.merge != "average":
            return policy
        progress = partial(context.progress, "Training the corrector")
        with use_deterministic_algorithms(context.model.device):
            corrector = train_corrector(validator, policy, step_count, context.create_rng(5), progress)
        return select_corrector(validator, policy, corrector)
