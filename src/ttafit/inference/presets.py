"""Test-time augmentation that needs no fit."""

import zlib

import numpy as np

from ttafit.inference.case import Case
from ttafit.transforms import Flip, Rotate, Rotate90, Transform, View, Zoom

RANDOM_VIEW_COUNT = 16
FLIPS = (View(), View((Flip(1, 0),)), View((Flip(0, 1),)), View((Flip(1, 1),)))
D4 = (*FLIPS, *(View((*view.transforms, Rotate90(1))) for view in FLIPS))
FIXED_PRESETS = {"flips": FLIPS, "d4": D4}


def sample_case_views(case: Case, count: int, seed: int) -> tuple[View, ...]:
    """Return the identity view and `count` - 1 random views. They depend on the case's content, not on its file."""
    intensities = case.sample.values.mean(1).flatten()[:64]
    case_seed = zlib.crc32((intensities > intensities.mean()).numpy(force=True).tobytes())
    rngs = (np.random.default_rng([seed, case_seed, index]) for index in range(1, count))
    return View(), *(sample_random_view(rng, with_flips=not case.image.is_volume) for rng in rngs)


def sample_random_view(rng: np.random.Generator, *, with_flips: bool = True) -> View:
    """Return each flip, a rotation and a zoom with probability one half (Rosello and others)."""
    left_right, top_bottom, has_rotation, has_zoom = (rng.random(4) < 0.5).tolist()
    is_selected: dict[Transform, bool] = {
        Flip(int(left_right), int(top_bottom)): with_flips and (left_right or top_bottom),
        Rotate(rng.uniform(-45, 45)): has_rotation,
        Zoom(rng.uniform(0.8, 1.2)): has_zoom,
    }
    return View(tuple(transform for transform, selected in is_selected.items() if selected))
