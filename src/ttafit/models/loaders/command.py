"""A card with a `command`."""

from ttafit.models.backends.base import Backend
from ttafit.models.backends.command import CommandBackend
from ttafit.models.loaders.base import LOADERS, LoadRequest


@LOADERS.register
class CommandLoader:
    tag = "command"

    def supports_request(self, request: LoadRequest) -> bool:
        return request.card.command is not None

    def load_backend(self, request: LoadRequest) -> Backend:
        return CommandBackend(request.card, request.directory, request.name)
