"""Scanned PDF files. img2pdf writes the inputs, and PDFium's own renderer and pikepdf read the outputs."""

import io

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttafit import InputError
from ttafit.io.formats import encode, read_pages

img2pdf, pikepdf, pdfium = map(pytest.importorskip, ("img2pdf", "pikepdf", "pypdfium2"))


def write_pdf(path, pages, dpi=(300, 300), **options):
    files = [io.BytesIO() for _ in pages]
    for pixels, file in zip(pages, files, strict=True):
        PIL.Image.fromarray(pixels).save(file, "PNG")
    layout = img2pdf.get_fixed_dpi_layout_fun(dpi)
    path.write_bytes(img2pdf.convert([file.getvalue() for file in files], layout_fun=layout, **options))
    return path


def create_noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def threshold_pdf(path):
    output_path = path.with_name("output.pdf")
    masks = (page.replace_pixels_with_mask(page.pixels[:, 0] > 127) for page in read_pages(path))
    output_path.write_bytes(encode(masks, output_path))
    return output_path


def add_text(document, page, render_mode):
    font = pikepdf.Dictionary(Type=pikepdf.Name.Font, Subtype=pikepdf.Name.Type1, BaseFont=pikepdf.Name.Helvetica)
    name = page.add_resource(font, pikepdf.Name.Font)
    page.contents_add(document.make_stream(f"BT {render_mode} Tr {name} 9 Tf 4 4 Td (ledger) Tj ET".encode()))


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(60, 400), st.integers(60, 400)),
    dpi=st.sampled_from([(72, 72), (150, 150), (300, 300), (317, 317), (204, 98), (1200, 1200)]),
    rotation=st.sampled_from([0, 90, 180, 270]),
)
def test_pages_are_read_and_written_without_resampling(tmp_path_factory, shape, dpi, rotation):
    pixels = create_noise(*shape)
    path = write_pdf(
        tmp_path_factory.mktemp("pdf") / "book.pdf", [pixels], dpi, rotation=img2pdf.Rotation[str(rotation)]
    )

    (page,) = read_pages(path)

    np.testing.assert_array_equal(page.pixels[0, 0], np.rot90(pixels, -rotation // 90))
    assert page.dpi == pytest.approx(dpi[::-1] if rotation % 180 else dpi, rel=1e-3)
    with pikepdf.open(path) as source, pikepdf.open(output_path := threshold_pdf(path)) as output:
        (image,) = map(pikepdf.PdfImage, output.pages[0].get_images().values())
        assert (image.bits_per_component, image.filters) == (1, ["/CCITTFaxDecode"])
        np.testing.assert_array_equal(image.as_pil_image(), pixels > 127)
        assert (output.pages[0].MediaBox, output.pages[0].rotation) == (source.pages[0].MediaBox, rotation)
    np.testing.assert_array_equal(next(read_pages(output_path)).pixels > 127, page.pixels > 127)


def test_rgb_page_keeps_its_channel_order(tmp_path):
    pixels = create_noise(50, 70, 3)
    (page,) = read_pages(write_pdf(tmp_path / "book.pdf", [pixels]))
    np.testing.assert_array_equal(page.pixels[0], pixels.transpose(2, 0, 1))


def test_output_keeps_order_bookmarks_metadata_and_text_layer_but_not_the_scans(tmp_path):
    pages = [create_noise(300, 200 + 10 * index) for index in range(3)]
    with pikepdf.open(write_pdf(tmp_path / "scans.pdf", pages, title="Ledger")) as document:
        add_text(document, document.pages[1], render_mode=3)
        with document.open_outline() as outline:
            outline.root.append(pikepdf.OutlineItem("Index", 2))
        document.save(path := tmp_path / "book.pdf")

    output_path = threshold_pdf(path)

    for page, pixels in zip(read_pages(output_path), pages, strict=True):
        np.testing.assert_array_equal(page.pixels[0, 0], 255 * (pixels > 127))
    output = pdfium.PdfDocument(output_path)
    assert output[1].get_textpage().get_text_range() == "ledger"
    assert [(item.get_title(), item.get_dest().get_index()) for item in output.get_toc()] == [("Index", 2)]
    assert output.get_metadata_value("Title") == "Ledger"
    assert output_path.stat().st_size < path.stat().st_size / 2


def test_scan_in_a_scaled_form_with_a_crop_box_and_shared_resources(tmp_path):
    pixels, document = create_noise(300, 600), pikepdf.new()
    with pikepdf.open(write_pdf(tmp_path / "scan.pdf", [pixels])) as scan:
        form = document.copy_foreign(scan.pages[0].as_form_xobject())
        resources = document.make_indirect(pikepdf.Dictionary(XObject=pikepdf.Dictionary(Scan=form)))
        for left in (0, 72):
            page = document.add_blank_page(page_size=(288, 144))
            page.Resources, page.Contents = resources, document.make_stream(b"2 0 0 2 0 0 cm /Scan Do")
            page.CropBox = [left, 0, left + 144, 144]
        document.save(path := tmp_path / "book.pdf")

    for page, left in zip(read_pages(threshold_pdf(path)), (0, 150), strict=True):
        assert page.dpi == pytest.approx((150, 150))
        np.testing.assert_array_equal(page.pixels[0, 0] > 127, pixels[:, left : left + 300] > 127)


def test_typeset_pages_are_rendered_at_300_dpi(tmp_path):
    with pikepdf.open(write_pdf(tmp_path / "logo.pdf", [create_noise(20, 20)], (72, 72))) as document:
        document.pages[0].MediaBox = [0, 0, 72, 72]
        document.add_blank_page(page_size=(72, 72))
        for page in document.pages:
            add_text(document, page, render_mode=0)
        document.save(path := tmp_path / "book.pdf")

    assert [(page.shape, page.pixels.min() < 50) for page in read_pages(path)] == [((1, 300, 300), True)] * 2


def test_label_values_are_stored_losslessly(tmp_path):
    pixels = create_noise(40, 60)
    path = write_pdf(tmp_path / "book.pdf", [pixels])
    with pikepdf.open(io.BytesIO(encode(read_pages(path), path))) as output:
        (image,) = output.pages[0].get_images().values()
        np.testing.assert_array_equal(pikepdf.PdfImage(image).as_pil_image(), pixels)


def test_password_is_named_and_restrictions_are_kept(tmp_path):
    with pikepdf.open(write_pdf(tmp_path / "book.pdf", [create_noise(40, 60)])) as document:
        document.save(tmp_path / "locked.pdf", encryption=pikepdf.Encryption(user="secret", owner="owner"))
        document.save(tmp_path / "restricted.pdf", encryption=pikepdf.Encryption(user="", owner="owner"))

    with pytest.raises(InputError, match=r"locked\.pdf.*requires a password"):
        list(read_pages(tmp_path / "locked.pdf"))
    with pikepdf.open(threshold_pdf(tmp_path / "restricted.pdf")) as output:
        assert output.is_encrypted


def test_damaged_or_empty_file_is_named(tmp_path):
    (tmp_path / "damaged.pdf").write_bytes(write_pdf(tmp_path / "book.pdf", [create_noise(40, 60)]).read_bytes()[:200])
    pikepdf.new().save(tmp_path / "empty.pdf")
    for name in ("damaged.pdf", "empty.pdf"):
        with pytest.raises(InputError, match=name):
            list(read_pages(tmp_path / name))
