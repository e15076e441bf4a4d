"""Labelled pages as patches for training and validation."""

from dataclasses import dataclass
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from ttafit.core.errors import InputError
from ttafit.core.grid import BoundingBox, Grid
from ttafit.inference.dataset import LabeledCase
from ttafit.inference.presets import sample_random_view
from ttafit.transforms import View
from ttafit.transforms.affine import invert_affine
from ttafit.transforms.resampling import resample

PATCH_SIZE = 256
_MIN_INK_FRACTION = 0.02
_VALIDATION_FRACTION, _MAX_VALIDATION_PATCHES = 0.2, 24


@dataclass(frozen=True)
class Patch:
    page: LabeledCase
    region: BoundingBox

    @property
    def has_ink(self) -> bool:
        return bool(np.mean(self.page.label[self.region.slices] == 1) >= _MIN_INK_FRACTION)

    def read_tensor(self, rng: np.random.Generator | None = None) -> Tensor:
        """Return RGB and ink as (1, 4, PATCH_SIZE, PATCH_SIZE). With `rng`, apply a random flip, rotation and zoom."""
        ink = (self.page.read_label(self.region) == 1)[:, None].to(self.page.case.device, torch.float32)
        shape, view = (1, PATCH_SIZE, PATCH_SIZE), sample_random_view(rng) if rng else View()
        matrix, _ = view.compute_affine(Grid.create(shape))
        return resample(torch.cat([self.page.case.read_region(self.region), ink], 1), invert_affine(matrix), shape)


def split_patches(pages: list[LabeledCase], patch_count: int | None) -> tuple[list[Patch], list[Patch]]:
    """Return the training patches and the validation patches.

    Training uses the first `patch_count` patches with ink, in reading order, or all patches if it is None. Validation
    uses the last fifth of the pages, or of a single page's patches. A single patch serves both purposes.
    """
    groups = list(map(_extract_patches, pages))
    if len(groups) == 1 and len(groups[0]) > 1:
        groups = [[patch] for patch in groups[0] if patch.has_ink]
    split_index = max(1, len(groups) - max(1, round(_VALIDATION_FRACTION * len(groups))))
    training, validation = list(chain(*groups[:split_index])), list(chain(*groups[split_index:]))
    if not (ink_patches := [patch for patch in training if patch.has_ink]):
        raise InputError(
            f"{pages[0].name}: no training patch of {PATCH_SIZE} × {PATCH_SIZE} pixels has {_MIN_INK_FRACTION:.0%} "
            "ink or more. Pass pages with more text."
        )
    training = ink_patches[:patch_count] if patch_count else training
    validation = validation or training
    return training, validation[:: -(-len(validation) // _MAX_VALIDATION_PATCHES)]


def _extract_patches(page: LabeledCase) -> list[Patch]:
    tops, lefts = (
        sorted({max(0, min(start, length - PATCH_SIZE)) for start in range(0, length, PATCH_SIZE)})
        for length in page.case.shape[1:]
    )
    return [
        Patch(page, BoundingBox((0, top, left), (1, PATCH_SIZE, PATCH_SIZE)).expand((0, 0, 0), page.case.box))
        for top, left in product(tops, lefts)
    ]
