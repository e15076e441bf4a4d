"""The predictor of `binarize`: views selected per page, and the layout regions that the network cannot classify."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import PIL.Image
import torch

from ttafit.core.grid import BoundingBox
from ttafit.core.image import Array
from ttafit.documents.layout import LayoutRegion, find_layout_regions
from ttafit.documents.morphology import erode_array
from ttafit.documents.page_statistics import is_negative, select_zoom
from ttafit.inference.case import Case
from ttafit.inference.predictor import Predictor
from ttafit.models.model import Model
from ttafit.policy.migrations import VERSION_1_PAGE_MODEL
from ttafit.policy.policy import Policy
from ttafit.tasks.base import Prediction
from ttafit.transforms import Invert, View, Zoom

_BAND_HEIGHT = 128
_MAX_LAYOUT_PIXELS = 2**24


def uses_page_analysis(model: Model, policy: Policy) -> bool:
    """Return whether `model` is the bundled one, and `policy` is not of version 1, whose results must not change."""
    return model.name == "pages" and not (policy.model and policy.model.name == VERSION_1_PAGE_MODEL)


def read_luminance(case: Case) -> Array:
    """Return the normalized page as 8-bit luminance (H, W), converting it in bands to bound the memory."""
    bands = case.box.split((1, _BAND_HEIGHT, case.shape[2]))
    return torch.cat(
        [case.read_region(band)[0].mean(0).clamp_(0, 1).mul_(255).round_().byte() for band in bands]
    ).numpy(force=True)


def prepend_transforms(policy: Policy, *, is_inverted: bool, zoom: float) -> Policy:
    transforms = (*[Invert(1.0)] * is_inverted, *[Zoom(zoom)] * (zoom != 1))
    return policy.replace(views=[View((*transforms, *view.transforms)) for view in policy.views])


def upsample_region(region: LayoutRegion, factor: int, shape: tuple[int, ...]) -> LayoutRegion:
    """Return `region` on a page of `shape` that is `factor` times larger than the one that it was found on."""
    top, left = (axis.start * factor for axis in region.box)
    mask = region.mask.repeat(factor, 0).repeat(factor, 1)[: shape[0] - top, : shape[1] - left]
    return replace(region, box=(slice(top, top + mask.shape[0]), slice(left, left + mask.shape[1])), mask=mask)


@dataclass(frozen=True)
class PagePredictor(Predictor):
    """Binarizes pages of any resolution and polarity with the bundled model.

    A policy that was fitted on a collection determines the scale and the polarity of its pages itself, so its views
    are used unchanged.
    """

    def predict_cases(self, pairs: Sequence[tuple[Case, Policy]]) -> list[Prediction]:
        return [self._predict_page(case, policy) for case, policy in pairs]

    def _run_pipeline(self, case: Case, policy: Policy) -> Prediction:
        return super().predict_cases([(case, policy)])[0]

    def _predict_page(self, case: Case, policy: Policy) -> Prediction:
        luminance = read_luminance(case)
        if is_inverted := is_negative(luminance):
            np.invert(luminance, out=luminance)
        zoom = select_zoom(luminance)
        block_policy = Policy() if policy.model else policy
        if not policy.model:
            policy = prepend_transforms(policy, is_inverted=is_inverted, zoom=zoom)
        block_policy = prepend_transforms(block_policy, is_inverted=not is_inverted, zoom=zoom)
        prediction = self._run_pipeline(case, policy)

        ink = prediction.labels[0].numpy()
        layout_factor = max(round(1 / zoom), math.ceil(math.sqrt(luminance.size / _MAX_LAYOUT_PIXELS)))
        for reduced_region in find_layout_regions(np.asarray(PIL.Image.fromarray(luminance).reduce(layout_factor))):
            region = upsample_region(reduced_region, layout_factor, luminance.shape)
            if region.category == "reverse_video":
                box = BoundingBox((0, region.box[0].start, region.box[1].start), (1, *region.mask.shape))
                block_ink = self._run_pipeline(case.crop(box), block_policy).labels[0].numpy()
                # The paper around the block is dark in the inverted view.
                region_ink = block_ink & erode_array(region.mask, 4 * layout_factor)
            else:
                region_ink = luminance[region.box] <= region.threshold
            if region.category == "photograph":  # Keeps captions, and the text of a clipping that was taken for one.
                region_ink |= ink[region.box] != 0
            np.copyto(ink[region.box], region_ink, where=region.mask)
        return prediction
