"""The input and output conventions of models, and the card keys that describe them."""

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torch import nn
from torch.nn import functional

import ttafit
from ttafit import InputError, ModelError
from ttafit.core.card import ModelCard, read_card, serialize_card
from ttafit.inference import regions

PIXELS, LABEL = toys.create_scan(0)
NETWORK = toys.create_network()
EXPECTED_MASK = ttafit.predict(ttafit.load_model(NETWORK, **toys.KEYS), PIXELS)


class WrappedNetwork(nn.Module):
    def __init__(self, run_network):
        super().__init__()
        self.network, self.run_network = toys.create_network(), run_network

    def forward(self, pixels):
        return self.run_network(self.network, pixels)


ONNX_VARIANTS = {
    "channels last": (
        lambda network, x: network(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1),
        {"shape": (1, 32, 32, 1), "free": (0, 1, 2)},
        {},
    ),
    "fixed batch": (lambda network, x: network(x), {"shape": (3, 1, 64, 64), "free": ()}, {}),
    "second output": (
        lambda network, x: (-network(x), network(x)),
        {"outputs": ("other", "mask")},
        {"output_name": "mask"},
    ),
    "probabilities": (lambda network, x: network(x).softmax(1), {}, {}),
    "labels": (lambda network, x: network(x).argmax(1), {"free": (0,), "shape": (1, 1, 64, 64)}, {"labels": [0, 1, 2]}),
    "cropped output": (lambda network, x: network(x)[..., 4:-4, 4:-4], {}, {"border": 4}),
    "mean and std": (lambda network, x: network(x * 0.2 + 0.5), {}, {"mean": 0.5, "std": 0.2}),
    "raw values": (lambda network, x: network(x / 255), {}, {"normalize": "none"}),
}


def load_onnx_variant(name, directory):
    run_network, export_options, keys = ONNX_VARIANTS[name]
    return ttafit.load_model(
        toys.write_onnx(WrappedNetwork(run_network).eval(), directory / "variant.onnx", **export_options), **keys
    )


@pytest.mark.parametrize("name", ONNX_VARIANTS)
def test_onnx_variant_gives_same_mask(tmp_path, name):
    np.testing.assert_array_equal(
        ttafit.predict(load_onnx_variant(name, tmp_path), PIXELS)[1:-1, 1:-1], EXPECTED_MASK[1:-1, 1:-1]
    )


def test_strided_output_is_interpolated():
    network = WrappedNetwork(lambda network, x: {"aux": x, "out": functional.avg_pool2d(network(x), 4)})
    expected = functional.interpolate(
        network(torch.tensor(PIXELS / 255).float()[None, None])["out"], scale_factor=4, mode="bilinear"
    )
    np.testing.assert_array_equal(ttafit.predict(network, PIXELS), expected[0].argmax(0))


def test_resized_image_is_fitted_and_restored():
    pixels, label = (np.kron(values, np.ones((3, 2), np.uint8)) for values in toys.create_scan(0, dark=True))
    model = ttafit.load_model(NETWORK, **toys.KEYS, size=64, other_sizes="resize")
    assert (
        ttafit.evaluate(ttafit.predict(model, pixels, ttafit.fit(model, pixels, label, budget=100)), label).mean["dice"]
        > 0.8
    )


def test_zscore_and_window():
    model_inputs = []
    for keys in ({"normalize": "zscore"}, {"normalize": "window", "window": [50, 150]}):
        ttafit.predict(
            ttafit.load_model(
                lambda batch: model_inputs.append(batch[0, 0]) or batch, output="logits", labels=[0, 1], **keys
            ),
            PIXELS,
        )
    np.testing.assert_allclose(
        model_inputs, [(PIXELS - PIXELS.mean()) / PIXELS.std(), ((PIXELS - 50.0) / 100).clip(0, 1)], atol=1e-5
    )


def test_module_that_calls_view_is_supported_and_unchanged():
    module = WrappedNetwork(lambda network, x: network(x).view(len(x), -1).view(len(x), 3, *x.shape[2:])).train()
    state_dict = {name: value.clone() for name, value in module.state_dict().items()}
    np.testing.assert_array_equal(ttafit.predict(module, PIXELS), EXPECTED_MASK)
    assert module.training and all(torch.equal(state_dict[name], value) for name, value in module.state_dict().items())


