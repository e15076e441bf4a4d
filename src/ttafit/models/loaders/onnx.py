"""An `.onnx` file."""

from ttafit.models.backends.base import Backend
from ttafit.models.backends.onnx import OnnxBackend
from ttafit.models.loaders.base import LOADERS, LoadRequest


@LOADERS.register
class OnnxLoader:
    tag = "onnx"

    def supports_request(self, request: LoadRequest) -> bool:
        return request.reference.lower().endswith(".onnx") and "://" not in request.reference

    def load_backend(self, request: LoadRequest) -> Backend:
        return OnnxBackend(request.resolve_path(request.reference), request.card)
