"""The progress callback of long-running functions."""

from collections.abc import Callable

type ProgressCallback = Callable[[str, float], None]
"""Called with the name of the current stage and the completed fraction, from 0 to 1."""


def ignore_progress(stage: str, fraction: float) -> None:
    """The default `ProgressCallback`."""
