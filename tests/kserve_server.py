"""Serves the toy model with KServe's own server, on loopback. Run with KServe's Python."""

import sys

import kserve
import numpy as np
import uvicorn
from kserve.protocol.rest.server import RESTServer


class ToyModel(kserve.Model):
    def __init__(self, weights):
        super().__init__("toy")
        self.weights, self.ready = np.load(weights), True

    def predict(self, payload, headers=None):
        batch = payload.inputs[0].as_numpy()
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(batch, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"), (3, 3), (2, 3)
        )
        smoothed = (windows * self.weights["kernel"]).sum((-2, -1))
        logits = (smoothed * self.weights["gains"][:, None, None] + self.weights["biases"][:, None, None]).astype(
            np.float32
        )
        output = kserve.InferOutput("logits", list(logits.shape), "FP32")
        output.set_data_from_numpy(logits, binary_data=payload.use_binary_outputs)
        return kserve.InferResponse(
            payload.id or "1", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


if __name__ == "__main__":
    weights, port = sys.argv[1:]
    sys.argv[1:] = []
    server = kserve.ModelServer(enable_grpc=False)
    server.register_model(ToyModel(weights))
    app = kserve.model_server.app
    RESTServer(
        "kserve.model_server:app", server.dataplane, server.model_repository_extension, int(port)
    ).create_application()
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="error")  # KServe binds to all interfaces.
