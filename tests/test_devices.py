import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from test_export import FULL_POLICY

import ttafit
from ttafit.models.backends.base import Batch

QUICK_OPTIONS = {"operations": 7, "steps": 2, "batch": 2, "top": 1, "samples": 2}


def check_pipeline_on_device(device):
    """Every method and kind of prediction runs on `device`, and gives the CPU's masks."""
    (dark, label), others = toys.create_scan(0, dark=True), [toys.create_scan(seed, dark=True)[0] for seed in (1, 2, 3)]
    volume = toys.create_volume(1, dark=True)[0]
    for dimensions, keys in ((2, {"mirror_pairs": [[1, 2]]}), (2, {"size": 48}), (3, {})):
        cpu_model, device_model = (
            ttafit.load_model(toys.create_network(dimensions), **toys.KEYS | keys, device=name)
            for name in ("cpu", device)
        )
        for options in ({"policy": FULL_POLICY}, {"tta": "random", "views": 4, "merge": "vote50"}):
            expected, actual = (ttafit.predict_case(model, volume, **options) for model in (cpu_model, device_model))
            assert (expected.mask.pixels != actual.mask.pixels).mean() < 0.01
            assert actual.quality == pytest.approx(expected.quality, abs=0.01)

    cpu_model, device_model = (
        ttafit.load_model(toys.create_network(), **toys.KEYS, device=name) for name in ("cpu", device)
    )
    policy = ttafit.fit(device_model, dark, label, unlabelled=others, budget=150)
    assert policy.fit.cases[0].after > policy.fit.cases[0].before + 0.2
    large = np.tile(dark, (8, 8))
    assert (
        ttafit.predict(device_model, large, FULL_POLICY) != ttafit.predict(cpu_model, large, FULL_POLICY)
    ).mean() < 0.01
    for method, options in (("osatta", {"operations": 9}), ("opttta", {"exploit": 1}), ("sagtta", {"exploit": 1})):
        policy = ttafit.fit(device_model, dark, label, method=method, options=QUICK_OPTIONS | options)
        assert (
            ttafit.predict(device_model, others[0], policy) != ttafit.predict(cpu_model, others[0], policy)
        ).mean() < 0.01
    assert ttafit.suggest(device_model, others).ranking == ttafit.suggest(cpu_model, others).ranking
    batch = torch.from_numpy(dark / np.float32(255))[None, None]
    assert torch.allclose(
        ttafit.adapt(device_model, FULL_POLICY)(batch.to(device)).cpu(),
        ttafit.adapt(cpu_model, FULL_POLICY)(batch),
        atol=0.05,
    )
    with tempfile.TemporaryDirectory() as directory:
        ttafit.report(device_model, FULL_POLICY, others[:1], out=Path(directory, "report.html"))


def check_on_the_simulated_device():
    import simulated_device

    check_pipeline_on_device("simulated:0")
    model, image = ttafit.load_model(toys.create_network(), **toys.KEYS, device="simulated:0"), toys.create_scan(0)[0]
    simulated_device.transfer_counts.clear()
    ttafit.predict(model, image, tta="d4")
    assert image.size <= simulated_device.transfer_counts["to_host"] < 1.1 * image.size  # Only the mask.


def test_pipeline_runs_on_a_device_as_strict_as_cuda():
    code = "import test_devices; test_devices.check_on_the_simulated_device()"
    process = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


class MemoryLimitedNetwork(torch.nn.Module):
    """The toy network, on a device with memory for `max_batch_size` images."""

    def __init__(self, max_batch_size, failed_sizes):
        super().__init__()
        self.network, self.max_batch_size, self.record_failure = (
            toys.create_network(),
            max_batch_size,
            lambda count: failed_sizes.append(count),
        )

    def forward(self, batch):
        if len(batch) > self.max_batch_size:
            self.record_failure(len(batch))
            raise torch.OutOfMemoryError
        return self.network(batch)


def test_batch_size_is_reduced_once_after_running_out_of_memory(model):
    failed_sizes, volume = [], toys.create_volume(0, slices=32)[0]
    limited_model = ttafit.load_model(MemoryLimitedNetwork(3, failed_sizes), **toys.KEYS)
    assert (ttafit.predict(limited_model, volume, tta="flips") == ttafit.predict(model, volume, tta="flips")).all()
    before = len(failed_sizes)
    ttafit.predict(limited_model, volume, tta="flips")
    assert len(failed_sizes) == before > 0


def test_image_that_exceeds_memory_raises_model_error():
    with pytest.raises(ttafit.ModelError, match=r"does not fit in the memory of cpu.*smaller `size`"):
        ttafit.predict(ttafit.load_model(MemoryLimitedNetwork(0, []), **toys.KEYS), toys.create_scan(0)[0])


def test_views_that_exceed_memory_raise_model_error(model, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("ttafit.inference.view_request.resample", raise_out_of_memory)
    with pytest.raises(ttafit.ModelError, match=r"do not fit in the free memory of cpu.*another `device`"):
        ttafit.predict(model, toys.create_scan(0)[0])


class OffsetThresholdNetwork(torch.nn.Module):
    """Thresholds at 0.5 after adding `offset`, which float16 cannot represent precisely if it is large."""

    def __init__(self, offset, dtypes):
        super().__init__()
        self.convolution, self.offset, self.record = (
            torch.nn.Conv2d(1, 1, 1),
            offset,
            lambda dtype: dtypes.append(dtype),
        )
        torch.nn.init.ones_(self.convolution.weight)
        torch.nn.init.constant_(self.convolution.bias, offset)

    def forward(self, batch):
        features = self.convolution(batch)
        self.record(features.dtype)
        return features.float() - self.offset - 0.5


@pytest.mark.parametrize(
    ("offset", "exact", "expected_dtype"),
    [(0, False, torch.float16), (0, True, torch.float32), (900, False, torch.float32), (1e5, False, torch.float32)],
)
def test_float16_is_used_only_while_the_masks_agree(monkeypatch, offset, exact, expected_dtype):
    monkeypatch.setattr("ttafit.models.backends.reduced_precision.DEVICE_TYPES", ("cpu",))
    dtypes, images = [], [toys.create_scan(seed)[0] // 8 * 8 + 4 for seed in range(3)]
    model = ttafit.load_model(
        OffsetThresholdNetwork(offset, dtypes), output="logits", labels=[0, 1], device="cpu", exact=exact
    )
    for image in images:
        np.testing.assert_array_equal(ttafit.predict(model, image), image > 127)
    assert dtypes[-1] == expected_dtype


@pytest.mark.parametrize("spatial_dims", [2, 3])
def test_channels_last_instance_norm_matches_pytorch(spatial_dims):
    convolution, norm = ((torch.nn.Conv2d, torch.nn.InstanceNorm2d), (torch.nn.Conv3d, torch.nn.InstanceNorm3d))[
        spatial_dims - 2
    ]
    network = torch.nn.Sequential(convolution(2, 4, 3), norm(4, affine=True)).eval().requires_grad_(False)
    torch.nn.init.normal_(network[1].weight)
    batch = torch.rand(3, 2, *[12] * spatial_dims)
    (actual,) = ttafit.load_model(network, device="cpu").backend.run_batches([Batch(batch)])
    torch.testing.assert_close(actual, network(batch), atol=1e-4, rtol=0)
