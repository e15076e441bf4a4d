"""A MONAI bundle, read without MONAI. Its preprocessing, inferer and postprocessing become card defaults."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError, TtafitError
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import Backend, BackendCapabilities, select_output
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.checkpoints import EXPORT_CALL, load_weights, read_checkpoint
from ttafit.models.loaders.base import LOADERS, LoadRequest
from ttafit.models.loaders.pt2 import load_exported_network
from ttafit.models.loaders.python import import_file
from ttafit.models.monai_config import BundleConfig
from ttafit.networks import monai

type GetArgument = Callable[[str, Any], Any]
"""Returns a component's resolved argument by name, or the given default."""

# These transforms change neither intensities nor scale. Padding and cropping are left to the sliding window.
_NEUTRAL_TRANSFORMS = {
    *("LoadImage", "EnsureChannelFirst", "AddChannel", "AsChannelFirst", "EnsureType", "ToTensor", "CastToType"),
    *("ToDevice", "CopyItems", "DeleteItems", "SelectItems", "SpatialPad", "DivisiblePad", "CropForeground"),
}
_NORMALIZATION_KEYS = {"normalize", "window", "mean", "std"}


@LOADERS.register
class MonaiBundleLoader:
    tag = "monai_bundle"

    def supports_request(self, request: LoadRequest) -> bool:
        return _find_config(request.path) is not None

    def load_backend(self, request: LoadRequest) -> Backend:
        directory, card = request.path, request.card
        config_path = _find_config(directory) or directory
        try:
            config = BundleConfig(config_path, directory)
            architecture, arguments = next(config.find_components(config.entries.get("network_def", "@network")))
            weights_path = _find_weights(config, directory, card)
            if weights_path.suffix == ".pt2":
                network, keys = load_exported_network(weights_path, card)
            else:
                network, keys = _build_network(architecture, config.resolve_value(arguments), directory), {}
                load_weights(network, read_checkpoint(weights_path), weights_path)
            if "size" in keys:
                keys["size"] = keys["size"][::-1]
            defaults = _read_card_defaults(config, arguments, directory, card)
        except TtafitError:
            raise
        except Exception as error:
            raise InputError(
                f"{config_path}: the bundle cannot be read ({type(error).__name__}: {format_exception(error)}). "
                f"Where MONAI is installed, export its network with {EXPORT_CALL}, and write a card for model.pt2."
            ) from error
        capabilities = BackendCapabilities(keys, defaults, source_files=(config_path, weights_path))
        return TorchBackend(_ReversedAxes(network, card.output_name), card, capabilities)


class _ReversedAxes(nn.Module):
    """MONAI indexes images as (x, y, z), and ttafit as (z, y, x)."""

    def __init__(self, network: nn.Module, output_name: str | int | None) -> None:
        super().__init__()
        self.network, self.output_name = network, output_name

    def forward(self, pixels: Tensor) -> Tensor:
        return select_output(self.network(pixels.transpose(2, -1).contiguous()), self.output_name).transpose(2, -1)


def _find_config(directory: Path) -> Path | None:
    paths = (directory / "configs" / f"inference.{suffix}" for suffix in ("json", "yaml", "yml"))
    return next((path for path in paths if path.is_file()), None)


def _find_weights(config: BundleConfig, directory: Path, card: ModelCard) -> Path:
    paths = [directory / "models" / (card.weights or name) for name in ("model.pt2", "model.pt")]
    for handler in config.entries.get("handlers") or []:
        if isinstance(handler, dict) and "load_path" in handler and not card.weights:
            paths.insert(1, directory / "models" / Path(config.resolve_value(handler["load_path"])).name)
    if path := next((path for path in paths if path.is_file()), None):
        return path
    raise InputError(f"{paths[-1]}: no such file. Download the bundle's weights, or set the card's `weights`.")


def _build_network(architecture: str, arguments: dict[str, Any], directory: Path) -> nn.Module:
    module_name, _, class_name = architecture.rpartition(".")
    if module_name.partition(".")[0] in ("", "monai"):
        if class_name.lower() in ("unet", "segresnet"):
            return (monai.UNet if class_name.lower() == "unet" else monai.SegResNet)(**arguments)
        module_name = module_name or "monai.networks.nets"
    script_path = directory.joinpath(*module_name.split(".")).with_suffix(".py")
    try:
        module = import_file(script_path) if script_path.is_file() else importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"{directory}: its architecture {architecture} cannot be imported ({format_exception(error)}). Where "
            f"MONAI works, export the network with {EXPORT_CALL}, and put model.pt2 in the bundle's `models` directory."
        ) from error
    return getattr(module, class_name)(**arguments)


