"""What the simulated device of test_devices.py cannot show."""

import numpy as np
import pytest
import torch
import toys
from test_devices import QUICK_OPTIONS, check_pipeline_on_device
from test_export import FULL_POLICY
from torch import nn

import ttafit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def cuda_model():
    return ttafit.load_model(toys.create_network(), **toys.KEYS, device="cuda")


@pytest.fixture
def limit_memory():
    """Limits what this process may take of the device's memory."""

    def set_limit(megabytes):
        torch.cuda.empty_cache()
        limit_bytes = torch.cuda.memory_reserved() + megabytes * 2**20
        torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])

    yield set_limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_every_method_gives_the_masks_of_the_cpu():
    check_pipeline_on_device("cuda")


@pytest.mark.parametrize(
    "options",
    [{"budget": 600}, {"method": "osatta", "options": QUICK_OPTIONS | {"operations": 9, "steps": 10}}],
    ids=str,
)
def test_the_same_seed_gives_the_same_policy(cuda_model, options):
    (dark, label), others = (
        toys.create_volume(0, dark=True),
        [toys.create_volume(seed, dark=True)[0] for seed in (1, 2)],
    )
    first, second = (ttafit.fit(cuda_model, dark, label, unlabelled=others, **options) for _ in range(2))
    assert first.to_json() == second.to_json()


def test_workers_give_the_same_masks(cuda_model, tmp_path):
    paths = [tmp_path / f"{seed}.png" for seed in range(4)]
    for seed, path in enumerate(paths):
        toys.write_image(toys.create_scan(seed, dark=True)[0], path)
    for workers in (None, 2):
        ttafit.predict(cuda_model, paths, FULL_POLICY, out=tmp_path / str(workers), workers=workers)
    for path in paths:
        assert (tmp_path / "2" / path.name).read_bytes() == (tmp_path / "None" / path.name).read_bytes()


def test_an_export_runs_without_the_device(cuda_model, tmp_path):
    policy = ttafit.Policy(views=FULL_POLICY.views[2:3])
    card, image = ttafit.export(cuda_model, policy, tmp_path / "adapted.onnx"), toys.create_scan(1, dark=True)[0]
    assert (ttafit.predict(card, image) != ttafit.predict(cuda_model, image, policy)).mean() < 0.01


class HighMemoryNetwork(nn.Module):
    """The toy network, with 4 KB of scratch for each pixel."""

    def __init__(self):
        super().__init__()
        self.network = toys.create_network()

    def forward(self, batch):
        return self.network(batch.repeat(1, 1024, 1, 1)[:, :1])


def test_batches_shrink_to_the_memory(cuda_model, limit_memory):
    volume = toys.create_volume(0, slices=32)[0]
    expected, high_memory_model = (
        ttafit.predict(cuda_model, volume, tta="d4"),
        ttafit.load_model(HighMemoryNetwork(), **toys.KEYS, device="cuda"),
    )
    failure_count = torch.cuda.memory_stats()["num_ooms"]
    limit_memory(128)
    assert (ttafit.predict(high_memory_model, volume, tta="d4") != expected).mean() < 1e-4
    assert torch.cuda.memory_stats()["num_ooms"] > failure_count


@pytest.mark.parametrize("megabytes", [4, 64])
def test_too_little_memory_is_explained(limit_memory, megabytes):
    high_memory_model = ttafit.load_model(HighMemoryNetwork(), **toys.KEYS, device="cuda")
    limit_memory(megabytes)
    with pytest.raises(ttafit.TtafitError, match="not fit"):
        ttafit.predict(high_memory_model, np.tile(toys.create_scan(0)[0], (20, 20)), tta="d4")


def test_gpu_is_the_default_and_the_cpu_is_the_fallback(limit_memory, caplog):
    model, image = ttafit.load_model(HighMemoryNetwork(), **toys.KEYS), np.tile(toys.create_scan(0)[0], (3, 3))
    expected = ttafit.predict(ttafit.load_model(toys.create_network(), **toys.KEYS, device="cpu"), image)
    limit_memory(64)
    assert model.device.startswith("cuda") and (ttafit.predict(model, image) != expected).mean() < 1e-4
    assert "runs on the CPU" in caplog.text
