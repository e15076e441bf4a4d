"""The views that the search can reach. Each parameter is the identity at 0, and a step of 1 matters alike on all."""

import dataclasses
from dataclasses import Field, dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttafit import transforms as t
from ttafit.core.image import Array
from ttafit.fitting.search.checkpoint import Checkpoint
from ttafit.inference.case import Case
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.transforms.adaptive_intensity import compute_intensity_statistics
from ttafit.transforms.base import TRANSFORMS

_MAX_ZOOM = 1.7
_SCALAR_PARAMETERS = ("bias_field", "radius", "equalize", "stretch", "gamma", "gain", "offset", "sharpen")


@dataclass(frozen=True)
class SearchSpace:
    """Maps parameter vectors to views.

    Attributes:
        predictor: The model.
        case: The labelled case, whose intensities and spacing are the reference.
        has_fixed_field_of_view: Whether views keep the image's size, and so may rotate and translate it.
        bias_count: The number of class biases: one per foreground class, one for all, or none.
        fixed_transforms: Transforms that are not searched, such as a flip.
        standardization: A standardization that precedes the intensity curves.
        checkpoint: The scores of the vectors that were tried.
    """

    predictor: ViewPredictor
    case: Case
    has_fixed_field_of_view: bool
    bias_count: int
    fixed_transforms: tuple[t.Transform, ...] = ()
    standardization: t.IntensityStandardization | None = None
    checkpoint: Checkpoint = dataclasses.field(default_factory=Checkpoint)

    @cached_property
    def parameter_slices(self) -> dict[str, slice]:
        sizes = dict.fromkeys(_SCALAR_PARAMETERS, 1) | {"curve": 3, "color": 9 * (self.case.channel_count == 3)}
        sizes |= {"zoom": 1, "aspect": 1, "depth": int(self.predictor.inferer.spatial_dims == 3)}
        sizes |= {
            "rotate": self.has_fixed_field_of_view,
            "translate": 2 * self.has_fixed_field_of_view,
            "bias": self.bias_count,
        }
        for transform_class, searched in self._registered_parameters.items():
            sizes |= {f"{transform_class.tag}.{field.name}": torch.tensor(field.default).numel() for field in searched}
        return {
            name: slice(end - size, end)
            for (name, size), end in zip(sizes.items(), accumulate(sizes.values()), strict=True)
            if size
        }

    def create_vector(self, **values: float) -> Array:
        vector = np.zeros(max(index.stop for index in self.parameter_slices.values()))
        for name, value in values.items():
            vector[self.parameter_slices[name]] = value
        return vector

    def sample_vector(self, deviation: float, rng: np.random.Generator) -> Array:
        """Return a vector with random values of the scalar intensity parameters and the zoom."""
        return self.create_vector(**{name: rng.normal(0, deviation) for name in (*_SCALAR_PARAMETERS, "zoom")})

    def create_view(self, vectors: Array) -> t.View:
        """Return the view of one vector, or for (N, parameters) a view with N values of each parameter."""
        tensor = torch.from_numpy(vectors).float()
        values = {name: tensor[..., index] for name, index in self.parameter_slices.items()}

        def scale_linearly(name: str, step: float, low: float = -1.0, high: float = 1.0) -> Tensor:
            return (step * values[name][..., 0]).clamp(low, high)

        def scale_exponentially(name: str, step: float, limit: float = 4.0) -> Tensor:
            return (step * values[name][..., 0]).exp().clamp(1 / limit, limit)

        transforms: list[t.Transform] = [
            t.Sharpen(scale_linearly("sharpen", 0.4, high=4), 1.2),  # First, so that N images share one blurred copy.
            t.BiasFieldCorrection(
                scale_linearly("bias_field", 0.25, -0.5, 1.5),
                16 * scale_exponentially("radius", 0.4),
                self._mean_intensity,
            ),
        ]
        transforms += [t.ColorMatrix(torch.eye(3).flatten() + 0.12 * values["color"])] if "color" in values else []
        transforms += [self.standardization] if self.standardization else []
        transforms += [
            *self._target_spacing,
            *self.fixed_transforms,
            t.HistogramEqualization(scale_linearly("equalize", 0.15, -0.5)),
            t.ContrastStretch(scale_exponentially("stretch", 0.25, 10)),
            t.Gamma(scale_exponentially("gamma", 0.25)),
            t.IntensityCurve(0.04 * values["curve"]),
            t.Contrast(scale_exponentially("gain", 0.12)),
            t.Brightness(scale_linearly("offset", 0.05)),
            *(_create_transform(*entry, values) for entry in self._registered_parameters.items()),
            t.Zoom(
                scale_exponentially("zoom", 0.1, 2.5).clamp(max=_MAX_ZOOM),
                scale_exponentially("aspect", 0.05, 2),
                scale_exponentially("depth", 0.1, 2) if "depth" in values else 1.0,
            ),
        ]
        if self.has_fixed_field_of_view:
            down, right = (0.02 * values["translate"]).clamp(-0.3, 0.3).unbind(-1)
            transforms += [
                t.Rotate(scale_linearly("rotate", 4, -90, 90)),
                t.Translate(down, right),
                t.CropToInputSize(1),
            ]
        if "bias" in values:
            foreground_count = len(self.predictor.model.classes) - 1
            transforms.append(t.ClassBias((0.6 * values["bias"]).expand(*tensor.shape[:-1], foreground_count)))
        return t.View(tuple(transforms))

    def add_standardization(self, vector: Array, robustness: float) -> "SearchSpace":
        """Return a space that gives every case the level and contrast which the labelled case has under `vector`."""
        classes = t.BiasFieldCorrection, t.ColorMatrix
        preceding = t.View(tuple(step for step in self.create_view(vector).transforms if isinstance(step, classes)))
        level, deviation, noise = compute_intensity_statistics(preceding.transform_sample(self.case.sample), robustness)
        color = tuple((level.flatten() if level.numel() == 3 else level.mean().expand(3)).tolist())
        return replace(
            self, standardization=t.IntensityStandardization(1.0, color, float(deviation), float(noise), robustness)
        )

    @cached_property
    def _registered_parameters(self) -> dict[type[t.Transform], list[Field[Any]]]:
        """The parameters that users' transforms declare with a `search_step`."""
        searched = {
            cls: [field for field in fields(cls) if field.metadata["search_step"]] for cls in TRANSFORMS.values()
        }
        return {transform_class: entries for transform_class, entries in searched.items() if entries}

    @cached_property
    def _mean_intensity(self) -> float:
        return float(self.case.sample.values.mean())

    @cached_property
    def _target_spacing(self) -> list[t.Transform]:
        """Resamples other cases to the labelled case's spacing. An external command does so itself."""
        depth, height, width = self.case.grid.spacing.tolist()
        return (
            [t.TargetSpacing(height, width, depth)] if height and not self.predictor.inferer.requires_whole_case else []
        )


def _create_transform(
    transform_class: type[t.Transform], searched: list[Field[Any]], values: dict[str, Tensor]
) -> t.Transform:
    parameters = {}
    for field in searched:
        value = (
            torch.tensor(field.default) + field.metadata["search_step"] * values[f"{transform_class.tag}.{field.name}"]
        )
        parameters[field.name] = (value if isinstance(field.default, tuple) else value[..., 0]).clamp(
            *field.metadata["range"]
        )
    return transform_class(**parameters)
