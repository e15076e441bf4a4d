"""The plugin in a real napari viewer, on an Xvfb display that these tests start."""

import csv
import importlib.util
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import toys

import ttafit

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("napari"), reason="napari is not installed"),
    pytest.mark.skipif(not shutil.which("Xvfb"), reason="Xvfb is not installed"),
]

# The voxel axes point right and anterior, so that both are flipped for display.
AFFINE = np.diag([1.5, 1.2, 4, 1])
UNLABELED = 254


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    # The server exits when its last client does. Stopping it earlier would abort this process, as Qt stays connected.
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-terminate", "-screen", "0", "800x600x24"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
        patch.setenv("QT_QPA_PLATFORM", "xcb")
        patch.setenv("LP_NUM_THREADS", "0")  # Mesa renders in the calling thread.
        for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
            patch.setenv(name, os.fspath(tmp_path_factory.mktemp("napari")))
        import napari
        import npe2

        viewer = napari.Viewer()
        plugin_manager = npe2.PluginManager.instance()
        if "ttafit" not in plugin_manager:  # The source tree is not installed, so it has no entry point.
            manifest_path = Path(ttafit.__file__).parent / "plugins" / "napari" / "napari.yaml"
            plugin_manager.register(npe2.PluginManifest.from_file(manifest_path))
        yield viewer
        viewer.close()


@pytest.fixture
def widget(viewer):
    dock, widget = viewer.window.add_plugin_dock_widget("ttafit", "Review and refit")
    yield widget
    viewer.window.remove_dock_widget(dock)
    viewer.layers.clear()


@pytest.fixture
def volumes(tmp_path):
    for seed in range(4):
        for name, voxels in zip(("images", "truth"), toys.create_volume(seed, dark=True), strict=True):
            toys.write_volume(voxels, tmp_path / name / f"case{seed}.nii.gz", AFFINE)
    return tmp_path


def wait_until(condition, timeout=120):
    from qtpy.QtWidgets import QApplication

    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.05)


def run_task(widget, button):
    button.click()
    wait_until(lambda: not widget.runner.is_running)
    return widget.status.toPlainText()


def open_session(widget, card, images, output="", labels=""):
    fields = (widget.model_field, widget.images_field, widget.output_field, widget.labels_field)
    for field, path in zip(fields, (card, images, output, labels), strict=True):
        field.line_edit.setText(str(path))
    return run_task(widget, widget.open_button)


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj).T


def paint_slices(layer, label, slice_indices):
    for class_index in range(3):
        is_selected = np.isin(np.arange(len(label)), slice_indices)[:, None, None] & (label == class_index)
        layer.data_setitem(np.nonzero(is_selected), class_index)


