"""Sampling of the patches on which candidate views are compared."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ttafit.core.grid import BoundingBox
from ttafit.fitting.histogram_matching import match_histogram
from ttafit.fitting.patch_grid import PatchGrid
from ttafit.inference.case import Case
from ttafit.transforms import Rotate, Transform, Translate, Zoom

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_PREFERRED_CASE_PROBABILITY = 0.5
_VARIANT_COUNT, _MAX_VARIANT_VOXELS = 15, 2**25


@dataclass(frozen=True)
class Patch:
    """`weight` is its importance weight, and `jitter` is appended to every candidate view.

    With a `subsampling_offset`, `label` holds every other row and column, from that row and column.
    """

    case: Case
    region: BoundingBox
    label: Tensor
    weight: float = 1.0
    jitter: tuple[Transform, ...] = ()
    subsampling_offset: tuple[int, int] | None = None


type SamplePatches = Callable[[int], list[Patch]]


class PatchSampler:
    """Patches of the labelled cases, histogram-matched to `references` and jittered, and pseudo-labelled patches."""

    def __init__(
        self,
        grids: Sequence[PatchGrid],
        references: Sequence[Case],
        rng: np.random.Generator,
        *,
        rotates: bool,
        subsamples: bool,
    ) -> None:
        self._rng, self._rotates, self._subsamples = rng, rotates, subsamples
        self._cases = [(grid, self._create_variants(grid.labeled.case, references)) for grid in grids]
        self._sample_count, self._first_quantile = 0, rng.random()

    def _create_variants(self, case: Case, references: Sequence[Case]) -> list[Case]:
        count = min(_VARIANT_COUNT, max(2, _MAX_VARIANT_VOXELS // case.box.voxel_count))
        selected = (
            [references[i % len(references)] for i in self._rng.permutation(_VARIANT_COUNT).tolist()]
            if references
            else [case] * count
        )
        return [case, *(match_histogram(case, reference, self._rng) for reference in selected[:count])]

    def sample_patches(
        self,
        count: int,
        *,
        excluded_cases: Container[int] = (),
        preferred_case: int | None = None,
        pseudo_labeled: Sequence[Patch] = (),
        pseudo_fraction: float = 0.0,
    ) -> list[Patch]:
        """Return patches of the labelled cases but `excluded_cases`, and a `pseudo_fraction` from `pseudo_labeled`.

        `preferred_case` is sampled more often, so that searches which prefer different cases complement each other.
        """
        pseudo_count = int(count * pseudo_fraction + self._rng.random()) if pseudo_labeled else 0
        indices = self._rng.choice(len(pseudo_labeled), pseudo_count).tolist() if pseudo_count else []
        patches = [pseudo_labeled[index] for index in indices]
        patches += [self._sample_labeled_patch(excluded_cases, preferred_case) for _ in range(count - pseudo_count)]
        return list(map(self._subsample, patches)) if self._subsamples else patches

    def _subsample(self, patch: Patch) -> Patch:
        top, left = self._rng.integers(np.minimum(patch.region.size[1:], 2)).tolist()
        return replace(patch, label=patch.label[:, top::2, left::2], subsampling_offset=(top, left))

    def _sample_labeled_patch(self, excluded_cases: Container[int], preferred_case: int | None) -> Patch:
        self._sample_count += 1
        rng, cases = self._rng, [case for index, case in enumerate(self._cases) if index not in excluded_cases]
        grid, variants = cases[self._sample_count % len(cases)]
        if (
            preferred_case is not None
            and len(cases) > max(preferred_case, 1)
            and rng.random() < _PREFERRED_CASE_PROBABILITY
        ):
            grid, variants = cases[preferred_case]
        # Golden-ratio steps spread any few consecutive samples from empty patches to full ones.
        quantile = (self._first_quantile + self._sample_count * _GOLDEN_RATIO) % 1
        region, weight = grid.select_patch(quantile, rng.uniform(-0.25, 0.25, 3).tolist())
        zoom, angle, down, right = rng.normal(size=4).clip(-2, 2).tolist()
        jitter: tuple[Transform, ...] = (Zoom(math.exp(0.06 * zoom)),)
        if self._rotates:
            jitter = Zoom(math.exp(0.12 * zoom)), Rotate(6 * angle), Translate(0.05 * down, 0.05 * right)
        return Patch(variants[rng.integers(len(variants))], region, grid.labeled.read_label(region), weight, jitter)
