"""Atomic file writes, and checks of output paths that run before any work."""

import os
import tempfile
from pathlib import Path

from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception

_SIGNATURE_SEARCH_LENGTH = 512


def make_write_error(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be written ({format_exception(error)}). Free space or pass another output path.")


def write_atomically(path: Path, content: bytes, *, partial_name: str | None = None) -> None:
    """Write `content` to a hidden file and rename that to `path`. Raises `InputError` on failure.

    A caller that holds a lock passes a fixed `partial_name`, so that its next run reuses the file of a killed run.
    """
    partial_path = path.with_name(partial_name or f".ttafit-{os.getpid()}-{id(content):x}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial_path.write_bytes(content)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    except OSError as error:
        raise make_write_error(path, error) from error


def check_writable(path: Path) -> None:
    """Raise `InputError` unless the file `path` and its missing directories can be created. Nothing is left behind."""
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not os.path.isdir(directory):  # noqa: PTH112  # Path.is_dir raises for an overlong name on Python 3.12.
        cause = "a broken symbolic link" if directory.is_symlink() and not directory.exists() else "a file"
        raise InputError(f"{path}: {directory} is {cause}, not a directory. Pass another output path.")
    try:
        # Only an attempt detects read-only mounts, access control lists, a full disk and invalid names.
        with tempfile.TemporaryDirectory(prefix=".ttafit-", dir=directory) as probe_directory:
            probe_path = Path(
                probe_directory, *(part for part in path.absolute().relative_to(directory).parts if part != "..")
            )
            probe_path.parent.mkdir(parents=True, exist_ok=True)
            probe_path.write_text("ttafit")
    except OSError as error:
        raise make_write_error(path, error) from error


def check_output_path(path: Path, signature: bytes, file_type: str, *, force: bool = False) -> None:
    """Raise `InputError` unless `path` is writable, and is new or a `file_type` that has `signature` near its start.

    With `force`, any existing file may be overwritten.
    """
    check_writable(path)
    if path.is_dir():
        raise InputError(f"{path}: this is a directory. Pass a file name for the {file_type}.")
    if path.exists() and not force:
        with path.open("rb") as file:
            start = file.read(_SIGNATURE_SEARCH_LENGTH)
        if start and signature not in start:
            raise InputError(
                f"{path}: the file exists and is not a ttafit {file_type}. "
                "Pass another path, or --force to overwrite it."
            )
