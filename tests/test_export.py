"""`adapt` runs the pipeline on whole cases, and covers most variants. Capturing it is slow, so few tests export."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import toys
from torch import nn

import ttafit
from ttafit import InputError, Policy
from ttafit import transforms as t

FULL_POLICY = Policy(
    views=(
        t.View(),
        t.View(
            (
                *(t.BiasFieldCorrection(0.4, 12.0, 0.2), t.Gamma(0.7), t.Sharpen(0.5), t.Zoom(1.3, 1.1, 1.2)),
                *(t.Rotate(12), t.ClassBias((0.3, -0.2))),
            )
        ),
        t.View(
            (
                *(t.IntensityStandardization(1.0, (0.35,) * 3, 0.2, 0.05, 1.0), t.IntensityCurve((0.05, 0.0, 0.02))),
                *(t.Flip(1, 0), t.Rotate90(1), t.Translate(0.05, 0.0), t.CropToInputSize(1)),
            )
        ),
        t.View((t.HistogramEqualization(0.15), t.ContrastStretch(1.3), t.TargetSpacing(1.0, 1.0, 3.0), t.Zoom(0.9))),
    ),
    temperature=0.025,
    head_starts=(0.01, -0.01),
    growth=12,
    refiner=toys.create_refiner(),
    shaper=toys.create_shape_corrector_weights(),
    islands=0.3,
    smoothing=(0.8, 0.7),
)


def create_images():
    large = np.block([[toys.create_scan(row + 8 * column, dark=True)[0] for column in range(8)] for row in range(7)])
    return [toys.create_scan(1, dark=True)[0], toys.create_scan(2)[0][3:, :51], large]


def create_volumes():
    return [
        ttafit.Image.from_array(toys.create_volume(3, slices=11)[0], spacing=(4, 1.2, 1.5)),
        toys.create_volume(4, dark=True)[0],
    ]


def compute_min_dice(actual, expected):
    result = ttafit.evaluate(actual, expected)
    assert all(case.classes for case in result.cases)
    return min(case.scores["dice"] for case in result.cases)


def compute_export_agreement(model, policy, images, directory):
    card = ttafit.export(model, policy, directory / "adapted.onnx")
    return compute_min_dice(ttafit.predict(card, images), ttafit.predict(model, images, policy))


@pytest.mark.parametrize(
    ("spatial_dims", "keys"),
    [(2, {}), (2, {"size": 48}), (2, {"size": 40, "other_sizes": "resize"}), (3, {}), (3, {"size": (8, 32, 32)})],
    ids=str,
)
def test_adapted_module_matches_predict(spatial_dims, keys):
    model, volume = ttafit.load_model(toys.create_network(spatial_dims), **toys.KEYS | keys), create_volumes()[0]
    batch = torch.from_numpy(volume.pixels / np.float32(255)).transpose(0, 1)[None]
    probabilities = ttafit.adapt(model, FULL_POLICY)(batch, volume.spacing)
    assert torch.allclose(probabilities.sum(1), torch.ones(()), atol=1e-5)
    assert compute_min_dice(probabilities[0].argmax(0), ttafit.predict(model, volume, FULL_POLICY)) > 0.999


def test_export_with_every_postprocessor_matches_predict_at_any_size(card, tmp_path):
    identity, *views = FULL_POLICY.views
    combined = t.View(views[0].transforms + views[1].transforms[:-1] + views[2].transforms)
    policy = FULL_POLICY.replace(views=(identity, combined))
    assert compute_export_agreement(card, policy, create_images() + create_volumes(), tmp_path) > 0.99


def test_export_of_a_3d_pytorch_model_in_windows_matches_predict(tmp_path):
    model = ttafit.load_model(toys.create_network(3), **toys.KEYS, size=(8, 32, 32), mirror_pairs=[[1, 2]])
    policy = Policy(views=[t.View((t.Flip(1, 0), t.TargetSpacing(1.0, 1.0, 3.0), t.Rotate3d(5)))], merge="vote50")
    assert compute_export_agreement(model, policy, create_volumes(), tmp_path) > 0.99


class StridedChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = toys.create_network(channels=3)

    def forward(self, images):
        return self.network(images.permute(0, 3, 1, 2))[..., 2:-2:2, 2:-2:2].permute(0, 2, 3, 1)


def test_export_of_an_unusual_model_runs_on_onnxruntime_alone(cli, tmp_path):
    toys.write_onnx(StridedChannelsLast().eval(), tmp_path / "model.onnx", shape=(2, 52, 52, 3), free=())
    keys = {"normalize": "zscore", "mean": -1.5, "std": 5, "border": 2, "other_sizes": "resize", "labels": [0, 1, 2]}
    card, policy = toys.write_card(tmp_path / "model.toml", model="model.onnx", **keys), tmp_path / "policy.json"
    Policy(views=[t.View((t.ColorMatrix((1.2, 0, 0, 0, 1, 0.1, 0, 0, 0.9)), t.Blur(0.6)))], threshold=0.3).save(policy)
    rgb = np.stack([toys.create_scan(0)[0], toys.create_scan(0, dark=True)[0], toys.create_scan(0)[0]], -1)

    cli("export", "--model", card, "--policy", policy, "--out", tmp_path / "adapted.onnx")

    onnx.checker.check_model(tmp_path / "adapted.onnx")
    assert str(Path(ttafit.__file__).parent).encode() not in (tmp_path / "adapted.onnx").read_bytes()
    image = ((rgb - rgb.mean()) / rgb.std()).astype(np.float32).transpose(2, 0, 1)[None]
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "adapted.onnx").run(["probabilities"], {"image": image})
    assert compute_min_dice(probabilities[0].argmax(0), ttafit.predict(card, rgb, policy)) > 0.99
    assert (
        "--force" in cli("export", "--model", card, "--policy", policy, "--out", tmp_path / "model.onnx", status=2).err
    )


def test_function_cannot_be_exported(tmp_path):
    with pytest.raises(InputError, match="no graph to export"):
        ttafit.export(ttafit.load_model(toys.create_function(), **toys.KEYS), FULL_POLICY, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
