"""TIFF, through tifffile: documents, OME-TIFF, ImageJ hyperstacks and GeoTIFF.

The Z axis holds the slices of a volume, and the C and S axes hold channels. Every other axis enumerates pages.
"""

import io
import itertools
import math
import struct
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from PIL import TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from ttafit.core.errors import InputError
from ttafit.core.image import Array, Image, check_size_limit
from ttafit.io import color
from ttafit.io.base import ReadOptions
from ttafit.io.raster import convert_to_pillow

TAG = "tiff"
SUFFIXES = (".ome.tif", ".ome.tiff", ".tif", ".tiff", ".btf")
# ModelPixelScale, ModelTiepoint, ModelTransformation, the three GeoKey tags, and RPCCoefficient.
_GEOTIFF_TAG_CODES = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY)
_MICROMETRE_UNITS = ("micrometer", "\\u00B5m")  # tifffile converts other metric units. ImageJ escapes the µ.
_KINDS_WITHOUT_METADATA = ("generic", "uniform")
_PREVIEW_SERIES_NAMES = ("Thumbnail", "Label", "Macro")
_UNSPECIFIED_AXES = ("IYX", "QYX", "IYXS", "QYXS")


@dataclass(frozen=True, eq=False)
class TiffHeader:
    """Metadata of one series, shared by its pages. `page_sizes` has the length of each axis that enumerates them."""

    kind: str
    page_sizes: dict[str, int]
    imagej_metadata: dict[str, Any]
    resolution_tags: dict[str, Any]
    geotiff_tags: list[tuple[int, int, int, Any, bool]]


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def read(path: Path, options: ReadOptions) -> Iterator[Image]:
    with tifffile.TiffFile(path) as file:
        _check_page_chain(path, file)
        for series in _list_series(file, options):
            yield from _read_series(path, file, series, options)


def _check_page_chain(path: Path, file: Any) -> None:
    """tifffile only logs a link to a page beyond the end of the file, and returns the pages before it."""
    if len(file.pages) and file.pages.next_page_offset:
        file.filehandle.seek(file.pages.next_page_offset)
        (next_offset,) = struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))
        if next_offset == 0:
            return
    raise InputError(f"{path}: page {len(file.pages) + 1} is truncated or damaged. Copy or export the file again.")


def _list_series(file: Any, options: ReadOptions) -> Iterator[Any]:
    if options.as_volume and len(file.series) > 1 and file.series[0].kind == "shaped" and file.series[0].ndim == 2:
        yield from file.series(kind="generic")  # Slices that were appended one by one.
    elif options.as_volume or file.series[0].kind not in _KINDS_WITHOUT_METADATA:
        yield from (series for series in file.series if series.name not in _PREVIEW_SERIES_NAMES)
    else:  # Generic series group the pages by shape, which loses the order of a document.
        for index in range(len(file.pages)):
            page = file.pages[index].aspage()
            if index == 0 or not (page.is_reduced or page.is_mask):
                yield tifffile.TiffPageSeries([page], parent=file, kind="generic")


def _resolve_axes(series: Any, options: ReadOptions) -> str:
    """Return the axes of `series`, with unspecified axes interpreted as the caller expects."""
    axes: str = series.axes
    if axes == "QQYX" and options.channel_count in series.shape[:2]:
        return "ZCYX" if series.shape[1] == options.channel_count else "CZYX"
    if axes in _UNSPECIFIED_AXES or (axes == "TYX" and options.as_volume):
        if axes == "QYX" and options.channel_count not in (None, 1, 3):  # `tifffile.imwrite` of a bare array.
            if series.shape[0] == options.channel_count:
                return "CYX"
            if series.shape[2] == options.channel_count:
                return "YXC"
        return "Z" + axes[1:] if options.as_volume else axes
    return axes


