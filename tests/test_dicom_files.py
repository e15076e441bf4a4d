"""DICOM images, as scanners and archives export them."""

import numpy as np
import pydicom
import pytest
import SimpleITK
from file_factories import (
    AFFINE,
    GRAY,
    LABEL,
    LABEL_VOLUME,
    RGB,
    get_samples,
    load_identity_model,
    read_image,
    read_images,
    write_dicom,
    write_enhanced_dicom,
    write_raster,
    write_series,
    write_structure_set,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.data import get_testdata_file
from scipy.spatial.transform import Rotation

import ttafit
from ttafit import InputError
from ttafit.io.sources import collect_sources

VOXELS = np.random.default_rng(0).integers(100, 4000, LABEL_VOLUME.shape)


def list_case_names(images):
    return [source.case_name for source in collect_sources(images)]


@pytest.mark.parametrize("suffix", [".dcm", ".IMA", ".2.840.1", ""])
def test_series_is_one_case_however_it_is_passed(tmp_path, suffix):
    paths = write_series(directory := tmp_path / "patient 1", VOXELS, suffix=suffix)
    for images in (directory, tmp_path, paths, paths[3]):
        assert list_case_names(images) == ["patient 1"]
        image = read_image(images)
        assert_array_equal(image.pixels[:, 0], VOXELS)
        assert_allclose(image.file_affine, AFFINE)


@settings(max_examples=10)
@given(st.tuples(*[st.integers(-180, 180)] * 3), st.sampled_from([-3, 2.5]))
def test_geometry_of_an_oblique_series_matches_simpleitk(tmp_path_factory, angles, step):
    directions = Rotation.from_euler("xyz", angles, degrees=True).as_matrix().round(8)

    def get_geometry(index):
        position = (index * step * directions[2] + 20).round(6)
        return {"ImageOrientationPatient": directions[:2].ravel().tolist(), "ImagePositionPatient": position.tolist()}

    write_series(directory := tmp_path_factory.mktemp("oblique"), VOXELS, get_attributes=get_geometry)
    expected = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    image = read_image(directory)
    assert_array_equal(image.pixels[:, 0], SimpleITK.GetArrayFromImage(expected))
    for index in ((0, 0, 0), (29, 22, 5)):
        position = (image.file_affine @ (*index, 1))[:3] * (-1, -1, 1)
        assert_allclose(position, expected.TransformIndexToPhysicalPoint(index), atol=1e-3)


def test_gantry_tilt_shears_the_affine(tmp_path):
    write_series(tmp_path, VOXELS, get_attributes=lambda index: {"ImagePositionPatient": [0, index, 4 * index]})
    assert_allclose(read_image(tmp_path).file_affine[:3, 2], (0, -1, 4))


@pytest.mark.parametrize(("slopes", "dtype"), [([1] * 6, np.int16), ([1, 1, 0.5, 2, 1, 1], np.float32)])
def test_each_slice_has_its_own_rescale(tmp_path, slopes, dtype):
    write_series(
        tmp_path, VOXELS, get_attributes=lambda index: {"RescaleSlope": slopes[index], "RescaleIntercept": -1024}
    )
    image = read_image(tmp_path)
    assert_array_equal(image.pixels[:, 0], VOXELS * np.reshape(slopes, (-1, 1, 1)) - 1024)
    assert image.pixels.dtype == dtype


@pytest.mark.parametrize("localizer_series_uid", ["1.2.826.1.1", "1.2.826.1.9"])
def test_localizer_structures_dose_and_report_are_not_slices(tmp_path, localizer_series_uid):
    write_series(directory := tmp_path / "scan", VOXELS)
    write_dicom(
        directory / "scout.dcm",
        pixels=GRAY,
        SeriesInstanceUID=localizer_series_uid,
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
        ImagePositionPatient=[0, 0, 0],
        ImageOrientationPatient=[1, 0, 0, 0, 0, -1],
    )
    write_structure_set(directory / "RS.dcm", {})
    write_dicom(directory / "RD.dcm", uid.RTDoseStorage, LABEL_VOLUME, Modality="RTDOSE")
    write_dicom(directory / "report", uid.BasicTextSRStorage, Modality="SR")
    for images in (directory, sorted(directory.iterdir())):
        assert list_case_names(images) == ["scan"]
        assert_array_equal(read_image(images).pixels[:, 0], VOXELS)


def test_each_series_of_a_directory_gets_a_mask(tmp_path):
    write_series(
        tmp_path / "in" / "patient", LABEL_VOLUME, 3, get_attributes=lambda _: {"SeriesDescription": "../T2 ax"}
    )
    write_series(tmp_path / "in" / "patient", LABEL_VOLUME[1:4], 4)
    results = ttafit.predict(load_identity_model(), tmp_path / "in", out=tmp_path / "out").done
    assert [result.name for result in results] == ["patient/series_3_T2_ax", "patient/series_4"]
    for result, expected in zip(results, (LABEL_VOLUME, LABEL_VOLUME[1:4]), strict=True):
        assert_array_equal(read_image(result.path).pixels[:, 0], expected)


def test_series_with_equal_numbers_get_distinct_names(tmp_path):
    for series_number in (1, 2):
        write_series(tmp_path, VOXELS, series_number, get_attributes=lambda _: {"SeriesNumber": 7})
    assert list_case_names(tmp_path) == ["series_7", "series_7_2"]


def test_missing_slice_is_named(tmp_path):
    paths = write_series(tmp_path, VOXELS)
    paths[3].unlink()
    with pytest.raises(InputError, match=f"a slice is missing after {paths[2].name}"):
        read_image(tmp_path)


def test_repeated_positions_are_rejected(tmp_path):
    write_series(tmp_path, VOXELS, get_attributes=lambda index: {"ImagePositionPatient": [0, 0, index // 2]})
    with pytest.raises(InputError, match="repeat a position"):
        read_image(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_last_slice_is_named(tmp_path):
    path = write_series(tmp_path, VOXELS[:3])[-1]
    content = path.read_bytes()
    for length in (*range(0, 1000, 13), -100):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=f"{path.name}.*truncated"):
            read_images(tmp_path)


@settings(max_examples=10)
@given(st.permutations(range(6)), st.lists(st.integers(-50, 50), min_size=6, max_size=6))
def test_enhanced_frames_are_sorted_by_position_and_rescaled(tmp_path_factory, slice_order, intercepts):
    image = read_image(write_enhanced_dicom(tmp_path_factory.mktemp("enhanced") / "a", VOXELS, slice_order, intercepts))
    assert_array_equal(image.pixels[:, 0], VOXELS)
    assert_allclose(image.file_affine, AFFINE)


def test_missing_frame_is_named(tmp_path):
    with pytest.raises(InputError, match="a slice is missing after frame 3"):
        read_image(write_enhanced_dicom(tmp_path / "a.dcm", VOXELS, [0, 1, 2, 4, 5]))


def test_radiographs_are_separate_2d_images_even_within_a_series(tmp_path):
    shared_attributes = {"Modality": "DX", "SeriesInstanceUID": "1.2.826.5", "ImagerPixelSpacing": [0.2, 0.1]}
    pixels, sop_class = VOXELS[0].astype(np.uint16), uid.DigitalXRayImageStorageForPresentation
    write_dicom(tmp_path / "left.dcm", sop_class, pixels, **shared_attributes)
    write_dicom(tmp_path / "right.DCM", sop_class, 4095 - pixels, "MONOCHROME1", **shared_attributes)
    assert list_case_names(tmp_path) == list_case_names(sorted(tmp_path.iterdir())) == ["left", "right"]
    for image in read_images(tmp_path):
        assert_array_equal(image.mask_array(), pixels)
        assert (image.is_volume, image.spacing[1:], image.bits) == (False, pytest.approx((0.2, 0.1)), 12)


def test_radiograph_and_its_mask_match_a_png_label(tmp_path):
    image_path = write_dicom(tmp_path / "chest.dcm", uid.ComputedRadiographyImageStorage, LABEL, Modality="CR")
    (result,) = ttafit.predict(load_identity_model(axes="RAS"), image_path, out=tmp_path / "out").done
    assert ttafit.evaluate(result.path, write_raster(tmp_path / "chest.png", LABEL)).mean["dice"] == 1
    assert SimpleITK.ReadImage(result.path).GetDirection() == SimpleITK.ReadImage(image_path).GetDirection()


def test_color_image_and_cine_loop(tmp_path):
    write_dicom(tmp_path / "a.dcm", uid.SecondaryCaptureImageStorage, RGB, "RGB")
    write_dicom(tmp_path / "b.dcm", uid.UltrasoundMultiFrameImageStorage, np.stack([RGB, RGB[::-1]]), "RGB")
    assert_array_equal(get_samples(read_image(tmp_path / "a.dcm")), RGB)
    assert_array_equal(np.moveaxis(read_image(tmp_path / "b.dcm").pixels, 1, -1), [RGB, RGB[::-1]])


@pytest.mark.parametrize("name", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_transfer_syntaxes_of_the_pydicom_samples(tmp_path, name):
    with open(get_testdata_file(f"MR_small_{name}.dcm", download=False), "rb") as file:  # noqa: PTH123
        (tmp_path / "a.dcm").write_bytes(file.read())
    expected = pydicom.dcmread(get_testdata_file("MR_small.dcm", download=False)).pixel_array
    assert_array_equal(get_samples(read_image(tmp_path)), expected)
