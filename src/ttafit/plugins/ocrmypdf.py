"""An OCRmyPDF plugin that binarizes each page before OCR: `ocrmypdf --plugin ttafit.plugins.ocrmypdf IN OUT`."""

from argparse import ArgumentParser
from collections.abc import Generator
from pathlib import Path

import numpy as np
import PIL.Image
from ocrmypdf import OcrOptions, PageContext, hookimpl
from ocrmypdf.exceptions import BadArgsError

import ttafit


@hookimpl
def add_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("ttafit", "Binarization of each page before OCR")
    group.add_argument("--ttafit-model", metavar="CARD", help="a model card (default: the bundled page model)")
    group.add_argument("--ttafit-policy", metavar="FILE", help="a policy that `ttafit fit` wrote for the model")
    group.add_argument(
        "--ttafit-replace-pages",
        action="store_true",
        help="also store the 1-bit pages in the output PDF, instead of the scans; requires --force-ocr",
    )


def _binarize_image(image: PIL.Image.Image, options: OcrOptions) -> PIL.Image.Image:
    model, policy = getattr(options, "ttafit_model", None) or "pages", getattr(options, "ttafit_policy", None)
    pixels = np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB"))
    binarized = PIL.Image.fromarray(np.asarray(ttafit.binarize(pixels, model=model, policy=policy)))
    binarized.info = {key: value for key, value in image.info.items() if key == "dpi"}
    return binarized


@hookimpl
def check_options(options: OcrOptions) -> None:
    """Reject a bad model or policy before any page is processed."""
    if getattr(options, "ttafit_replace_pages", False) and not options.force_ocr:
        raise BadArgsError("--ttafit-replace-pages requires that OCRmyPDF rasterizes the pages. Add --force-ocr.")
    try:
        _binarize_image(PIL.Image.new("L", (64, 64), 255), options)
    except ttafit.TtafitError as error:
        raise BadArgsError(str(error)) from error


@hookimpl(wrapper=True)
def filter_ocr_image(page: PageContext) -> Generator[None, PIL.Image.Image, PIL.Image.Image]:
    """Binarize the result of the other plugins, as Tesseract's plugin downsamples pages that exceed its limits."""
    return _binarize_image((yield), page.options)


@hookimpl
def filter_page_image(page: PageContext, image_filename: Path) -> Path | None:
    if not getattr(page.options, "ttafit_replace_pages", False):
        return None
    with PIL.Image.open(image_filename) as image:
        binarized = _binarize_image(image, page.options)
    binarized.save(output_path := image_filename.with_suffix(".ttafit.png"), dpi=binarized.info.get("dpi"))
    return output_path