def _read_series(path: Path, file: Any, series: Any, options: ReadOptions) -> Iterator[Image]:
    check_size_limit(path, series.shape)
    if any(page is None for page in series.pages):  # tifffile would substitute zeros.
        raise InputError(f"{path}: some planes that its metadata lists are missing. Copy all files of the data set.")
    keyframe, axes = series.keyframe, _resolve_axes(series, options)
    sizes = dict(zip(axes, series.shape, strict=True))
    page_indices = [index for index, axis in enumerate(axes) if axis not in "ZCYXS"]
    order = [*page_indices, *(axes.index(axis) for axis in "ZCYXS" if axis in axes)]
    samples = series.asarray().transpose(order)
    samples = samples.reshape(*samples.shape[: len(page_indices)], *(sizes.get(axis, 1) for axis in "ZCYXS"))
    bits = _count_significant_bits(series)
    samples = _apply_photometric_interpretation(path, samples, series, bits, options)
    orientation = int(keyframe.tags.valueof("Orientation", 1))
    samples = np.moveaxis(color.apply_orientation(samples, orientation), -1, -3)
    is_rgb = samples.shape[-4:-2] == (1, 3) and (
        keyframe.photometric != PHOTOMETRIC.MINISBLACK or samples.dtype == np.uint8
    )
    page_sizes = {axes[index]: series.shape[index] for index in page_indices}
    header = _read_header(file, series, page_sizes, orientation)
    nodata = keyframe.tags.valueof("GDAL_NODATA")
    template = Image(
        samples,
        path.name,
        is_volume=sizes.get("Z", 1) > 1,
        spacing=_read_spacing(series, orientation),
        path=path,
        header=header,
        bits=bits if 8 < bits < 16 else None,
        independent_channels=not is_rgb,
        dpi=_compute_dpi(header),
        nodata=float(nodata.replace(",", ".")) if nodata else None,
        is_lossy=keyframe.compression in _JPEG_COMPRESSIONS,
    )
    for page_index in np.ndindex(samples.shape[:-5]):
        page = samples[page_index]
        yield replace(template, pixels=page.reshape(len(page), -1, *page.shape[-2:]))


def _count_significant_bits(series: Any) -> int:
    if (bits := int(np.max(series.keyframe.tags.valueof("MaxSampleValue", 0))).bit_length()) > 8:
        return bits
    stored_bits = int(np.max(series.keyframe.bitspersample))
    ome_bits = series.attrs.get("bitspersample", 0) if series.kind == "ome" else 0  # The SignificantBits attribute.
    return ome_bits if 8 < np.max(ome_bits) < stored_bits else stored_bits


