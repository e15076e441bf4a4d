"""Pixels with a GeoTIFF's nodata value affect no statistic, and are background in the mask."""

import numpy as np
import pytest
import tifffile
from file_factories import GRAY, LABEL, read_image
from numpy.testing import assert_allclose, assert_array_equal

import ttafit
from ttafit.inference.case import prepare_case

VALID_COLUMN_COUNT = 20


def write_scene(path, pixels, nodata):
    tifffile.imwrite(path, pixels, extratags=[(42113, "s", 0, str(nodata), True)])
    return path


@pytest.mark.parametrize("normalize", ["percentile", "minmax", "zscore", "none"])
@pytest.mark.parametrize(("nodata", "dtype"), [(-9999, np.int16), (65535, np.uint16), (np.nan, np.float32)])
def test_model_input_equals_that_of_the_cropped_scene(tmp_path, normalize, nodata, dtype):
    pixels = GRAY.astype(dtype) + 500
    pixels[:, VALID_COLUMN_COUNT:] = nodata
    model = ttafit.load_model(lambda batch: batch, output="logits", normalize=normalize)
    case = prepare_case(read_image(write_scene(tmp_path / "scene.tif", pixels, nodata)), model)
    cropped_case = prepare_case(ttafit.Image.from_array(pixels[:, :VALID_COLUMN_COUNT]), model)
    values = case.read_region(case.box)
    assert_allclose(values[..., :VALID_COLUMN_COUNT], cropped_case.read_region(cropped_case.box), atol=1e-6)
    assert_allclose(values[..., VALID_COLUMN_COUNT:], 0, atol=0.01)
    assert case.sample.values.mean().item() == pytest.approx(cropped_case.sample.values.mean().item(), abs=0.02)


def test_only_pixels_whose_channels_are_all_nodata_become_background(tmp_path):
    pixels = np.stack([np.full_like(LABEL, 255), 100 * LABEL, LABEL], -1)
    pixels[:, VALID_COLUMN_COUNT:] = 255
    model = ttafit.load_model(
        lambda batch: np.abs(batch[:, :1] - 0.5) - 0.1, output="logits", channels=3, labels=[7, 9]
    )
    expected = np.broadcast_to(np.where(np.arange(LABEL.shape[1]) < VALID_COLUMN_COUNT, 9, 7), LABEL.shape)
    assert_array_equal(ttafit.predict(model, write_scene(tmp_path / "scene.tif", pixels, 255)), expected)
