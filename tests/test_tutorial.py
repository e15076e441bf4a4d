import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest
import toys

TUTORIAL_PATH = Path(__file__).parents[1] / "docs" / "tutorial.md"
VOXEL_VOLUME_ML = 1.5 * 1.2 * 4 / 1000


def test_tutorial_goes_from_scans_to_volumes_through_one_correction(cli, card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ttafit.fitting.SearchMethod.default_budget", 150)
    monkeypatch.setattr("ttafit.fitting.SearchMethod.resumed_budget", 75)
    labels = {}
    for seed in range(5):
        voxels, labels[f"case{seed}"] = toys.create_volume(seed, dark=True, slices=5)
        toys.write_volume(voxels, f"scans/case{seed}.nii.gz")
        toys.write_volume(labels[f"case{seed}"], f"truth/case{seed}.nii.gz")
    toys.write_volume(labels["case0"], "labels/case0.nii.gz")
    shutil.copy(card.with_name("toy.onnx"), "model.onnx")
    toys.write_card("model.toml", model="model.onnx", class_names=["background", "wall", "core"], **toys.KEYS)

    namespace = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL_PATH.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, namespace)
        for command in re.findall(r"^\$ ttafit (.*)", code, re.MULTILINE):
            cli(*shlex.split(command))

    labeled_names = {path.name.partition(".")[0] for path in Path("labels").iterdir()}
    rows = list(csv.DictReader(Path("volumes.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(labeled_names) == 2 and [row["class_name"] for row in rows] == ["wall", "core"] * 5
    for row in rows:
        expected = VOXEL_VOLUME_ML * (labels[row["name"]] == int(row["label"])).sum()
        assert float(row["volume_ml"]) == pytest.approx(expected, rel=1e-6 if row["name"] in labeled_names else 0.3)
