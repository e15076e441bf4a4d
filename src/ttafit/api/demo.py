"""The demo: generate a cohort, train a model, fit on one case, predict the others, and write a report."""

import shlex
from pathlib import Path

import numpy as np
import safetensors.torch

from ttafit.api.evaluate import evaluate
from ttafit.api.fit import fit
from ttafit.api.predict import predict
from ttafit.api.report import report
from ttafit.core.card import ModelCard, serialize_card
from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.core.progress import ProgressCallback
from ttafit.demo.network import train_network
from ttafit.demo.phantoms import create_phantom
from ttafit.io.atomic import write_atomically
from ttafit.io.formats import encode
from ttafit.models.loading import load_model
from ttafit.reporting.figures import before_and_after, encode_png

_CASE_COUNT, _BUDGET = 9, 2000
_MARKER_FILE = "SYNTHETIC.txt"


def run_demo(output_directory: Path, progress: ProgressCallback) -> str:
    """Write the demo to `output_directory`, and return its summary."""
    if (
        output_directory.exists()
        and not (output_directory / _MARKER_FILE).is_file()
        and (output_directory.is_file() or any(output_directory.iterdir()))
    ):
        raise InputError(
            f"{output_directory}: it exists and was not written by the demo. Pass a new or empty directory as --out."
        )
    write_atomically(
        output_directory / _MARKER_FILE,
        b"`ttafit demo` generated every image and label here, and replaces them when run again.\n",
    )
    card, images, labels = (
        _write_model(output_directory, progress),
        output_directory / "images",
        output_directory / "labels",
    )
    rng = np.random.default_rng(1)
    names = [f"case{index}.png" for index in range(1, _CASE_COUNT + 1)]
    for name in names:
        for directory, pixels in zip((images, labels), create_phantom(rng, new_scanner=True), strict=True):
            write_atomically(directory / name, encode([Image.from_array(pixels)], Path(name)))
    model = load_model(card)
    policy = fit(
        model, images, labels / names[0], out=output_directory / "policy.json", budget=_BUDGET, progress=progress
    )
    scores = []
    for name, applied_policy in (("before", None), ("after", policy)):
        predict(model, images, applied_policy, out=output_directory / name)
        scores.append(evaluate(output_directory / name, [labels / test_name for test_name in names[1:]]).mean["dice"])
    comparison = report(
        model,
        policy,
        images,
        labels,
        out=output_directory / "report.html",
        title="ttafit demo, on synthetic data",
        progress=progress,
    )
    write_atomically(output_directory / "demo.png", encode_png(before_and_after(comparison)))
    command = ["ttafit", "predict", "--model", card, "--images", images]
    command += ["--policy", output_directory / "policy.json", "--out", output_directory / "masks"]
    return (
        "The data is synthetic: a small network was trained on a simulated old scanner, "
        f"and is applied to {_CASE_COUNT} scans from a new one.\n"
        f"ttafit was given the label of the first.\n\n{policy}\n\n"
        f"Dice on the other {_CASE_COUNT - 1} scans: {scores[0]:.3f} before, {scores[1]:.3f} after.\n"
        f"Open {output_directory / 'demo.png'} and {output_directory / 'report.html'}. Then try:\n"
        f"  {shlex.join(map(str, command))}"
    )


def _write_model(output_directory: Path, progress: ProgressCallback) -> Path:
    card = ModelCard(
        model="ttafit.demo.network:load",
        weights="model.safetensors",
        channels=1,
        multiple_of=4,
        normalize="dtype",
        output="logits",
        labels=(0, 1, 2),
    )
    write_atomically(
        output_directory / "model.safetensors", safetensors.torch.save(train_network(progress).state_dict())
    )
    write_atomically(output_directory / "model.toml", serialize_card(card))
    return output_directory / "model.toml"
