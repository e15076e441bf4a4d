"""Reproducible training on a CUDA device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_deterministic_algorithms(device: str) -> Iterator[None]:
    """Some backward passes on CUDA sum in an arbitrary order by default, so one seed would give different results."""
    if not device.startswith("cuda") or torch.are_deterministic_algorithms_enabled():
        yield
        return
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]
