"""A coordinate search for the best single view, and a greedy selection of an ensemble from the views that it tried."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from ttafit.core.progress import ProgressCallback
from ttafit.fitting.classification.sample import CohortSample
from ttafit.transforms import (
    Blur,
    Brightness,
    ColorMatrix,
    Contrast,
    Flip,
    Gamma,
    Invert,
    Rotate90,
    Sharpen,
    Transform,
    View,
    Zoom,
)

MAX_VIEW_COUNT, MAX_CANDIDATE_COUNT = 4, 48
_MIN_IMPROVEMENT = 0.02
"""The relative gain in score for which the search accepts a change."""
_ENSEMBLE_TOLERANCE = 0.05
"""The score of the best view is optimistic, so an ensemble that scores this much less usually generalizes better."""

type TransformAlternatives = list[tuple[Transform, ...]]
"""Alternative transforms for one property of a view. The first alternative is the empty one."""


def compute_true_class_z_score(outputs: Tensor, classes: Tensor) -> float:
    """Return the true class's output in standard deviations, averaged over the first, labelled, rows of `outputs`.

    It has less variance than the accuracy. It is the mean of two forms: with and without centring each class over the
    rows. The centred form ignores a constant bias, which calibration removes.
    """
    forms = (outputs, outputs - outputs.mean(0))
    scores = (
        form[: len(classes)].gather(1, classes[:, None]).mean() / (form.square().mean() + 1e-6).sqrt() for form in forms
    )
    return float(sum(scores)) / 2


def list_search_dimensions(intensities: Tensor) -> list[TransformAlternatives]:
    """Return the search space, largest effect first. `intensities` are (C, S) values in [0, 1] of the cohort.

    No transform depends on the statistics of one image, so an exported model treats the images of a batch separately.
    """
    low, high = torch.quantile(intensities, torch.tensor([0.005, 0.995]).to(intensities)).tolist()
    linear: TransformAlternatives = [(Contrast(0.5), Brightness(0.25))]
    if high - low < 0.8:  # `Contrast` is limited to a gain of 5, so it is applied twice.
        linear.insert(0, (Brightness(-low), *[Contrast(min(5, max(high - low, 1e-3) ** -0.5))] * 2))
    color: TransformAlternatives = []
    if len(intensities) == 3 and (intensities - intensities.mean(0)).abs().mean() > 0.01:
        gains = (intensities.mean() / intensities.mean(1).clamp_min(1e-3)).clamp_max(3)
        matrices = torch.full((3, 3), 1 / 3), torch.eye(3).flip(0), gains.diag()
        color = [(ColorMatrix(tuple(matrix.flatten().tolist())),) for matrix in matrices]
    factors: list[TransformAlternatives] = [
        [(Invert(1.0),)],
        color,
        linear,
        [(Rotate90(1),), (Rotate90(2),), (Rotate90(3),)],
        [(Zoom(0.6),), (Zoom(0.8),), (Zoom(1.3),)],
        [(Blur(0.7),), (Blur(1.5),), (Sharpen(1.5),)],
        [(Gamma(0.5),), (Gamma(2.0),)],
        [(Flip(1, 0),)],
    ]
    return [[(), *factor] for factor in factors]


def search_views(
    sample: CohortSample, image_count: int, candidate_count: int, progress: ProgressCallback
) -> list[View]:
    """Return up to `MAX_VIEW_COUNT` views, best first, after trying `candidate_count` on `image_count` images."""
    classes, outputs = sample.classes[:image_count], dict[View, Tensor]()
    factors = list_search_dimensions(
        torch.cat([case.sample.values[0, :, 0].cpu() for case in sample.cases[:image_count]], 1)
    )
    best_choices, best_score = [0] * len(factors), -torch.inf
    for factor_index, choice in _list_moves(factors):
        choices = [*best_choices[:factor_index], choice, *best_choices[factor_index + 1 :]]
        if (view := _create_view(factors, choices)) in outputs:
            continue
        if len(outputs) == candidate_count:
            break
        progress("Searching for views", len(outputs) / candidate_count)
        outputs[view] = sample.predict_view(view, image_count)
        score = compute_true_class_z_score(outputs[view], classes)
        if len(outputs) == 1 or score > best_score + _MIN_IMPROVEMENT * abs(best_score):
            best_choices, best_score = choices, score
    return select_ensemble(outputs, classes)


def select_ensemble(outputs: dict[View, Tensor], classes: Tensor) -> list[View]:
    """Add the view that gives the mean output the highest score, unless that is well below the best so far."""
    views: list[View] = []
    best_score = -torch.inf
    while len(views) < min(MAX_VIEW_COUNT, len(outputs)):
        total = sum(outputs[view] for view in views)
        scores = {
            view: compute_true_class_z_score(total + values, classes)
            for view, values in outputs.items()
            if view not in views
        }
        if scores[view := max(scores, key=scores.__getitem__)] < best_score - _ENSEMBLE_TOLERANCE * abs(best_score):
            break
        views, best_score = [*views, view], max(best_score, scores[view])
    return views


def _list_moves(factors: Sequence[TransformAlternatives]) -> Iterator[tuple[int, int]]:
    """Yield each alternative of each factor, in three passes."""
    for _ in range(3):
        yield from ((index, choice) for index, factor in enumerate(factors) for choice in range(len(factor)))


def _create_view(factors: Sequence[TransformAlternatives], choices: Sequence[int]) -> View:
    """The stretch comes first, because it is computed from the untransformed intensities."""
    inversion, color, linear, *others = (factor[choice] for factor, choice in zip(factors, choices, strict=True))
    return View(tuple(chain(linear, color, inversion, *others))).round_parameters()
