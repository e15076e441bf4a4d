"""Formatting of values and library errors for messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


def format_count(count: int, noun: str) -> str:
    """Return "1 case", "2 cases" or "1,000 patches"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def format_exception(error: BaseException) -> str:
    """Return a library's error as one line, to quote in a message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split())[:400].rstrip(".") or type(error).__name__


def suggest_close_match(text: str, choices: Iterable[str]) -> str:
    """Return a parenthesis that names the choice most similar to `text`, or "" if none is similar."""
    matches = difflib.get_close_matches(text, list(choices), 1)
    return f" (did you mean `{matches[0]}`?)" if matches else ""


def format_validation_error(error: ValidationError, valid_keys: Iterable[str]) -> str:
    """Return the most informative entry of `error` as one clause."""
    # A misspelt key is also reported as a missing key, which is less informative.
    entry = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
    location = ".".join(map(str, entry["loc"]))
    if entry["type"] == "extra_forbidden":
        return f"unknown key `{location}`{suggest_close_match(location, valid_keys)}"
    message = entry["msg"].removeprefix("Value error, ")
    return f"`{location}`: {message}" if location else message
