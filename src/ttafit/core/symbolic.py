"""Sizes that are integers in eager mode and symbols under `torch.export`, so that one pipeline serves both."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting


def is_known(condition: Any) -> bool:
    """Return whether `condition` holds for certain. A condition on symbolic sizes does not, and adds no guard."""
    return not isinstance(condition, torch.SymBool) and bool(condition)


def convert_to_sizes(lengths: Tensor) -> tuple[int, ...]:
    """Return a vector of positive whole numbers as sizes."""
    sizes = tuple(lengths.long().tolist())
    for size in sizes if is_exporting() else ():
        torch._check(size >= 2)  # Removes the tracer's special cases. The ONNX graph also holds for size 1.
    return sizes


def find_flat_indices(mask: Tensor) -> Tensor:
    """Return the flat indices of the true elements of `mask`, and always index 0: ONNX cannot sample at no index."""
    return torch.nn.functional.pad(mask.flatten()[1:], (1, 0), value=True).nonzero()[:, 0]
