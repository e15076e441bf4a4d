"""The results of a multi-page file, compressed in memory until the file is written."""

import pickle
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ttafit.core.image import Image
from ttafit.inference.predictor import CasePrediction


class CompressedImages:
    """An append-only sequence of images. The first is not compressed, as most files have one page."""

    def __init__(self) -> None:
        self._entries: list[tuple[Image, bytes | None]] = []

    def append(self, image: Image) -> None:
        content = zlib.compress(pickle.dumps(image.pixels), 1) if self._entries else None
        self._entries.append((replace(image, pixels=np.empty((0, 0, 0, 0))) if content else image, content))

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Image]:
        for image, content in self._entries:
            yield replace(image, pixels=pickle.loads(zlib.decompress(content))) if content else image


class PageResults:
    """The `masks`, `uncertainty_maps` and `qualities` of `results`, which are consumed one at a time."""

    def __init__(self, results: Iterable[CasePrediction]) -> None:
        self.masks, self.uncertainty_maps = CompressedImages(), CompressedImages()
        self.qualities: list[float] = []
        for result in results:
            self.masks.append(result.mask)
            self.qualities.append(result.quality)
            if result.uncertainty:
                self.uncertainty_maps.append(result.uncertainty)
