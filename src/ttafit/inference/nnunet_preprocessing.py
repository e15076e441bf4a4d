"""nnU-Net's cropping, normalization and resampling of a case, by its own functions."""

from typing import Any

import numpy as np

from ttafit.core.card import ModelCard, NnUnetPreprocessing
from ttafit.core.errors import InputError
from ttafit.core.extras import import_extra
from ttafit.core.grid import BoundingBox
from ttafit.core.image import Array, Image
from ttafit.core.messages import format_exception
from ttafit.inference.grid_mapping import GridMapping, compute_target_shape


def preprocess_for_nnunet(image: Image, card: ModelCard, plans: NnUnetPreprocessing) -> tuple[Array, GridMapping]:
    """Return the network's (slices, C, H, W) input for `image`, which is in the model's axis order, and its mapping.

    Raises:
        InputError: A normalization scheme does not accept the image, or nnU-Net is not installed.
    """

    def import_module(name: str) -> Any:
        return import_extra(f"nnunetv2.preprocessing.{name}", "nnunet", image.source_name)

    data = np.nan_to_num(image.pixels.swapaxes(0, 1).astype(np.float32), False, 0, 0, 0)
    if len(data) != len(plans.schemes):
        raise InputError(
            f"{image.source_name}: it has {len(data)} channels, and the model was trained on {len(plans.schemes)}. "
            "Pass images with the channels of its dataset.json."
        )
    box, nonzero_mask = BoundingBox.from_shape(image.shape), np.zeros((1, *image.shape), np.int8)
    if data.any():
        data, nonzero_mask, bounds = import_module("cropping.cropping").crop_to_nonzero(data)
        box = BoundingBox.from_bounds(*zip(*bounds, strict=True))
    schemes = import_module("normalization.default_normalization_schemes")
    for channel, name, uses_mask, statistics in zip(data, plans.schemes, plans.use_mask, plans.statistics, strict=True):
        try:
            channel[:] = getattr(schemes, name)(uses_mask, statistics).run(channel, nonzero_mask[0])
        except (AssertionError, AttributeError) as error:
            raise InputError(
                f"{image.source_name}: nnU-Net's {name} failed ({format_exception(error)}). "
                "Pass images of the kind that the model was trained on."
            ) from error
    shape, nearest_axis = compute_target_shape(image, box.size, card), None
    if shape != box.size:
        # Without a spacing, a 2D image has the thick slice that nnU-Net's reader gives it.
        spacing = (image.spacing or (1, 1, 1)) if image.is_volume else (999, 1, 1)
        target_spacing = (*spacing[: 3 - len(card.spacing or ())], *(card.spacing or ()))
        resample = import_module("resampling.utils").recursive_find_resampling_fn_by_name(plans.resampling)
        arguments = {"force_separate_z": None, **plans.resampling_arguments}
        data = np.asarray(resample(data, shape, spacing, target_spacing, **arguments))
        select_axis = import_module("resampling.default_resampling").determine_do_sep_z_and_axis
        nearest_axis = select_axis(arguments["force_separate_z"], target_spacing, spacing)[1]
    return data.swapaxes(0, 1), GridMapping(box, shape, nearest_axis, plans.has_regions)
