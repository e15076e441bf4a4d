"""The check that allows a network to run in float16: on the user's own inputs, its masks must match float32's."""

import torch
from torch import Tensor

DEVICE_TYPES = ("cuda",)
_MAX_ERROR_FRACTION = 0.004  # Of the foreground, which is a Dice of 0.998.
_ALLOWED_ERROR_COUNT = 2


class PrecisionMonitor:
    """Compares calls 1, 2, 4, 8 and so on, so that the cost vanishes over a run. A failure is permanent."""

    def __init__(self) -> None:
        self.is_enabled = True
        self._call_count = self._error_count = self._foreground_count = 0

    def should_compare_call(self) -> bool:
        """Return whether this call is to be compared."""
        self._call_count += 1
        return self._call_count.bit_count() == 1

    def compare_outputs(self, actual: Tensor, expected: Tensor, channel_axis: int) -> None:
        actual, expected = (_decode_output(output, channel_axis) for output in (actual, expected))
        self._error_count += int((actual != expected).sum())
        self._foreground_count += expected.numel() - int(torch.bincount(expected.flatten()).max())
        self.is_enabled &= self._error_count <= _ALLOWED_ERROR_COUNT + _MAX_ERROR_FRACTION * self._foreground_count


def _decode_output(output: Tensor, channel_axis: int) -> Tensor:
    if not output.is_floating_point():
        return output.long().clamp_min(0)
    if output.shape[channel_axis] > 1:
        return output.argmax(channel_axis)
    return (output > (0.5 if output.min() >= 0 else 0)).long()  # Probabilities, or logits.
