"""An optimized network computes the same output as the original."""

import copy
from unittest import mock

import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ttafit
from ttafit.models.backends import torch_optimization, winograd
from ttafit.models.backends.torch_optimization import convert_memory_format, optimize_for_inference


def assert_same_output(network, pixels, channels_last=True, tolerance=1e-4):
    for layer in network.modules():
        if getattr(layer, "running_mean", None) is not None:
            layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
    weights = copy.deepcopy(network.eval().state_dict())
    optimize_for_inference(optimized_network := convert_memory_format(network, channels_last=channels_last))
    with torch.no_grad():
        torch.testing.assert_close(
            optimized_network(pixels.clone()), network(pixels.clone()), atol=tolerance, rtol=tolerance
        )
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


CONVOLUTIONS = st.sampled_from(
    [
        {"kernel_size": 1},
        {"kernel_size": 3, "padding": 1, "bias": False},
        {"kernel_size": 2, "padding": 1, "stride": 2},
        {"kernel_size": 3, "padding": 2, "dilation": 2, "groups": 4},
        {"kernel_size": 3, "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ]
)


@given(
    st.lists(
        CONVOLUTIONS | st.sampled_from(["norm", "norm without running statistics", "instance norm", "relu", "leaky"]),
        min_size=1,
        max_size=7,
    ),
    st.sampled_from([2, 3]),
    st.booleans(),
)
def test_sequential_output_is_preserved(layer_specifications, dimensions, channels_last):
    torch.manual_seed(0)
    convolution, norm = (nn.Conv2d, nn.BatchNorm2d) if dimensions == 2 else (nn.Conv3d, nn.BatchNorm3d)
    layer_factories = {
        "norm": lambda: norm(4),
        "norm without running statistics": lambda: norm(4, track_running_stats=False),
        "instance norm": lambda: (nn.InstanceNorm2d if dimensions == 2 else nn.InstanceNorm3d)(4, affine=True),
        "relu": nn.ReLU,
        "leaky": nn.LeakyReLU,
    }
    layers = [
        layer_factories[step]() if isinstance(step, str) else convolution(4, 4, **step) for step in layer_specifications
    ]
    assert_same_output(nn.Sequential(*layers), torch.randn(1, 4, *(6, 9, 12)[-dimensions:]), channels_last)


@pytest.mark.parametrize("affine", [False, True])
def test_instance_norm_after_a_convolution_is_preserved(affine):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(2, 8, 3), nn.InstanceNorm3d(8, affine=affine), nn.LeakyReLU())
    for parameter in network[1].parameters():
        nn.init.normal_(parameter)
    assert_same_output(network, torch.randn(3, 2, 6, 9, 12))


class CustomForward(nn.Module):
    def __init__(self, run_block):
        super().__init__()
        self.block, self.run_block = (
            nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU()),
            run_block,
        )

    def forward(self, pixels):
        return self.run_block(self.block, pixels)


def run_with_autocast(block, pixels):
    with torch.autocast("cpu"):
        return block(block(pixels)).float()


def run_with_temporary_hook(block, pixels):
    hook_outputs = []
    with block[1].register_forward_hook(lambda layer, inputs, output: hook_outputs.append(output)):
        return block(pixels) + sum(hook_outputs)


@pytest.mark.parametrize(
    ("run_block", "tolerance"),
    [
        (lambda block, pixels: block(pixels) + block[0](pixels) + block[:2](pixels), 1e-4),
        (lambda block, pixels: block[0](pixels[0]), 1e-4),
        (lambda block, pixels: block(pixels.mT[..., ::2]), 1e-4),
        (run_with_autocast, 0.05),
        (run_with_temporary_hook, 1e-4),
    ],
)
def test_custom_forward_output_is_preserved(run_block, tolerance):
    torch.manual_seed(0)
    assert_same_output(CustomForward(run_block), torch.randn(1, 2, 8, 8), tolerance=tolerance)


@pytest.mark.parametrize("layer_index", range(3))
def test_forward_hooks_are_called(layer_index):
    torch.manual_seed(0)
    network = CustomForward(lambda block, pixels: block(pixels))
    network.block[layer_index].register_forward_hook(lambda layer, inputs, output: 1 - output)
    assert_same_output(network, torch.randn(1, 2, 8, 8))


def test_fused_relu_propagates_nan():
    network = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 3, 1))
    network[1].running_var[0] = torch.nan
    with pytest.raises(ttafit.ModelError, match="NaN"):
        ttafit.predict(ttafit.load_model(network, **toys.KEYS), toys.create_scan(0)[0])


@given(
    st.lists(st.integers(1, 20), min_size=2, max_size=3),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from([1, 40, 4096]),
)
def test_winograd_matches_the_direct_convolution(size, batch_size, has_bias, chunk_position_count):
    torch.manual_seed(0)
    layer = (nn.Conv2d if len(size) == 2 else nn.Conv3d)(3, 5, 3, padding=1, bias=has_bias).requires_grad_(False)
    pixels = torch.randn(batch_size, *size, 3).movedim(-1, 1)
    with mock.patch.object(winograd, "_CHUNK_POSITION_COUNT", chunk_position_count):
        actual = winograd.convolve_winograd(pixels, layer.weight, layer.bias)
    torch.testing.assert_close(actual, layer(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "uses_winograd"),
    [({}, True), ({"stride": 2}, False), ({"dilation": 2}, False), ({"padding": 0}, False), ({"groups": 2}, False)],
    ids=str,
)
def test_only_plain_wide_convolutions_use_winograd(options, uses_winograd):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 96, 1), nn.Conv2d(96, 96, 3, **{"padding": 1} | options), nn.BatchNorm2d(96))
    with mock.patch.object(torch_optimization, "convolve_winograd", wraps=winograd.convolve_winograd) as convolve:
        assert_same_output(network, torch.randn(1, 2, 61, 57))
    assert convolve.called == (uses_winograd and torch_optimization._HAS_ONEDNN)
