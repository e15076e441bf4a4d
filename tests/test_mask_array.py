import pickle

import nibabel
import numpy as np
import PIL.Image
import pytest
import toys

import ttafit


@pytest.fixture
def volumes(tmp_path):
    for seed in range(3):
        for name, voxels in zip(("images", "labels"), toys.create_volume(seed, dark=True), strict=True):
            toys.write_volume(voxels, tmp_path / name / "site" / f"case{seed}.nii.gz")
    return tmp_path


def test_predicted_arrays_give_the_same_results_as_files(model, volumes):
    masks = ttafit.predict(model, volumes / "images")
    ttafit.predict(model, volumes / "images", out=volumes / "masks")
    (volumes / "labels" / "site" / "case0.nii.gz").unlink()
    from_arrays, from_files = (ttafit.evaluate(source, volumes / "labels") for source in (masks, volumes / "masks"))
    assert from_arrays.cases == from_files.cases and from_arrays.cases[0].notes["hd95_unit"] == "mm"
    assert ttafit.evaluate(masks[::-1], volumes / "labels").cases == from_files.cases[::-1]
    assert ttafit.measure(masks) == ttafit.measure(volumes / "masks")


def test_predicted_arrays_pair_in_order_with_arrays_and_with_other_names(model, volumes):
    masks, paths = ttafit.predict(model, volumes / "images"), sorted((volumes / "labels" / "site").iterdir())
    expected = ttafit.evaluate(masks, volumes / "labels").cases
    assert ttafit.evaluate(masks, [np.asarray(nibabel.load(path).dataobj) for path in paths]).cases == expected
    renamed_paths = [path.rename(path.with_name(f"{name}.nii.gz")) for path, name in zip(paths, "zyx", strict=True)]
    assert ttafit.evaluate(masks, renamed_paths).cases == expected


def test_derived_arrays_keep_the_grid_only_with_its_shape(model, volumes):
    mask = ttafit.predict(model, volumes / "images" / "site" / "case0.nii.gz")
    mask[:] = 0
    mask[:10, :10, :5] = 2
    (case,) = ttafit.measure(mask == 2).cases
    assert (case.name, case.classes[0].volume_ml) == ("case0", pytest.approx(500 * 1.5 * 1.2 * 4 / 1000))
    (case,) = ttafit.measure(mask[:, :, 0]).cases
    assert (case.name, case.classes[0].voxel_count, case.classes[0].area_mm2) == ("prediction 1", 100, None)
    assert isinstance(mask.sum(), np.integer) and isinstance(mask.any(), np.bool) and mask.flags.c_contiguous
    assert np.array_equal(pickle.loads(pickle.dumps(mask)), mask)


def test_pages_of_one_file_stay_separate_cases(model, tmp_path):
    pages = [PIL.Image.fromarray(toys.create_scan(seed)[0][: 64 - 8 * seed]) for seed in range(2)]
    pages[0].save(tmp_path / "book.tif", save_all=True, append_images=pages[1:])
    assert [case.name for case in ttafit.measure(ttafit.predict(model, tmp_path)).cases] == ["book", "book page 2"]
