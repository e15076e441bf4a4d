"""Scanned PDF files: pypdfium2 renders each page at the resolution of its scan, and pikepdf writes the masks."""

import io
import math
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as Tag

from ttafit.core.errors import InputError
from ttafit.core.extras import import_extra
from ttafit.core.image import Array, Image, check_size_limit
from ttafit.io.base import ReadOptions

TAG = "pdf"
SUFFIXES = (".pdf",)
_POINTS_PER_INCH = 72
_VECTOR_PAGE_DPI = 300
_INSET = 0.05  # Pixels.
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents.


def read(path: Path, options: ReadOptions) -> Iterator[Image]:
    """Yield each page of `path` as a viewer shows it, without annotations."""
    pdfium = import_extra("pypdfium2", "pdf", path)
    for page_index in count():
        # PDFium caches every stream that it has parsed, so the document is reopened to keep memory constant.
        with _PDFIUM_LOCK, _open_document(pdfium, path) as document:
            if page_index == len(document):
                return
            image = _render_page(pdfium, document[page_index], path)
        yield image


def _open_document(pdfium: Any, path: Path) -> closing[Any]:
    try:
        return closing(pdfium.PdfDocument(path))
    except pdfium.PdfiumError as error:
        if error.err_code != pdfium.raw.FPDF_ERR_PASSWORD:
            raise
        raise InputError(
            f"{path}: the PDF requires a password. Decrypt it first, such as with `qpdf --password=... --decrypt`."
        ) from error


def _measure_image(image_object: Any) -> tuple[float, float, float]:
    """Return the area of `image_object` in square points, and its pixels per point along the page's x and y axes."""
    matrix, container = image_object.get_matrix(), image_object.container
    while container is not None:
        matrix, container = matrix.multiply(container.get_matrix()), container.container
    width, height = math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)
    if not width * height:
        return 0, 0, 0
    column_count, row_count = image_object.get_px_size()
    x_density, y_density = column_count / width, row_count / height
    is_rotated = abs(matrix.b) > abs(matrix.a)
    return (width * height, y_density, x_density) if is_rotated else (width * height, x_density, y_density)


def _compute_pixel_density(pdfium: Any, page: Any) -> tuple[float, float]:
    """Return the pixels per point of the page's scan, along the horizontal and vertical axes of the displayed page."""
    objects = list(page.get_objects())
    images = [_measure_image(item) for item in objects if item.type == pdfium.raw.FPDF_PAGEOBJ_IMAGE]
    areas = [area for area, _, _ in images]
    vector_density = _VECTOR_PAGE_DPI / _POINTS_PER_INCH
    if not any(areas):
        return vector_density, vector_density
    # Mixed raster content has layers of several resolutions. A small logo must not set the page's resolution.
    x_density, y_density = max((image[1:] for image in images if image[0] >= max(areas) / 4), key=math.prod)
    has_visible_text = any(
        item.type == pdfium.raw.FPDF_PAGEOBJ_TEXT
        and pdfium.raw.FPDFTextObj_GetTextRenderMode(item) != pdfium.raw.FPDF_TEXTRENDERMODE_INVISIBLE
        for item in objects
    )
    if has_visible_text and sum(areas) < 0.8 * math.prod(page.get_size()):  # Typeset text with illustrations.
        x_density = y_density = max(x_density, y_density, vector_density)
    return (y_density, x_density) if page.get_rotation() % 180 else (x_density, y_density)


