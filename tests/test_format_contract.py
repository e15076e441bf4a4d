"""The contract of every file format.

Read a file that the format's library wrote, predict with an identity model, write, and read back. The mask equals
the image, and has its geometry and metadata. Each format also stores a mask with a channel per class.
"""

from collections.abc import Callable
from typing import NamedTuple

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK
import tifffile
from file_factories import (
    AFFINE,
    LABEL,
    LABEL_VOLUME,
    load_identity_model,
    read_images,
    write_dicom,
    write_enhanced_dicom,
    write_nifti,
    write_raster,
    write_series,
)
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from scipy.spatial.transform import Rotation

import ttafit
from ttafit.io import formats
from ttafit.io.labels import decode_multilabel

OBLIQUE_AFFINE = nibabel.affines.from_matvec(Rotation.from_euler("xz", (20, 110), degrees=True).as_matrix()) @ AFFINE
GEOTIFF_TAGS = [
    (33550, "d", 3, (30.0, 30.0, 0.0), True),
    (33922, "d", 6, (0.0, 0.0, 0.0, 390000.0, 5820000.0, 0.0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1026, 34737, 8, 0, 3072, 0, 1, 25833), True),
    (34737, "s", 0, "UTM 33N|", True),
]
TIME_SERIES = np.stack([LABEL_VOLUME, LABEL_VOLUME[:, ::-1]])


def inspect_with_itk(path):
    volume = SimpleITK.ReadImage(
        SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    )
    return SimpleITK.GetArrayFromImage(volume), [*volume.GetOrigin(), *volume.GetSpacing(), *volume.GetDirection()]


def inspect_with_pillow(path):
    with PIL.Image.open(path) as file:
        return np.asarray(file.convert("L")), [round(value) for value in file.info.get("dpi", ())]


def inspect_with_tifffile(path):
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        calibration = {
            axis: (round(scale, 9), series.coord_units.get(axis)) for axis, scale in series.coord_scales.items()
        }
        return series.asarray(), repr((series.kind, series.axes, sorted(calibration.items()), file.geotiff_metadata))


def write_with_itk(path, voxels=LABEL_VOLUME):
    SimpleITK.WriteImage(SimpleITK.ReadImage(write_nifti(path.parent / ".source.nii", voxels, OBLIQUE_AFFINE)), path)


def write_2d_with_itk(path):
    image = SimpleITK.GetImageFromArray(LABEL)
    image.SetSpacing((0.3, 0.7))
    SimpleITK.WriteImage(image, path)


