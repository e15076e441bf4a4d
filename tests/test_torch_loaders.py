"""PyTorch models in the forms that users have: wrapped modules, state dicts and exported programs."""

import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import toys
from torch import nn
from torch.nn.utils import parametrizations, prune

import ttafit
from ttafit import InputError
from ttafit.models.backends.base import Batch

PIXELS = toys.create_scan(0)[0]
EXPECTED_MASK = ttafit.predict(ttafit.load_model(toys.create_network(), **toys.KEYS), PIXELS)
ARCHITECTURE_SOURCE = """
import toys, torch

class Network(torch.nn.Sequential):
    def __init__(self, channels=1):
        super().__init__(*toys.create_network(channels=channels))
        torch.nn.init.zeros_(self[2].weight)
"""


def modify_first_layer(function):
    def modify_network(network):
        network[0] = function(network[0])
        return network

    return modify_network


MODIFICATIONS = {
    "compiled": lambda network: torch.compile(network, backend="eager"),
    "compiled layer": modify_first_layer(lambda layer: torch.compile(layer, backend="eager")),
    "compiled in place": lambda network: network.compile(backend="eager") or network,
    "data parallel": lambda network: torch.compile(nn.DataParallel(network), backend="eager"),
    "pruned": modify_first_layer(lambda layer: prune.l1_unstructured(layer, "weight", 0.4)),
    "weight norm": modify_first_layer(nn.utils.weight_norm),
    "parametrized weight norm": modify_first_layer(parametrizations.weight_norm),
    "spectral norm": modify_first_layer(nn.utils.spectral_norm),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize("name", MODIFICATIONS)
def test_modified_module_keeps_its_output_and_state(name):
    network, pixels = MODIFICATIONS[name](toys.create_network(channels=2)).train(), torch.rand(2, 2, 12, 16)
    state_dict = {key: value.clone() for key, value in network.state_dict().items()}
    with torch.no_grad():
        (output,) = ttafit.load_model(network).backend.run_batches([Batch(pixels)])
    assert network.training and all(weight.requires_grad for weight in network.parameters())
    torch.testing.assert_close(network.state_dict(), state_dict, atol=0, rtol=0)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(output, network.eval()(pixels), atol=1e-3, rtol=1e-4)


def add_prefix(prefix, state_dict):
    return {prefix + name: value for name, value in state_dict.items()}


@pytest.mark.parametrize(
    ("file_name", "wrap_state_dict"),
    [
        ("weights.safetensors", dict),
        ("weights.pt", dict),
        ("weights.pth", lambda weights: {"model": add_prefix("module._orig_mod.", weights), "dice": np.float64(0.9)}),
        ("weights.ckpt", lambda weights: {"state_dict": add_prefix("net.", weights) | {"loss.weight": torch.ones(3)}}),
    ],
)
def test_state_dict_is_loaded_into_architecture(tmp_path, file_name, wrap_state_dict):
    (tmp_path / "architecture.py").write_text(ARCHITECTURE_SOURCE)
    save_file = safetensors.torch.save_file if file_name.endswith("safetensors") else torch.save
    save_file(wrap_state_dict(toys.create_network().state_dict()), tmp_path / file_name)
    card_path = toys.write_card(
        tmp_path / "model.toml", model="architecture.py:Network", weights=file_name, **toys.KEYS
    )
    np.testing.assert_array_equal(ttafit.predict(card_path, PIXELS), EXPECTED_MASK)
    with pytest.raises(InputError, match=f"{file_name}: the weights do not match Network"):
        ttafit.load_model(card_path, arguments={"channels": 2})
    with pytest.raises(InputError, match="weights alone do not define a network"):
        ttafit.load_model(tmp_path / file_name)


def test_pickled_module_is_rejected(tmp_path):
    torch.save(toys.create_network(), tmp_path / "module.pt")
    card_path = toys.write_card(tmp_path / "model.toml", model="torch.nn:Identity", weights="module.pt")
    with pytest.raises(InputError, match=r"pickles Python objects.*state_dict"):
        ttafit.load_model(card_path)


def test_torchscript_error_names_upgrade_step(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.ts", "w") as archive:
        archive.writestr("model/constants.pkl", b"")
    (tmp_path / "script.py").write_text("import torch\n\ndef load(path):\n    return torch.jit.load(path)\n")
    card_path = toys.write_card(tmp_path / "model.toml", model="script.py:load", weights="model.ts")
    for path in (tmp_path / "model.ts", card_path):
        with pytest.raises(InputError, match=r"TorchScript.*torch\.export"):
            ttafit.load_model(path)


def test_exported_program_declares_static_shape(tmp_path):
    torch.export.save(torch.export.export(toys.create_network(), (torch.rand(2, 1, 64, 64),)), tmp_path / "model.pt2")
    model = ttafit.load_model(tmp_path / "model.pt2")
    assert (model.card.batch, model.card.channels, model.card.size) == (2, 1, (64, 64))
    np.testing.assert_array_equal(ttafit.predict(model, PIXELS), EXPECTED_MASK)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(1), nn.Dropout2d(0.5)])
def test_program_exported_in_training_mode_is_rejected(tmp_path, layer):
    torch.export.save(torch.export.export(layer.train(), (torch.rand(2, 1, 8, 8),)), tmp_path / "model.pt2")
    with pytest.raises(InputError, match="training mode"):
        ttafit.load_model(tmp_path / "model.pt2")
