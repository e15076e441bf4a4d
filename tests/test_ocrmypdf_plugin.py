"""The OCRmyPDF plugin, with the real OCRmyPDF and Tesseract."""

import shutil
import subprocess
import sys

import PIL.Image
import pytest
from ocr import compute_character_error_rate
from synthetic_pages import create_page

ocrmypdf, pikepdf = map(pytest.importorskip, ("ocrmypdf", "pikepdf"))
pytestmark = pytest.mark.skipif(not shutil.which("tesseract"), reason="Tesseract is not installed")
PLUGIN = "ttafit.plugins.ocrmypdf"
PAGE = create_page(2, ("show-through", "shadow"), (300, 1100))


@pytest.fixture
def scan_path(tmp_path):
    PIL.Image.fromarray(PAGE.image).save(tmp_path / "scan.pdf", resolution=300, quality=95)
    return tmp_path / "scan.pdf"


def run_ocr(scan_path, **options):
    """Return the character error rate and the bit depth of the output's page image."""
    output_path, text_path = scan_path.with_name("output.pdf"), scan_path.with_name("output.txt")
    ocrmypdf.ocr(scan_path, output_path, sidecar=text_path, output_type="pdf", jobs=1, progress_bar=False, **options)
    return read_result(output_path, text_path)


def read_result(output_path, text_path):
    with pikepdf.open(output_path) as output:
        (image,) = output.pages[0].get_images().values()
        return compute_character_error_rate(text_path.read_text(), PAGE.text), image.BitsPerComponent


def test_plugin_improves_the_text_and_keeps_the_scan(scan_path):
    baseline_error_rate, _ = run_ocr(scan_path)
    error_rate, bit_depth = run_ocr(scan_path, plugins=[PLUGIN])
    assert error_rate < min(5, baseline_error_rate / 2) and bit_depth == 8


def test_command_replaces_the_pages(scan_path):
    output_path, text_path = scan_path.with_name("output.pdf"), scan_path.with_name("output.txt")
    options = ["--plugin", PLUGIN, "--ttafit-replace-pages", "--force-ocr", "--sidecar", text_path]

    subprocess.run([sys.executable, "-m", "ocrmypdf", *options, scan_path, output_path], check=True)

    error_rate, bit_depth = read_result(output_path, text_path)
    assert error_rate < 5 and bit_depth == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ttafit_policy": "missing.json"}, "missing.json"),
        ({"ttafit_model": "missing.toml"}, "missing.toml"),
        ({"ttafit_replace_pages": True}, "--force-ocr"),
    ],
)
def test_invalid_option_is_named(scan_path, options, message):
    with pytest.raises(ocrmypdf.BadArgsError, match=message):
        run_ocr(scan_path, plugins=[PLUGIN], **options)
