"""The axes, pages and metadata of TIFF files."""

import numpy as np
import PIL.Image
import pytest
import tifffile
from file_factories import GRAY, LABEL_VOLUME, RGB, get_samples, load_identity_model, read_image, read_images
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ImageSequence

import ttafit
from ttafit import InputError
from ttafit.transforms import TargetSpacing

HYPERSTACK = np.random.default_rng(0).integers(0, 3, (2, 5, 3, 9, 11), np.uint16)  # TZCYX.


@given(st.permutations("TZC"), st.sets(st.sampled_from("TZC")), st.sampled_from(["ome", "imagej", "shaped"]))
def test_z_is_slices_c_is_channels_and_t_is_pages_in_any_order(tmp_path_factory, order, absent_axes, kind):
    expected = HYPERSTACK[tuple(slice(1 if axis in absent_axes else None) for axis in "TZC")]
    order = "TZC" if kind == "imagej" else order
    stored = expected.transpose(*map("TZC".index, order), 3, 4)
    axes = "".join(axis for axis in order if axis not in absent_axes) + "YX"
    path = tmp_path_factory.mktemp("axes") / "stack.tif"
    tifffile.imwrite(path, stored.squeeze(), photometric="minisblack", metadata={"axes": axes}, **{kind: True})
    pages = read_images(path)
    assert_array_equal([page.pixels for page in pages], expected)
    assert {(page.is_volume, page.independent_channels) for page in pages} == {("Z" in axes, True)}


@pytest.mark.parametrize(
    ("options", "expected_spacing"),
    [
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3}}, (3, 0.25, 0.5)),
        ({"imagej": True, "resolution": (2, 4), "metadata": {"unit": "\\u00B5m", "spacing": 3}}, (3, 0.25, 0.5)),
        ({"imagej": True, "resolution": (2, 4), "metadata": {"unit": "mm", "spacing": 3}}, (3000, 250, 500)),
        ({"imagej": True, "metadata": {}}, None),
        ({"ome": True, "metadata": {}}, None),
    ],
)
def test_spacing_is_read_in_millimetres(tmp_path, options, expected_spacing):
    tifffile.imwrite(tmp_path / "a.tif", LABEL_VOLUME, **options | {"metadata": options["metadata"] | {"axes": "ZYX"}})
    spacing = read_image(tmp_path).spacing
    assert spacing == (expected_spacing and pytest.approx(np.divide(expected_spacing, 1000)))


@pytest.mark.parametrize("band_count", [2, 4, 7])
@pytest.mark.parametrize("layout", ["contig", "separate", "bare channels last", "bare channels first"])
def test_bands_are_channels(tmp_path, band_count, layout):
    bands = np.random.default_rng(0).integers(0, 60000, (band_count, 9, 11), np.uint16)
    options = {} if "bare" in layout else {"photometric": "minisblack", "planarconfig": layout}
    stored = np.moveaxis(bands, 0, -1) if layout in ("contig", "bare channels last") else bands
    tifffile.imwrite(
        tmp_path / "scene.tif", stored, **options | ({"photometric": "rgb"} if band_count == 4 and not options else {})
    )
    image = read_image(tmp_path, channels=band_count)
    assert_array_equal(image.pixels[0], bands)
    assert image.independent_channels and not image.is_volume


@pytest.mark.parametrize("channel_axis", [0, 1])
def test_channel_axis_of_a_bare_4d_array_is_the_one_that_the_model_takes(tmp_path, channel_axis):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(HYPERSTACK[0, :, :2], 1, channel_axis))
    assert_array_equal(read_image(tmp_path, channels=2).pixels, HYPERSTACK[0, :, :2])


def test_three_fluorescence_channels_are_not_converted_to_gray(tmp_path):
    tifffile.imwrite(tmp_path / "cells.tif", HYPERSTACK[0], imagej=True, metadata={"axes": "ZCYX"})
    with pytest.raises(InputError, match="3 channels that are not RGB"):
        ttafit.predict(load_identity_model(channels=1), tmp_path)


def test_imagej_lookup_table_does_not_change_values(tmp_path):
    colormap = np.random.default_rng(0).integers(0, 65536, (3, 256), np.uint16)
    tifffile.imwrite(tmp_path / "cells.tif", GRAY, imagej=True, colormap=colormap)
    assert_array_equal(get_samples(read_image(tmp_path)), GRAY)