def _apply_photometric_interpretation(
    path: Path, samples: Array, series: Any, bits: int, options: ReadOptions
) -> Array:
    """Return `samples` (..., rows, columns, samples) as grayscale, RGB or bands, in which 0 is black."""
    keyframe = series.keyframe
    photometric = keyframe.photometric
    if photometric == PHOTOMETRIC.PALETTE and series.kind != "imagej":  # ImageJ's lookup tables are for display only.
        palette = (keyframe.colormap.T >> (8 if keyframe.colormap.max() > 255 else 0)).astype(np.uint8)
        return color.decode_palette(samples[..., 0].astype(np.uint16, copy=False), palette, as_mask=options.as_mask)
    if samples.dtype == bool or (bits < 8 and not options.as_mask):
        samples = samples.view(np.uint8)
        samples = np.multiply(samples, np.uint8(255 // (2**bits - 1)), out=np.empty_like(samples))
        bits = 8
    if photometric == PHOTOMETRIC.MINISWHITE:
        white = 2**bits - 1 if samples.dtype.kind == "u" else color.get_full_scale(samples)
        if not (options.as_mask and samples.max() < white / 2):  # Class indices, which all display as white.
            np.subtract(white, samples[..., 0], out=samples[..., 0])
    elif photometric == PHOTOMETRIC.SEPARATED and samples.dtype.kind == "u":
        white = color.get_full_scale(samples)
        reflectance = (white - samples[..., 3:4]) / np.float32(white)
        rgb = np.rint((white - samples[..., :3]) * reflectance).astype(samples.dtype)
        samples = np.concatenate([rgb, samples[..., 4:]], -1)
    elif photometric == PHOTOMETRIC.YCBCR and keyframe.compression not in _JPEG_COMPRESSIONS:
        width = samples.shape[-2]
        ycbcr = PIL.Image.frombytes("YCbCr", (width, samples[..., 0].size // width), samples.tobytes())
        samples = np.asarray(ycbcr.convert("RGB")).reshape(samples.shape)
    elif photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE):
        raise InputError(f"{path}: the colour space {photometric!r} is not supported. Save it as RGB or grayscale.")
    # tifffile and GDAL declare the last of four bands as alpha by default.
    alpha_type = keyframe.extrasamples[-1] if keyframe.extrasamples else EXTRASAMPLE.UNSPECIFIED
    if alpha_type != EXTRASAMPLE.UNSPECIFIED and samples.shape[-1] != options.channel_count:
        is_premultiplied = alpha_type == EXTRASAMPLE.ASSOCALPHA
        return color.composite_alpha(samples, as_mask=options.as_mask, is_premultiplied=is_premultiplied)
    return samples


def _read_header(file: Any, series: Any, page_sizes: dict[str, int], orientation: int) -> TiffHeader:
    keyframe = series.keyframe
    imagej_metadata = file.imagej_metadata if series.kind == "imagej" else {}
    resolution = color.orient_resolution(keyframe.resolution, orientation)
    return TiffHeader(
        series.kind,
        page_sizes,
        {key: imagej_metadata[key] for key in ("unit", "spacing", "finterval") if key in imagej_metadata},
        {"resolution": resolution, "resolutionunit": keyframe.resolutionunit} if min(resolution) > 0 else {},
        [(tag.code, tag.dtype, tag.count, tag.value, True) for tag in keyframe.tags if tag.code in _GEOTIFF_TAG_CODES],
    )


def _read_spacing(series: Any, orientation: int) -> tuple[float, float, float] | None:
    if series.kind in _KINDS_WITHOUT_METADATA or series.coord_units.get("X") not in _MICROMETRE_UNITS:
        return None
    depth, height, width = (abs(series.coord_scales.get(axis, 1.0)) / 1000 for axis in "ZYX")
    width, height = color.orient_resolution((width, height), orientation)
    return (depth, height, width) if min(depth, height, width) > 0 else None


def _compute_dpi(header: TiffHeader) -> tuple[float, float] | None:
    units_per_inch = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}.get(header.resolution_tags.get("resolutionunit", 0), 0)
    x_dpi, y_dpi = (value * units_per_inch for value in header.resolution_tags.get("resolution", (0, 0)))
    return (x_dpi, y_dpi) if min(x_dpi, y_dpi) > 1 else None


def get_mask_suffix(suffix: str) -> str:
    return suffix


def encode(pages: Iterable[Image], path: Path) -> bytes:
    """Return a TIFF with the series, axes, pixel size and georeference of the file that `pages` were read from."""
    first_page = next(pages := iter(pages))
    pages, header, content = itertools.chain([first_page], pages), _get_header(first_page), io.BytesIO()
    if first_page.pixels.dtype == bool and first_page.shape[0] == first_page.channel_count == 1:
        _write_group_4(pages, content)
        return content.getvalue()
    is_imagej = header.kind == "imagej"
    is_ome = header.kind == "ome" or (not is_imagej and first_page.spacing is not None)
    with tifffile.TiffWriter(content, imagej=is_imagej, ome=is_ome) as writer:
        for _, series_pages in itertools.groupby(pages, lambda page: id(page.header or page)):
            _write_series(writer, list(series_pages), is_imagej=is_imagej, is_ome=is_ome)
    return content.getvalue()


def _get_header(page: Image) -> TiffHeader:
    if isinstance(page.header, TiffHeader):
        return page.header
    resolution_tags = {"resolution": page.dpi, "resolutionunit": RESUNIT.INCH} if page.dpi else {}
    return TiffHeader("generic", {}, {}, resolution_tags, [])


def _write_series(writer: Any, pages: list[Image], *, is_imagej: bool, is_ome: bool) -> None:
    first_page, header = pages[0], _get_header(pages[0])
    pixels = first_page.pixels[None] if len(pages) == 1 else np.stack([page.pixels for page in pages])
    page_sizes = header.page_sizes if math.prod(header.page_sizes.values()) == len(pages) else {"Q": len(pages)}
    is_rgb = first_page.channel_count == 3 and not first_page.independent_channels
    # Outside OME and ImageJ, other programs recognize only samples as channels.
    axes = "ZCYX" if (is_imagej or is_ome) and not is_rgb else "ZYXS"
    pixels = pixels if axes == "ZCYX" else np.moveaxis(pixels, 2, -1)
    sizes = page_sizes | dict(zip(axes, pixels.shape[1:], strict=True))
    sizes = {axis: length for axis, length in sizes.items() if length > 1 or axis in "YX"}
    metadata: dict[str, Any] = {"axes": "".join(sizes)} | header.imagej_metadata
    if is_ome and first_page.spacing:
        spacing_by_axis = dict(zip("ZYX", first_page.spacing, strict=True))
        metadata |= {f"PhysicalSize{axis}": round(1000 * spacing_by_axis[axis], 12) for axis in "ZYX" if axis in sizes}
    if is_ome:  # The default is random, so that two runs would write different files.
        metadata["UUID"] = uuid.uuid5(uuid.NAMESPACE_URL, ascii(("ttafit", first_page.name)))
    writer.write(
        pixels.reshape(*sizes.values()),
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig" if "S" in sizes else None,
        extrasamples=[EXTRASAMPLE.UNSPECIFIED] * (sizes["S"] - 1) if "S" in sizes and not is_rgb else None,
        compression="zlib",
        compressionargs={"level": 1},
        metadata=metadata,
        extratags=header.geotiff_tags,
        **header.resolution_tags,
    )


def _write_group_4(pages: Iterable[Image], content: io.BytesIO) -> None:
    """Write 1-bit pages, white where true. tifffile has no CCITT encoder."""
    with TiffImagePlugin.AppendingTiffWriter(content) as writer:
        for page in pages:
            tags = TiffImagePlugin.ImageFileDirectory_v2()
            for code, tag_type, _, value, _ in _get_header(page).geotiff_tags:
                tags.tagtype[code], tags[code] = tag_type, value
            convert_to_pillow(page).save(writer, "TIFF", compression="group4", dpi=page.dpi, tiffinfo=tags)
            writer.newFrame()
