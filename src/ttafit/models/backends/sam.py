"""The Segment Anything Model of the transformers library, with box and point prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.card import ModelCard
from ttafit.core.image import Array
from ttafit.core.prompts import Prompt
from ttafit.models.backends.base import BackendCapabilities, Batch

_ABSENT_LOGIT = -20.0
_DEFAULT_LABELS = (0, 1)


class SamBackend:
    """Encodes each image once, and decodes one mask per prompt. A class is the union of its objects."""

    def __init__(self, network: Any, processor: Any, card: ModelCard, source_files: tuple[Path, ...]) -> None:
        self._network = network.eval().requires_grad_(False).to(card.device)
        self._side_length, self._class_count = (
            network.config.vision_config.image_size,
            len(card.labels or _DEFAULT_LABELS),
        )
        self.capabilities = BackendCapabilities(
            {"whole_case": True, "channels": 3, "dimensions": 2, "output": "logits", "border": 0},
            {"mean": processor.image_mean, "std": processor.image_std, "labels": _DEFAULT_LABELS, "multiple_of": 1},
            device=str(self._network.device),
            source_files=source_files,
            pixels_per_image=self._side_length**2,
        )

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        return [torch.stack([self._segment_image(image, batch.prompts) for image in batch.pixels]) for batch in batches]

    def _segment_image(self, image: Tensor, prompts: Sequence[Prompt] | None) -> Tensor:
        shape = np.array(image.shape[1:])
        if prompts is None:  # The probe image has no prompts.
            prompts = [Prompt(1, np.stack([shape / 4, 3 * shape / 4]), np.empty((0, 2)), np.empty((0, 2)))]
        size = (shape * self._side_length / shape.max() + 0.5).astype(int)
        logits = image.new_full((self._class_count, *image.shape[1:]), _ABSENT_LOGIT)
        logits[0] = 0
        pixels = functional.interpolate(
            image[None].to(self._network.device), size.tolist(), mode="bilinear", antialias=True
        )
        pixels = functional.pad(pixels, [0, self._side_length - size[1], 0, self._side_length - size[0]])
        embedding = self._network.get_image_embeddings(pixels)
        for prompt in prompts:
            if inputs := self._encode_prompt(prompt, shape, size):
                mask = self._network(image_embeddings=embedding, multimask_output=False, **inputs).pred_masks[0]
                mask = functional.interpolate(mask, pixels.shape[2:], mode="bilinear")[..., : size[0], : size[1]]
                mask = functional.interpolate(mask, image.shape[1:], mode="bilinear")[0, 0].to(logits)
                logits[prompt.class_index] = torch.maximum(logits[prompt.class_index], mask)
        return logits

    def _encode_prompt(self, prompt: Prompt, shape: Array, size: Array) -> dict[str, Tensor]:
        """Return the decoder's inputs for an image of `shape` at `size`; none if the view has lost the object."""

        def convert_coordinates(values: Array) -> Tensor:
            return torch.tensor(
                (values * size / shape)[:, ::-1].copy(), dtype=torch.float32, device=self._network.device
            )

        inputs = {}
        if len(prompt.corners):
            box = np.stack([prompt.corners.min(0), prompt.corners.max(0)])
            if (box[0] < shape).all() and (box[1] >= 0).all():
                inputs["input_boxes"] = convert_coordinates(box.clip(0, shape)).reshape(1, 1, 4)
        points = np.concatenate([prompt.points, prompt.negative_points])
        is_inside = ((points > -1) & (points <= shape)).all(1)
        is_positive = (np.arange(len(points)) < len(prompt.points))[is_inside]
        if is_positive.any() or (inputs and is_inside.any()):
            inputs["input_points"] = convert_coordinates(points[is_inside])[None, None]
            inputs["input_labels"] = torch.tensor(is_positive, device=self._network.device).long()[None, None]
        return inputs
