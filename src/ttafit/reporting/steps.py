"""The model's input and output after each transform of a view."""

from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch

from ttafit.core.grid import BoundingBox
from ttafit.core.image import Array
from ttafit.inference.case import Case
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest, apply_view, plan_view
from ttafit.inferers import Inferer
from ttafit.io.bitmask import flatten_bitmask
from ttafit.reporting.overlays import blend_mask, compute_display_size, render_image, render_mask
from ttafit.tasks.aggregation import decode_labels
from ttafit.transforms import View

_SIDE_LENGTH = 256
_PATCH_LENGTH, _MAX_UNCROPPED_LENGTH, _PATCH_DEPTH = 320, 544, 32


@dataclass(frozen=True)
class TransformStep:
    """`overlay` is `model_input` with the model's output for it."""

    description: str
    model_input: PIL.Image.Image
    overlay: PIL.Image.Image


@torch.no_grad()
def render_transform_steps(predictor: ViewPredictor, case: Case, view: View, foreground: Array) -> list[TransformStep]:
    """Render each step of `view` on the slice or patch of `case` that contains most of `foreground`."""
    stages, inferer = [("original", View()), *view.list_stages()], predictor.inferer
    region, relative_depth = _select_region(inferer, case, foreground)
    plans = [plan_view(ViewRequest(case, region, stage, (0, 0, 0), is_patch=True), inferer) for _, stage in stages]
    batches = [apply_view(plan, inferer.requires_whole_case) for plan in plans]
    outputs, steps = inferer.infer_batches(batches, predictor.run_network), []
    for (description, stage), plan, batch, output in zip(stages, plans, batches, outputs, strict=True):
        index = min(int(relative_depth * len(output)), len(output) - 1)
        size = compute_display_size(output.shape[2:], tuple(plan.grid.voxel_size[1:].tolist()), _SIDE_LENGTH)
        pixels = (batch.pixels[index] - case.normalization.offset) / case.normalization.gain
        image = render_image(pixels.numpy(force=True), size)
        class_indices = decode_labels(stage.adjust_prediction(output))[index].numpy(force=True)
        if predictor.model.card.task == "multilabel":
            class_indices = flatten_bitmask(class_indices)
        steps.append(TransformStep(description, image, blend_mask(image, render_mask(class_indices, size))))
    return steps


def _select_region(inferer: Inferer, case: Case, foreground: Array) -> tuple[BoundingBox, float]:
    """Return a region, and the relative depth in it of the slice to show."""
    shape = np.array(case.shape)
    index = int(foreground.sum((1, 2)).argmax()) if foreground.any() else len(foreground) // 2
    points = np.argwhere(foreground[index])
    center = np.array([index, *(np.median(points, 0) if len(points) else np.divide(foreground.shape[1:], 2))])
    center = (center * shape / foreground.shape).astype(int)
    default_size = (
        _PATCH_DEPTH if inferer.spatial_dims == 3 else 1,
        *(shape[1:] if shape[1:].max() <= _MAX_UNCROPPED_LENGTH else [_PATCH_LENGTH] * 2),
    )
    size = shape if inferer.requires_whole_case else np.minimum(shape, inferer.window_size or default_size)
    start = (center - size // 2).clip(0, shape - size)
    return BoundingBox.create(start, size), (center[0] - start[0] + 0.5) / size[0]
