"""An immutable model: a back end with its card."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.card import ModelCard, create_card
from ttafit.core.errors import InputError, ModelError, TtafitError
from ttafit.core.grid import Size
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import Backend, Batch


@dataclass(frozen=True, eq=False)
class Model:
    """A frozen model. Create one with `ttafit.load_model`.

    Attributes:
        backend: What runs it.
        user_card: The keys that the user set, and those that probing or a policy added.
        name: Its name in messages.
        directory: The directory that the card's paths are relative to.
        reload: Loads it again, with card keys as keywords.
        card: `user_card`, completed by what the back end reports.
    """

    backend: Backend
    user_card: ModelCard
    name: str
    directory: Path | None
    reload: Callable[..., Model]
    card: ModelCard = field(init=False)

    def __post_init__(self) -> None:
        keys, capabilities = self.user_keys, self.backend.capabilities
        for key, actual in capabilities.keys.items():
            if keys.get(key, actual) != actual:
                raise InputError(
                    f"{self.name}: the card sets {key} = {keys[key]}, but the model has {actual}. Remove the key."
                )
        if keys.get("device", "cpu") != "cpu" and capabilities.device == "cpu":
            raise InputError(f"{self.name}: this kind of model cannot be moved to a `device`. Remove the key.")
        if "prompts" in keys and not capabilities.pixels_per_image:
            raise InputError(f"{self.name}: only SAM takes `prompts`. Remove the key.")
        object.__setattr__(self, "card", create_card(self.name, {**capabilities.defaults, **keys, **capabilities.keys}))

    def __reduce__(self) -> tuple[Any, ...]:
        # Sessions and connections cannot be pickled, so a worker process loads the model again.
        return partial(self.reload, **self.user_keys), ()

    def extend_card(self, **keys: Any) -> Model:
        """Return the same back end with `keys` added to its card. They must be keys that no back end reads."""
        return replace(self, user_card=create_card(self.name, self.user_keys | keys)) if keys else self

    @property
    def user_keys(self) -> dict[str, Any]:
        return self.user_card.model_dump(exclude_unset=True, exclude_none=True)

    @property
    def channels(self) -> int | None:
        return self.card.channels

    @property
    def labels(self) -> tuple[int, ...] | None:
        return self.card.labels

    @property
    def classes(self) -> tuple[int, ...]:
        """Each class's value in label files. Probing sets it where the card has no `labels`."""
        if self.card.labels is None:
            raise InputError(f"{self.name}: its classes are unknown. Add `labels` to the card, background first.")
        if self.card.task == "multilabel":  # Each combination of channels is a class.
            return tuple(range(2 ** (len(self.card.labels) - 1)))
        return self.card.labels

    @property
    def spatial_dims(self) -> int:
        return self.card.dimensions or len(self.card.size or (0, 0))

    @property
    def output_size(self) -> Size | None:
        """The size that it predicts for, if its input has a fixed size."""
        return self.card.size and tuple(length - 2 * self.card.border for length in self.card.size)

    @property
    def device(self) -> str:
        return self.backend.capabilities.device

    def run_backend(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Return the raw output for each normalized (N, C, *spatial) batch, from one call of the back end.

        Raises:
            ModelError: The back end failed.
        """
        inputs = [replace(batch, pixels=self._prepare_input(batch.pixels)) for batch in batches]
        try:
            outputs = self.backend.run_batches(inputs)
        except TtafitError:
            raise
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{self.name}: a batch of shape {tuple(inputs[0].pixels.shape)} does not fit in the memory of "
                f"{self.device}. Set a smaller `size` in the card, to use sliding windows."
            ) from error
        except Exception as error:
            raise ModelError(
                f"{self.name}: the model failed on a batch of shape {tuple(inputs[0].pixels.shape)} "
                f"({format_exception(error)}). If it requires another shape, set `channels`, and `size` or "
                "`multiple_of`, in the card."
            ) from error
        if not self.card.batch:
            return outputs
        return [output[: len(batch.pixels)] for output, batch in zip(outputs, batches, strict=True)]

    def _prepare_input(self, pixels: Tensor) -> Tensor:
        card, axis_count = self.card, pixels.ndim - 2
        if card.channel_order == "bgr" and pixels.shape[1] == 3:
            pixels = pixels.flip(1)
        if card.mean != (0.0,) or card.std != (1.0,):
            if not {len(card.mean), len(card.std)} <= {1, pixels.shape[1]}:
                raise InputError(f"{self.name}: `mean` and `std` need 1 or {pixels.shape[1]} values. Correct the card.")
            mean, std = torch.tensor(card.mean).to(pixels), torch.tensor(card.std).to(pixels)
            pixels = (pixels - mean.reshape(-1, *[1] * axis_count)) / std.reshape(-1, *[1] * axis_count)
        if card.border:
            pixels = functional.pad(pixels, [card.border] * 2 * axis_count, mode="reflect")
        if card.batch and (missing_count := card.batch - len(pixels)):
            pixels = torch.cat([pixels, pixels[:1].expand(missing_count, *pixels.shape[1:])])
        return pixels.movedim(1, -1) if card.channels_last else pixels
