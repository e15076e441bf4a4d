"""A `torch.nn.Module`, in evaluation mode and channels-last memory format."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception
from ttafit.models.backends import reduced_precision
from ttafit.models.backends.base import BackendCapabilities, Batch, select_output
from ttafit.models.backends.reduced_precision import PrecisionMonitor
from ttafit.models.backends.torch_optimization import (
    CHANNELS_LAST,
    convert_memory_format,
    copy_network,
    optimize_for_inference,
)

_logger = logging.getLogger(__name__)


class TorchBackend:
    """Runs copies of `module`, so that the caller's module keeps its mode, layout and batch-norm statistics.

    `capabilities` holds what the loader knows about the module. The device and thread safety are added here.
    Without a `device` in the card, it uses a GPU if there is one, and the CPU if the module fails there.
    """

    def __init__(self, module: nn.Module, card: ModelCard, capabilities: BackendCapabilities | None = None) -> None:
        self.module = copy_network(module).eval().requires_grad_(False)
        is_on_cpu = all(weight.is_cpu for weight in self.module.parameters())
        is_automatic = card.device is None and is_on_cpu and torch.cuda.is_available()
        device = "cuda" if is_automatic else card.device
        self._automatic_card = card if is_automatic else None
        self._cpu_backend: TorchBackend | None = None
        try:
            self.module.to(device)
        except (RuntimeError, AssertionError) as error:
            if not is_automatic:
                raise InputError(
                    f"The device {device!r} cannot be used ({format_exception(error)}). Use `cpu`."
                ) from error
            _logger.warning("The GPU cannot be used (%s), so the model runs on the CPU.", format_exception(error))
            self.module.to(device := "cpu")
        float_weights = (weight for weight in self.module.parameters() if weight.is_floating_point())
        self._reference_weight = next(float_weights, torch.empty(0, device=device))
        self._output_name, self._thread_state = card.output_name, threading.local()
        self._uses_channels_last, self._max_element_count = not card.channels_last, math.inf
        is_3d = any(weight.ndim == 5 for weight in self.module.parameters()) or card.dimensions == 3
        self._channel_axis, self._monitor = -1 if card.channels_last else 1, PrecisionMonitor()
        self._has_fixed_batch = bool(card.batch or (capabilities and capabilities.keys.get("batch")))
        self._monitor.is_enabled = not card.exact and self._reference_weight.dtype == torch.float32
        capabilities = capabilities or BackendCapabilities()
        self.capabilities = replace(
            capabilities,
            defaults=({"dimensions": 3} if is_3d else {}) | dict(capabilities.defaults),
            is_thread_safe=self._reference_weight.is_cpu and not is_3d,
            device=str(self._reference_weight.device),
        )

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        if self._cpu_backend:
            return self._cpu_backend.run_batches(batches)
        try:
            return [self._run_within_memory(batch.pixels) for batch in batches]
        except (RuntimeError, TypeError) as error:
            if not self._automatic_card:
                raise
            backend = TorchBackend(self.module, self._automatic_card.model_copy(update={"device": "cpu"}))
            outputs = backend.run_batches(batches)  # An error that recurs on the CPU is the model's own.
            _logger.warning("The model failed on the GPU (%s), so it runs on the CPU.", format_exception(error))
            self._cpu_backend = backend
            return outputs

    def network(self) -> nn.Module:
        """Return this thread's unfused copy of the module. Threads share none, because a module may hold state."""
        return self._get_copy(is_optimized=False)

    def _get_copy(self, *, is_optimized: bool, is_half: bool = False) -> nn.Module:
        copies = vars(self._thread_state).setdefault("copies", {})
        if (key := (is_optimized, is_half, self._uses_channels_last)) not in copies:
            copies[key] = convert_memory_format(self.module, channels_last=self._uses_channels_last)
            if is_optimized:
                optimize_for_inference(copies[key], is_half=is_half)
        return copies[key]

    def _run_within_memory(self, pixels: Tensor) -> Tensor:
        """Split a batch that exhausts the device's memory into halves, and every later batch of that size too."""
        is_divisible = len(pixels) > 1 and not pixels.requires_grad  # Batch-norm losses require the whole batch.
        if not is_divisible or pixels.numel() <= self._max_element_count:
            try:
                return self._run_batch(pixels)
            except torch.OutOfMemoryError:
                if not is_divisible:
                    raise
                self._max_element_count = pixels.numel() - 1
        return torch.cat([self._run_within_memory(half) for half in pixels.chunk(2)])

    def _run_batch(self, pixels: Tensor) -> Tensor:
        memory_format = CHANNELS_LAST[pixels.ndim] if self._uses_channels_last else torch.contiguous_format
        try:
            # A fingerprint's probe arrives on the CPU, and so runs in float32.
            is_eligible = self._monitor.is_enabled and pixels.device.type in reduced_precision.DEVICE_TYPES
            if (
                is_eligible
                and not pixels.requires_grad
                and (output := self._run_float16(pixels, memory_format)) is not None
            ):
                return output
            return self._call_module(self._get_copy(is_optimized=not pixels.requires_grad), pixels, memory_format)
        except RuntimeError as error:
            if memory_format is torch.contiguous_format or "view size is not compatible" not in str(error):
                raise
        self._uses_channels_last = False  # A network that calls `.view` requires contiguous tensors.
        return self._run_batch(pixels)

    def _run_float16(self, pixels: Tensor, memory_format: torch.memory_format) -> Tensor | None:
        """Return the output in float16, or None if that fails, overflows or changes the masks."""
        try:
            with torch.autocast(pixels.device.type, torch.float16):
                output = self._call_module(self._get_copy(is_optimized=True, is_half=True), pixels, memory_format)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            self._monitor.is_enabled = False
            return None
        self._monitor.is_enabled = math.isfinite(output.sum(dtype=torch.float32))
        if self._monitor.should_compare_call():
            sample = slice(None) if self._has_fixed_batch else slice(len(pixels) // 2, None, max(1, len(pixels) // 4))
            expected = self._call_module(self._get_copy(is_optimized=True), pixels[sample], memory_format)
            self._monitor.compare_outputs(output[sample], expected, self._channel_axis)
        return output if self._monitor.is_enabled else None

    def _call_module(self, module: nn.Module, pixels: Tensor, memory_format: torch.memory_format) -> Tensor:
        weight = self._reference_weight
        model_input = pixels.to(weight.device, weight.dtype, copy=True, memory_format=memory_format)
        output = select_output(module(model_input), self._output_name)
        if not isinstance(output, Tensor):
            raise TypeError(f"it returned a {type(output).__name__}, not a tensor")
        return output.to(pixels.device)
