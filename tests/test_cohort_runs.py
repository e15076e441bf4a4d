"""A run into an output directory overwrites nothing of the user's, and loses no work."""

import csv
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import highdicom
import numpy as np
import pytest
from file_factories import LABEL, LABEL_VOLUME, load_identity_model, read_image, write_raster, write_series
from numpy.testing import assert_array_equal

import ttafit
from ttafit import InputError, ModelError

MODEL_SOURCE = """
from pathlib import Path

def load():
    def compute_logits(batch):
        Path(__file__).with_name("called").touch()
        return 20 * (batch - 0.3)
    return compute_logits
"""
CARD = 'model = "threshold.py:load"\noutput = "logits"\nchannels = 1\nnormalize = "dtype"\nlabels = [0, 1]\n'
CASE_COUNT = 5


@pytest.fixture
def card_path(tmp_path):
    (tmp_path / "threshold.py").write_text(MODEL_SOURCE)
    (tmp_path / "model.toml").write_text(CARD)
    return tmp_path / "model.toml"


@pytest.fixture
def image_directory(tmp_path):
    for index in range(CASE_COUNT):
        write_raster(tmp_path / "images" / f"case{index}.png", 100 * np.roll(LABEL, index, 0))
    return tmp_path / "images"


def load_threshold_model(threshold=0.3):
    return ttafit.load_model(lambda batch: 20 * (batch - threshold), output="logits", channels=1)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".ttafit-written")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_tree_is_mirrored_and_other_files_are_ignored(cli, card_path, image_directory):
    write_raster(image_directory / "box 2" / '<a>";=.jp2', LABEL)
    for name in (".DS_Store", "._case0.png", "Thumbs.db", "case0.json"):
        (image_directory / name).write_bytes(b"not an image")
    for _ in range(2):  # The second run must not read the first run's masks, which are inside the input directory.
        cli("predict", "--model", card_path, "--images", image_directory, "--out", image_directory / "masks")
    expected_names = {'box 2/<a>";=.png', *(f"case{index}.png" for index in range(CASE_COUNT))}
    assert set(read_files(image_directory / "masks")) == expected_names


def test_invalid_files_are_named_and_the_others_are_done(cli, card_path, image_directory, tmp_path):
    (image_directory / "case1.png").write_bytes((image_directory / "case1.png").read_bytes()[:60])
    (image_directory / "cells.czi").write_bytes(b"ZISRAWFILE")
    (image_directory / "moved.png").symlink_to(tmp_path / "nowhere")
    output = cli("predict", "--model", card_path, "--images", image_directory, "--out", tmp_path / "out", status=1)
    for message in ("case1.png: cannot be read", "cells.czi: this file format", "moved.png: cannot be read"):
        assert message in output.err
    assert "4 of 7" in output.out and len(read_files(tmp_path / "out")) == 4


def test_inputs_labels_and_edited_masks_are_not_overwritten(cli, card_path, image_directory, tmp_path):
    label_directory = shutil.copytree(image_directory, tmp_path / "labels")
    original_files = read_files(image_directory)
    arguments = ("--model", card_path, "--images", image_directory, "--out")
    assert "would replace this input" in cli("predict", *arguments, image_directory, "--force", status=2).err
    assert "did not write this file" in cli("predict", *arguments, label_directory, status=2).err
    output = cli("fit", *arguments, label_directory / "case0.png", "--labels", label_directory, status=2)
    assert "not a ttafit policy" in output.err
    assert read_files(image_directory) == read_files(label_directory) == original_files
    assert not (tmp_path / "called").exists()
    cli("predict", *arguments, tmp_path / "out")
    write_raster(tmp_path / "out" / "case3.png", LABEL)
    assert "edited since" in cli("predict", *arguments, tmp_path / "out", status=2).err


