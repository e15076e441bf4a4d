"""An nnU-Net v2 model directory: plans.json, dataset.json and fold_N/checkpoint_final.pth."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ttafit.core.card import NnUnetPreprocessing
from ttafit.core.errors import InputError, TtafitError
from ttafit.core.extras import import_extra
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import Backend, BackendCapabilities
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.checkpoints import load_weights, read_checkpoint
from ttafit.models.loaders.base import LOADERS, LoadRequest
from ttafit.models.logits import convert_region_logits

_GAUSSIAN_PEAK, _MIN_FLOAT16 = 10.0, 2.0**-24
_CHECKPOINT_NAMES = ("checkpoint_final.pth", "checkpoint_best.pth")


@LOADERS.register
class NnUnetLoader:
    tag = "nnunet"

    def supports_request(self, request: LoadRequest) -> bool:
        return bool(request.reference and _find_model_directories(request.path))

    def load_backend(self, request: LoadRequest) -> Backend:
        directory, *alternatives = _find_model_directories(request.path)
        if alternatives:
            names = ", ".join(path.name for path in (directory, *alternatives))
            raise InputError(f"{request.path}: it contains several nnU-Net models ({names}). Pass one of them.")
        checkpoint_paths = _find_checkpoints(directory, request)
        plans_module = _import_nnunet("utilities.plans_handling.plans_handler", directory)
        try:
            plans = plans_module.PlansManager(str(directory / "plans.json"))
            dataset = json.loads((directory / "dataset.json").read_bytes())
            label_manager = plans.get_label_manager(dataset)
            channel_count = len(dataset.get("channel_names") or dataset["modality"])
            networks = []
            for path in checkpoint_paths:
                checkpoint = read_checkpoint(path)
                configuration = plans.get_configuration(checkpoint["init_args"]["configuration"])
                if configuration.previous_stage_name:
                    raise InputError(
                        f"{directory}: a cascade needs its previous stage's masks. Pass the directory of its "
                        f"{configuration.previous_stage_name} or 3d_fullres configuration."
                    )
                channel_counts = (channel_count, label_manager.num_segmentation_heads)
                network = _build_network(checkpoint["trainer_name"], plans, configuration, channel_counts, directory)
                networks.append(load_weights(network, checkpoint, path))
            keys = {"channels": channel_count, "dimensions": len(configuration.patch_size), "output": "logits"}
            keys |= {"normalize": "none", "nnunet": _get_preprocessing(plans, configuration, label_manager.has_regions)}
            defaults, reader = {"size": configuration.patch_size}, plans.plans["image_reader_writer"]
            if reader != "NaturalImage2DIO":  # It ignores the resolution in a file.
                defaults["spacing"] = configuration.spacing
            if reader.endswith("WithReorient"):
                defaults["axes"] = "".join("SAR"[axis] for axis in plans.transpose_forward)
            defaults |= _get_class_keys(label_manager)
        except TtafitError:
            raise
        except Exception as error:
            raise InputError(
                f"{directory}: cannot be loaded as an nnU-Net v2 model ({type(error).__name__}: "
                f"{format_exception(error)}). Check that `nnUNetv2_predict` runs it, and use that as a `command`."
            ) from error
        source_files = (directory / "plans.json", directory / "dataset.json", *checkpoint_paths)
        capabilities = BackendCapabilities(keys, defaults, source_files=source_files)
        return TorchBackend(_FoldEnsemble(networks, label_manager.has_regions), request.card, capabilities)


class _FoldEnsemble(nn.Module):
    def __init__(self, networks: Sequence[nn.Module], has_regions: bool) -> None:
        super().__init__()
        self.networks, self.has_regions = nn.ModuleList(networks), has_regions

    def forward(self, pixels: Tensor) -> Tensor:
        logits = reduce(add, (_round_logits(network(pixels)) for network in self.networks)) / len(self.networks)
        return convert_region_logits(logits) if self.has_regions else logits


def _round_logits(logits: Tensor) -> Tensor:
    """Round as nnU-Net does when it accumulates Gaussian-weighted logits in float16.

    In a window's corners the weights are subnormal, and a logit becomes an integer. Gradients pass unchanged.
    """
    logits, weights = logits.float(), torch.tensor(_GAUSSIAN_PEAK, device=logits.device)
    for length in logits.shape[2:]:
        distances = (torch.arange(length, device=logits.device) - length // 2) * 8 / length
        weights = weights[..., None] * (-0.5 * distances**2).exp()
    weights = weights.half().float().clamp_min(_MIN_FLOAT16)
    return logits + ((logits * weights).half().float() / weights - logits).detach()


def _import_nnunet(module_name: str, requester: object) -> Any:
    return import_extra(f"nnunetv2.{module_name}", "nnunet", requester)


def _find_model_directories(path: Path) -> list[Path]:
    """`path` is a model directory, one of its fold directories, or a dataset's directory in nnUNet_results."""
    if not path.is_dir():
        return []
    directory = path.parent if path.name.startswith("fold_") else path
    candidates = [directory] if (directory / "plans.json").is_file() else sorted(directory.glob("*__*__*"))
    return [candidate for candidate in candidates if (candidate / "plans.json").is_file()]


