"""An external command that reads a directory of images and writes a directory of masks, as nnU-Net's does."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError, ModelError
from ttafit.core.image import Array, Image
from ttafit.core.messages import format_exception
from ttafit.io.formats import encode, get_mask_suffix
from ttafit.io.labels import decode_label
from ttafit.io.pairing import match_labels
from ttafit.io.sources import collect_sources
from ttafit.models.backends.base import BackendCapabilities, Batch, convert_input, convert_output

_MIN_MASK_AGREEMENT = 0.9


class CommandBackend:
    def __init__(self, card: ModelCard, directory: Path, name: str) -> None:
        self._card, self._directory, self._name = card, directory, name
        default_output = "probabilities" if "--save_probabilities" in (card.command or ()) else "labels"
        self._output_type = card.output or default_output
        self.capabilities = BackendCapabilities(
            {"output": self._output_type}, {"normalize": "none", "multiple_of": 1}, requires_files=True
        )

    def run_batches(self, batches: Sequence[Batch]) -> list[Tensor]:
        """Start the command once for all `batches`."""
        with tempfile.TemporaryDirectory(prefix="ttafit-") as temporary_directory:
            input_directory, output_directory = Path(temporary_directory, "input"), Path(temporary_directory, "output")
            input_directory.mkdir()
            output_directory.mkdir()
            images = [self._create_image(pixels, batch.reference) for batch in batches for pixels in batch.pixels]
            case_names = [f"case{index:05}" for index in range(len(images))]
            for case_name, image in zip(case_names, images, strict=True):
                self._write_image(image, input_directory / case_name)
            self._run_command(input_directory, output_directory)
            masks = self._read_masks(input_directory, output_directory, images)
            outputs = (
                convert_output(mask if self._output_type == "labels" else self._read_scores(path, mask))
                for path, mask in zip((output_directory / f"{name}.npz" for name in case_names), masks, strict=True)
            )
            return [
                torch.stack([next(outputs).reshape(-1, *pixels.shape[1:]) for pixels in batch.pixels])
                for batch in batches
            ]

    def _create_image(self, pixels: Tensor, reference: Image | None) -> Image:
        is_volume, pixels = pixels.ndim == 4, pixels.transpose(0, 1) if pixels.ndim == 4 else pixels[None]
        values: Array = pixels.numpy(force=True)
        reference = reference or Image(values, is_volume=is_volume)
        dtype = np.dtype(np.uint8) if reference.pixels.dtype == bool else reference.pixels.dtype
        if dtype.kind != "f" and self._card.normalize in (None, "none"):
            values = convert_input(pixels, dtype)
        elif not reference.is_volume and self._card.normalize in ("percentile", "minmax", "dtype", "window"):
            values = convert_input(pixels * 255, np.dtype(np.uint8))
        if not reference.is_volume:
            return replace(reference, pixels=values)
        affine, spacing = reference.file_affine[:, [2, 1, 0, 3]], reference.spacing or (1.0, 1.0, 1.0)
        return replace(reference, pixels=values, affine=affine, spacing=spacing, header=None)

    def _write_image(self, image: Image, stem: Path) -> None:
        default_suffix = ".nii.gz" if image.is_volume else ".tif" if image.pixels.dtype.kind == "f" else ".png"
        suffix = self._card.suffix or (get_mask_suffix(image.path).lower() if image.path else default_suffix)
        file_count = image.pixels.shape[1] if image.is_volume or image.independent_channels else 1
        for channel_index, pixels in enumerate(np.split(image.pixels, file_count, 1)):
            path = stem.with_name(f"{stem.name}_{channel_index:04}{suffix}")
            path.write_bytes(encode([replace(image, pixels=pixels)], path))

    def _run_command(self, input_directory: Path, output_directory: Path) -> None:
        arguments = [
            argument.replace("{input}", str(input_directory)).replace("{output}", str(output_directory))
            for argument in self._card.command or ()
        ]
        try:
            process = subprocess.run(
                arguments,
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=self._card.timeout,
                check=False,
            )
        except OSError as error:
            raise ModelError(
                f"{self._name}: {arguments[0]} cannot be started ({format_exception(error)}). "
                "Correct the card's `command`."
            ) from error
        except subprocess.TimeoutExpired as error:
            raise ModelError(
                f"{self._name}: {arguments[0]} ran for over {error.timeout:.0f} s. Increase the card's `timeout`."
            ) from error
        if process.returncode:
            last_line = process.stdout.strip().rpartition("\n")[2][-400:]
            raise ModelError(
                f"{self._name}: {arguments[0]} exited with status {process.returncode} ({last_line or 'no output'}). "
                "Check that the card's `command` works on a directory of these images."
            )

    def _read_masks(self, input_directory: Path, output_directory: Path, images: list[Image]) -> list[Array]:
        """Return the class indices of each of `images`, as (slices, rows, columns)."""
        inputs = [source for source in collect_sources(input_directory) if source.case_name.endswith("_0000")]
        try:
            pairs = match_labels(inputs, collect_sources(output_directory, role="mask"))
            if len(pairs) < len(inputs):
                raise InputError(f"there are {len(pairs)} masks for {len(inputs)} images.")
            masks = [next(mask.read_pages(as_mask=True)) for _, mask in pairs]
            aligned_masks = [mask.align_to_grid(image) for mask, image in zip(masks, images, strict=True)]
            return [decode_label(mask, self._card.labels or ()) for mask in aligned_masks]
        except InputError as error:
            raise ModelError(
                f"{self._name}: the command must write a mask for each image, with its name and grid, but: {error}"
            ) from error

    def _read_scores(self, path: Path, mask: Array) -> Array:
        """Return the (classes, slices, rows, columns) scores in `path`, verified against `mask`."""
        remedy = 'Remove --save_probabilities and set `output = "labels"`, or pass the model directory as --model.'
        try:
            with np.load(path) as archive:
                scores = archive[archive.files[0]]
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{self._name}: the command wrote no readable {path.name} ({format_exception(error)}). {remedy}"
            ) from error
        expected_shape = (len(self._card.labels or ()), *mask.shape)
        scores = scores[:, None] if scores.ndim == 3 else scores
        if scores.shape == expected_shape:
            predicted = scores.argmax(0)
            # The command may remove components after saving the scores, so only the mask's foreground is compared.
            if not mask.any() or (predicted == mask)[mask > 0].mean() >= _MIN_MASK_AGREEMENT:
                return scores
        raise ModelError(
            f"{self._name}: {path.name} has shape {scores.shape} and does not match the mask. Expected one channel per "
            f"class, in the image's axis order: {expected_shape}. {remedy}"
        )