def test_two_inputs_with_one_output_name_are_rejected(image_directory, tmp_path):
    write_raster(image_directory / "CASE0.jpg", LABEL)
    with pytest.raises(InputError, match="would both be written"):
        ttafit.predict(load_threshold_model(), image_directory, out=tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("parent_name", ["file", "broken link", "x" * 300], ids=lambda name: name[:11])
@pytest.mark.parametrize("command", ["predict", "binarize", "fit", "report", "export"])
def test_unwritable_output_is_rejected_before_any_model_call(
    cli, card_path, image_directory, tmp_path, command, parent_name
):
    (tmp_path / "file").touch()
    (tmp_path / "broken link").symlink_to(tmp_path / "file" / "results")
    ttafit.Policy().save(policy_path := tmp_path / "policy.json")
    arguments = {
        "predict": ("--images", image_directory, "--policy", policy_path),
        "binarize": (image_directory,),
        "fit": ("--images", image_directory, "--labels", write_raster(tmp_path / "case0.png", LABEL > 0)),
        "report": ("--images", image_directory, "--policy", policy_path),
        "export": ("--policy", policy_path),
    }[command]
    output = cli(command, *arguments, "--model", card_path, "--out", tmp_path / parent_name / "a.onnx", status=2)
    assert parent_name in output.err and "output path" in output.err
    assert not (tmp_path / "called").exists()


def test_second_run_into_a_directory_is_rejected_until_the_first_ends(image_directory, tmp_path):
    errors = []

    def start_second_run(stage, fraction):
        with pytest.raises(InputError, match="another ttafit run is writing") as error:
            ttafit.predict(load_threshold_model(0.6), image_directory, out=tmp_path / "out")
        errors.append(error)

    ttafit.predict(load_threshold_model(), image_directory, out=tmp_path / "out", progress=start_second_run)
    assert len(errors) > CASE_COUNT
    assert_array_equal(read_image(tmp_path / "out" / "case0.png").mask_array() > 0, LABEL > 0)
    assert not ttafit.predict(load_threshold_model(0.6), image_directory, out=tmp_path / "out").failed


def test_killed_run_releases_its_lock_and_its_partial_file_is_replaced(image_directory, tmp_path):
    script = (
        "import os, pathlib, sys\n"
        "from ttafit.io.output_directory import OutputDirectory, lock_output_directory\n"
        "pathlib.Path.replace = lambda *_: os._exit(9)\n"
        "with lock_output_directory(directory := pathlib.Path(sys.argv[1])):\n"
        "    OutputDirectory(directory, []).write(directory / 'case0.png', b'content')"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=False).returncode == 9
    assert not (tmp_path / "out" / "case0.png").exists()
    ttafit.predict(load_threshold_model(), image_directory, out=tmp_path / "out")
    assert set(read_files(tmp_path / "out")) == set(read_files(image_directory))


def test_full_disk_leaves_no_partial_file_and_the_next_run_completes(image_directory, tmp_path, monkeypatch):
    model, write_bytes, written_paths = load_threshold_model(), Path.write_bytes, []

    def write_until_full(path, content):
        written_paths.append(path)
        write_bytes(path, content if len(written_paths) <= 3 else content[:20])
        if len(written_paths) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        first_run = ttafit.predict(model, image_directory, out=tmp_path / "out")
    assert ["No space left" in str(case.error) for case in first_run.failed] == [True] * 2
    assert len(read_files(tmp_path / "out")) == 3
    second_run = ttafit.predict(model, image_directory, out=tmp_path / "out")
    assert [case.skipped for case in second_run.done] == [True] * 3 + [False] * 2
    ttafit.predict(model, image_directory, out=tmp_path / "fresh")
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh")


def test_results_of_another_model_policy_or_input_are_not_skipped(image_directory, tmp_path):
    def count_skipped(threshold=0.3, policy=None):
        run = ttafit.predict(load_threshold_model(threshold), image_directory, policy, out=tmp_path / "out")
        return sum(case.skipped for case in run.done)

    assert [count_skipped(), count_skipped()] == [0, CASE_COUNT]
    assert [count_skipped(policy=ttafit.Policy(threshold=0.9)), count_skipped()] == [0, 0]
    assert [count_skipped(0.6), count_skipped(0.6)] == [0, CASE_COUNT]
    write_raster(image_directory / "case2.png", 100 * LABEL.T)
    assert count_skipped(0.6) == CASE_COUNT - 1


def test_quality_table_escapes_names_and_is_not_a_prediction(cli, card_path, image_directory, tmp_path):
    write_raster(image_directory / "=blank.png", 0 * LABEL)
    options = ("--tta", "flips", "--uncertainty", "--out", tmp_path / "out")
    assert "=blank" in cli("predict", "--model", card_path, "--images", image_directory, *options).err
    assert read_image(tmp_path / "out" / "uncertainty" / "case1.png").shape == (1, *LABEL.shape)
    rows = list(csv.DictReader((tmp_path / "out" / "uncertainty" / "quality.csv").read_text().splitlines()))
    assert len(rows) == CASE_COUNT + 1 and rows[0] == {"name": "'=blank", "quality": "0.0", "doubtful": "True"}
    assert len(ttafit.evaluate(tmp_path / "out", tmp_path / "out" / "case1.png").cases) == 1


def test_model_that_always_fails_stops_the_run(image_directory, tmp_path):
    batches = []

    def raise_license_error(batch):
        batches.append(batch)
        raise RuntimeError("licence expired")

    with pytest.raises(ModelError, match=r"3 times in a row.*licence expired"):
        ttafit.predict(
            ttafit.load_model(raise_license_error, output="logits", channels=1, labels=[0, 1]),
            image_directory,
            out=tmp_path / "out",
        )
    assert len(batches) == 3 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("output_format", "suffix"), [("nifti", ".nii.gz"), ("seg-nrrd", ".seg.nrrd"), ("dicom-seg", ".seg.dcm")]
)
def test_requested_format_is_written_scored_and_resumed(tmp_path, output_format, suffix):
    for number in (1, 2):
        write_series(tmp_path / "images" / f"scan{number}", LABEL_VOLUME[number - 1 :], number)
    model = load_identity_model(class_names=["background", "liver", "spleen"])
    runs = [ttafit.predict(model, tmp_path / "images", out=tmp_path / "out", format=output_format) for _ in range(2)]
    assert [(case.path.name, case.skipped) for run in runs for case in run.cases] == [
        (f"scan{number}{suffix}", is_skipped) for is_skipped in (False, True) for number in (1, 2)
    ]
    scores = ttafit.evaluate(tmp_path / "out", tmp_path / "images", model=model)
    assert [case.scores["dice"] for case in scores.cases] == [1, 1]
    if output_format == "dicom-seg":
        assert highdicom.seg.segread(runs[0].cases[0].path).get_segment_description(2).segment_label == "spleen"


def test_dicom_seg_requires_dicom_images(cli, card_path, image_directory, tmp_path):
    options = ("--images", image_directory, "--format", "dicom-seg", "--out", tmp_path / "out")
    assert "this is not DICOM" in cli("predict", "--model", card_path, *options, status=2).err
    assert not (tmp_path / "called").exists()
