"""Any function from a float32 NumPy batch to a NumPy batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.image import Array
from ttafit.models.backends.base import BackendCapabilities, Batch, convert_output, select_output


class FunctionBackend:
    capabilities = BackendCapabilities()

    def __init__(self, function: Callable[[Array], Any], card: ModelCard) -> None:
        self._function, self._output_name = function, card.output_name

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        # Inputs and outputs are copied: the function may modify its input, or reuse its output buffer.
        outputs = (self._function(np.array(batch.pixels.numpy(force=True), order="C")) for batch in batches)
        return [convert_output(select_output(output, self._output_name)) for output in outputs]
