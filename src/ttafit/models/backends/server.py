"""A client of the Open Inference Protocol over HTTP, which KServe and Triton implement."""

import json
import os
from collections.abc import Sequence
from typing import Any

import httpx
import numpy as np
import torch
from httpx_retries import Retry, retry_request
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError, ModelError
from ttafit.core.image import Array
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import (
    BackendCapabilities,
    Batch,
    convert_input,
    convert_output,
    get_dtype_defaults,
    parse_input_shape,
    select_output,
)

TOKEN_VARIABLE = "TTAFIT_TOKEN"
RETRY_STATUS_CODES = (408, 429, 502, 503, 504)
RETRY = Retry(
    total=3,
    allowed_methods=("GET", "POST"),  # Inference is idempotent.
    status_forcelist=RETRY_STATUS_CODES,
    backoff_factor=0.25,
    backoff_jitter=0,
    max_backoff_wait=30,
)
_AUTHENTICATION_STATUS_CODES = (401, 403)
_HEADER_LENGTH_FIELD = "Inference-Header-Content-Length"
_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{prefix}{bit_count}": np.dtype(f"<{kind}{bit_count // 8}")
    for prefix, kind in (("FP", "f"), ("INT", "i"), ("UINT", "u"))
    for bit_count in (8, 16, 32, 64)
    if (prefix, bit_count) != ("FP", 8)
}


class ServerBackend:
    def __init__(self, url: str, card: ModelCard) -> None:
        if any(character in url for character in "@?#"):  # URLs are written to messages and policies.
            raise InputError(f"The model's URL contains a password or a query. Set {TOKEN_VARIABLE} instead.")
        self._url, self._output_name = url.rstrip("/").removesuffix("/infer"), card.output_name
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (self._token.isascii() and self._token.isprintable()):
            raise InputError(f"{TOKEN_VARIABLE} contains characters that are not printable ASCII. Set it again.")
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        self._client = httpx.Client(headers=headers, timeout=card.timeout or 60)
        self._supports_binary: bool | None = None
        try:
            inputs = self._check_status(self._send_request("GET", "")).json().get("inputs") or [{}]
            datatype, shape = inputs[0].get("datatype", "FP32"), inputs[0].get("shape")
            self._input = {"name": card.input_name or inputs[0].get("name", "input"), "datatype": datatype}
        except (ValueError, AttributeError, LookupError) as error:
            raise ModelError(
                f"{self._url}: the response is not model metadata. Pass a URL of the form http://HOST/v2/models/NAME."
            ) from error
        if len(inputs) > 1 or datatype not in _DTYPES or datatype == "BOOL":
            raise InputError(f"{self._url}: its inputs are {inputs}. Serve it with one numeric image input.")
        self._max_batch_size = self._fetch_max_batch_size()
        self.capabilities = BackendCapabilities(
            parse_input_shape(shape, self._url, card.channels_last) if shape else {},
            get_dtype_defaults(_DTYPES[datatype], card),
        )

    def _fetch_max_batch_size(self) -> int:
        """Return the limit from Triton's model configuration extension, or 0 if the server declares none."""
        try:
            return int(self._send_request("GET", "/config").json()["max_batch_size"])
        except (ValueError, TypeError, LookupError):
            return 0

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        chunked_batches = (batch.pixels.split(self._max_batch_size or len(batch.pixels)) for batch in batches)
        return [torch.cat([self._infer_chunk(chunk) for chunk in chunks]) for chunks in chunked_batches]

    def _infer_chunk(self, pixels: Tensor) -> Tensor:
        array = convert_input(pixels, _DTYPES[self._input["datatype"]])
        response = self._post_json(array) if self._supports_binary is False else self._post_binary(array)
        # Binary tensors are an extension. KServe supports it without listing it, so the first request tests for it.
        if self._supports_binary is None and response.status_code not in _AUTHENTICATION_STATUS_CODES:
            if response.is_success:
                self._supports_binary = True
            elif (response := self._post_json(array)).is_success:
                self._supports_binary = False
        return convert_output(select_output(_parse_outputs(self._check_status(response)), self._output_name))

    def _post_json(self, array: Array) -> httpx.Response:
        tensor = self._input | {"shape": list(array.shape), "data": array.ravel().tolist()}
        return self._send_request("POST", "/infer", json={"inputs": [tensor]})

    def _post_binary(self, array: Array) -> httpx.Response:
        tensor = self._input | {"shape": list(array.shape), "parameters": {"binary_data_size": array.nbytes}}
        header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        headers = {_HEADER_LENGTH_FIELD: str(len(header)), "Content-Type": "application/octet-stream"}
        return self._send_request("POST", "/infer", content=header + array.tobytes(), headers=headers)

    def _send_request(self, method: str, path: str, **request: Any) -> httpx.Response:
        # Unlike `RetryTransport`, `retry_request` keeps the environment's proxies and retries a truncated body.
        try:
            response = retry_request(self._client, method, self._url + path, retry=RETRY, **request)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = "timed out" if isinstance(error, httpx.TimeoutException) else format_exception(error)
        else:
            if response.status_code not in RETRY_STATUS_CODES:
                return response
            cause = f"HTTP {response.status_code} {response.reason_phrase}"
        raise ModelError(
            f"{self._url}: the request failed after retries ({self._redact_token(cause)}). "
            "Check that the server is running, or increase the card's `timeout`."
        )

    def _check_status(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        if response.status_code in _AUTHENTICATION_STATUS_CODES:
            remedy = f"Set {TOKEN_VARIABLE} to a valid token"
        else:
            remedy = "Check the URL, the card and the server's log"
        body = " ".join(self._redact_token(response.text).split())[:300]
        raise ModelError(f"{self._url}: the server returned HTTP {response.status_code} ({body}). {remedy}.")

    def _redact_token(self, text: str) -> str:
        return text.replace(self._token, "***") if self._token else text


def _parse_outputs(response: httpx.Response) -> dict[str, Array]:
    offset = int(response.headers.get(_HEADER_LENGTH_FIELD, len(response.content)))
    outputs = {}
    for output in json.loads(response.content[:offset])["outputs"]:
        byte_count = (output.get("parameters") or {}).get("binary_data_size", 0)
        if (dtype := _DTYPES.get(output["datatype"])) is not None:
            data = response.content[offset : offset + byte_count]
            values = np.frombuffer(data, dtype) if byte_count else np.array(output["data"], dtype)
            outputs[output["name"]] = values.reshape(output["shape"])
        offset += byte_count
    return outputs
