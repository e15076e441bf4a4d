"""The stages of the search for views, and the cached predictions on which its result is validated."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ttafit.fitting.base import FitContext
from ttafit.fitting.budget import Budget, make_budget_error
from ttafit.fitting.evaluation_set import EvaluationCase, count_view_evaluations, get_cache_capacity, populate_caches
from ttafit.fitting.objectives import ConfidenceObjective, DiceObjective, Objective, TemperedObjective
from ttafit.fitting.patch_grid import PatchGrid
from ttafit.fitting.search.budget_plan import plan_budget
from ttafit.fitting.search.candidates import Candidate
from ttafit.fitting.search.checkpoint import Checkpoint
from ttafit.fitting.search.evolution import EvolutionStrategy, run_evolution_strategies
from ttafit.fitting.search.initialization import (
    add_standardizations,
    select_distant_candidates,
    select_initial_candidates,
)
from ttafit.fitting.search.options import SearchOptions
from ttafit.fitting.search.patch_sampler import Patch, PatchSampler, SamplePatches
from ttafit.fitting.search.pseudo_labels import (
    create_pseudo_labeled_patches,
    predict_cohort_sample,
    sample_central_patches,
)
from ttafit.fitting.search.search_space import SearchSpace
from ttafit.fitting.simulated_shifts import simulate_shifts
from ttafit.fitting.validation import PolicyValidator
from ttafit.inference.case import Case
from ttafit.inference.prediction_cache import PredictionCache
from ttafit.policy.policy import Policy
from ttafit.policy.schema import CaseScoreRecord
from ttafit.postprocessing import LowConfidenceFilter
from ttafit.transforms import IntensityStandardization, View

# Fractions of the budget. The second search gets the rest.
_INITIALIZATION_FRACTION, _FIRST_SEARCH_FRACTION, _COHORT_FRACTION, _SHIFT_FRACTION = 0.13, 0.22, 0.09, 0.1
_GENERATION_COUNTS, _COMMAND_GENERATION_COUNTS = (14, 22), (8, 13)
_PSEUDO_LABEL_FRACTIONS = (0.55, 0.55, 0.25)  # The last view relies on the true label, in case the others are wrong.
_SEARCH_COUNT, _MAX_CLASS_BIASES, _MAX_SHIFT_COUNT = 3, 4, 8
_TEMPERATURE, _MIN_INITIAL_DICE = 0.03, 0.15


class ViewSearch:
    """After `search_views`, `candidates` are its final state and `held_out` the cross-validated scores."""

    def __init__(self, context: FitContext, options: SearchOptions) -> None:
        self.context, self.options = context, options
        self.budget = Budget(context.budget or 0, on_spend=partial(context.progress, "Fitting"))
        self.plan = plan = plan_budget(context, self.budget.total_evaluations)
        self.candidates: list[Candidate] = []
        self.held_out: list[CaseScoreRecord] = []
        identity = context.identity, [case.checksum for case in context.unlabeled], context.seed, context.budget
        # A user's score has no identity by which to tell that it is unchanged.
        self.checkpoint = Checkpoint(None if context.score else context.output_path, ascii((identity, options)))
        self._has_probabilities = context.model.card.output != "labels"
        self._sampler = PatchSampler(
            [PatchGrid(case.labeled, plan.patch_size, foreground_only=bool(context.score)) for case in plan.cases],
            context.unlabeled if options.use_histogram_matching else [],
            context.create_rng(0),
            rotates=plan.has_fixed_field_of_view,
            subsamples=plan.statistics.is_compact and not context.score,
        )

    def search_views(self) -> tuple[PolicyValidator, Policy]:
        """Return a validator that has the predictions of the views that were found, and a policy of those views."""
        context, plan, total = self.context, self.plan, self.budget.total_evaluations
        labeled = [case.cache for case in plan.cases]
        if not populate_caches(labeled, [View()], self.budget):
            raise make_budget_error(total, math.ceil(4 * count_view_evaluations(labeled, [View()])))
        shifted = self._simulate_shifts()
        caches = labeled + [case.cache for case in shifted]
        reserve = _SEARCH_COUNT * plan.max_view_cost * count_view_evaluations(caches, [View()])
        reserve += count_view_evaluations(caches[len(labeled) :], [View()])
        budget = self.budget.allocate_sub_budget(max(0, self.budget.remaining_evaluations - reserve))
        if context.previous and context.previous.search_state:
            self._resume_first_search(budget)
        else:
            self._run_first_search(budget)

        interim, cohort_budget = (
            self._create_policy(self.candidates),
            budget.allocate_sub_budget(_COHORT_FRACTION * total),
        )
        cohort = predict_cohort_sample(context.predictor, plan.unlabeled, interim.views, plan.patch_size, cohort_budget)
        patches, objective = self._create_pseudo_labels(cohort, interim)
        for cache in (*labeled, *cohort):
            cache.predictions = {View(): cache.predictions[View()]}
        samplers = [  # The more true labels there are, the less the pseudo-labels count.
            partial(
                self._sampler.sample_patches,
                preferred_case=index,
                pseudo_labeled=patches,
                pseudo_fraction=fraction / len(labeled) ** 0.25,
            )
            for index, fraction in enumerate(_PSEUDO_LABEL_FRACTIONS)
        ]
        remaining = budget.remaining_evaluations - 0.85 * cohort_budget.spent_evaluations  # It is predicted again.
        self._evolve_candidates(objective, samplers, budget.allocate_sub_budget(max(0, remaining)), 1)

        views = list(self._create_policy(self.candidates).views)
        while not populate_caches(caches + cohort, views, self.budget):
            (cohort or (views if len(views) > 1 else caches)).pop()
        dice = DiceObjective(context.predictor.task, context.labeled_classes)
        validator = PolicyValidator(plan.cases, shifted[: len(caches) - len(labeled)], cohort, context.objective, dice)
        return validator, interim.replace(views=views)

    def _run_first_search(self, budget: Budget) -> None:
        """With several cases that have foreground, each search leaves out a fold of them, and is then scored on it."""
        cases, total = self.plan.cases, self.budget.total_evaluations
        count = sum(bool((case.label > 0).any()) for case in cases)
        folds = [range(index, count * (count > 1), _SEARCH_COUNT) for index in range(_SEARCH_COUNT)]
        objective = self._initialize_candidates(budget)
        samplers = [partial(self._sampler.sample_patches, excluded_cases=fold) for fold in folds]
        self._evolve_candidates(objective, samplers, budget.allocate_sub_budget(_FIRST_SEARCH_FRACTION * total), 0)
        for fold, candidate in zip(folds, self.candidates, strict=True):
            self._score_held_out([cases[index] for index in fold], self._create_policy([candidate]), budget)

    def _resume_first_search(self, budget: Budget) -> None:
        """The stored views have not seen the new cases, which are therefore held out."""
        previous = self.context.previous
        assert previous
        self.candidates = [Candidate.from_record(record, self._create_space()) for record in previous.search_state]
        checksums, previous_checksums = (
            {case.checksum for case in cases} for cases in (self.context.labeled, previous.cases)
        )
        if previous.cross_validation and previous.measure == self.context.objective.name:
            self.held_out += [case for case in previous.cross_validation.cases if case.checksum in checksums]
        new_cases = [
            case
            for case in self.plan.cases
            if case.labeled.checksum not in previous_checksums and (case.label > 0).any()
        ]
        self._score_held_out(new_cases, self._create_policy(self.candidates), budget)

    def _score_held_out(self, cases: Sequence[EvaluationCase], policy: Policy, budget: Budget) -> None:
        if populate_caches([case.cache for case in cases], policy.views, budget):
            self.held_out += [self.context.record_scores(case, policy) for case in cases]

    def _create_space(self) -> SearchSpace:
        context, plan = self.context, self.plan
        foreground_count = len(context.model.classes) - 1
        # One bias for all classes keeps a class without labels from losing to the others.
        bias_count = 1 if context.unlabeled_classes or foreground_count > _MAX_CLASS_BIASES else foreground_count
        case, bias_count = plan.cases[0].labeled.case, bias_count * self._has_probabilities
        return SearchSpace(
            context.predictor, case, plan.has_fixed_field_of_view, bias_count, checkpoint=self.checkpoint
        )

    def _initialize_candidates(self, budget: Budget) -> Objective:
        """Return the objective of the first search, which is tempered if no initial candidate finds the foreground."""
        context, plan, space = self.context, self.plan, self._create_space()
        objective, sample_patches = context.objective, self._sampler.sample_patches
        allocate_budget = partial(budget.allocate_sub_budget, _INITIALIZATION_FRACTION * self.budget.total_evaluations)
        candidates = [Candidate(space, space.create_vector())] * _SEARCH_COUNT
        if self.options.use_successive_halving:
            cohort = None
            if plan.unlabeled and self._has_probabilities:
                rng = context.create_rng(3)
                sample_cohort = partial(sample_central_patches, plan.unlabeled, plan.patch_size, rng=rng)
                cohort = ConfidenceObjective(context.predictor.task, context.labeled_classes), sample_cohort
            is_flip_invariant = len(context.model.classes) == 2 and not plan.statistics.is_compact
            candidates = select_initial_candidates(
                space, objective, sample_patches, cohort, is_flip_invariant, allocate_budget()
            )
            if not context.score and 0 <= candidates[0].score < _MIN_INITIAL_DICE:
                objective = TemperedObjective(context.predictor.task, context.labeled_classes)
                candidates = select_distant_candidates(
                    candidates, objective, sample_patches, allocate_budget(), context.create_rng(6)
                )
        self.candidates = add_standardizations(candidates) if self.options.use_standardization else candidates
        return objective

    def _evolve_candidates(
        self, objective: Objective, samplers: Sequence[SamplePatches], budget: Budget, stage: int
    ) -> None:
        is_command = self.context.model.backend.capabilities.requires_files
        generation_count = (_COMMAND_GENERATION_COUNTS if is_command else _GENERATION_COUNTS)[stage]
        strategies = []
        for index, (candidate, sampler) in enumerate(zip(self.candidates, samplers, strict=True)):
            sub_budget = budget.allocate_sub_budget(budget.remaining_evaluations / _SEARCH_COUNT)
            rng = self.context.create_rng(stage + 1, index)
            strategies.append(EvolutionStrategy(candidate, sampler, sub_budget, generation_count, rng))
        self.candidates = run_evolution_strategies(strategies, objective)

    def _simulate_shifts(self) -> list[EvaluationCase]:
        """Return as many shifted samples of the labelled cases as fit in `_SHIFT_FRACTION` of the budget."""
        context, plan = self.context, self.plan
        max_cost = _SHIFT_FRACTION * self.budget.total_evaluations / (1 + _SEARCH_COUNT * plan.max_view_cost)
        max_cost, min_count = min(max_cost, get_cache_capacity(context.model) / 4), max(2, len(plan.cases))
        samples = [
            EvaluationCase.create(case.labeled, context.predictor, plan.patch_size, max_cost / min_count)
            for case in plan.cases
        ]
        cost = count_view_evaluations([case.cache for case in samples], [View()]) / len(samples)
        count = min(max(int(max_cost / cost), int(cost < 1.5 * max_cost)), max(_MAX_SHIFT_COUNT, min_count))
        rng = context.create_rng(4)
        return simulate_shifts(samples, context.unlabeled, count, rng, rotates=plan.has_fixed_field_of_view)

    def _create_pseudo_labels(self, cohort: Sequence[PredictionCache], policy: Policy) -> tuple[list[Patch], Objective]:
        """Return patches of the cohort, and an objective that also counts the classes which only they hold."""
        context = self.context
        if self.plan.statistics.is_compact:
            policy = policy.replace(postprocessors=[LowConfidenceFilter(min_fraction=0.85).to_record()])
        caches = cohort if self.options.use_pseudo_labels else []
        patches = create_pseudo_labeled_patches(caches, policy, context.unlabeled_classes)
        if context.score:
            return [patch for patch in patches if patch.label.any()], context.objective
        present = (
            index for index in context.unlabeled_classes if any((patch.label == index).any() for patch in patches)
        )
        return patches, DiceObjective(context.predictor.task, (*context.labeled_classes, *present))

    def _create_policy(self, candidates: Sequence[Candidate]) -> Policy:
        """The identity view is first. A model of labels has no confidence by which to weight its views."""
        cases = [*(case.case for case in self.context.labeled), *self.context.unlabeled]
        views = dict.fromkeys([View(), *(_limit_gain(candidate.create_view(), cases) for candidate in candidates)])
        is_weighted = self.options.use_view_weights and self._has_probabilities
        return Policy(views=tuple(views), temperature=_TEMPERATURE if is_weighted else None)


def _limit_gain(view: View, cases: Sequence[Case]) -> View:
    """Return `view` with a standardization that raises no case's contrast much more than it does for any of `cases`.

    A case with less foreground has less contrast, and amplifying that would inflate or invent structures.
    """
    transforms = list(view.transforms)
    for index, transform in enumerate(transforms):
        if isinstance(transform, IntensityStandardization):
            samples = (View(view.transforms[:index]).transform_sample(case.sample) for case in cases)
            max_gain = max(float(transform.compute_level_and_gain(sample)[1]) for sample in samples)
            transforms[index] = replace(transform, max_gain=max_gain * (1 + 2 / len(cases) ** 1.5)).round_parameters()
    return View(tuple(transforms))
