"""2D files decode to the pixels that a viewer displays."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from file_factories import GRAY, RGB, get_samples, read_image, read_images, write_raster
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ImageOps

import ttafit
from ttafit import InputError
from ttafit.io import raster

GRAY_IMAGE, GRAY_16 = PIL.Image.fromarray(GRAY), GRAY.astype(np.uint16) * 257
GRAY_12 = np.rint(GRAY / 255 * 4095).astype(np.uint16)
RGB_16 = np.stack([GRAY_16] * 3, -1)


def write_12_bit_ome_tiff(path):
    tifffile.imwrite(path, GRAY_12)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace(" SizeX=", ' SignificantBits="12" SizeX='))


WRITERS = {
    "16-bit.png": PIL.Image.fromarray(GRAY_16).save,
    "16-bit.pgm": PIL.Image.fromarray(GRAY_16).save,
    "16-bit.tif": lambda path: tifffile.imwrite(path, GRAY_16, byteorder=">"),
    "16-bit rgb.png": lambda path: path.write_bytes(imagecodecs.png_encode(RGB_16)),
    "16-bit alpha.png": lambda path: path.write_bytes(imagecodecs.png_encode(np.dstack([GRAY_16, GRAY_16 | 65535]))),
    "16-bit rgb.tif": lambda path: tifffile.imwrite(path, RGB_16, compression="lzw"),
    "planar.tif": lambda path: tifffile.imwrite(path, np.stack([GRAY] * 3), photometric="rgb", tile=(16, 16)),
    "12-bit declared.tif": lambda path: tifffile.imwrite(path, GRAY_12, extratags=[(281, "H", 1, 4095)]),
    "12-bit.ome.tif": write_12_bit_ome_tiff,
    "12-bit packed.tif": lambda path: tifffile.imwrite(path, GRAY_12, bitspersample=12),
    "miniswhite.tif": lambda path: tifffile.imwrite(path, 255 - GRAY, photometric="miniswhite"),
    "16-bit miniswhite.tif": lambda path: tifffile.imwrite(path, 65535 - GRAY_16, photometric="miniswhite"),
    "float32.tif": lambda path: tifffile.imwrite(path, (GRAY / 255).astype(np.float32)),
    "float64.tif": lambda path: tifffile.imwrite(path, GRAY / 255, bigtiff=True),
    "rgb.PNG": GRAY_IMAGE.convert("RGB").save,
    "palette.png": GRAY_IMAGE.convert("P").save,
    "palette.tif": GRAY_IMAGE.convert("P").save,
    "alpha.png": GRAY_IMAGE.convert("RGBA").save,
    "alpha.tif": GRAY_IMAGE.convert("LA").save,
    "cmyk.tif": GRAY_IMAGE.convert("CMYK").save,
    "ycbcr.tif": GRAY_IMAGE.convert("YCbCr").save,
    "tiff named.png": lambda path: GRAY_IMAGE.save(path, "TIFF"),
    "png named.tif": lambda path: GRAY_IMAGE.save(path, "PNG"),
    "lossless.webp": lambda path: GRAY_IMAGE.save(path, lossless=True),
    "gray.ppm": GRAY_IMAGE.convert("RGB").save,
    **{f"gray{suffix}": GRAY_IMAGE.save for suffix in (".jp2", ".bmp", ".gif", ".pgm", ".tga")},
}


def capture_model_input(images, **card_keys):
    batches = []

    def record_batch(batch):
        batches.append(batch.copy())
        return batch - 0.5

    keys = {"channels": 1, "normalize": "dtype", "output": "logits", "multiple_of": 1} | card_keys
    ttafit.predict(ttafit.load_model(record_batch, **keys), images)
    return batches[-1][0, 0]


@pytest.mark.parametrize("name", WRITERS)
def test_model_input_is_independent_of_storage(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_allclose(capture_model_input(tmp_path), GRAY / 255, atol=2e-4)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_undeclared_12_bit_data_requires_the_bits_key(tmp_path, channel_count):
    (tmp_path / "scan.png").write_bytes(imagecodecs.png_encode(np.stack([GRAY_12] * channel_count, -1)))
    with pytest.raises(InputError, match="bits = 12"):
        capture_model_input(tmp_path)
    assert_allclose(capture_model_input(tmp_path, bits=12), GRAY / 255, atol=2e-4)


def test_1_bit_files_in_either_polarity_and_transparent_paper(tmp_path):
    is_white = GRAY > 110
    tifffile.imwrite(tmp_path / "a.tif", is_white, photometric="minisblack")
    tifffile.imwrite(tmp_path / "b.tif", ~is_white, photometric="miniswhite")
    write_raster(tmp_path / "c.png", np.dstack([0 * GRAY, 255 * ~is_white]).astype(np.uint8))
    write_raster(tmp_path / "d.pbm", is_white)
    for compression in ("group3", "group4", "tiff_ccitt"):
        for fill_order, photometric in ((1, 1), (2, 0)):
            path = tmp_path / f"{compression}{fill_order}.tif"
            write_raster(path, is_white, compression=compression, tiffinfo={266: fill_order, 262: photometric})
    assert_array_equal([get_samples(image) for image in read_images(tmp_path)], [255 * is_white] * 10)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", ".png"), ("RGBA", ".tif"), ("CMYK", ".tif"), ("P", ".tif")])
def test_color_conversion_matches_pillow(tmp_path, mode, suffix):
    image = PIL.Image.frombytes(mode, GRAY.shape[::-1], np.dstack([RGB, GRAY]).tobytes())
    image = PIL.Image.fromarray(RGB).quantize() if mode == "P" else image
    image.save(tmp_path / f"image{suffix}")
    expected = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    assert_allclose(get_samples(read_image(tmp_path)), np.asarray(expected)[..., :3], atol=1)


@given(st.integers(1, 8), st.sampled_from([".jpg", ".png", ".tif", ".webp"]), st.sampled_from([GRAY, RGB]))
def test_exif_orientation_matches_pillow(tmp_path_factory, orientation, suffix, pixels):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    path = write_raster(tmp_path_factory.mktemp("exif") / f"photo{suffix}", pixels, exif=exif, compression="tiff_lzw")
    with PIL.Image.open(path) as file:
        assert_array_equal(get_samples(read_image(path)), ImageOps.exif_transpose(file))


def test_large_image_is_converted_in_bands(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "_BAND_PIXEL_COUNT", 5 * RGB.shape[1])
    assert_array_equal(get_samples(read_image(write_raster(tmp_path / "a.png", RGB))), RGB)


def test_pixel_limit_of_pillow_is_lifted_only_during_the_read(tmp_path, monkeypatch):
    path = write_raster(tmp_path / "a.png", GRAY)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    with ThreadPoolExecutor(4) as executor:
        assert {image.shape for image in executor.map(read_image, [path] * 40)} == {(1, *GRAY.shape)}
    assert PIL.Image.MAX_IMAGE_PIXELS == 10


def test_reading_png_imports_no_optional_library_and_keeps_the_pixel_limit(tmp_path):
    script = (
        "import sys, PIL.Image; limit = PIL.Image.MAX_IMAGE_PIXELS\n"
        "import ttafit.io.output_directory, ttafit.io.pairing, ttafit.io.labels\n"
        "next(ttafit.io.sources.collect_sources(sys.argv[1])[0].read_pages())\n"
        "print(PIL.Image.MAX_IMAGE_PIXELS == limit, *{'torch', 'highdicom', 'SimpleITK'} & set(sys.modules))\n"
        "print(*(name for name in sys.modules if name.startswith('imagecodecs._')))"
    )
    command = [sys.executable, "-c", script, write_raster(tmp_path / "a.png", GRAY)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["True"]


def test_oversized_header_is_rejected_before_allocation(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 60000 60000 255\n")
    with pytest.raises(InputError, match=r"huge\.pgm.*2\^31"):
        read_image(tmp_path)


def test_animation_is_rejected(tmp_path):
    GRAY_IMAGE.save(tmp_path / "loop.gif", save_all=True, append_images=[ImageOps.invert(GRAY_IMAGE)])
    with pytest.raises(InputError, match=r"loop\.gif: it is an animation"):
        read_image(tmp_path)


@pytest.mark.parametrize("name", ["photo.heic", "cells.czi", "brain.mgz", "icon.ico"])
def test_unsupported_image_in_a_directory_is_named(tmp_path, name):
    write_raster(tmp_path / "a.png", GRAY)
    (tmp_path / name).write_bytes(b"data")
    with pytest.raises(InputError, match=f"{name}: this file format is not supported"):
        read_images(tmp_path)
