"""Label values decode to class indices whatever their storage, and unexplained values are named."""

import numpy as np
import PIL.Image
import pytest
import tifffile
from file_factories import LABEL, LABEL_VOLUME, read_label, write_nifti, write_raster
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal
from scipy import ndimage

from ttafit import Image, InputError
from ttafit.io.labels import IGNORE_INDEX, decode_label, decode_multilabel, get_label_values

FOREGROUND = LABEL == 1
COLORS = st.tuples(*[st.integers(0, 255)] * 3)


def create_palette_image(indices, palette):
    image = PIL.Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def create_smooth_field(seed, size=96):
    """Return a field whose sign forms rounded regions, and which is negative on the border."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(size - 16, size - 16)), 6)
    return np.pad(field - np.median(field), 8, "linear_ramp", end_values=-0.1)


def blend_colors(coverage, background, foreground):
    return np.rint(background + coverage[..., None] * np.subtract(foreground, background)).astype(np.uint8)


BINARY_WRITERS = {
    "1-bit.png": PIL.Image.fromarray(FOREGROUND).save,
    "1-bit.tif": PIL.Image.fromarray(FOREGROUND).save,
    "1-bit.gif": PIL.Image.fromarray(FOREGROUND).save,
    "1-bit.pbm": PIL.Image.fromarray(FOREGROUND).save,
    "0-1.png": PIL.Image.fromarray(FOREGROUND.astype(np.uint8)).save,
    "0-255.gif": PIL.Image.fromarray(FOREGROUND * np.uint8(255)).save,
    "16-bit.png": PIL.Image.fromarray(FOREGROUND * np.uint16(65535)).save,
    "float.tif": lambda path: tifffile.imwrite(path, FOREGROUND.astype(float)),
    "int64.tif": lambda path: tifffile.imwrite(path, FOREGROUND.astype(np.int64)),
    "1-bit miniswhite.tif": lambda path: tifffile.imwrite(path, ~FOREGROUND, photometric="miniswhite"),
    "8-bit miniswhite.tif": lambda path: tifffile.imwrite(path, ~FOREGROUND * np.uint8(255), photometric="miniswhite"),
    "16-bit miniswhite.tif": lambda path: tifffile.imwrite(path, ~FOREGROUND * np.uint16(65535), photometric=0),
    "indices miniswhite.tif": lambda path: tifffile.imwrite(path, FOREGROUND.astype(np.uint8), photometric=0),
    "gray rgb.png": PIL.Image.fromarray(FOREGROUND).convert("RGB").save,
    "palette.png": create_palette_image(FOREGROUND, [0, 0, 0, 200, 30, 30]).save,
    "palette.tif": create_palette_image(FOREGROUND, [0, 0, 0, 200, 30, 30]).save,
    "black last.gif": create_palette_image(~FOREGROUND, [200, 30, 30, 0, 0, 0]).save,
    "white first.png": create_palette_image(~FOREGROUND, [255, 255, 255, 0, 0, 0]).save,
    "transparent.png": PIL.Image.fromarray(blend_colors(FOREGROUND, (9, 90, 9, 0), (0, 200, 0, 128))).save,
    "quality 75.jpg": PIL.Image.fromarray(FOREGROUND).convert("RGB").save,
}


@pytest.mark.parametrize("name", BINARY_WRITERS)
def test_binary_label_is_independent_of_storage(tmp_path, name):
    BINARY_WRITERS[name](tmp_path / name)
    for classes in ((0, 1), (0, 255)):
        assert_array_equal(decode_label(read_label(tmp_path / name), classes), [FOREGROUND])


@given(
    st.lists(st.integers(0, 255), min_size=3, max_size=9, unique=True),
    arrays(int, (7, 9), elements=st.integers(0, 100)),
    st.sampled_from([np.uint8, np.int16, np.int64, np.float32]),
)
def test_declared_values_decode_to_their_indices(values, numbers, dtype):
    *classes, ignored_value = values
    indices = numbers % len(values)
    label = Image.from_array(np.array(values, dtype)[indices])
    expected = np.where(indices == len(classes), IGNORE_INDEX, indices)
    assert_array_equal(decode_label(label, classes, ignored_value), [expected])


@given(st.integers(1, 254), st.integers(1, 6), st.integers(0, 15), st.integers(0, 15))
def test_one_unexplained_value_is_named_wherever_it_is(value, size, row, column):
    pixels = FOREGROUND * np.uint8(255)
    pixels[row : row + size, column : column + size] = value
    with pytest.raises(InputError, match=f"unknown label value {value};"):
        decode_label(Image.from_array(pixels), (0, 255))


@pytest.mark.parametrize("values", [(0, 85, 170, 255), (0, 1, 2, 255), (0, 1, 254, 255)])
def test_classes_that_fill_regions_are_not_anti_aliasing(values):
    pixels = np.array(values, np.uint8)[np.digitize(create_smooth_field(0), [-0.02, 0, 0.02])]
    assert_array_equal(get_label_values(Image.from_array(pixels)), [pixels])


@given(st.integers(0, 999), st.sampled_from([PIL.Image.Resampling.BILINEAR, PIL.Image.Resampling.LANCZOS]))
def test_interpolated_binary_label_is_thresholded(seed, resampling):
    image = PIL.Image.fromarray((create_smooth_field(seed) > 0) * np.uint8(255)).resize((130, 130), resampling)
    assert_array_equal(decode_label(Image.from_array(np.asarray(image)), (0, 1))[0], np.asarray(image) > 127)


@given(st.integers(0, 999), COLORS, COLORS, st.booleans())
def test_two_color_label_is_binary_with_or_without_anti_aliasing(seed, background, foreground, is_anti_aliased):
    if len(set(foreground)) == 1 or np.linalg.norm(np.subtract(foreground, background)) < 80:
        background, foreground = (68, 1, 84), (253, 231, 36)
    expected = create_smooth_field(seed) > 0
    coverage = 0.6 * expected + 0.4 * ndimage.uniform_filter(1.0 * expected) if is_anti_aliased else expected
    assert_array_equal(
        decode_label(Image.from_array(blend_colors(coverage, background, foreground)), (0, 1)), [expected]
    )


@example(seed=56, quality=62, content="resaved")
@given(st.integers(0, 999), st.integers(60, 95), st.sampled_from(["gray", "red", "three levels", "resaved", "lines"]))
def test_jpeg_label_recovers_its_classes(tmp_path_factory, seed, quality, content):
    field, path = create_smooth_field(seed), tmp_path_factory.mktemp("jpeg") / "label.jpg"
    classes = (0, 128, 255) if content == "three levels" else (0, 255)
    expected = np.digitize(field, [0, np.quantile(field, 0.85)] if content == "three levels" else [0])
    if content == "lines":
        expected -= ndimage.binary_erosion(expected)
    pixels = (
        blend_colors(expected, (0, 0, 0), (255, 0, 0)) if content == "red" else np.array(classes, np.uint8)[expected]
    )
    write_raster(path, pixels, quality=quality)
    if content == "resaved":
        path = write_raster(path.with_suffix(".png"), np.asarray(PIL.Image.open(path)))
    assert np.mean(decode_label(read_label(path), classes) != expected) < (0.02 if content == "red" else 0.002)


def test_jpeg_label_of_class_indices_is_rejected(tmp_path):
    with pytest.raises(InputError, match="JPEG compression does not preserve"):
        get_label_values(read_label(write_raster(tmp_path / "label.jpg", LABEL)))


@pytest.mark.parametrize("second_color", [(0, 255, 0), (128, 0, 0)])
@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_several_foreground_colors_are_named(tmp_path, second_color, suffix):
    pixels = np.array([(0, 0, 0), (255, 0, 0), second_color], np.uint8)[LABEL.repeat(4, 0).repeat(4, 1)]
    with pytest.raises(InputError, match=r"several foreground colours, such as #\w{6} and #\w{6}"):
        get_label_values(read_label(write_raster(tmp_path / f"label{suffix}", pixels)))


def test_indices_of_a_colored_palette_are_classes(tmp_path):
    create_palette_image(LABEL, [0, 0, 0, 128, 0, 0, 0, 128, 0]).save(tmp_path / "label.png")
    assert_array_equal(decode_label(read_label(tmp_path), (0, 1, 2)), [LABEL])


def test_ink_is_the_minority_of_a_0_1_label_for_a_page_model():
    for pixels in (FOREGROUND, ~FOREGROUND, blend_colors(FOREGROUND, (255, 255, 255), (255, 0, 0))):
        assert_array_equal(decode_label(Image.from_array(pixels), (255, 0)), [FOREGROUND])


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf])
def test_non_integer_value_is_named(value):
    with pytest.raises(InputError, match=f"the value {value} is not a valid class"):
        get_label_values(Image.from_array(np.where(LABEL == 2, value, LABEL)))


@pytest.mark.parametrize(
    ("nodata", "dtype"), [(255, np.uint8), (-9999, np.float32), (np.nan, np.float32), (0, np.uint8)]
)
def test_nodata_of_a_label_is_ignored_unless_it_is_a_class(tmp_path, nodata, dtype):
    pixels, expected = LABEL.astype(dtype), LABEL.astype(int)
    pixels[:2], expected[:2] = nodata, IGNORE_INDEX if nodata else 0
    tifffile.imwrite(tmp_path / "label.tif", pixels, extratags=[(42113, "s", 0, str(nodata), True)])
    assert_array_equal(decode_label(read_label(tmp_path), (0, 1, 2)), [expected])


@pytest.mark.parametrize("channel_values", [(0, 1, 2), (1, 2)])
def test_one_hot_channels_are_classes(tmp_path, channel_values):
    channels = np.stack([value == LABEL_VOLUME for value in channel_values]).astype(np.uint8)
    label = read_label(write_nifti(tmp_path / "label.nii", channels))
    assert_array_equal(decode_label(label, (0, 10, 20)), LABEL_VOLUME)
    assert_array_equal(get_label_values(label), LABEL_VOLUME)


@pytest.mark.parametrize("foreground_values", [(1, 1), (255, 255), (10, 20)])
def test_overlapping_channels_require_the_multilabel_task(tmp_path, foreground_values):
    channels = np.stack([LABEL_VOLUME > 0, LABEL_VOLUME == 2])
    values = np.reshape(foreground_values, (2, 1, 1, 1)).astype(np.uint8)
    label = read_label(write_nifti(tmp_path / "label.nii", channels * values))
    assert_array_equal(decode_multilabel(label, (0, 10, 20)), channels.swapaxes(0, 1))
    with pytest.raises(InputError, match="channels 0 and 1 overlap"):
        decode_label(label, (0, 10, 20))
    with pytest.raises(InputError, match="2 channels, and the model has 3 classes"):
        decode_multilabel(label, (0, 1, 2, 3))


def test_label_map_is_a_valid_multilabel_target():
    pixels = LABEL.copy()
    pixels[:2] = 9
    expected = np.where(pixels == 9, IGNORE_INDEX, [LABEL == 1, LABEL == 2])
    assert_array_equal(decode_multilabel(Image.from_array(pixels), (0, 1, 2), 9), [expected])
