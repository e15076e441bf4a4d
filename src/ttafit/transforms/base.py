"""The base classes of transforms: parameters, serialization, and one subclass for each stage of a view."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ttafit.core.grid import Grid
from ttafit.core.registry import Registry

type Value = float | Tensor
"""A number, or a tensor: a scalar for gradients, or one value for each image of a batch."""
type Values = tuple[float, ...] | Tensor
type IlluminationField = Callable[[Callable[[Tensor], Tensor]], Tensor]
"""Evaluates a function of the untransformed case's smoothed intensities at the voxels being transformed."""
type IntensityFunction = Callable[[Tensor, IlluminationField], Tensor]


def define_parameter(identity: Any, low: float, high: float, *, search_step: float = 0.0) -> Any:
    """Declare a field of a transform.

    Args:
        identity: The default, at which the transform changes nothing.
        low: The smallest valid value.
        high: The largest valid value.
        search_step: A change with a small but visible effect. If it is set, the default search fits this parameter.
    """
    return field(default=identity, metadata={"range": (low, high), "search_step": search_step})


def broadcast_parameter(value: Value) -> Value:
    """Return a parameter in a shape that broadcasts over (N, C, H, W)."""
    return value.reshape(-1, 1, 1, 1) if isinstance(value, Tensor) else value


def convert_parameter(value: Value | Values, reference: Tensor) -> Tensor:
    """Return a parameter as a tensor with the dtype and device of `reference`."""
    return (value if isinstance(value, Tensor) else torch.tensor(value)).to(reference)


def format_change(change: Value, increase: str, decrease: str, *, min_change: float = 0.03) -> str:
    """Return `increase` or `decrease` by the sign of `change`, formatted with its magnitude, or "" if it is small."""
    value = float(change)
    return "" if abs(value) < min_change else (increase if value > 0 else decrease).format(abs(value))


class Transform:
    """A frozen dataclass whose fields come from `define_parameter`. `tag` names it in policy files."""

    tag: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def describe(self) -> str:
        """Return its effect in words, or "" if that is too small to mention."""
        return "" if self == type(self)() else self.tag.replace("_", " ")

    @classmethod
    def get_ranges(cls) -> dict[str, tuple[float, float]]:
        return {entry.name: entry.metadata["range"] for entry in fields(cls)}

    @property
    def has_tensor_parameters(self) -> bool:
        return any(isinstance(value, Tensor) for value in vars(self).values())

    def move_to(self, device: torch.device) -> Self:
        moved = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **moved) if moved else self

    def round_parameters(self) -> Self:
        """Return it with Python numbers of four decimals within their ranges, as a policy stores them."""
        parameters = {}
        for name, (low, high) in self.get_ranges().items():
            value, identity = getattr(self, name), getattr(type(self), name)
            numbers = value.tolist() if isinstance(value, Tensor) else value
            numbers = numbers if isinstance(numbers, Sequence) else [numbers]
            rounded = [round(min(max(number, low), high), 4) + 0.0 for number in numbers]
            parameters[name] = tuple(rounded) if isinstance(identity, tuple) else type(identity)(rounded[0])
        return type(self)(**parameters)

    def to_json(self) -> dict[str, Any]:
        return {"transform": self.tag} | {
            name: value if isinstance(value, int) else torch.as_tensor(value, dtype=torch.float64).tolist()
            for name, value in vars(self).items()
        }

    @staticmethod
    def from_json(entry: Mapping[str, Any]) -> Transform:
        """Return the transform that `to_json` wrote. Raise `ValueError` for an unknown tag or an invalid parameter."""
        parameters = dict(entry)
        transform_class = TRANSFORMS.get(tag := str(parameters.pop("transform", None)))
        ranges = transform_class.get_ranges()
        for name, value in parameters.items():
            if name not in ranges:
                raise ValueError(f"{tag} has no parameter {name!r}")
            (low, high), identity = ranges[name], getattr(transform_class, name)
            numbers = value if isinstance(value, list) else [value]
            length = len(identity or numbers) if isinstance(identity, tuple) else None
            if (len(value) if isinstance(value, list) else None) != length or not all(
                isinstance(number, int | float) and low <= number <= high for number in numbers
            ):
                raise ValueError(f"{tag}.{name} must be {length or 1} number(s) from {low} to {high}, not {value!r}")
            if isinstance(identity, int) and value % 1:
                raise ValueError(f"{tag}.{name} must be an integer, not {value!r}")
            parameters[name] = tuple(value) if isinstance(value, list) else value
        return transform_class(**parameters)


TRANSFORMS = Registry[type[Transform]]("transform", "ttafit.transforms")
register_transform = TRANSFORMS.register


@dataclass(frozen=True)
class IntensitySample:
    """`values` are (1, C, 1, S) voxels from the whole case. Statistics come from them, so that regions do not show."""

    values: Tensor
    illumination: IlluminationField


class IntensityTransform(Transform, ABC):
    """Changes intensities in [0, 1], from voxels at most `kernel_radius` away.

    It `is_curve` if each output value depends only on the input value of the same voxel and channel.
    """

    is_curve: ClassVar[bool] = False
    kernel_radius: ClassVar[int] = 0

    @abstractmethod
    def apply_intensity(self, image: Tensor, illumination: IlluminationField) -> Tensor:
        """Return the transformed (N, C, H, W) `image`, which must not be modified."""


class AdaptiveIntensityTransform(Transform, ABC):
    """Changes intensities by statistics of each case."""

    is_curve: ClassVar[bool] = False
    kernel_radius: ClassVar[int] = 0

    @abstractmethod
    def build_intensity_function(self, sample: Tensor) -> IntensityFunction:
        """`sample` is (N or 1, C, 1, S) voxels of the case, after the preceding transforms."""


class SpatialTransform(Transform, ABC):
    """Moves voxels. A view multiplies the matrices of all of them, and resamples once."""

    @property
    def is_cropping(self) -> bool:
        """Whether the model's input is limited to the output grid, although the model could take more."""
        return False

    @abstractmethod
    def compute_affine(self, grid: Grid) -> tuple[Tensor, Grid]:
        """Return a (N or 1, 4, 4) matrix in millimetres about the centre of `grid`, and the output grid."""


class OutputTransform(Transform, ABC):
    """Changes the model's probabilities after they are mapped back to the case's grid."""

    @abstractmethod
    def adjust_prediction(self, probabilities: Tensor) -> Tensor:
        """Return the adjusted (N, classes, H, W) `probabilities`, which must not be modified."""
