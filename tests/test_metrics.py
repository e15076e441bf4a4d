import csv
import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from record_monai_metrics import REFERENCE_PATH, compute_checksum, create_mask_pair, create_random_mask

import ttafit

DIBCO_DIRECTORY = Path(__file__).parents[2] / "shared" / "oracles" / "dibco"
MONAI_CASES = json.loads(REFERENCE_PATH.read_text())["cases"]


def write_nifti(path, voxels, spacing=(1.5, 1.2, 4)):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([*spacing, 1])), path)
    return path


@pytest.mark.parametrize("reference", MONAI_CASES, ids=lambda reference: reference["seed"])
def test_scores_match_monai(reference):
    masks = create_mask_pair(reference["seed"], reference["shape"], reference["class_count"])
    assert compute_checksum(masks) == reference["checksum"], "The masks changed: run record_monai_metrics.py."
    images = (ttafit.Image.from_array(mask, spacing=tuple(reference["spacing"])) for mask in masks)
    (case,) = ttafit.evaluate(*images, tolerance=reference["tolerance"]).cases
    for key, expected in reference["scores"].items():
        assert [scores[key] for scores in case.classes.values()] == pytest.approx(expected, rel=1e-4, abs=1e-6), key
        assert case.scores[key] == pytest.approx(np.mean(expected), rel=1e-4, abs=1e-6), key


@given(st.integers(0, 999), st.sampled_from([2, 3, 9]))
def test_swapping_the_masks_swaps_only_precision_and_recall(seed, class_count):
    masks = create_mask_pair(seed, (20, 24), class_count)
    forward, backward = ttafit.evaluate(*masks).mean, ttafit.evaluate(*masks[::-1]).mean
    assert [forward[key] for key in ("dice", "hd95", "surface_dice", "precision", "recall")] == pytest.approx(
        [backward[key] for key in ("dice", "hd95", "surface_dice", "recall", "precision")]
    )


def test_volume_error_is_signed_per_class_and_summed_per_case():
    label, prediction = np.zeros((2, 4, 10, 10), np.uint8)
    label[0], prediction[0, :5] = 1, 1
    label[2], prediction[2:] = 2, 2
    prediction[1, 0] = 3
    (case,) = ttafit.evaluate(*(ttafit.Image.from_array(mask, spacing=(5, 2, 1)) for mask in (prediction, label))).cases
    assert [scores["volume_error_ml"] for scores in case.classes.values()] == pytest.approx([-0.5, 1, 0.1])
    assert [scores.get("volume_error_percent") for scores in case.classes.values()] == [-50, 100, None]
    assert (case.scores["volume_error_ml"], case.scores["volume_error_percent"]) == pytest.approx((0.6, 30))


def test_empty_prediction_gets_the_worst_scores():
    label = create_random_mask(0, (30, 40), 2)
    result = ttafit.evaluate([label, np.zeros_like(label)], [label, label], tolerance=100)
    worst = {"dice": 0, "hd95": 50, "surface_dice": 0, "precision": 0, "recall": 0, "volume_error_percent": -100}
    assert result.cases[1].scores == worst
    assert (result.mean["dice"], result.mean["hd95"], result.mean["precision"]) == (0.5, 25, 0.5)


def test_two_empty_masks_agree():
    mask = np.zeros((8, 8), np.uint8)
    assert ttafit.evaluate(mask, mask).mean == {"dice": 1, "hd95": 0, "surface_dice": 1, "precision": 1, "recall": 1}


def test_surface_dice_includes_a_distance_equal_to_the_tolerance(tmp_path):
    label = np.zeros((12, 12, 12), np.uint8)
    label[3:8, 3:8, 3:8] = 1
    masks = {"prediction": np.roll(label, 2, 0), "label": label}
    paths = [write_nifti(tmp_path / f"{name}.nii", mask, (0.8, 0.8, 0.8)) for name, mask in masks.items()]
    assert ttafit.evaluate(*paths, tolerance=1.6).mean["surface_dice"] == 1
    assert ttafit.evaluate(*paths, tolerance=1.5).mean["surface_dice"] < 1
    with pytest.raises(ttafit.InputError, match="--tolerance -1"):
        ttafit.evaluate(*paths, tolerance=-1)


@pytest.mark.parametrize("axis", range(3))
def test_single_slice_is_scored_as_a_2d_image(axis, tmp_path):
    masks = create_mask_pair(1, (20, 24), 2)
    spacing = np.insert([0.5, 2], axis, 7)
    paths = [write_nifti(tmp_path / f"{index}.nii", np.expand_dims(masks[index], axis), spacing) for index in (0, 1)]
    expected = ttafit.evaluate(*(ttafit.Image.from_array(mask, spacing=(0.5, 2)) for mask in masks)).mean
    assert ttafit.evaluate(*paths).mean == pytest.approx(expected)