def _read_card_defaults(
    config: BundleConfig, network_arguments: dict[str, Any], directory: Path, card: ModelCard
) -> dict[str, Any]:
    def list_components(entry_name: str) -> list[tuple[str, GetArgument]]:
        def bind_arguments(arguments: dict[str, Any]) -> GetArgument:
            return lambda name, default: config.resolve_value(arguments.get(name, default))

        return [
            (target.rpartition(".")[2], bind_arguments(arguments))
            for target, arguments in config.find_components(config.entries.get(entry_name))
        ]

    if "preprocessing" not in config.entries and card.normalize is None:
        raise InputError(f"{directory}: its configuration has no `preprocessing`. Set `normalize` in a card.")
    dimensions = config.resolve_value(network_arguments.get("spatial_dims", card.dimensions or 3))
    keys: dict[str, Any] = {"dimensions": dimensions, "output": "logits", "normalize": "none"}
    if "in_channels" in network_arguments:
        keys["channels"] = config.resolve_value(network_arguments["in_channels"])
    for name, get_argument in list_components("preprocessing"):
        name = name.removesuffix("Dict").removesuffix("D").removesuffix("d")
        # "CropForeground" and the paddings end in "d" themselves.
        if {name, name + "d"} & _NEUTRAL_TRANSFORMS or get_argument("keys", "image") in ("label", ["label"]):
            continue
        if (update := _convert_transform(name, get_argument, keys)) is not None:
            keys |= update
        elif card.normalize is None:
            raise InputError(
                f"{directory}: its preprocessing step {name} has no equivalent card key. "
                "Set `normalize` in a card, with `mean`, `std` and `spacing` where needed, to replace that step."
            )
    if card.normalize is not None:
        keys = {key: value for key, value in keys.items() if key not in _NORMALIZATION_KEYS}
    for name, get_argument in list_components("inferer"):
        if name == "SlidingWindowInferer" and "size" not in keys:
            keys["size"] = _reverse_axes(get_argument("roi_size", None), dimensions)
    class_count = config.resolve_value(network_arguments.get("out_channels"))
    for name, get_argument in list_components("postprocessing"):
        if name.startswith("Activations") and get_argument("sigmoid", False) and class_count != 1:
            keys["task"] = "multilabel"
        if name.startswith("AsDiscrete") and 0 < (threshold := get_argument("threshold", None) or 0) < 1:
            keys["threshold"] = threshold
    has_background_channel = keys.get("task") != "multilabel" and class_count != 1
    names = _read_class_names(directory)
    if len(names) == class_count:
        names = names if has_background_channel else ["background", *names]
    if class_count and len(set(names)) == len(names) == class_count + (not has_background_channel):
        keys["class_names"] = names
    return keys


def _reverse_axes(values: Any, dimensions: int) -> list[Any]:
    return np.broadcast_to(values, dimensions).tolist()[::-1] if np.ndim(values) == 0 else values[:dimensions][::-1]


def _convert_transform(name: str, get_argument: GetArgument, keys: dict[str, Any]) -> dict[str, Any] | None:
    """Return the card keys for the preprocessing step `name`, which follows `keys`; None if there are none."""

    def map_unit_range(low: float | None, high: float | None) -> dict[str, Any]:
        low, high = (0, 1) if low is None or high is None else (low, high)
        return {"mean": -low / (high - low), "std": 1 / (high - low)}

    is_unclipped = keys["normalize"] not in ("window", "percentile")
    is_first_step = keys["normalize"] == "none" and "std" not in keys
    match name:
        case "Orientation" if len(axes := get_argument("axcodes", "")) == 3:
            return {"axes": axes[::-1]}
        case "Spacing":
            return {"spacing": _reverse_axes(get_argument("pixdim", None), keys["dimensions"])}
        case "Resize" if get_argument("size_mode", "all") == "all":
            size = _reverse_axes(get_argument("spatial_size", None), keys["dimensions"])
            return {"size": size, "other_sizes": "resize"}
        case "ScaleIntensityRange" if is_first_step:
            low, high = get_argument("a_min", None), get_argument("a_max", None)
            unit_keys = map_unit_range(get_argument("b_min", None), get_argument("b_max", None))
            if get_argument("clip", False):
                return {"normalize": "window", "window": [low, high]} | unit_keys
            return {"mean": low + unit_keys["mean"] * (high - low), "std": unit_keys["std"] * (high - low)}
        case "ScaleIntensity" if is_unclipped and get_argument("factor", None) is None:
            return {"normalize": "minmax"} | map_unit_range(get_argument("minv", 0), get_argument("maxv", 1))
        case "ScaleIntensityRangePercentiles" if is_unclipped and get_argument("clip", False):
            if (get_argument("lower", None), get_argument("upper", None)) == (0.5, 99.5):
                unit_keys = map_unit_range(get_argument("b_min", None), get_argument("b_max", None))
                return {"normalize": "percentile"} | unit_keys
        case "NormalizeIntensity":
            mean, std = get_argument("subtrahend", None), get_argument("divisor", None)
            if mean is not None and std is not None and not get_argument("nonzero", False):
                previous_mean, previous_std = np.array(keys.get("mean", 0.0)), np.array(keys.get("std", 1.0))
                return {"mean": (previous_mean + previous_std * mean).tolist(), "std": (previous_std * std).tolist()}
            if mean is None and std is None and is_unclipped:
                method = "zscore_nonzero" if get_argument("nonzero", False) else "zscore"
                return {"normalize": method, "mean": 0.0, "std": 1.0}
    return None


def _read_class_names(directory: Path) -> list[str]:
    try:
        metadata = json.loads((directory / "configs" / "metadata.json").read_bytes())
        names = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
        return [names[str(index)] for index in range(len(names))]
    except (OSError, LookupError):
        return []
