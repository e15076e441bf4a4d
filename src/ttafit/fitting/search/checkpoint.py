"""The scores of a search so far. The search is deterministic, so replaying them resumes it without the model."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from ttafit.io.atomic import check_output_path, write_atomically

_FORMAT = "ttafit-checkpoint"


class _CheckpointFile(BaseModel):
    format: str = _FORMAT
    terms: dict[str, list[list[list[float]]]] = {}


class Checkpoint:
    """It is kept at `OUT.checkpoint`, or without an `output_path` nowhere. `identity` is unique to the fit."""

    def __init__(self, output_path: Path | None = None, identity: str = "") -> None:
        self._path = output_path and output_path.with_name(f"{output_path.name}.checkpoint")
        self._digest, self._content = hashlib.sha256(identity.encode()), _CheckpointFile()
        if self._path:
            check_output_path(self._path, _FORMAT.encode(), "checkpoint")
            with suppress(FileNotFoundError, ValidationError):
                self._content = _CheckpointFile.model_validate_json(self._path.read_bytes())

    def replay_terms(self, vectors: bytes, compute_terms: Callable[[], Tensor]) -> Tensor:
        """Return the stored terms if this fit has tried the same `vectors` so far, else compute and store them."""
        self._digest.update(vectors)
        if (key := self._digest.hexdigest()) in self._content.terms:
            return torch.tensor(self._content.terms[key])
        terms = compute_terms()
        if self._path:
            self._content.terms[key] = terms.tolist()
            write_atomically(self._path, self._content.model_dump_json().encode())
        return terms

    def delete_file(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
