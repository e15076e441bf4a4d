"""The interface of a file format module."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ttafit.core.errors import InputError
from ttafit.core.image import Image


@dataclass(frozen=True)
class ReadOptions:
    """What the caller expects. A format uses it only where the file itself is ambiguous.

    Attributes:
        as_mask: The file is a label or a prediction, so that a palette stands for its indices.
        channel_count: The number of input channels of the model.
        as_volume: A stack of pages without axis metadata is one volume.
        reference: The image that a label belongs to. Contours are rasterized on its grid.
    """

    as_mask: bool = False
    channel_count: int | None = None
    as_volume: bool = False
    reference: Image | None = None


class ImageFormat(Protocol):
    """A module that reads and writes one file format. `formats.py` lists these modules."""

    @property
    def TAG(self) -> str: ...

    @property
    def SUFFIXES(self) -> tuple[str, ...]: ...

    def read(self, path: Path, options: ReadOptions) -> Iterator[Image]:
        """Yield each page of `path`, decoding it on demand."""

    def get_mask_suffix(self, suffix: str) -> str:
        """Return the suffix of the mask of an image with `suffix`: a lossless format that is a single file."""

    def encode(self, pages: Iterable[Image], path: Path) -> bytes:
        """Return the content of the file `path` with `pages`."""


def get_single_page(pages: Iterable[Image], path: Path) -> Image:
    """Return the only element of `pages`, for a format that stores one image per file."""
    first_page, *other_pages = pages
    if other_pages:
        raise InputError(
            f"{first_page.source_name}: it has {1 + len(other_pages)} pages, and {path.name} can store one. "
            "Name the input .tif if it is a TIFF, and omit --format."
        )
    return first_page
