"""The nine operations of the OSATTA paper, the sub-policies that combine them, and the sampling of views."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttafit.core.errors import InputError
from ttafit.policy.schema import SubPolicy
from ttafit.transforms import Blur, Brightness, Contrast, Flip, Gamma, ResizeCrop, Rotate90, Transform, View

MAX_PARAMETER_COUNT = 2
"""Each operation has at most this many parameters, and receives this many samples from U(-1, 1)."""


@dataclass(frozen=True)
class Operation:
    """One row of the paper's table.

    Attributes:
        create_transform: Maps parameters and noise, each (2,) or (2, N), to a transform that is differentiable in them.
        initial: The published initial parameters.
        bounds: The lowest and highest value of each parameter.
        neutral: The parameters at which, without noise, the transform is the identity.
    """

    create_transform: Callable[[Any, Any], Transform] | None
    initial: tuple[float, ...] = ()
    bounds: tuple[tuple[float, float], ...] = ()
    neutral: tuple[float, ...] = ()


def _define_random_magnitude(transform_class: Any, identity: float, noise_scale: float = 1.0) -> Operation:
    """The magnitude is identity + mean + noise_scale * |spread| * noise, clamped to the transform's range."""
    ((low, high),) = transform_class.get_ranges().values()

    def create_transform(parameters: Tensor, noise: Tensor) -> Transform:
        mean, spread = parameters
        return transform_class((identity + mean + noise_scale * spread.abs() * noise[0]).clamp(low, high))

    return Operation(create_transform, (0.0, 0.001), ((low - identity, high - identity), (-0.5, 0.5)))


OPERATIONS = {
    "gamma": _define_random_magnitude(Gamma, 1.0, 0.01),
    "blur": Operation(lambda parameters, _: Blur(parameters[0]), (1.0,), ((0.1, 3.0),), (0.1,)),
    "contrast": _define_random_magnitude(Contrast, 1.0),
    "brightness": _define_random_magnitude(Brightness, 0.0),
    "identity": Operation(None),
    "resize_crop": Operation(lambda parameters, noise: ResizeCrop(*parameters, *noise), (0.1, 0.1), ((-0.5, 0.5),) * 2),
    "horizontal_flip": Operation(lambda _, noise: Flip(left_right=(noise[0] > 0).int())),
    "vertical_flip": Operation(lambda _, noise: Flip(top_bottom=(noise[0] > 0).int())),
    "rotation": Operation(lambda _, noise: Rotate90((noise[0] > 0).int())),
}
_FIRST_ORIENTATION_INDEX = list(OPERATIONS).index("horizontal_flip")


def enumerate_sub_policies(slot_count: int, *, group_orientations: bool) -> list[SubPolicy]:
    """Return every subset of `slot_count` slots. With `group_orientations`, the flips and the rotation share one.

    Raises:
        InputError: `slot_count` exceeds the number of slots.
    """
    names = list(OPERATIONS)
    slots = [[name] for name in names]
    if group_orientations:
        slots[_FIRST_ORIENTATION_INDEX:] = [names[_FIRST_ORIENTATION_INDEX:]]
    if slot_count > len(slots):
        raise InputError(f"`operations` is {slot_count}, but this method has {len(slots)} operations. Lower it.")
    return [
        SubPolicy(parameters={name: OPERATIONS[name].initial for slot in subset for name in slot})
        for subset in combinations(slots, slot_count)
    ]


def pack_values(rows: Iterable[Mapping[str, Sequence[float]]]) -> Tensor:
    """Return (rows, operations, 2) from values by operation name. Missing values are 0."""
    return torch.tensor(
        [
            [[*row.get(name, ()), *[0.0] * MAX_PARAMETER_COUNT][:MAX_PARAMETER_COUNT] for name in OPERATIONS]
            for row in rows
        ]
    ).float()


def unpack_values(values: Tensor, names: Collection[str]) -> dict[str, tuple[float, ...]]:
    """Return the operations `names` of (operations, 2) `values`, each with one value for each of its parameters."""
    rows = zip(OPERATIONS.items(), values.tolist(), strict=True)
    return {name: tuple(row[: len(operation.initial)]) for (name, operation), row in rows if name in names}


def pack_parameters(sub_policies: Sequence[SubPolicy]) -> Tensor:
    """Return (sub-policies, operations, 2) parameters, which are neutral for operations that a sub-policy lacks.

    Raises:
        InputError: An operation is unknown, or has the wrong number of parameters.
    """
    for sub_policy in sub_policies:
        for name, values in sub_policy.parameters.items():
            if name not in OPERATIONS or len(values) != len(OPERATIONS[name].initial):
                raise InputError(
                    f"The policy's `tuning` has {name} = {values}, which is not a valid operation. Fit it again."
                )
    neutral = {name: operation.neutral for name, operation in OPERATIONS.items()}
    return pack_values(neutral | sub_policy.parameters for sub_policy in sub_policies)


def sample_noise(count: int, rng: np.random.Generator) -> Tensor:
    """Return (count, operations, 2). Unused operations get noise too, so that all sub-policies share it."""
    return torch.from_numpy(rng.uniform(-1, 1, (count, len(OPERATIONS), MAX_PARAMETER_COUNT))).float()


def create_view(names: Collection[str], parameters: Tensor, noise: Tensor) -> View:
    """Return the view of the operations `names`. `parameters` and `noise` are (operations, 2) or (operations, 2, N)."""
    return View(
        tuple(
            operation.create_transform(parameters[index], noise[index])
            for index, (name, operation) in enumerate(OPERATIONS.items())
            if name in names and operation.create_transform
        )
    )


def create_views(sub_policies: Sequence[SubPolicy], noise: Tensor) -> tuple[View, ...]:
    """Return one view for each row of `noise`. They cycle through `sub_policies`, so that any prefix is balanced."""
    parameters, count = pack_parameters(sub_policies), len(sub_policies)
    return tuple(
        create_view(sub_policies[index % count].parameters, parameters[index % count], row).round_parameters()
        for index, row in enumerate(noise)
    )
