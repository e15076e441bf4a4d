import csv
import json

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
from file_factories import write_slicer_segmentation
from hypothesis import given
from hypothesis import strategies as st
from record_monai_metrics import create_random_mask
from scipy.spatial.transform import Rotation
from test_monai_bundle import save_bundle

import ttafit


@pytest.fixture
def mask_directory(tmp_path):
    """Two volumes with voxels of 0.01 mL. The second has no class 5."""
    directory = tmp_path / "masks"
    (directory / "uncertainty").mkdir(parents=True)
    voxels = np.zeros((10, 10, 4), np.uint8)
    voxels[:2, :5], voxels[5, 5, 0], voxels[9, 9, 3] = 1, 5, 5
    for name, mask in {"first": voxels, "=second": voxels % 5, "uncertainty/first": voxels * 7}.items():
        nibabel.save(nibabel.Nifti1Image(mask, np.diag([1, 2, 5, 1])), directory / f"{name}.nii.gz")
    return directory


@given(
    seed=st.integers(0, 999),
    spacing=st.tuples(*[st.floats(0.01, 8)] * 3),
    suffix=st.sampled_from([".nii.gz", ".nrrd", ".mha"]),
    dimension_count=st.sampled_from([2, 3]),
)
def test_measurements_match_simpleitk_on_oblique_grids(tmp_path_factory, seed, spacing, suffix, dimension_count):
    image = sitk.GetImageFromArray(create_random_mask(seed, (9, 14, 17)[-dimension_count:], 4))
    rotation = Rotation.random(rng=seed) if dimension_count == 3 else Rotation.from_euler("z", seed)
    image.SetDirection(rotation.as_matrix()[:dimension_count, :dimension_count].ravel().tolist())
    image.SetSpacing(spacing[:dimension_count])
    path = tmp_path_factory.mktemp("oblique") / f"mask{suffix}"
    sitk.WriteImage(image, path)
    statistics, components = sitk.LabelShapeStatisticsImageFilter(), sitk.ConnectedComponentImageFilter()
    statistics.Execute(sitk.ReadImage(path))
    components.FullyConnectedOn()

    (case,) = ttafit.measure(path).cases

    assert tuple(entry.label for entry in case.classes) == statistics.GetLabels()
    for entry in case.classes:
        size = entry.volume_ml * 1000 if dimension_count == 3 else entry.area_mm2
        assert size == pytest.approx(statistics.GetPhysicalSize(entry.label), rel=1e-5)
        assert entry.voxel_count == statistics.GetNumberOfPixels(entry.label)
        components.Execute(image == entry.label)
        assert entry.component_count == components.GetObjectCount()


@pytest.mark.parametrize(("unit", "expected_volume"), [("mm", 1.92), ("micron", 1.92e-9)])
def test_volume_on_a_sheared_grid(unit, expected_volume, tmp_path):
    affine = np.diag([2.0, 3, 5, 1])
    affine[1, 2] = 4  # A gantry tilt lengthens the third axis, but does not change the volume.
    volume = nibabel.Nifti1Image(np.ones((4, 4, 4), np.uint8), affine)
    volume.header.set_xyzt_units(unit)
    nibabel.save(volume, tmp_path / "mask.nii")
    assert ttafit.measure(tmp_path / "mask.nii").cases[0].classes[0].volume_ml == pytest.approx(expected_volume)


def test_absent_class_is_listed_with_zeros(mask_directory):
    frame = ttafit.measure(mask_directory).to_dataframe()
    assert frame[["name", "label", "voxel_count", "component_count"]].to_numpy().tolist() == [
        ["=second", 1, 40, 1],
        ["=second", 5, 0, 0],
        ["first", 1, 40, 1],
        ["first", 5, 2, 2],
    ]
    assert frame["volume_ml"].tolist() == pytest.approx([0.4, 0, 0.4, 0.02])
    assert ttafit.measure(np.zeros((4, 4), np.uint8)).cases[0].classes[0].voxel_count == 0


