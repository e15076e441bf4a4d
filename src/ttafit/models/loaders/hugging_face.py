"""Segmentation models and classifiers of transformers. The image processor's settings become card defaults."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor, nn

from ttafit.core.card import ModelCard
from ttafit.core.errors import InputError
from ttafit.core.extras import import_extra
from ttafit.core.image import Array
from ttafit.core.messages import format_exception
from ttafit.models.backends.base import Backend, BackendCapabilities
from ttafit.models.backends.sam import SamBackend
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.loaders.base import LOADERS, LoadRequest

_PROBE_SIDE_LENGTH = 96


@LOADERS.register
class HuggingFaceLoader:
    tag = "hugging_face"

    def supports_request(self, request: LoadRequest) -> bool:
        return request.reference.startswith("hf:") or _is_pretrained_directory(request.path)

    def load_backend(self, request: LoadRequest) -> Backend:
        """No code from the model's repository is run."""
        transformers = import_extra("transformers", "hf", request.reference)
        repository = request.reference.removeprefix("hf:")
        directory = request.directory / repository
        location = str(directory) if directory.is_dir() else repository
        source_files = tuple(sorted(path for path in directory.glob("*") if path.is_file()))
        try:
            config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
            is_sam, is_classifier = config.model_type == "sam", _is_classifier(config, request.card)
            network_class = transformers.SamModel if is_sam else transformers.AutoModelForSemanticSegmentation
            network_class = transformers.AutoModelForImageClassification if is_classifier else network_class
            network = network_class.from_pretrained(location, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
            defaults = {} if is_sam else measure_processor(processor)
        except Exception as error:
            raise InputError(
                f"{request.reference}: cannot be loaded ({format_exception(error)}). "
                "Pass a semantic segmentation model, a classifier or SAM, with its preprocessor_config.json."
            ) from error
        if is_sam:
            if not request.card.prompts:
                raise InputError(
                    f"{request.name}: SAM requires prompts. Set `prompts` in a card to a JSON file of them."
                )
            return SamBackend(network, processor, request.card, source_files)
        defaults |= {"channels": 3, "output": "logits"} | _get_class_names(network.config)
        defaults |= {"task": "classification"} if is_classifier else {}
        capabilities = BackendCapabilities(defaults=defaults, source_files=source_files)
        return TorchBackend(_LogitsNetwork(network), request.card, capabilities)


class _LogitsNetwork(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixel_values=pixels).logits


def _is_classifier(config: Any, card: ModelCard) -> bool:
    has_head = any("ForImageClassification" in name for name in config.architectures or ())
    return has_head or config.model_type == "timm_wrapper" or card.task == "classification"


def _is_pretrained_directory(path: Path) -> bool:
    try:
        return "model_type" in json.loads((path / "config.json").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _get_class_names(config: Any) -> dict[str, Any]:
    names = [name.strip() for _, name in sorted(config.id2label.items())]
    if len(names) < 2 or names[0] == "LABEL_0" or not all(names):
        return {}
    return {"class_names": [name if names.count(name) == 1 else f"{name} {index}" for index, name in enumerate(names)]}


def measure_processor(processor: Any) -> dict[str, Any]:
    """Return the card keys that reproduce an image `processor`, measured from its output for constant images.

    A processor's settings depend on its class, so its configuration file does not determine them.

    Raises:
        ValueError: its intensity mapping is not a fixed scale and offset per channel.
    """

    def process_color(color: tuple[int, int, int], side_length: int = _PROBE_SIDE_LENGTH) -> Array:
        image = PIL.Image.new("RGB", (side_length, side_length), color)
        return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0], np.float64)

    outputs = [process_color(color) for color in ((0, 0, 0), (255, 255, 255), (51, 102, 204))]
    black, white, mixed = (output[:, output.shape[1] // 2, output.shape[2] // 2] for output in outputs)
    gain = white - black
    recovered_color = 255 * (mixed - black) / gain
    is_bgr = np.allclose(recovered_color, (204, 102, 51), atol=1)
    if not is_bgr and not np.allclose(recovered_color, (51, 102, 204), atol=1):
        raise ValueError(f"{type(processor).__name__} does not scale each channel linearly")
    keys: dict[str, Any] = {
        "mean": (-black / gain).round(7).tolist(),
        "std": (1 / gain).round(9).tolist(),
        "channel_order": "bgr" if is_bgr else "rgb",
    }
    size = outputs[0].shape[1:]
    if process_color((0, 0, 0), 2 * _PROBE_SIDE_LENGTH).shape[1:] == size:
        # A center crop would leave the border without a prediction, so the whole image is resized to the crop's size.
        keys |= {"size": size, "other_sizes": "resize"}
    return keys
