"""The initial candidates of the three searches. Small steps cannot find a flip, or leave a view that finds nothing."""

from dataclasses import replace

import numpy as np

from ttafit.fitting.budget import Budget
from ttafit.fitting.objectives import ConfidenceObjective, Objective
from ttafit.fitting.search.candidates import Candidate
from ttafit.fitting.search.patch_sampler import SamplePatches
from ttafit.fitting.search.search_space import SearchSpace
from ttafit.fitting.search.successive_halving import run_successive_halving
from ttafit.inference.presets import D4
from ttafit.transforms import Invert

PRESETS: tuple[dict[str, float], ...] = (
    {},
    {"bias_field": 3.5},
    {"equalize": 4},
    {"stretch": 4, "offset": 5},
    {"bias_field": 3.5, "stretch": 3},
    {"gamma": -2.5},
    {"gamma": 2.5},
    {"zoom": 3},
    {"zoom": -3},
    {"bias_field": 2, "radius": 1},
    {"stretch": 2.5},
    {"stretch": -1.5},
    {"bias_field": 3.5, "stretch": 3, "offset": 5},
    {"sharpen": -2.5, "zoom": -5},
)
_REORIENTATION_PENALTY = 0.02
"""What a flip, a 90° rotation or an inversion must gain to be selected."""
_DISTANT_COUNT, _DISTANT_DEVIATION = 45, 3.5
_EQUIVALENT_MARGIN, _PLAUSIBLE_MARGIN = 0.04, 0.15


def select_initial_candidates(
    space: SearchSpace,
    objective: Objective,
    sample_patches: SamplePatches,
    cohort: tuple[ConfidenceObjective, SamplePatches] | None,
    is_flip_invariant: bool,
    budget: Budget,
) -> list[Candidate]:
    """Return the three best presets. The second has another orientation, where the labelled case supports one.

    `cohort` scores and samples unlabelled patches. `is_flip_invariant` is for structures, such as ink, without a side.
    """
    total = budget.remaining_evaluations

    def rank(candidates: list[Candidate], fraction: float) -> list[Candidate]:
        return run_successive_halving(
            candidates, objective, sample_patches, budget.allocate_sub_budget(fraction * total)
        )

    inverted = Candidate(replace(space, fixed_transforms=(Invert(1.0),)), space.create_vector(), _REORIENTATION_PENALTY)
    presets = rank([*(Candidate(space, space.create_vector(**preset)) for preset in PRESETS), inverted], 0.4)
    orientation_fraction = 0.15 if is_flip_invariant else 0.3
    best, *others = rank(_list_orientations(presets[0]), orientation_fraction)
    if best.score_penalty:  # The presets were ranked in an orientation that the model does not recognize.
        presets = rank([replace(preset, space=best.space) for preset in presets[:7]], 0.15)
    second = others[0] if others[0].score > best.score - _EQUIVALENT_MARGIN else best
    plausible = [
        replace(entry, score_penalty=0.01)
        for entry in others
        if is_flip_invariant or entry.score > best.score - _PLAUSIBLE_MARGIN
    ]
    if cohort and plausible:  # Only the cohort can show that its orientation differs from the labelled case's.
        sub_budget = budget.allocate_sub_budget(orientation_fraction * total)
        most_confident, *_ = run_successive_halving([replace(best, score_penalty=0), *plausible], *cohort, sub_budget)
        second = most_confident if most_confident.score_penalty else second
    return [
        Candidate(oriented.space, preset.vector, score=max(oriented.score, preset.score))
        for oriented, preset in zip((best, second, best), presets, strict=False)
    ]


def select_distant_candidates(
    candidates: list[Candidate],
    objective: Objective,
    sample_patches: SamplePatches,
    budget: Budget,
    rng: np.random.Generator,
) -> list[Candidate]:
    """Return the best of `candidates` and of random ones far from the identity, of which a third are inverted."""
    space = replace(candidates[0].space, fixed_transforms=())
    spaces = (space, space, replace(space, fixed_transforms=(Invert(1.0),))) * (_DISTANT_COUNT // 3)
    distant = [Candidate(entry, entry.sample_vector(_DISTANT_DEVIATION, rng)) for entry in spaces]
    return run_successive_halving(candidates + distant, objective, sample_patches, budget)[: len(candidates)]


def _list_orientations(candidate: Candidate) -> list[Candidate]:
    space = candidate.space
    spaces = (replace(space, fixed_transforms=space.fixed_transforms + view.transforms) for view in D4[1:])
    return [
        replace(candidate, score_penalty=0),
        *(Candidate(entry, candidate.vector, _REORIENTATION_PENALTY) for entry in spaces),
    ]


def add_standardizations(candidates: list[Candidate]) -> list[Candidate]:
    """The first keeps each case's intensities, the second matches their deviation, and the third their noise level."""
    first, second, third = candidates
    vector, index = third.vector.copy(), third.space.parameter_slices["bias_field"]
    vector[index] = vector[index].clip(2)
    return [
        first,
        Candidate(second.space.add_standardization(second.vector, 0), second.vector),
        Candidate(third.space.add_standardization(vector, 1), vector),
    ]
