"""Compressed slices of a case, at a level of detail that keeps the report below its size limit."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import PIL.Image

from ttafit.reporting.overlays import SlicePreview

MONTAGE_BYTE_LIMIT = 11_000_000
"""For all cases together. After base64 encoding, and with the figures, the report stays below 20 MB."""
MAX_SIDE_LENGTH = 384
_DETAIL_LEVELS = ((384, 32), (320, 24), (256, 16), (256, 8), (192, 6), (192, 3), (160, 1), (96, 1), (48, 1))
"""The side length and the maximum slice count."""


@dataclass(frozen=True)
class EncodedMontage:
    """The slices of a `SlicePreview`, stacked vertically. `files` has the "image" as JPEG, and each mask as PNG."""

    files: dict[str, bytes]
    size: tuple[int, int]
    slice_indices: list[int]
    initial_position: int
    slice_count: int
    edge_labels: tuple[str, str] | None
    is_cropped: bool

    @property
    def byte_count(self) -> int:
        return sum(map(len, self.files.values()))


class MontageEncoder:
    """Divides `MONTAGE_BYTE_LIMIT` among the cases."""

    def __init__(self) -> None:
        self._remaining_bytes, self._level = MONTAGE_BYTE_LIMIT, 0

    def encode_case(self, render: Callable[[int, int], SlicePreview], remaining_case_count: int) -> EncodedMontage:
        """Return the most detailed montage that fits. `render` takes the side length and the maximum slice count."""
        # The cases of a cohort are similar, so the search starts one level above the previous case's.
        for level in range(max(0, self._level - 1), len(_DETAIL_LEVELS)):
            self._level, montage = level, encode_montage(render(*_DETAIL_LEVELS[level]))
            if montage.byte_count <= self._remaining_bytes / remaining_case_count:
                break
        self._remaining_bytes -= montage.byte_count
        return montage


def encode_montage(preview: SlicePreview) -> EncodedMontage:
    files = {stage: _encode_stack(masks, format="PNG") for stage, masks in preview.masks.items()}
    files["image"] = _encode_stack(preview.images, format="JPEG", quality=80)
    return EncodedMontage(
        files,
        preview.images[0].size,
        preview.slice_indices,
        preview.initial_position,
        preview.slice_count,
        preview.edge_labels,
        preview.is_cropped,
    )


def _encode_stack(images: list[PIL.Image.Image], **options: Any) -> bytes:
    width, height = images[0].size
    stack = images[0].resize((width, height * len(images)), PIL.Image.Resampling.NEAREST)  # This keeps the palette.
    for index, image in enumerate(images):
        stack.paste(image, (0, index * height))
    buffer = io.BytesIO()
    stack.save(buffer, **options)
    return buffer.getvalue()
