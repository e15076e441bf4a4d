"""One contract over every back end and loader, and the tests of external commands."""

import copy
import importlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
import toys

import ttafit
from ttafit.inference.case import prepare_case
from ttafit.inference.dataset import LabeledCase
from ttafit.inference.probing import complete_card
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.backends.base import Batch
from ttafit.models.loaders.base import LOADERS

TEST_DIRECTORY = Path(__file__).parent
KSERVE_PYTHON = Path(sys.prefix).parent / ".tools" / "kserve" / "bin" / "python"
LOG_NAME = "log; $(x).txt"
TOY_MODEL_KINDS = ["module", "function", "python", "onnx", "pt2", "server", "command"]
MODEL_KINDS = sorted({*TOY_MODEL_KINDS, "sam", *(loader.tag for loader in LOADERS.values())})


@pytest.fixture(scope="session")
def kserve_url(tmp_path_factory):
    if not KSERVE_PYTHON.exists():
        pytest.skip("KServe is not installed; `make test` installs it")
    weights, (convolution, _, head) = (
        tmp_path_factory.mktemp("kserve") / "toy.npz",
        toys.create_network().requires_grad_(False),
    )
    np.savez(weights, kernel=convolution.weight[0, 0], gains=head.weight.flatten(), biases=head.bias)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v2/models/toy"
    with subprocess.Popen(
        [KSERVE_PYTHON, TEST_DIRECTORY / "kserve_server.py", weights, str(port)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            while server.poll() is None:
                try:
                    httpx.get(url)
                    break
                except httpx.ConnectError:
                    time.sleep(0.3)
            yield url
        finally:
            server.kill()


def load_command_model(directory, *options):
    script_path, log_path = TEST_DIRECTORY / "toy_command.py", directory / LOG_NAME
    command = [sys.executable, str(script_path), "{input}", "{output}", str(log_path), *options]
    return ttafit.load_model(toys.write_documented_card("command.toml", directory), command=command, labels=[0, 1, 2])


def load_model_of_kind(kind, request, directory):
    match kind:
        case "module" | "function":
            source = toys.create_network() if kind == "module" else toys.create_function()
        case "python":
            (directory / "network.py").write_text("import toys\n\ndef build():\n    return toys.create_network()\n")
            source = toys.write_card(directory / "network.toml", model="network.py:build")
        case "onnx" | "server":
            source = request.getfixturevalue("card" if kind == "onnx" else "kserve_url")
        case "pt2":
            dynamic_axes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
            program = torch.export.export(
                toys.create_network(), (torch.rand(2, 1, 8, 8),), dynamic_shapes=[dynamic_axes]
            )
            torch.export.save(program, source := directory / "model.pt2")
        case "command":
            return load_command_model(directory)
        case "hugging_face":
            importlib.import_module("test_hugging_face").save_segformer(directory)
            return ttafit.load_model(directory)
        case "sam":
            return ttafit.load_model(importlib.import_module("test_sam").save_sam(directory))
        case "monai_bundle":
            return ttafit.load_model(importlib.import_module("test_monai_bundle").save_bundle(directory))
        case "nnunet":
            return ttafit.load_model(importlib.import_module("test_nnunet").save_model_directory(directory / "model"))
    return ttafit.load_model(source, **toys.KEYS)


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_backend_contract(kind, request, tmp_path):
    """Outputs are probabilities that depend on no other image or batch, inputs are unchanged, and a copy reloads."""
    model = load_model_of_kind(kind, request, tmp_path)
    shape = (model.channels or 1, *(model.card.size or (16, 24)))
    max_value = 255 if model.backend.capabilities.requires_files else 1
    pixels = torch.randint(256, (3, *shape), generator=torch.Generator().manual_seed(0)) / 255 * max_value
    original_pixels, reference = pixels.clone(), ttafit.Image.from_array(toys.create_scan(0)[0])
    predictor = ViewPredictor(complete_card(model, shape))
    with torch.no_grad():
        probabilities, single = predictor.run_network([Batch(pixels, reference), Batch(pixels[1:2], reference)])
        (reloaded,) = ViewPredictor(copy.copy(predictor.model)).run_network([Batch(pixels, reference)])
    assert probabilities.shape == (3, len(predictor.model.classes), *shape[1:]) and probabilities.dtype == torch.float32
    assert not torch.allclose(probabilities[0], probabilities[1]) and torch.equal(pixels, original_pixels)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(3, *shape[1:]))
    torch.testing.assert_close(probabilities[1:2], single, atol=1e-4, rtol=0)
    torch.testing.assert_close(probabilities, reloaded)


@pytest.mark.parametrize("kind", TOY_MODEL_KINDS)
def test_masks_and_policy_are_independent_of_backend(kind, request, two_threads, model, cohort, tmp_path):
    other_model = load_model_of_kind(kind, request, tmp_path)
    paths = [
        toys.write_image(toys.create_scan(0)[0][:, :48], tmp_path / "a.png"),
        toys.write_volume(toys.create_volume(1)[0], tmp_path / "b.nii.gz"),
    ]
    for mask, expected in zip(ttafit.predict(other_model, paths), ttafit.predict(model, paths), strict=True):
        np.testing.assert_array_equal(mask, expected)
    mask = ttafit.predict(other_model, cohort.images / "case3.png", cohort.policy)
    assert ttafit.evaluate(mask, cohort.labels / "case3.png").mean["dice"] > 0.8


def test_fit_through_server(kserve_url, tmp_path):
    model = ttafit.load_model(toys.write_documented_card("server.toml", tmp_path), model=kserve_url, normalize="dtype")
    (scores,) = ttafit.fit(model, *toys.create_scan(0, dark=True), budget=100).fit.cases
    assert scores.after > scores.before + 0.3


def test_fit_through_command_limits_starts_and_writes_valid_files(tmp_path):
    model, log_path = load_command_model(tmp_path), tmp_path / LOG_NAME
    volumes = [toys.create_volume(seed, dark=True)[0].astype(np.int16) for seed in range(3)]
    paths = [toys.write_volume(voxels, tmp_path / f"{index}.nii") for index, voxels in enumerate(volumes)]
    policy = ttafit.fit(model, paths[0], toys.create_volume(0)[1].T, unlabelled=paths, budget=1200)
    log_lines = log_path.read_text().splitlines()
    assert log_lines.count("start") <= 40
    assert set(log_lines) == {"start", f"int16 {[float(np.float32(1.2)), 1.5, 4.0]}"}
    assert policy.fit.cases[0].after > policy.fit.cases[0].before + 0.3
    ttafit.predict(model, paths, policy, out=tmp_path / "masks")
    assert log_path.read_text().count("start") == log_lines.count("start") + 2


def test_command_probabilities_are_read_and_verified(tmp_path):
    path = toys.write_volume(toys.create_volume(1)[0], tmp_path / "volume.nii.gz")
    hard, soft = (
        ttafit.predict_case(load_command_model(tmp_path, *options), path) for options in ([], ["--save_probabilities"])
    )
    np.testing.assert_array_equal(soft.mask.pixels, hard.mask.pixels)
    assert soft.quality < 0.9 < hard.quality
    with pytest.raises(ttafit.ModelError, match="does not match the mask"):
        ttafit.predict(load_command_model(tmp_path, "--save_probabilities", "--flip"), path)


def test_whole_case_crop_keeps_depth_and_minimum_size(model):
    label = np.zeros((60, 100, 100), np.uint8)
    label[20:30, 40:60, 40:60] = 1
    labeled = LabeledCase("case", prepare_case(ttafit.Image.from_array(label), model), label)
    assert labeled.crop_to_foreground(32 * 50 * 50).case.shape == (32, 50, 50)
    assert labeled.crop_to_foreground(32 * 50 * 50, (48, 64, 128)).case.shape == (48, 64, 100)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit('no licence')", r"status 1 \(no licence\)"),
        ("pass", "must write a mask"),
        ("import time; time.sleep(60)", "timeout"),
    ],
)
def test_command_failure_names_cause(tmp_path, code, message):
    command, timeout = [sys.executable, "-c", code, "{input}", "{output}"], 0.5 if message == "timeout" else 60
    card_path = toys.write_card(tmp_path / "model.toml", command=command, labels=[0, 1], timeout=timeout)
    with pytest.raises(ttafit.ModelError, match=message):
        ttafit.predict(card_path, toys.create_scan(0)[0])
