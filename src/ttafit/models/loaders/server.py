"""The URL of a model on an inference server."""

from ttafit.models.backends.base import Backend
from ttafit.models.loaders.base import LOADERS, LoadRequest


@LOADERS.register
class ServerLoader:
    tag = "server"

    def supports_request(self, request: LoadRequest) -> bool:
        return request.reference.startswith(("http://", "https://"))

    def load_backend(self, request: LoadRequest) -> Backend:
        from ttafit.models.backends.server import ServerBackend  # httpx is slow to import.

        return ServerBackend(request.reference, request.card)