def _render_page(pdfium: Any, page: Any, path: Path) -> Image:
    x_density, y_density = _compute_pixel_density(pdfium, page)
    width, height = max(1, round(page.get_width() * x_density)), max(1, round(page.get_height() * y_density))
    check_size_limit(path, (height, width, 3))
    with closing(pdfium.PdfBitmap.new_native(width, height, pdfium.raw.FPDFBitmap_BGR)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
        # PDFium rounds an image's bounds outwards. Without the inset, rounding errors would resample the scan.
        x_scale, y_scale = (width - 2 * _INSET) / page.get_width(), (height - 2 * _INSET) / page.get_height()
        matrix, clip = (
            pdfium.raw.FS_MATRIX(x_scale, 0, 0, y_scale, _INSET, _INSET),
            pdfium.raw.FS_RECTF(0, 0, width, height),
        )
        pdfium.raw.FPDF_RenderPageBitmapWithMatrix(bitmap, page, matrix, clip, pdfium.raw.FPDF_RENDER_NO_SMOOTHIMAGE)
        planes = bitmap.to_numpy().transpose(2, 0, 1)[::-1]
        planes = (planes[:1] if (planes[1:] == planes[0]).all() else planes).copy()
    dpi = (x_density * _POINTS_PER_INCH, y_density * _POINTS_PER_INCH)
    return Image(planes[None], path.name, path=path, dpi=dpi, header=(page.get_bbox(), page.get_rotation()))


def get_mask_suffix(suffix: str) -> str:
    return suffix


def encode(pages: Iterable[Image], path: Path) -> bytes:
    """Return the source PDF of `pages` with its images replaced by `pages`, which are consumed one at a time.

    Page boxes, rotation, bookmarks, metadata, annotations and the text layer are preserved. Boolean pixels are
    compressed with CCITT Group 4.
    """
    pikepdf = import_extra("pikepdf", "pdf", path)
    page_iterator, content = iter(pages), io.BytesIO()
    first_page = next(page_iterator)
    with pikepdf.open(first_page.path) as document:
        _remove_images(pikepdf, document)
        for page_index, page in enumerate(document.pages):
            _draw_mask_on_page(pikepdf, document, page, next(page_iterator) if page_index else first_page)
        document.save(content, encryption=document.is_encrypted, deterministic_id=not document.is_encrypted)
    return content.getvalue()


def _remove_images(pikepdf: Any, document: Any) -> None:
    """Point each image resource of the pages and of their forms to an empty form."""
    empty_form = document.make_stream(b"", Type=pikepdf.Name.XObject, Subtype=pikepdf.Name.Form, BBox=[0, 0, 1, 1])
    containers, visited_forms = [page.obj for page in document.pages], set()
    for container in containers:
        xobjects = container.get("/Resources", {}).get("/XObject", {})
        for name, xobject in list(xobjects.items()):
            if xobject is not None and xobject.get("/Subtype") == pikepdf.Name.Image:
                xobjects[name] = empty_form
            elif xobject is not None and xobject.objgen not in visited_forms:
                visited_forms.add(xobject.objgen)
                containers.append(xobject)


def _draw_mask_on_page(pikepdf: Any, document: Any, page: Any, mask: Image) -> None:
    """Draw `mask` over the visible area of `page`."""
    if mask.pixels.shape[1] != 1:
        raise InputError(
            f"{mask.source_name}: a PDF page cannot store a mask of {mask.pixels.shape[1]} channels. "
            "Extract its pages first, such as with `pdfimages -png`."
        )
    (left, bottom, right, top), rotation = mask.header
    image = _create_image_stream(pikepdf, document, np.rot90(mask.pixels[0, 0], rotation // 90))
    # Pages may share their resource dictionaries.
    page.Resources = pikepdf.Dictionary(page.get("/Resources", {}))
    page.Resources.XObject = pikepdf.Dictionary(page.Resources.get("/XObject", {}))
    name = next(name for index in count() if (name := f"/Mask{index}") not in page.Resources.XObject)
    page.Resources.XObject[name] = image
    page.contents_add(b"q\n", prepend=True)
    page.contents_add(f"\nQ q {right - left:f} 0 0 {top - bottom:f} {left:f} {bottom:f} cm {name} Do Q".encode())


def _create_image_stream(pikepdf: Any, document: Any, pixels: Array) -> Any:
    height, width = pixels.shape
    stream = document.make_stream(
        b"",
        Type=pikepdf.Name.XObject,
        Subtype=pikepdf.Name.Image,
        Width=width,
        Height=height,
        ColorSpace=pikepdf.Name.DeviceGray,
        BitsPerComponent=1 if pixels.dtype == bool else 8 * pixels.itemsize,
    )
    if pixels.dtype == bool:
        parameters = pikepdf.Dictionary(K=-1, Columns=width, Rows=height)
        stream.write(_compress_group4(~pixels), filter=pikepdf.Name.CCITTFaxDecode, decode_parms=parameters)
    else:
        samples = pixels.astype(pixels.dtype.newbyteorder(">")).tobytes()
        stream.write(zlib.compress(samples), filter=pikepdf.Name.FlateDecode)
    return stream


def _compress_group4(is_black: Array) -> bytes:
    """Return the only strip of a Group 4 TIFF of `is_black`."""
    content = io.BytesIO()
    PIL.Image.fromarray(is_black).save(content, "TIFF", compression="group4", strip_size=is_black.size)
    tags = PIL.Image.open(content).getexif()
    return content.getvalue()[tags[Tag.StripOffsets] :][: tags[Tag.StripByteCounts]]