def test_fixed_input_size_is_detected():
    def segment_fixed_size(batch):
        assert batch.shape[1:] == (1, 64, 64)
        return toys.create_function()(batch)

    pixels, label = toys.create_scan(0, dark=True)
    assert (
        ttafit.evaluate(
            ttafit.predict(segment_fixed_size, pixels, ttafit.fit(segment_fixed_size, pixels, label, budget=100)), label
        ).mean["dice"]
        > 0.8
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch * np.nan, "NaN"),
        (lambda batch: batch[..., :-3], r"returned shape \(1, 1, 64, 61\)"),
        (lambda batch: batch.mean((2, 3)), "returned shape"),
        (lambda batch: np.tile(batch, (1, 5, 1, 1)), "`labels` lists 3"),
        (lambda batch: np.tile(batch * 0 + 1 / 3, (1, 3, 1, 1)), "probabilities, not logits"),
        (lambda batch: 1 / 0, "division by zero"),
    ],
)
def test_invalid_output_names_cause(function, message):
    with pytest.raises(ModelError, match=message):
        ttafit.predict(ttafit.load_model(function, **toys.KEYS), PIXELS)


def test_card_encodings_and_errors(card, tmp_path):
    text = card.read_text().replace("toy.onnx", str(card.with_name("toy.onnx")))
    (tmp_path / "windows.TOML").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    np.testing.assert_array_equal(ttafit.predict(tmp_path / "windows.TOML", PIXELS), EXPECTED_MASK)
    for invalid_line, message in (
        ("normalise = 'none'", "did you mean `normalize`"),
        ("size = [1", "cannot be read"),
        ("dimensions = 3", "the model has 2"),
    ):
        (tmp_path / "invalid.toml").write_text(text + invalid_line)
        with pytest.raises(InputError, match=f"invalid.toml: .*{message}"):
            ttafit.load_model(tmp_path / "invalid.toml")


def test_card_keys_are_command_line_options(cli, card, cohort, tmp_path):
    cli(
        "predict",
        "--model",
        card.with_name("toy.onnx"),
        "--normalize",
        "minmax",
        "--label-values",
        0,
        100,
        200,
        "--images",
        cohort.images / "case0.png",
        "--out",
        tmp_path,
    )
    assert np.unique(toys.read_image(tmp_path / "case0.png")).tolist() == [0, 100, 200]


@given(
    st.builds(
        ModelCard,
        model=st.text(),
        size=st.none() | st.tuples(st.integers(1, 999), st.integers(1, 999)),
        labels=st.lists(st.integers(0, 65535), min_size=2, max_size=5, unique=True),
        mean=st.lists(st.floats(-9, 9), min_size=1, max_size=3),
        axes=st.sampled_from([None, "SPL", "RAI"]),
    )
)
def test_card_round_trip(tmp_path_factory, original_card):
    path = tmp_path_factory.mktemp("cards") / "card.toml"
    path.write_bytes(serialize_card(original_card))
    assert read_card(str(path))[0].model_dump() == original_card.model_dump()


@pytest.mark.parametrize("output", ["logits", "probabilities"])
@pytest.mark.parametrize("threshold", [0.2, 0.999])
def test_threshold_applies_to_foreground_probability(output, threshold):
    probabilities = (1 - np.geomspace(1e-5, 0.99, 64 * 64, dtype=np.float32)).reshape(64, 64)
    function = (lambda batch: np.log(batch / (1 - batch))) if output == "logits" else (lambda batch: batch)
    mask = ttafit.predict(ttafit.load_model(function, output=output, threshold=threshold, labels=[0, 1]), probabilities)
    np.testing.assert_array_equal(mask, probabilities > threshold)


def test_mean_is_in_channel_order_of_model():
    model_inputs, image = [], np.broadcast_to(np.array([255, 51, 0], np.uint8), (32, 32, 3))
    keys = {"channel_order": "bgr", "mean": [1, 0, 0], "output": "logits"}
    ttafit.predict(ttafit.load_model(lambda batch: model_inputs.append(batch) or batch, **keys), image)
    np.testing.assert_allclose(model_inputs[-1][0, :, 0, 0], [-1, 0.2, 1], atol=1e-6)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(("spacing", "expected_shape"), [((2, 0.5), (12, 10, 60)), ((2.5, 1.3, 0.8), (19, 15, 38))])
def test_spacing_resamples_input_and_restores_grid(monkeypatch, is_split, spacing, expected_shape):
    voxels = ndimage.gaussian_filter(np.random.default_rng(0).random((12, 20, 30)), 3).astype(np.float32)
    voxels, input_shapes = (voxels - voxels.min()) / np.ptp(voxels), []
    keys = {"spacing": spacing, "dimensions": 3, "multiple_of": 1, "output": "probabilities", "labels": [0, 1]}
    model = ttafit.load_model(lambda batch: input_shapes.extend(volume.shape[1:] for volume in batch) or batch, **keys)
    if is_split:
        monkeypatch.setattr(regions, "_MAX_VOLUME_VOXELS", 7000)
    mask = ttafit.predict(model, ttafit.Image.from_array(voxels, spacing=(4, 1, 1)))
    assert len(input_shapes) == 1 + is_split and input_shapes[0] == expected_shape
    np.testing.assert_array_equal(mask[np.abs(voxels - 0.5) > 0.04], voxels[np.abs(voxels - 0.5) > 0.04] > 0.5)