def test_measure_writes_table_json_and_csv(cli, mask_directory, tmp_path):
    card_path, csv_path = tmp_path / "model.toml", tmp_path / "volumes.csv"
    card_path.write_text('model = "model.onnx"\nlabels = [0, 5, 1, 9]\nclass_names = ["air", "cyst", "liver", "stone"]')
    command = ("measure", "--predictions", mask_directory, "--model", card_path)

    lines = cli(*command, "--csv", csv_path).out.splitlines()
    assert "volume (mL)" in lines[0] and lines[4].split() == ["first", "cyst", "0.0200", "2", "2"]
    expected = {"label": 1, "class_name": "liver", "volume_ml": 0.4, "voxel_count": 40, "component_count": 1}
    assert json.loads(cli(*command, "--json", "--csv", csv_path).out)["cases"][1]["classes"][1] == pytest.approx(
        expected
    )
    rows = list(csv.DictReader(csv_path.read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["name"], row["class_name"], row["voxel_count"]) for row in rows[:3]] == [
        ("'=second", "cyst", "0"),
        ("'=second", "liver", "40"),
        ("'=second", "stone", "0"),
    ]


def test_class_names_are_read_from_a_model_directory(tmp_path):
    outputs = {"pred": {"channel_def": {"0": "background", "1": "liver", "2": "tumor"}}}
    metadata_path = save_bundle(tmp_path) / "configs" / "metadata.json"
    metadata_path.write_text(json.dumps({"network_data_format": {"outputs": outputs}}))
    (case,) = ttafit.measure(np.eye(4, dtype=np.uint8), model=tmp_path).cases
    assert [(entry.class_name, entry.voxel_count) for entry in case.classes] == [("liver", 4), ("tumor", 0)]


def test_csv_does_not_overwrite_another_table(cli, mask_directory, tmp_path):
    csv_path = tmp_path / "labels.csv"
    csv_path.write_text("name,label\nfirst,benign\n")
    assert "--force" in cli("measure", "--predictions", mask_directory, "--csv", csv_path, status=2).err
    assert "benign" in csv_path.read_text()


def test_2d_image_has_an_area_only_with_a_spacing(cli, mask_directory, tmp_path):
    path = tmp_path / "mask.png"
    PIL.Image.fromarray(255 * np.eye(8, dtype=np.uint8)).save(path, dpi=(72, 72))
    output = cli("measure", "--predictions", path, "--json")
    assert json.loads(output.out)["cases"][0]["classes"] == [
        {"label": 255, "class_name": None, "voxel_count": 8, "component_count": 1}
    ]
    assert "--spacing" in output.err
    image_case, volume_case = ttafit.measure([path, mask_directory / "first.nii.gz"], spacing=(0.5, 3)).cases
    assert (image_case.classes[-1].area_mm2, volume_case.classes[0].volume_ml) == pytest.approx((12, 0.4))
    for spacing in ((1, 1, 1), 0, float("nan")):
        with pytest.raises(ttafit.InputError, match="--spacing"):
            ttafit.measure(path, spacing=spacing)


def test_unreadable_mask_does_not_stop_the_others(cli, mask_directory):
    (mask_directory / "damaged.nii.gz").write_bytes(b"not a volume")
    output = cli("measure", "--predictions", mask_directory, "--json", status=1)
    assert len(json.loads(output.out)["cases"]) == 2 and "damaged.nii.gz" in output.err


def write_named_segments(path, row_count_by_name):
    """Each segment is a slice of its own, which depends on its name. Its value is its position in the dictionary."""
    voxels = np.zeros((3, 8, 10), np.uint8)
    for value, (name, row_count) in enumerate(row_count_by_name.items(), 1):
        voxels[["liver", "spleen"].index(name), :row_count] = value
    return write_slicer_segmentation(
        path, voxels, [(name, 0, value) for value, name in enumerate(row_count_by_name, 1)]
    )


def test_segments_are_identified_by_name_without_a_model(tmp_path):
    first_path = write_named_segments(tmp_path / "first.seg.nrrd", {"liver": 4, "spleen": 2})
    second_path = write_named_segments(tmp_path / "second.seg.nrrd", {"spleen": 2, "liver": 4})
    for case in ttafit.measure([first_path, second_path]).cases:
        assert {entry.class_name: entry.voxel_count for entry in case.classes} == {"liver": 40, "spleen": 20}
    result = ttafit.evaluate(first_path, second_path)
    assert result.mean["dice"] == 1 and result.class_names == {1: "liver", 2: "spleen"}
