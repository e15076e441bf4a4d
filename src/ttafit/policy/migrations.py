"""Conversion of stored policies to the current format version."""

from collections.abc import Callable
from typing import Any

VERSION = 2
VERSION_1_PAGE_MODEL = "pages-v1"

type PolicyFields = dict[str, Any]


def _migrate_from_version_1(fields: PolicyFields) -> PolicyFields:
    """Version 2 only adds fields, whose defaults keep the results of version 1. It renames the bundled model."""
    if isinstance(model := fields.get("model"), dict) and model.get("name") == "pages":
        return fields | {"model": model | {"name": VERSION_1_PAGE_MODEL}}
    return fields


_MIGRATIONS: dict[int, Callable[[PolicyFields], PolicyFields]] = {1: _migrate_from_version_1}


def migrate_policy(fields: PolicyFields, version: object) -> PolicyFields:
    """Return the `fields` of a policy of format `version` in the current format. Raise `ValueError` if unknown."""
    if not isinstance(version, int | float) or version not in range(1, VERSION + 1):
        raise ValueError(f"its format is version {version!r}, and this ttafit reads versions 1 to {VERSION}")
    for step in range(int(version), VERSION):
        fields = _MIGRATIONS[step](fields)
    return fields
