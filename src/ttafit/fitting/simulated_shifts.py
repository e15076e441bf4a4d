"""Copies of the labelled cases as another scan of the cohort might look."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from ttafit import transforms as t
from ttafit.fitting.evaluation_set import EvaluationCase
from ttafit.fitting.histogram_matching import match_histogram
from ttafit.inference.case import Case


def simulate_shifts(
    cases: Sequence[EvaluationCase], cohort: Sequence[Case], count: int, rng: np.random.Generator, *, rotates: bool
) -> list[EvaluationCase]:
    """Return `count` copies of `cases`, each with the histogram of a case of `cohort` and a random perturbation.

    The perturbation follows each view, so that no view can undo it. Consecutive copies get opposite ones.
    """
    references, copies, draws = [cohort[index] for index in rng.permutation(len(cohort)).tolist()], [], np.zeros(5)
    for index, case in enumerate(islice(cycle(cases), count)):
        draws = -draws if index % 2 else rng.choice([-1, 1], 5) * rng.uniform(0.5, 1, 5)
        gamma, gain, sharpness, zoom, angle = draws.tolist()
        perturbation: tuple[t.Transform, ...] = (
            t.Sharpen(0.8 * sharpness, 1.2),
            t.Gamma(math.exp(0.25 * gamma)),
            t.Contrast(math.exp(0.15 * gain)),
        )
        if rotates:
            perturbation += t.Zoom(math.exp(0.15 * zoom)), t.Rotate(10 * angle), t.CropToInputSize(1)
        source = case.cache.case
        matched = match_histogram(source, references[index % len(references)] if references else source, rng)
        copies.append(replace(case, cache=replace(case.cache, case=matched, predictions={}, perturbation=perturbation)))
    return copies
