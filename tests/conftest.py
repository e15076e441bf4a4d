import logging
import os
from types import SimpleNamespace

import pytest
import torch
import toys
from hypothesis import settings

import ttafit
from ttafit.cli import main

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# pytest adds handlers to loggers that do not propagate, and a handler makes `torch.export` trace every operation.
logging.getLogger("torch.__trace").propagate = True
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.fixture
def model():
    return ttafit.load_model(toys.create_network(), **toys.KEYS)


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    toys.write_onnx(toys.create_network(), directory / "toy.onnx")
    return toys.write_card(directory / "toy.toml", model="toy.onnx", **toys.KEYS)


@pytest.fixture(scope="session")
def cohort(tmp_path_factory, card):
    """Five dark scans, and a policy fitted on the first. Tests must not change these files."""
    directory = tmp_path_factory.mktemp("cohort")
    for seed in range(5):
        for kind, pixels in zip(("images", "labels"), toys.create_scan(seed, dark=True), strict=True):
            toys.write_image(pixels, directory / kind / f"case{seed}.png")
    ttafit.fit(
        card, directory / "images", directory / "labels" / "case0.png", budget=300, out=directory / "policy.json"
    )
    return SimpleNamespace(images=directory / "images", labels=directory / "labels", policy=directory / "policy.json")


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert actual_status == status, output.err
        return output

    return run


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
