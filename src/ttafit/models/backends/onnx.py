"""ONNX files, through onnxruntime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.extras import import_extra
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import (
    BackendCapabilities,
    Batch,
    convert_input,
    get_dtype_defaults,
    parse_input_shape,
    select_output,
)

_INPUT_DTYPES = {"tensor(float)": np.dtype(np.float32)} | {
    f"tensor({name})": np.dtype(name) for name in ("float16", "double", "uint8", "uint16", "int16", "int32")
}
_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def _select_providers(path: Path, card: ModelCard) -> list[Any]:
    if card.device == "cpu":
        return [_CPU_PROVIDER]
    if (
        _CUDA_PROVIDER in import_extra("onnxruntime", "onnx", path).get_available_providers()
        and torch.cuda.is_available()
    ):
        device_index = torch.device(card.device or "cuda").index
        return [
            (_CUDA_PROVIDER, {"device_id": torch.cuda.current_device() if device_index is None else device_index}),
            _CPU_PROVIDER,
        ]
    if card.device:
        raise InputError(
            f"{path}: the device {card.device!r} requires a CUDA GPU and the onnxruntime-gpu package. "
            "Install that, or remove the `device` key."
        )
    return [_CPU_PROVIDER]


class OnnxBackend:
    def __init__(self, path: Path, card: ModelCard) -> None:
        self.path, self._providers = path, _select_providers(path, card)
        self._session = self._create_session(thread_count=1)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._requires_spacing = card.whole_case and [entry.name for entry in inputs[1:]] == ["spacing"]
        if len(inputs) != 1 + self._requires_spacing or inputs[0].type not in _INPUT_DTYPES:
            signature = ", ".join(f"{entry.type} {entry.shape}" for entry in inputs)
            raise InputError(f"{path}: its inputs are {signature}. Export it with one float or uint8 image input.")
        self._input_name, self.input_dtype = inputs[0].name, _INPUT_DTYPES[inputs[0].type]
        spatial_outputs = [entry for entry in outputs if len(entry.shape) >= 3 and card.output_name is None]
        output_names = {entry.name: entry.name for entry in spatial_outputs or outputs}
        self.output_name: str = select_output(output_names, card.output_name)
        is_classifier = all(len(entry.shape) == 2 for entry in outputs)
        keys = parse_input_shape(inputs[0].shape, path, card.channels_last)
        # onnxruntime falls back to the CPU, with a message, if the CUDA provider cannot start or fails.
        is_on_gpu = _CUDA_PROVIDER in self._session.get_providers() and torch.cuda.is_available()
        # Concurrent single-threaded calls are faster than multi-threaded calls, unless calls are few and large.
        self.capabilities = BackendCapabilities(
            keys,
            get_dtype_defaults(self.input_dtype, card) | ({"task": "classification"} if is_classifier else {}),
            is_thread_safe=keys["dimensions"] == 2 and not card.whole_case and not is_on_gpu,
            device=(card.device or "cuda") if is_on_gpu else "cpu",
        )
        if not (self.capabilities.is_thread_safe or is_on_gpu):
            self._session = self._create_session(torch.get_num_threads())

    def _create_session(self, thread_count: int) -> Any:
        onnxruntime = import_extra("onnxruntime", "onnx", self.path)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised as exceptions, which the log would duplicate.
        options.intra_op_num_threads = thread_count
        options.enable_mem_pattern = False  # It would retain one allocation per input shape.
        # Threads that spin after a run would compete with the transforms that follow it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            return onnxruntime.InferenceSession(self.path, options, providers=self._providers)
        except Exception as error:
            raise InputError(
                f"{self.path}: cannot be loaded as ONNX ({format_exception(error)}). Copy or export it again."
            ) from error

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        return [self._run_batch(batch).to(batch.pixels.device) for batch in batches]

    def _run_batch(self, batch: Batch) -> Tensor:
        return torch.from_numpy(self._session.run([self.output_name], self._create_feed(batch))[0])

    def _create_feed(self, batch: Batch) -> dict[str, Any]:
        feed = {self._input_name: convert_input(batch.pixels, self.input_dtype)}
        if self._requires_spacing:
            feed["spacing"] = np.array((batch.reference and batch.reference.spacing) or (0, 0, 0), np.float32)
        return feed
