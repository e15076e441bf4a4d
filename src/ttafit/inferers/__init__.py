"""How an input of any size is padded, split and batched for a model."""

from ttafit.inferers.base import INFERERS, Inferer, create_inferer
from ttafit.inferers.classifier import ClassifierInferer
from ttafit.inferers.nnunet import NnUnetInferer
from ttafit.inferers.simple import SimpleInferer
from ttafit.inferers.sliding_window import SlidingWindowInferer
from ttafit.inferers.whole_case import WholeCaseInferer

__all__ = [
    "INFERERS",
    "ClassifierInferer",
    "Inferer",
    "NnUnetInferer",
    "SimpleInferer",
    "SlidingWindowInferer",
    "WholeCaseInferer",
    "create_inferer",
]
