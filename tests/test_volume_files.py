"""NIfTI, NRRD and MetaImage files give the prediction of the clean volume, or an error that names the cause."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from file_factories import AFFINE, LABEL_VOLUME, load_identity_model, read_image, write_itk, write_nifti
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ttafit
from ttafit import InputError
from ttafit.io import nifti

SCANNER_DIRECTORY = Path(__file__).parents[2] / "shared" / "suite" / "data" / "spinal-sct" / "images"
VOXELS = (40 + 100 * LABEL_VOLUME + np.random.default_rng(0).integers(0, 10, LABEL_VOLUME.shape)).astype(np.uint8)
ORIENTATIONS = st.tuples(st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([1, -1])] * 3)).map(np.transpose)


def compute_shifted_logits(batch):
    """The shift makes the output depend on the orientation of the input."""
    return 20 * (np.roll(batch[:, :1], (1, 2), (2, 3)) - 0.3)


MODEL = ttafit.load_model(compute_shifted_logits, output="logits", normalize="percentile", axes="SPL", multiple_of=1)
EXPECTED = np.roll(LABEL_VOLUME > 0, (1, 2), (1, 2)).astype(np.uint8)


def predict_to_file(path, model=MODEL):
    (result,) = ttafit.predict(model, path, out=path.parent / "out").done
    return result.path


def create_reoriented(voxels, orientation):
    return nibabel.Nifti1Image(voxels.T, AFFINE).as_reoriented(orientation)


@given(ORIENTATIONS)
def test_prediction_is_independent_of_axis_order_and_keeps_it(tmp_path_factory, orientation):
    path = tmp_path_factory.mktemp("reoriented") / "scan.nii"
    nibabel.save(create_reoriented(VOXELS, orientation), path)
    mask, expected = nibabel.load(predict_to_file(path)), create_reoriented(EXPECTED, orientation)
    assert_array_equal(mask.dataobj, expected.dataobj)
    assert_allclose(mask.affine, expected.affine, atol=1e-5)


@given(ORIENTATIONS, ORIENTATIONS, st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 1)))
def test_label_on_a_subgrid_in_any_axis_order_is_aligned(tmp_path_factory, image_orientation, label_orientation, start):
    directory = tmp_path_factory.mktemp("subgrid")
    cropped_label = nibabel.Nifti1Image(LABEL_VOLUME.T, AFFINE).slicer[start[0] : 28, start[1] : 20, start[2] :]
    nibabel.save(cropped_label.as_reoriented(label_orientation), directory / "label.nii")
    nibabel.save(create_reoriented(LABEL_VOLUME, image_orientation), directory / "image.nii")
    image = read_image(directory / "image.nii")
    label = read_image(directory / "label.nii").align_to_grid(image, allow_subgrid=True)
    assert_array_equal(label.pixels, image.pixels)
    assert_allclose(label.affine, image.affine, atol=1e-4)


def test_label_may_differ_by_rounding(tmp_path):
    label_path = write_nifti(tmp_path / "label.nii", LABEL_VOLUME.astype(np.float32), AFFINE * 1.00001)
    assert ttafit.evaluate(write_nifti(tmp_path / "a.nii", LABEL_VOLUME), label_path).mean["dice"] == 1


@pytest.mark.parametrize(
    ("index", "value", "description"),
    [((0, 3), 55, r"origin \(55, 30, -10\)"), ((0, 3), 39.5, "39.5"), ((2, 2), 3, "1.5 × 1.2 × 3 mm")],
)
def test_label_on_another_grid_is_rejected_with_both_grids(tmp_path, index, value, description):
    affine = AFFINE.copy()
    affine[index] = value
    label_path = write_nifti(tmp_path / "label.nii", LABEL_VOLUME[:, :, :28], affine)
    with pytest.raises(InputError, match=rf"label\.nii is on another grid.*{description}.*origin \(40, 30, -10\)"):
        ttafit.evaluate(write_nifti(tmp_path / "a.nii", LABEL_VOLUME), label_path)


@pytest.mark.parametrize("codes", [(1, 0), (1, 2), (0, 4)])
def test_qform_sform_and_codes_are_preserved(tmp_path, codes):
    sheared_affine, volume = AFFINE.copy(), nibabel.Nifti1Image(VOXELS.T, None)
    sheared_affine[0, 1], sheared_affine[2, 0] = 0.2, 0.1
    volume.set_qform(AFFINE, codes[0])
    volume.set_sform(sheared_affine, codes[1])
    nibabel.save(volume, path := tmp_path / "scan.nii.gz")
    image_header, mask_header = nibabel.load(path).header, nibabel.load(predict_to_file(path)).header
    for key in ("qform_code", "sform_code", "srow_x", "srow_z", "quatern_b", "quatern_d", "qoffset_x", "pixdim"):
        assert_array_equal(mask_header[key], image_header[key])


def create_scaled_volume():
    volume = nibabel.Nifti1Image((VOXELS.T.astype(np.int16) - 100) * 2, AFFINE)
    volume.header.set_slope_inter(0.5, 100)
    return volume


@pytest.mark.parametrize(
    "volume",
    [
        create_scaled_volume(),
        nibabel.Nifti1Image(VOXELS.T.astype(">i2"), AFFINE, nibabel.Nifti1Header(endianness=">")),
        nibabel.Nifti2Image(VOXELS.T, AFFINE),
        nibabel.Nifti1Image(VOXELS.T[..., None], AFFINE),
        nibabel.Nifti1Image(VOXELS.T.astype(np.int16) * 8 - 1024, AFFINE),
    ],
    ids=["slope", "big-endian", "nifti-2", "fourth axis", "negative"],
)
@pytest.mark.parametrize("name", ["scan.nii", "scan.1 é.Nii.gz"])
def test_prediction_is_independent_of_storage(tmp_path, monkeypatch, volume, name):
    monkeypatch.setattr(nifti, "_SLAB_VOXEL_COUNT", 4 * VOXELS[0].size)
    compress, decompress = (gzip.compress, gzip.decompress) if name.endswith("gz") else (bytes, bytes)
    (tmp_path / name).write_bytes(compress(volume.to_bytes()))
    mask_path = predict_to_file(tmp_path / name)
    mask = type(volume).from_bytes(decompress(mask_path.read_bytes()))
    assert (mask_path.name, mask.shape, mask.get_data_dtype(), mask.dataobj.slope) == (name, volume.shape, np.uint8, 1)
    assert_array_equal(np.asarray(mask.dataobj).squeeze().T, EXPECTED)


def test_non_finite_and_constant_volumes_give_finite_masks():
    voxels = VOXELS.astype(np.float32)
    voxels[0, 0, :2] = np.nan, -np.inf
    voxels[2, 5, 7] = np.inf
    assert_array_equal(ttafit.predict(MODEL, voxels), EXPECTED)
    for value in (7.0, np.nan):
        assert not ttafit.predict(MODEL, np.full((2, 16, 16), value)).any()


@pytest.mark.parametrize("shape", [(30, 23, 1), (30, 23)])
def test_single_slice_keeps_its_shape(tmp_path, shape):
    nibabel.save(nibabel.Nifti1Image(VOXELS[2].T.reshape(shape), AFFINE), tmp_path / "slice.nii")
    assert_array_equal(nibabel.load(predict_to_file(tmp_path / "slice.nii")).dataobj, EXPECTED[2].T.reshape(shape))


def test_oversized_header_is_rejected_before_allocation(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(1000))
    with pytest.raises(InputError, match=r"huge\.nii.*2\^31"):
        read_image(tmp_path / "huge.nii")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
def test_truncated_volume_is_named(tmp_path, name):
    path = write_itk(tmp_path / name, VOXELS)
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        read_image(path)


def write_channels(directory, storage):
    channels = np.stack([VOXELS[:, ::-1].astype(np.int16) * 50, VOXELS])
    if storage == "files":
        for index, channel in enumerate(channels):
            write_nifti(directory / f"case_{index:04}.nii.gz", channel)
    elif storage == "4D NIfTI":
        write_nifti(directory / "case.nii.gz", channels)
    elif storage == "vector NRRD":
        write_itk(directory / "case.nrrd", np.moveaxis(channels, 0, -1))
    else:
        volumes = [SimpleITK.ReadImage(write_itk(directory / "case.mha", channel)) for channel in channels]
        SimpleITK.WriteImage(SimpleITK.JoinSeries(volumes), directory / "case.mha")


@pytest.mark.parametrize("storage", ["files", "4D NIfTI", "vector NRRD", "4D MetaImage"])
def test_channels_are_normalized_separately_and_give_one_3d_mask(tmp_path, storage):
    write_channels(tmp_path, storage)
    model = ttafit.load_model(
        lambda batch: compute_shifted_logits(batch[:, 1:]), output="logits", channels=2, multiple_of=1
    )
    (result,) = ttafit.predict(model, tmp_path, out=tmp_path / "out").done
    assert result.name == "case"
    assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(result.path)), EXPECTED)


def test_missing_channel_file_is_named(tmp_path):
    write_nifti(tmp_path / "case_0000.nii.gz", VOXELS)
    with pytest.raises(InputError, match="_0001"):
        ttafit.predict(load_identity_model(channels=2), tmp_path)


def test_rgb_nifti_is_color(tmp_path):
    volume = SimpleITK.GetImageFromArray(colors := np.stack([VOXELS, VOXELS // 2, 0 * VOXELS], -1), isVector=True)
    records = np.ascontiguousarray(colors).view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0]
    SimpleITK.WriteImage(volume, tmp_path / "a.nrrd")
    for image in map(read_image, (write_nifti(tmp_path / "a.nii", records), tmp_path / "a.nrrd")):
        assert_array_equal(np.moveaxis(image.pixels, 1, -1), colors)
        assert not image.independent_channels


@pytest.mark.skipif(not SCANNER_DIRECTORY.exists(), reason="../shared is absent")
def test_header_of_a_real_scan_is_preserved(tmp_path):
    (path,) = SCANNER_DIRECTORY.iterdir()
    (result,) = ttafit.predict(MODEL, path, out=tmp_path).done
    assert_array_equal(nibabel.load(result.path).get_qform(), nibabel.load(path).get_qform())
    assert_array_equal(nibabel.load(result.path).get_sform(), nibabel.load(path).get_sform())
