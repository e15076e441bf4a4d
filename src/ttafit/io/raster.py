"""2D formats other than TIFF, through Pillow."""

import io
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as ExifTag

from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image, check_size_limit
from ttafit.io.base import ReadOptions, get_single_page
from ttafit.io.color import apply_orientation, composite_alpha, decode_palette, orient_resolution

TAG = "raster"
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".jpx"),
    *(".gif", ".bmp", ".webp", ".avif", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"),
)
_LOSSY_FORMATS = ("JPEG", "MPO")
_BAND_PIXEL_COUNT = 2**22
_pixel_limit_lock = threading.Lock()


def read(path: Path, options: ReadOptions) -> Iterator[Image]:
    yield _read_image(path, options.as_mask)


def _open_without_pixel_limit(path: Path) -> PIL.Image.Image:
    """Archive scans exceed Pillow's process-wide limit, so `check_size_limit` replaces it while a header is parsed."""
    with _pixel_limit_lock:
        previous_limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
        try:
            return PIL.Image.open(path)
        finally:
            PIL.Image.MAX_IMAGE_PIXELS = previous_limit


def _read_image(path: Path, as_mask: bool) -> Image:
    with _open_without_pixel_limit(path) as file:
        check_size_limit(path, (*file.size, len(file.getbands())))
        if file.format != "MPO" and getattr(file, "is_animated", False):  # Further MPO frames are previews.
            raise InputError(f"{path}: it is an animation. Save its frames as separate files, or as a multi-page TIFF.")
        samples = _decode_samples(path, file, as_mask)
        orientation = file.getexif().get(ExifTag.Orientation, 1)
        x_dpi, y_dpi = map(float, file.info.get("dpi", (0, 0)))
        is_lossy = file.format in _LOSSY_FORMATS
    if samples.shape[-1] in (2, 4):
        samples = composite_alpha(samples, as_mask=as_mask)
    pixels = np.moveaxis(apply_orientation(samples, orientation), -1, 0)[None]
    dpi = orient_resolution((x_dpi, y_dpi), orientation) if min(x_dpi, y_dpi) > 1 else None
    return Image(pixels, path.name, path=path, dpi=dpi, is_lossy=is_lossy)


def _decode_samples(path: Path, file: PIL.Image.Image, as_mask: bool) -> Array:
    """Return (rows, columns, samples): grayscale or RGB, followed by alpha if there is any."""
    if file.format == "PNG" and file.mode in ("RGB", "RGBA") and ";16" in str(getattr(file, "tile", "")):
        import imagecodecs

        return imagecodecs.png_decode(path.read_bytes())  # Pillow reduces 16-bit colour to 8 bits.
    if file.mode == "P" and as_mask:
        palette, components = np.zeros((256, 3), np.uint8), file.getpalette() or []
        palette.flat[: len(components)] = components
        return decode_palette(_convert_to_array(file, "P")[..., 0], palette, as_mask=True)
    if file.mode in ("I", "F") or file.mode.startswith("I;16"):
        samples = _convert_to_array(file, file.mode)
        return samples.astype(np.uint16) if file.format == "PPM" and file.mode == "I" else samples
    has_alpha = file.has_transparency_data and not (as_mask and file.mode == "L")
    return _convert_to_array(file, ("L" if file.mode in ("1", "L", "LA") else "RGB") + "A" * has_alpha)


def _convert_to_array(file: PIL.Image.Image, mode: str) -> Array:
    """Return (rows, columns, samples) in `mode`. `np.asarray` on a whole page would hold two more copies of it."""
    row_count = max(1, _BAND_PIXEL_COUNT // file.width)
    samples = None
    for start in range(0, file.height, row_count):
        stop = min(start + row_count, file.height)
        band = file if stop - start == file.height else file.crop((0, start, file.width, stop))
        values = np.atleast_3d(np.asarray(band if band.mode == mode else band.convert(mode)))
        if samples is None:
            samples = np.empty((file.height, *values.shape[1:]), values.dtype.newbyteorder("="))
        samples[start:stop] = values
    assert samples is not None
    return samples


def get_mask_suffix(suffix: str) -> str:
    return suffix if suffix.lower() == ".png" else ".png"


def encode(pages: Iterable[Image], path: Path) -> bytes:
    """Return a PNG file. Boolean pixels are stored with 1 bit, white where true."""
    page, content = get_single_page(pages, path), io.BytesIO()
    convert_to_pillow(page).save(content, "PNG", compress_level=1, dpi=page.dpi)
    return content.getvalue()


def convert_to_pillow(page: Image) -> PIL.Image.Image:
    planes = page.pixels[0]
    return PIL.Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
