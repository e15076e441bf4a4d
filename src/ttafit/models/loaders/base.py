"""The protocol and the registry of loaders."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.registry import Registry
from ttafit.models.backends.base import Backend


@dataclass(frozen=True)
class LoadRequest:
    """A `card`, the `directory` that its paths are relative to, and the model's `name` in messages."""

    card: ModelCard
    directory: Path
    name: str

    @property
    def reference(self) -> str:
        """The card's `model`."""
        return self.card.model or ""

    @property
    def path(self) -> Path:
        """The card's `model` as a path, which need not exist."""
        return self.directory / self.reference

    def resolve_path(self, relative_path: str) -> Path:
        """Return a path of the card, or raise an `InputError` if it does not exist."""
        path = self.directory / relative_path
        if not path.exists():
            raise InputError(f"{path}: no such file. Check the path; the paths in a card are relative to the card.")
        return path


class Loader(Protocol):
    """At most one loader supports a request."""

    tag: ClassVar[str]

    def supports_request(self, request: LoadRequest) -> bool:
        """Return whether `request` names this loader's kind of model, without loading it."""

    def load_backend(self, request: LoadRequest) -> Backend:
        """Load the model, or raise an `InputError`."""


LOADERS = Registry[type[Loader]]("loader", "ttafit.loaders")
