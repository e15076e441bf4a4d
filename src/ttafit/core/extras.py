"""Import of optional dependencies on first use."""

import importlib
from typing import Any

from ttafit.core.errors import InputError


def import_extra(module_name: str, extra: str, requester: object) -> Any:
    """Import `module_name`, or raise an `InputError` that names `requester` and the `extra` to install."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{requester}: this requires {module_name}, which is not installed. "
            f'Reinstall ttafit with its `{extra}` extra, such as `uv tool install ".[{extra}]"` in a clone.'
        ) from error
