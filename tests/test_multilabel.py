"""Independent sigmoid channels, with two structures that overlap."""

import numpy as np
import pytest
import tifffile
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ttafit
from ttafit.transforms import Flip, View

THRESHOLDS = np.array([0.44, 0.7])
KEYS = {"task": "multilabel", "class_names": ["background", "organ", "core"], "normalize": "dtype", "channels": 1}


def create_network():
    network = torch.nn.Conv2d(1, 2, 1).eval().requires_grad_(False)
    network.weight.fill_(30), network.bias.copy_(torch.from_numpy(-30 * THRESHOLDS))
    return network


def create_targets(label):
    return np.stack([label >= 1, label == 2]).astype(np.uint8)


def save_case(directory, seed, dark=False):
    pixels, label = toys.create_scan(seed, dark)
    label_path = directory / "labels" / f"case{seed}.tif"
    label_path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(label_path, create_targets(label), imagej=True, metadata={"axes": "CYX"})
    return toys.write_image(pixels, directory / "images" / f"case{seed}.png"), label_path


@given(
    arrays(np.float32, (3, 4, 4), elements=st.sampled_from([0.0, 0.125, 0.375, 0.625, 1.0])),
    st.sampled_from([0.25, 0.5]),
)
def test_each_channel_is_thresholded(probabilities, threshold):
    keys = {"output": "probabilities", "labels": [0, 1, 2, 3], "threshold": threshold, "multiple_of": 1, "channels": 3}
    model = ttafit.load_model(lambda batch: batch, task="multilabel", normalize="dtype", **keys)
    masks = ttafit.predict(model, probabilities)
    np.testing.assert_array_equal(masks, (probabilities > threshold) * np.array([1, 2, 3])[:, None, None])


def test_undeclared_sigmoid_channels_are_rejected():
    with pytest.raises(ttafit.ModelError, match='task = "multilabel"'):
        ttafit.predict(torch.nn.Sequential(create_network(), torch.nn.Sigmoid()), toys.create_scan(0)[0])


def test_flip_swaps_mirror_pairs():
    def split_by_side(batch):
        is_left = np.arange(batch.shape[3]) < batch.shape[3] // 2
        return np.concatenate([batch * is_left, batch * ~is_left, batch], 1)

    model, pixels = ttafit.load_model(split_by_side, task="multilabel", mirror_pairs=[[1, 2]]), toys.create_scan(0)[0]
    flipped = ttafit.predict(model, pixels, ttafit.Policy(views=[View((Flip(left_right=True),))]))
    np.testing.assert_array_equal(flipped, ttafit.predict(model, pixels))


def test_fit_predict_evaluate_measure_and_report(tmp_path):
    model, paths = ttafit.load_model(create_network(), **KEYS), [save_case(tmp_path, seed, True) for seed in range(2)]
    policy = ttafit.fit(model, *paths[0], budget=100)
    ttafit.predict(model, paths[1][0], policy, out=tmp_path / "masks")
    masks, targets = (
        tifffile.imread(tmp_path / "masks" / "case1.tif").transpose(2, 0, 1) > 0,
        create_targets(toys.create_scan(1)[1]),
    )
    expected_dice = 2 * (masks & targets).sum((1, 2)) / (masks.sum((1, 2)) + targets.sum((1, 2)))
    assert masks.all(0).any() and expected_dice.min() > 0.8 and policy.fit.cases[0].before < 0.6
    for class_source in (model, None):
        class_means = ttafit.evaluate(tmp_path / "masks", paths[1][1], model=class_source).class_means
        assert [class_means[value]["dice"] for value in (1, 2)] == pytest.approx(expected_dice)
    (case,) = ttafit.measure(tmp_path / "masks", model=model).cases
    assert [entry.voxel_count for entry in case.classes] == masks.sum((1, 2)).tolist()
    result = ttafit.report(model, policy, *paths[1], out=tmp_path / "report.html")
    assert result.cases[0].scores["after"].scores["dice"] == pytest.approx(expected_dice.mean())


def test_volume_mask_has_one_channel_per_structure(tmp_path):
    voxels, model = toys.create_volume(0)[0], ttafit.load_model(create_network(), axes="SAR", **KEYS)
    ttafit.predict(model, toys.write_volume(voxels, tmp_path / "volume.nii.gz"), out=tmp_path / "masks")
    masks = toys.read_volume(tmp_path / "masks" / "volume.nii.gz")
    np.testing.assert_array_equal(masks > 0, voxels / 255 > THRESHOLDS[:, None, None, None])


def test_exported_model_returns_channel_probabilities(tmp_path):
    model, pixels = ttafit.load_model(create_network(), **KEYS), toys.create_scan(0)[0]
    images = torch.from_numpy(pixels / 255).float()[None, None]
    torch.testing.assert_close(ttafit.adapt(model, ttafit.Policy())(images), create_network()(images).sigmoid())
    card_path = ttafit.export(model, ttafit.Policy(), tmp_path / "exported.onnx")
    np.testing.assert_array_equal(ttafit.predict(card_path, pixels), ttafit.predict(model, pixels))
