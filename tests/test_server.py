"""The Open Inference Protocol client, against a configurable mock server on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import toys

import ttafit
from ttafit.models.backends import server as server_module

PIXELS, TOKEN = toys.create_scan(0)[0], "s3cret-token"
HEADER_LENGTH_FIELD = "Inference-Header-Content-Length"


class MockHandler(BaseHTTPRequestHandler):
    """Implements the core protocol, and Triton's binary tensor data and model configuration extensions."""

    def do_GET(self):
        if not self.path.endswith("/config"):
            self.send_json(
                200, {"inputs": [{"name": "scan", "datatype": self.server.datatype, "shape": [-1, 1, 64, 64]}]}
            )
        elif self.server.max_batch_size:
            self.send_json(200, {"max_batch_size": self.server.max_batch_size})
        else:
            self.send_json(404, {"error": "Not Found"})

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        server.request_headers.append(self.headers)
        if server.failure_statuses:
            status = server.failure_statuses.pop(0)
            return self.send_json(status, {"error": self.headers["Authorization"]}) if status else time.sleep(0.5)
        if HEADER_LENGTH_FIELD in self.headers and server.binary_status != 200:
            return self.send_json(server.binary_status, {"error": "invalid JSON"})
        header_length = int(self.headers.get(HEADER_LENGTH_FIELD, len(body)))
        (tensor,) = json.loads(body[:header_length])["inputs"]
        assert (tensor["name"], tensor["datatype"]) == ("scan", server.datatype)
        dtype, max_value = {"FP32": ("<f4", 1), "UINT8": ("u1", 255)}[server.datatype]
        values = np.array(tensor["data"], dtype) if "data" in tensor else np.frombuffer(body[header_length:], dtype)
        server.batch_sizes.append(tensor["shape"][0])
        logits = toys.create_function()(values.reshape(tensor["shape"]).astype(np.float32) / max_value)
        output = {"name": "logits", "datatype": "FP32", "shape": logits.shape, "data": logits.ravel().tolist()}
        return self.send_json(200, {"outputs": [output]})

    def send_json(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(server_module, "RETRY", server_module.RETRY.copy_with(backoff_factor=0.001))
    monkeypatch.setenv("TTAFIT_TOKEN", TOKEN)
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v2/models/toy"
        server.datatype, server.binary_status, server.max_batch_size = "FP32", 200, 0
        server.failure_statuses, server.request_headers, server.batch_sizes = [], [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_metadata_is_read_and_transient_errors_are_retried(server, model):
    remote_model = ttafit.load_model(server.url)
    assert (remote_model.card.channels, remote_model.card.size) == (1, (64, 64))
    server.failure_statuses = [429, 503]
    np.testing.assert_array_equal(ttafit.predict(remote_model, PIXELS), ttafit.predict(model, PIXELS))
    assert {headers["Authorization"] for headers in server.request_headers} == {f"Bearer {TOKEN}"}


@pytest.mark.parametrize("datatype", ["FP32", "UINT8"])
@pytest.mark.parametrize("binary_status", [200, 400, 500])
def test_tensor_encoding_is_negotiated_once(server, model, datatype, binary_status):
    server.datatype, server.binary_status = datatype, binary_status
    remote_model = ttafit.load_model(server.url)
    for _ in range(2):
        np.testing.assert_array_equal(ttafit.predict(remote_model, PIXELS), ttafit.predict(model, PIXELS))
    is_binary = [HEADER_LENGTH_FIELD in headers for headers in server.request_headers]
    assert is_binary[0] and set(is_binary[1:]) == {binary_status == 200}


def test_batches_are_split_at_max_batch_size(server, model):
    server.max_batch_size, volume = 3, np.stack([toys.create_scan(seed)[0] for seed in range(7)])
    np.testing.assert_array_equal(ttafit.predict(server.url, volume), ttafit.predict(model, volume))
    assert max(server.batch_sizes) == 3


@pytest.mark.parametrize(
    ("status", "request_count", "cause"),
    [(503, 4, "HTTP 503"), (None, 4, "timed out"), (401, 1, "TTAFIT_TOKEN"), (500, 2, "HTTP 500")],
)
def test_retries_are_bounded_and_token_is_redacted(server, status, request_count, cause):
    remote_model = ttafit.load_model(server.url, timeout=60 if status else 0.3)
    server.failure_statuses = [status] * 9
    with pytest.raises(ttafit.ModelError, match=cause) as error_info:
        ttafit.predict(remote_model, PIXELS)
    assert len(server.request_headers) == request_count and TOKEN not in str(error_info.value)


def test_policy_contains_no_credentials(server):
    model = ttafit.load_model(server.url, normalize="dtype")
    assert TOKEN not in ttafit.fit(model, *toys.create_scan(0, dark=True), budget=10).to_json()
    with pytest.raises(ttafit.InputError) as error_info:
        ttafit.load_model(server.url.replace("//", f"//user:{TOKEN}@"))
    assert TOKEN not in str(error_info.value)