def test_ignored_pixels_are_not_scored():
    label = create_random_mask(0, (30, 40))
    prediction, partial_label = label.copy(), label.copy()
    prediction[:10], partial_label[:10] = 1, 9
    scores = ttafit.evaluate(prediction, partial_label, ignore_label=9).mean
    assert (scores["dice"], scores["hd95"], scores["volume_error_percent"]) == (1, 0, 0)


def test_binary_masks_may_differ_in_their_foreground_value():
    label = create_random_mask(0, (30, 40), 2)
    assert ttafit.evaluate([label, 255 * label], [255 * label, label]).mean["dice"] == 1


def test_mostly_white_mask_requires_its_background():
    page = np.full((40, 40), 255, np.uint8)
    page[5:8] = 0
    with pytest.raises(ttafit.InputError, match="--documents"):
        ttafit.evaluate(page, page)
    assert ttafit.evaluate(np.full_like(page, 255), page, background=255).mean["dice"] == 0


def test_document_scores_of_one_wrong_pixel():
    label = np.full((16, 16), 255, np.uint8)
    label[0, 0] = 0
    prediction = label.copy()
    prediction[10, 10] = 0
    scores = ttafit.evaluate(prediction, label, documents=True).mean
    assert (scores["drd"], scores["psnr"], scores["f_measure"]) == pytest.approx((1, 10 * np.log10(256), 200 / 3))


@pytest.mark.skipif(not DIBCO_DIRECTORY.exists(), reason="../shared/oracles/dibco does not exist")
def test_document_scores_match_the_official_program():
    rows = list(csv.DictReader((DIBCO_DIRECTORY / "expected.csv").read_text().splitlines()))
    assert len(rows) == 9
    for row in rows:
        paths = (DIBCO_DIRECTORY / f"{row['case']}_{role}.png" for role in ("prediction", "truth"))
        (case,) = ttafit.evaluate(*paths, documents=True).cases
        has_weights = row["has_weights"] == "yes"
        columns = {"f_measure": "f_measure", "psnr": "psnr"} | ({"pseudo_f": "pseudo_f_measure"} if has_weights else {})
        for key, column in columns.items():
            assert case.scores[key] == pytest.approx(float(row[column]), abs=1e-4)
        assert case.scores["drd"] == pytest.approx(float(row["drd"]), abs=1e-4 + 3e-5 * float(row["drd"]))
        assert case.notes["pseudo_f_form"] == ("weighted" if has_weights else "skeleton")


def test_evaluate_writes_table_json_and_csv(cli, tmp_path):
    for name, seed in (("=cmd;x", 0), ('<b>"', 1)):
        write_nifti(tmp_path / "masks" / f"{name}.nii.gz", create_random_mask(seed, (20, 20, 6)))
        write_nifti(tmp_path / "labels" / f"{name}_seg.nii.gz", create_random_mask(0, (20, 20, 6)))
    card_path = tmp_path / "model.toml"
    card_path.write_text('model = "model.onnx"\nclass_names = ["background", "liver", "tumor"]')
    command = ("evaluate", "--predictions", tmp_path / "masks", "--labels", tmp_path / "labels", "--model", card_path)

    table = cli(*command, "--csv", tmp_path / "scores.csv", "--tolerance", 3).out
    assert all(text in table for text in ("HD95 (mm)", "surface Dice (3 mm)", '<b>"', "  tumor"))
    result = json.loads(cli(*command, "--json").out)
    assert {case["name"]: case["dice"] == 1 for case in result["cases"]} == {"=cmd;x": True, '<b>"': False}
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert {row["name"] for row in rows} == {"'=cmd;x", '<b>"'}
    assert {(row["class"], row["class_name"]) for row in rows} == {("all", ""), ("1", "liver"), ("2", "tumor")}


def test_one_invalid_pair_does_not_stop_the_others(cli, tmp_path):
    for name, spacing in (("valid", (1.5, 1.2, 4)), ("invalid", (1, 1, 1)), ("unpaired", (1, 1, 1))):
        write_nifti(tmp_path / "masks" / f"{name}.nii", create_random_mask(0, (8, 8, 4)), spacing)
    for name in ("valid", "invalid"):
        write_nifti(tmp_path / "labels" / f"{name}.nii", create_random_mask(0, (8, 8, 4)))
    output = cli("evaluate", "--predictions", tmp_path / "masks", "--labels", tmp_path / "labels", "--json", status=1)
    assert [case["name"] for case in json.loads(output.out)["cases"]] == ["valid"]
    assert "invalid.nii" in output.err and "unpaired.nii" in output.err


def test_evaluate_and_measure_do_not_import_torch(tmp_path):
    PIL.Image.fromarray(create_random_mask(0, (8, 8))).save(tmp_path / "mask.png")
    (tmp_path / "model.toml").write_text('model = "model.onnx"\nlabels = [0, 1, 2]')
    script = """
import sys
from ttafit.cli import main
arguments = ["--predictions", "mask.png", "--model", "model.toml"]
assert main(["evaluate", *arguments, "--labels", "mask.png"]) == main(["measure", *arguments]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