def create_tiff_writer(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


class FormatCase(NamedTuple):
    name: str
    mask_name: str
    write_image: Callable
    inspect_file: Callable


CASES = [
    *(
        FormatCase(name, name, lambda path: write_nifti(path, LABEL_VOLUME, OBLIQUE_AFFINE), inspect_with_itk)
        for name in ("a.nii", "a.nii.gz")
    ),
    *(
        FormatCase(name, mask_name, write_with_itk, inspect_with_itk)
        for name, mask_name in (
            ("a.nrrd",) * 2,
            ("a.nhdr", "a.nrrd"),
            ("a.mha",) * 2,
            ("a.mhd", "a.mha"),
            ("a.seg.nrrd",) * 2,
        )
    ),
    FormatCase("2d.mha", "2d.mha", write_2d_with_itk, inspect_with_itk),
    FormatCase("series", "series.nii.gz", lambda path: write_series(path, LABEL_VOLUME), inspect_with_itk),
    FormatCase(
        "enhanced.dcm",
        "enhanced.nii.gz",
        lambda path: write_enhanced_dicom(path, LABEL_VOLUME, range(6)),
        inspect_with_itk,
    ),
    FormatCase(
        "radiograph.dcm",
        "radiograph.nii.gz",
        lambda path: write_dicom(path, uid.ComputedRadiographyImageStorage, LABEL, ImagerPixelSpacing=[0.2, 0.1]),
        inspect_with_itk,
    ),
    *(
        FormatCase(f"a{suffix}", "a.png", lambda path: write_raster(path, LABEL, dpi=(300, 200)), inspect_with_pillow)
        for suffix in (".png", ".bmp", ".pgm", ".tga", ".jp2", ".gif")
    ),
    FormatCase("a.webp", "a.png", lambda path: write_raster(path, LABEL, lossless=True), inspect_with_pillow),
    FormatCase(
        "a.jpg", "a.png", lambda path: write_raster(path, LABEL, quality=100, dpi=(300, 200)), inspect_with_pillow
    ),
    FormatCase("scan.tif", "scan.tif", lambda path: write_raster(path, LABEL, dpi=(300, 200)), inspect_with_pillow),
    *(
        FormatCase(name, name, create_tiff_writer(pixels, **options), inspect_with_tifffile)
        for name, pixels, options in (
            ("cm.tiff", LABEL, {"resolution": (40, 80), "resolutionunit": "centimeter"}),
            ("stack.tif", LABEL_VOLUME, {}),
            ("geo.tif", LABEL.astype(np.float64), {"extratags": GEOTIFF_TAGS}),
            (
                "imagej.tif",
                TIME_SERIES,
                {
                    "imagej": True,
                    "resolution": (4, 2),
                    "metadata": {"axes": "TZYX", "unit": "um", "spacing": 1.5, "finterval": 3},
                },
            ),
            (
                "cells.ome.tif",
                TIME_SERIES,
                {"metadata": {"axes": "TZYX", "PhysicalSizeX": 0.325, "PhysicalSizeY": 0.65, "PhysicalSizeZ": 2.1}},
            ),
        )
    ),
]
parametrize_formats = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@parametrize_formats
def test_identity_prediction_has_the_pixels_and_metadata_of_the_image(tmp_path, case):
    case.write_image(image_path := tmp_path / case.name)
    (result,) = ttafit.predict(load_identity_model(labels=[0, 1, 2, 3]), image_path, out=tmp_path / "out").done
    assert result.path == tmp_path / "out" / case.mask_name
    (image_pixels, image_metadata), (mask_pixels, mask_metadata) = map(case.inspect_file, (image_path, result.path))
    assert_array_equal(mask_pixels, image_pixels)
    assert mask_pixels.dtype == np.uint8 and mask_pixels.any()
    assert mask_metadata == (
        image_metadata if isinstance(image_metadata, str) else pytest.approx(image_metadata, abs=1e-4)
    )


@parametrize_formats
@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_mask_with_a_channel_per_class_reads_back(tmp_path, case, class_count):
    case.write_image(image_path := tmp_path / case.name)
    images, rng = read_images(image_path), np.random.default_rng(0)
    masks = [rng.integers(0, 2, (image.shape[0], class_count, *image.shape[1:]), np.uint8) for image in images]
    mask_path = tmp_path / f"mask{formats.get_mask_suffix(image_path, multilabel=True)}"
    pages = [image.replace_pixels_with_mask(mask) for image, mask in zip(images, masks, strict=True)]
    mask_path.write_bytes(content := formats.encode(pages, mask_path))
    assert content == formats.encode(pages, mask_path), "resuming compares files byte for byte"
    for image, mask, label in zip(images, masks, read_images(mask_path, as_mask=True), strict=True):
        assert_array_equal(decode_multilabel(label.align_to_grid(image), range(class_count + 1)), mask)
        assert_allclose(label.spacing or 0, image.spacing or 0, rtol=1e-5)


def test_1_bit_geotiff_mask_is_group_4_and_keeps_its_georeference(tmp_path):
    tifffile.imwrite(image_path := tmp_path / "map.tif", LABEL, extratags=GEOTIFF_TAGS, resolution=(400, 400))
    pages = [image.replace_pixels_with_mask(image.pixels[:, 0] == 0) for image in read_images(image_path)]
    (tmp_path / "mask.tif").write_bytes(formats.encode(pages, tmp_path / "mask.tif"))
    with tifffile.TiffFile(image_path) as image, tifffile.TiffFile(tmp_path / "mask.tif") as mask:
        assert mask.geotiff_metadata == image.geotiff_metadata
        assert (mask.pages.first.compression, mask.pages.first.resolution) == (
            tifffile.COMPRESSION.CCITTFAX4,
            (400, 400),
        )
    assert_array_equal(inspect_with_pillow(tmp_path / "mask.tif")[0], 255 * (LABEL == 0))
