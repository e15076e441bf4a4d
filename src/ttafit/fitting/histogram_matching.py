"""Variants of a labelled case with the intensities of unlabelled ones, so that a view which suits it suits them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ttafit.core.image import Array
from ttafit.inference.case import Case

_QUANTILES = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
_LEVEL_COUNT = 1024
_GAMMA_JITTER, _GAIN_JITTER = 0.12, 0.08


def match_histogram(case: Case, reference: Case, rng: np.random.Generator) -> Case:
    """Return `case` with its quantiles at least halfway to those of `reference`, and a random gamma and gain."""
    source, fraction = _compute_quantiles(case), rng.uniform(0.5, 1)
    is_comparable = reference.channel_count == case.channel_count
    target = source + fraction * (_compute_quantiles(reference) - source) if is_comparable else source
    gamma, gain = np.exp(rng.normal(size=2) * (_GAMMA_JITTER, _GAIN_JITTER))
    curves = np.stack(list(map(_interpolate_curve, source, target)))
    tables = torch.from_numpy((curves**gamma * gain).clip(0, 1)).float().to(case.device)
    return replace(case, augmentation=partial(_apply_tables, tables))


def _compute_quantiles(case: Case) -> Array:
    return np.quantile(case.sample.values[0, :, 0].numpy(force=True), _QUANTILES, axis=1).T


def _interpolate_curve(source: Array, target: Array) -> Array:
    source, target = (values + np.arange(len(values)) * 1e-4 for values in (source, target))
    slope = np.clip((target[-1] - target[0]) / (source[-1] - source[0]), 1 / 3, 3)
    control_points = [source[0] - 1, *source, source[-1] + 1], [target[0] - slope, *target, target[-1] + slope]
    return np.interp(np.linspace(0, 1, _LEVEL_COUNT), *control_points).clip(0, 1)


def _apply_tables(tables: Tensor, image: Tensor) -> Tensor:
    offsets, clipped = (
        torch.arange(len(tables), device=tables.device)[:, None, None] * _LEVEL_COUNT + 0.5,
        image.clamp(0, 1),
    )
    indices = torch.add(offsets, clipped, alpha=_LEVEL_COUNT - 1).int()
    return (image - clipped).add_(tables.flatten().index_select(0, indices.flatten()).reshape(image.shape))
