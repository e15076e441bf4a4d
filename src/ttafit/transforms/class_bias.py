"""A per-class offset on the model's output."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from ttafit.transforms.base import OutputTransform, Values, convert_parameter, define_parameter, register_transform


def compute_log_probabilities(probabilities: Tensor) -> Tensor:
    """The lower bound keeps a probability that was rounded to 0 from dominating a mean."""
    return probabilities.clamp_min(1e-12).log()


@register_transform
@dataclass(frozen=True)
class ClassBias(OutputTransform):
    """Adds `log_odds` to the logits of the foreground classes."""

    tag = "class_bias"
    log_odds: Values = define_parameter((), -20.0, 20.0)

    def adjust_prediction(self, probabilities: Tensor) -> Tensor:
        if len(self.log_odds) == 0:
            return probabilities
        odds = functional.pad(convert_parameter(self.log_odds, probabilities), (1, 0)).exp()
        weighted = probabilities * odds[..., None, None]
        return weighted.div_(weighted.sum(1, keepdim=True).clamp_min_(1e-12))

    def describe(self) -> str:
        return ""