def _find_checkpoints(directory: Path, request: LoadRequest) -> list[Path]:
    """By default, return the checkpoints of all cross-validation folds, or else that of `fold_all`."""
    card = request.card
    fold_names = [f"fold_{fold}" for fold in card.folds or ()]
    if not fold_names and request.path.name.startswith("fold_"):
        fold_names = [request.path.name]
    checkpoint_names = [card.weights] if card.weights else _CHECKPOINT_NAMES
    for name in checkpoint_names:
        for patterns in [fold_names] if fold_names else (["fold_[0-9]*"], ["fold_all"]):
            matches = [sorted(path / name for path in directory.glob(pattern)) for pattern in patterns]
            matches = [[path for path in paths if path.is_file()] for paths in matches]
            if all(matches):
                return [path for paths in matches for path in paths]
    raise InputError(
        f"{directory}: there is no {checkpoint_names[0]} in {', '.join(fold_names) or 'any fold_N directory'}. "
        "Copy the whole model directory, or correct the card's `folds` and `weights`."
    )


def _build_network(
    trainer_name: str, plans: Any, configuration: Any, channel_counts: tuple[int, int], directory: Path
) -> nn.Module:
    if trainer_name != "nnUNetTrainer":
        # Most trainers change only the schedule. If one that is not installed changes the network, its weights fail.
        with suppress(Exception):
            finder = _import_nnunet("utilities.find_objects", directory)
            trainer = finder.recursive_find_trainer_class_by_name(trainer_name)
            return trainer.build_network_architecture(plans, configuration, *channel_counts, False)
    return _import_nnunet("utilities.get_network_from_plans", directory).get_network_from_plans(
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
        *channel_counts,
        allow_init=False,
        deep_supervision=False,
    )


def _get_preprocessing(plans: Any, configuration: Any, has_regions: bool) -> NnUnetPreprocessing:
    if configuration.preprocessor_name != "DefaultPreprocessor":
        raise ValueError(f"the custom preprocessor {configuration.preprocessor_name} is not supported")
    schemes, statistics = configuration.normalization_schemes, plans.foreground_intensity_properties_per_channel
    arguments = configuration.configuration["resampling_fn_data_kwargs"]
    return NnUnetPreprocessing(
        schemes=schemes,
        use_mask=configuration.use_mask_for_norm,
        statistics=tuple(statistics.get(str(channel), {}) for channel in range(len(schemes))),
        transpose=plans.transpose_forward,
        resampling=configuration.configuration["resampling_fn_data"],
        resampling_arguments={
            name: value for name, value in arguments.items() if value is not None
        },  # TOML has no null.
        has_regions=has_regions,
    )


def _get_class_keys(label_manager: Any) -> dict[str, Any]:
    values = {name: set(np.ravel(value).astype(int).tolist()) for name, value in label_manager.label_dict.items()}
    names = [name for name in values if name != "ignore" and values[name] != {0}]
    if not label_manager.has_regions:
        names.sort(key=lambda name: min(values[name]))
        return {"labels": [0, *(min(values[name]) for name in names)], "class_names": ["background", *names]}
    # Each region overwrites the earlier ones, so its label value marks only the remainder.
    class_names = []
    for index, name in enumerate(names):
        overlapping = [other for other in names[index + 1 :] if values[other] & values[name]]
        outermost = [other for other in overlapping if not any(values[other] < values[outer] for outer in overlapping)]
        class_names.append(f"{name} without {', '.join(outermost)}" if outermost else name)
    return {"labels": [0, *label_manager.regions_class_order], "class_names": ["background", *class_names]}
