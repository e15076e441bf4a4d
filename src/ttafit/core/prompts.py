"""Box and point prompts for a promptable model, in (row, column) coordinates of pixel centres."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image
from ttafit.core.messages import format_exception, format_validation_error


@dataclass(frozen=True, eq=False)
class Prompt:
    """One object of the class `class_index`. The arrays are (N, 2). A box has four corners, so that it can rotate."""

    class_index: int
    corners: Array
    points: Array
    negative_points: Array

    def apply_affine(self, matrix: Array) -> Prompt:
        """Return the prompt after the in-plane part of a (4, 4) `matrix` on (slice, row, column, 1)."""
        corners, points, negative_points = (
            values @ matrix[1:3, 1:3].T + matrix[1:3, 3] for values in (self.corners, self.points, self.negative_points)
        )
        return replace(self, corners=corners, points=points, negative_points=negative_points)


class _PromptRecord(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    box: tuple[float, float, float, float] | None = None
    points: list[tuple[float, float]] = []
    negative_points: list[tuple[float, float]] = []
    label: int | None = None


def read_prompts(path: Path, image: Image, labels: Sequence[int]) -> tuple[Prompt, ...]:
    """Return the prompts that the JSON file `path` lists for `image`. docs/models.md has the format.

    Raises:
        InputError: The file is invalid or has no entry for `image`, or a prompt does not lie in `image`.
    """
    try:
        records_by_name = TypeAdapter(dict[str, list[_PromptRecord]]).validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        cause = format_exception(error) if isinstance(error, OSError) else format_validation_error(error, ())
        raise InputError(f"{path}: the prompts cannot be read ({cause}). Correct the file.") from error
    if image.is_volume:
        raise InputError(f"{image.source_name}: it is a volume, and prompts are 2D. Pass its slices as 2D images.")
    parts = image.path.parts if image.path else (image.name,)
    names = ("/".join(parts[index:]) for index in range(len(parts)))
    if (name := next((name for name in names if name in records_by_name), None)) is None:
        raise InputError(f"{path}: it has no entry {parts[-1]!r}. Add one, with an empty list if there is no object.")
    prompts = []
    for record in records_by_name[name]:
        corners = list(product(record.box[::2], record.box[1::2])) if record.box else []
        arrays = [
            np.reshape(values, (-1, 2))[:, ::-1].astype(float)
            for values in (corners, record.points, record.negative_points)
        ]
        coordinates, label = np.concatenate(arrays), labels[1] if record.label is None else record.label
        if not (corners or record.points) or (coordinates < 0).any() or (coordinates > image.shape[1:]).any():
            raise InputError(
                f"{path}: each object of {name!r} needs a `box` or `points` inside the image, as (x, y) in "
                f"{image.shape[2]} × {image.shape[1]} pixels. Correct it."
            )
        if label not in labels[1:]:
            raise InputError(f"{path}: {name!r} has the label {label}. Add it to the card's `labels`, {list(labels)}.")
        prompts.append(Prompt(labels.index(label), *arrays))
    return tuple(prompts)