def test_pages_keep_their_order_and_resolution_without_thumbnails(tmp_path):
    pages = [LABEL_VOLUME[1], LABEL_VOLUME[2, :15], LABEL_VOLUME[3]]
    with tifffile.TiffWriter(tmp_path / "book.tif") as writer:
        for index, page in enumerate(pages):
            writer.write(page, resolution=(200 + 100 * index,) * 2, metadata=None)
            writer.write(page[::2, ::2], subfiletype=1, metadata=None)
    ttafit.predict(load_identity_model(), tmp_path / "book.tif", out=tmp_path / "out")
    with PIL.Image.open(tmp_path / "out" / "book.tif") as file:
        for index, (frame, page) in enumerate(zip(ImageSequence.Iterator(file), pages, strict=True)):
            assert_array_equal(frame, page)
            assert frame.info["dpi"] == (200 + 100 * index,) * 2
    names = [case.name for case in ttafit.evaluate(tmp_path / "out", tmp_path / "book.tif").cases]
    assert names == ["book", "book page 2", "book page 3"]


def write_unlabelled_stack(path, writer_name):
    if writer_name == "pillow":
        first_page, *other_pages = map(PIL.Image.fromarray, LABEL_VOLUME)
        first_page.save(path, save_all=True, append_images=other_pages)
    elif writer_name == "appended":
        for plane in LABEL_VOLUME:
            tifffile.imwrite(path, plane, append=True)
    else:
        tifffile.imwrite(path, LABEL_VOLUME)
    return path


@pytest.mark.parametrize("writer_name", ["pillow", "appended", "tifffile"])
def test_stack_without_axes_is_pages_unless_a_volume_is_expected(tmp_path, writer_name):
    path = write_unlabelled_stack(tmp_path / "plain.tif", writer_name)
    assert_array_equal([get_samples(page) for page in read_images(path)], LABEL_VOLUME)
    assert_array_equal(read_image(path, as_volume=True).pixels[:, 0], LABEL_VOLUME)
    tifffile.imwrite(tmp_path / "z.tif", LABEL_VOLUME, imagej=True, metadata={"axes": "ZYX"})
    for prediction_path, label_path in ((path, tmp_path / "z.tif"), (tmp_path / "z.tif", path)):
        assert [case.scores["dice"] for case in ttafit.evaluate(prediction_path, label_path).cases] == [1]


def test_every_ome_series_is_predicted_at_full_resolution(tmp_path):
    volumes = [LABEL_VOLUME, LABEL_VOLUME[1:, :15]]
    with tifffile.TiffWriter(tmp_path / "wells.ome.tif") as writer:
        for volume in volumes:
            writer.write(volume, subifds=1, tile=(16, 16), metadata={"axes": "ZYX"})
            writer.write(volume[:, ::2, ::2], subfiletype=1, tile=(16, 16))
    ttafit.predict(load_identity_model(), tmp_path / "wells.ome.tif", out=tmp_path / "out")
    with tifffile.TiffFile(tmp_path / "out" / "wells.ome.tif") as file:
        for series, volume in zip(file.series, volumes, strict=True):
            assert_array_equal(series.asarray(), volume)


def test_jpeg_compressed_rgb_matches_pillow(tmp_path):
    tifffile.imwrite(tmp_path / "scan.tif", RGB, compression="jpeg", subsampling=(1, 1))
    assert_allclose(get_samples(read_image(tmp_path)), PIL.Image.open(tmp_path / "scan.tif"), atol=2)


@given(st.sampled_from(["pillow", "tifffile", "imagej", "ome"]), st.floats(0, 1))
def test_truncated_file_is_rejected_or_complete(tmp_path_factory, writer_name, fraction):
    path = write_unlabelled_stack(tmp_path_factory.mktemp("truncated") / "a.tif", writer_name)
    if writer_name in ("imagej", "ome"):
        tifffile.imwrite(path, LABEL_VOLUME, metadata={"axes": "ZYX"}, **{writer_name: True})
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    try:
        pages = read_images(path)
    except InputError as error:
        assert "a.tif" in str(error)
    else:
        assert_array_equal(np.concatenate([page.pixels[:, 0] for page in pages]), LABEL_VOLUME)


def test_missing_file_of_a_multi_file_ome_tiff_is_named(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", LABEL_VOLUME, metadata={"axes": "ZYX"})
    description = tifffile.tiffcomment(tmp_path / "a.ome.tif")
    tifffile.tiffcomment(tmp_path / "a.ome.tif", description.replace('SizeZ="6"', 'SizeZ="8"'))
    with pytest.raises(InputError, match="planes that its metadata lists are missing"):
        read_image(tmp_path)


def test_3d_model_takes_a_stack_without_axes(tmp_path):
    path = write_unlabelled_stack(tmp_path / "stack.tif", "pillow")
    (result,) = ttafit.predict(load_identity_model(dimensions=3), path, out=tmp_path / "out").done
    assert_array_equal(tifffile.imread(result.path), LABEL_VOLUME)


def test_policy_stores_a_spacing_of_nanometres():
    assert TargetSpacing(6.5e-5, 1.23456e-5, 0.71236).round_parameters() == TargetSpacing(6.5e-5, 1.235e-5, 0.7124)