def test_correction_loop_improves_the_cohort(widget, viewer, card, volumes):
    assert "No policy" in open_session(widget, card, volumes / "images")
    output = volumes / "images-review"
    qualities = [ttafit.predict_case(card, volumes / "images" / f"case{seed}.nii.gz").quality for seed in range(4)]
    name = f"case{np.argmin(qualities)}.nii.gz"
    assert name.startswith(widget.case.name) and widget.case_list.count() == 4
    assert "No case is labelled" in run_task(widget, widget.fit_button)

    layer, label = viewer.layers["correction"], read_voxels(volumes / "truth" / name)
    assert layer.scale == pytest.approx((4, 1.2, 1.5))
    paint_slices(layer, label[:, ::-1, ::-1], [2, 3, 4])
    wait_until((output / "corrections" / name).exists)
    correction = read_voxels(output / "corrections" / name)
    assert np.array_equal(correction[2:5], label[2:5]) and (correction[[0, 1, 5, 6, 7]] == UNLABELED).all()
    assert np.allclose(nibabel.load(output / "corrections" / name).affine, AFFINE)

    stages = []
    widget.runner.progressed.connect(lambda stage, fraction: stages.append(stage))
    widget.budget_box.setValue(150)
    status = run_task(widget, widget.fit_button)
    assert status.startswith("Verdict: improved") and status.endswith(str(ttafit.Policy.load(output / "policy.json")))
    assert len(set(stages)) > 1
    widget.mask_buttons["before"].click()
    assert [layer.name for layer in viewer.layers if layer.visible] == ["image", "before"]
    assert not np.array_equal(viewer.layers["before"].data, viewer.layers["after"].data)

    assert "Saved 4 masks" in run_task(widget, widget.save_button)
    assert np.array_equal(read_voxels(output / "masks" / name)[2:5], label[2:5])
    before, after = (
        ttafit.evaluate(output / directory, volumes / "truth") for directory in ("predictions/baseline", "masks")
    )
    assert all(
        new.scores["dice"] > old.scores["dice"] + 0.1 for old, new in zip(before.cases, after.cases, strict=True)
    )
    rows = list(csv.DictReader((output / "volumes.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert float(rows[0]["volume_ml"]) == pytest.approx(
        0.0072 * (read_voxels(output / "masks/case0.nii.gz") == 1).sum()
    )


def test_edits_persist_across_cases_and_sessions(widget, viewer, card, cohort, tmp_path, monkeypatch):
    from qtpy.QtWidgets import QMessageBox

    open_session(widget, card, cohort.images, tmp_path)
    name = widget.case.name
    viewer.layers["correction"].paint((2, 2), 2)
    widget.next_button.click()
    assert widget.case.name != name and "labelled" in widget.case_list.item(0).text()
    assert np.array_equal(viewer.layers["image"].data, PIL.Image.open(cohort.images / f"{widget.case.name}.png"))
    viewer.layers["correction"].undo()  # The previous case's stroke must not be in this case's history.
    assert np.array_equal(viewer.layers["correction"].data, viewer.layers["after"].data)

    open_session(widget, card, cohort.images, tmp_path)
    widget.case_list.setCurrentRow(4)  # Labelled cases are last.
    assert widget.case.name == name and viewer.layers["correction"].data[2, 2] == 2 and len(viewer.layers) == 4

    viewer.layers["correction"].paint((2, 2), 9)
    widget.previous_button.click()
    assert widget.case.name == name and widget.case_list.currentRow() == 4
    assert "not saved" in widget.status.toPlainText()

    monkeypatch.setattr(QMessageBox, "question", lambda *arguments: QMessageBox.StandardButton.Yes)
    widget.discard_button.click()
    assert viewer.layers["correction"].data[2, 2] == 0 and not list((tmp_path / "corrections").iterdir())


def test_existing_labels_are_not_modified(widget, viewer, card, volumes):
    contents = {path: path.read_bytes() for path in (volumes / "truth").iterdir()}
    open_session(widget, card, volumes / "images", volumes / "output", volumes / "truth")
    viewer.layers["correction"].data_setitem(tuple(np.zeros((3, 1), int)), 1)
    widget.next_button.click()
    (path,) = (volumes / "output" / "corrections").iterdir()
    assert np.count_nonzero(read_voxels(path) != read_voxels(volumes / "truth" / path.name)) == 1
    assert contents == {path: path.read_bytes() for path in (volumes / "truth").iterdir()}


def test_fit_runs_in_a_worker_thread_and_can_be_cancelled(widget, card, cohort, tmp_path, monkeypatch):
    shutil.copy(cohort.policy, tmp_path / "policy.json")
    open_session(widget, card, cohort.images, tmp_path, cohort.labels)
    cancel_clicked, threads, fit = threading.Event(), [], ttafit.fit

    def fit_after_click(*arguments, **options):
        threads.append(threading.current_thread())
        assert options["resume_from"] == ttafit.Policy.load(cohort.policy)
        cancel_clicked.wait(60)
        return fit(*arguments, **options)

    monkeypatch.setattr(ttafit, "fit", fit_after_click)
    widget.fit_button.click()
    assert not widget.fit_button.isEnabled()
    widget.cancel_button.click()
    cancel_clicked.set()
    wait_until(lambda: not widget.runner.is_running)
    assert widget.status.toPlainText() == "Cancelled." and threads[0] is not threading.main_thread()
    assert widget.fit_button.isEnabled() and (tmp_path / "policy.json").read_bytes() == cohort.policy.read_bytes()


def test_invalid_input_is_reported_in_the_widget(widget, card, tmp_path):
    assert str(tmp_path / "missing") in open_session(widget, card, tmp_path / "missing")
    toys.write_image(toys.create_scan(0)[0], tmp_path / "case.png")
    keys = toys.KEYS | {"model": str(card.with_name("toy.onnx")), "labels": [0, 1, 2, 3], "task": "multilabel"}
    assert "does not support" in open_session(widget, toys.write_card(tmp_path / "model.toml", **keys), tmp_path)
    assert widget.open_button.isEnabled() and not widget.fit_button.isEnabled()
