"""The public `Policy` class, and its JSON file."""

from __future__ import annotations

import html
import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception, format_validation_error
from ttafit.io.atomic import check_output_path, write_atomically
from ttafit.policy.description import describe_policy
from ttafit.policy.migrations import VERSION, migrate_policy
from ttafit.policy.schema import PolicySchema

FORMAT = "ttafit-policy"
_TRANSFORM_OR_NUMBER_LIST = re.compile(r'\{\n +"transform": [^{}]*\}|\[\n[-+\d.e,\s]*\]')

type PolicySource = Policy | str | os.PathLike[str]


class Policy(PolicySchema):
    """Views, and how their predictions are aggregated and post-processed. `Policy()` is the baseline."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a policy of any released format version.

        Raises:
            InputError: `path` cannot be read, is not a valid policy, or has a newer format.
        """
        try:
            fields = json.loads(Path(path).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(
                f"{path}: cannot be read as JSON ({format_exception(error)}). Pass a file that `ttafit fit` wrote."
            ) from error
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT or "views" not in fields:
            raise InputError(f"{path}: this is not a ttafit policy. Pass a file that `ttafit fit` wrote.")
        try:
            return cls.model_validate(migrate_policy(fields, fields.pop("version", None)))
        except ValidationError as error:
            cause = format_validation_error(error, cls.model_fields)
            raise InputError(f"{path}: {cause}. Correct it, or fit the policy again.") from error
        except ValueError as error:
            raise InputError(f"{path}: {error}. Upgrade ttafit, or fit the policy again.") from error

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write it to `path` atomically.

        Raises:
            InputError: `path` cannot be written, or is a file other than a policy and `force` is false.
        """
        check_policy_path(Path(path), force=force)
        write_atomically(Path(path), self.to_json().encode())

    def replace(self, **fields: Any) -> Policy:
        """Return a copy with `fields` changed. Raise `InputError` if a value is invalid."""
        try:
            return type(self).model_validate(dict(self) | fields)
        except ValidationError as error:
            cause = format_validation_error(error, type(self).model_fields)
            raise InputError(f"{cause}. Correct that option.") from error

    def to_json(self) -> str:
        """Return the text of its file, with one line for each transform and each list of numbers."""
        text = json.dumps({"format": FORMAT, "version": VERSION, **self.model_dump(mode="json")}, indent=2)
        return _TRANSFORM_OR_NUMBER_LIST.sub(lambda m: re.sub(r"\n *", "", m[0].replace(",\n", ", \n")), text) + "\n"

    def describe(self) -> str:
        """Return a summary of its steps, its scores and its cost."""
        return "\n".join(f"{title}:\n  " + "\n  ".join(lines) for title, lines in describe_policy(self).items())

    def __str__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        return "".join(
            f"<b>{html.escape(title)}</b><ul>{''.join(f'<li>{html.escape(line)}</li>' for line in lines)}</ul>"
            for title, lines in describe_policy(self).items()
        )


def check_policy_path(path: Path, *, force: bool = False) -> None:
    check_output_path(path, FORMAT.encode(), "policy", force=force)


def load_policy(source: PolicySource) -> Policy:
    return source if isinstance(source, Policy) else Policy.load(source)
