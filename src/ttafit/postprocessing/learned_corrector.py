"""A small U-Net that adds a residual to the aggregated log-probabilities, from them and the image."""

import base64
import functools
from typing import Self

import safetensors.torch
import torch
from pydantic import Field, PositiveInt, model_validator
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.compiler import is_exporting
from torch.nn import functional

from ttafit.networks.high_pass import compute_high_pass
from ttafit.networks.unet import UNet
from ttafit.postprocessing.base import POSTPROCESSORS, RegionPostprocessor
from ttafit.tasks.aggregation import scale_background

_WIDTHS = (16, 24, 32, 48)
_STRIDE, _CELL_SIZE = 2 ** len(_WIDTHS), 8
_PROBABILITY_FLOOR, _MIN_DEVIATION, _MAX_STANDARD_SCORE = 0.02, 0.02, 6.0
_MAX_BATCH_PIXELS = 2**18


class CorrectorNetwork(nn.Module):
    """Before training, it returns the log of its input probabilities.

    Its U-Net takes blocks of 2 × 2 pixels as channels, which doubles the context at about the same cost.
    """

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.unet = UNet(4 * (2 * channel_count + class_count - 1), 4 * class_count, _WIDTHS)
        for parameter in self.unet.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor, probabilities: Tensor) -> Tensor:
        """Return logits from a standardized `image`. `probabilities` that are 0 in all classes carry no information."""
        margins = 2 * probabilities[:, 1:] - probabilities.sum(1, keepdim=True)
        image = image.clamp(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        high_pass = compute_high_pass(image, _CELL_SIZE)
        features = functional.pixel_unshuffle(torch.cat([image, margins, 3 * high_pass], 1), 2)
        features = features if is_exporting() else features.contiguous(memory_format=torch.channels_last)
        residual = functional.pixel_shuffle(self.unet(features).contiguous(), 2)
        return residual + (probabilities + _PROBABILITY_FLOOR).log()


def compute_image_moments(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (1, C, 1, 1) means of a (1, C, 1, S) intensity `sample`, and one deviation for all channels."""
    mean = sample.mean(3, keepdim=True)
    return mean, (sample - mean).square().mean(3, keepdim=True).sqrt().mean(1, keepdim=True).clamp_min(_MIN_DEVIATION)


@POSTPROCESSORS.register
class LearnedCorrector(RegionPostprocessor):
    """Its output has the weight `strength` in the result. `weights` are float16 safetensors in Base64."""

    tag = "learned_corrector"
    halo = (0, 32, 32)
    strength: float = Field(gt=0, le=1)
    channels: PositiveInt = Field(le=1024)
    classes: int = Field(ge=2, le=1024)
    weights: str = Field(repr=False)

    @classmethod
    def from_network(cls, network: CorrectorNetwork, channel_count: int, class_count: int) -> Self:
        state = {name: values.cpu().half().contiguous() for name, values in network.state_dict().items()}
        weights = base64.b64encode(safetensors.torch.save(state)).decode()
        return cls(strength=1, channels=channel_count, classes=class_count, weights=weights)

    @property
    def class_count(self) -> int:
        return self.classes

    @property
    def network(self) -> CorrectorNetwork:
        return _load_network(self.weights, self.channels, self.classes)

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        try:
            _ = self.network
        except (SafetensorError, RuntimeError, ValueError) as error:
            raise ValueError("`weights` are corrupt or do not match `channels` and `classes`") from error
        return self

    def process_probabilities(
        self, probabilities: Tensor, background_weight: float | Tensor, *, image: Tensor, sample: Tensor
    ) -> Tensor:
        mean, deviation = compute_image_moments(sample)
        image, probabilities = (image - mean) / deviation, scale_background(probabilities, background_weight)
        if is_exporting():
            corrected = self._correct_slices(image, probabilities)
        else:
            batch_size = max(1, _MAX_BATCH_PIXELS // image[0, 0].numel())
            corrected = torch.cat(
                list(map(self._correct_slices, *(v.split(batch_size) for v in (image, probabilities))))
            )
        return scale_background(torch.lerp(probabilities, corrected, self.strength), 1 / background_weight)

    def _correct_slices(self, image: Tensor, probabilities: Tensor) -> Tensor:
        height, width = image.shape[2:]
        padding = (0, -width % _STRIDE, 0, -height % _STRIDE)
        inputs = (functional.pad(values, padding, "replicate") for values in (image, probabilities))
        logits: Tensor = self.network.to(image.device)(*inputs)
        return logits[..., :height, :width].softmax(1)


@functools.lru_cache(4)
def _load_network(weights: str, channel_count: int, class_count: int) -> CorrectorNetwork:
    with torch.random.fork_rng([]):
        network = CorrectorNetwork(channel_count, class_count)
    network.load_state_dict(safetensors.torch.load(base64.b64decode(weights)))
    return network.eval().requires_grad_(False)
