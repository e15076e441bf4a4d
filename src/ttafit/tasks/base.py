"""The `Task` protocol, and the values that pass between it and the pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor

from ttafit.core.card import ModelCard
from ttafit.core.grid import BoundingBox, Size
from ttafit.core.image import Array
from ttafit.core.registry import Registry
from ttafit.transforms import View


@dataclass(frozen=True)
class ViewMapping:
    """How the voxels of a region lie in the model's input.

    Attributes:
        view: The view that made the input.
        to_input: (N or 1, 4, 4) matrices from the region's voxel indices to the input's.
        region_size: The (slices, rows, columns) to predict.
        input_size: The input's (slices, rows, columns).
        spatial_dims: 3 if the view may move voxels across slices, else 2.
        covers_region: Whether every voxel of the region lies inside the input.
        left_right_axis: The axis of the region along which `mirror_pairs` lie.
    """

    view: View
    to_input: Tensor
    region_size: Size
    input_size: Size
    spatial_dims: int
    covers_region: bool
    left_right_axis: int


@dataclass(frozen=True)
class ViewPrediction:
    """`probabilities` are (slices, classes, H, W). `valid_mask` is 0 outside the view's field of view, if any is."""

    probabilities: Tensor
    valid_mask: Tensor | None = None

    @property
    def masked_probabilities(self) -> Tensor:
        return self.probabilities if self.valid_mask is None else self.probabilities * self.valid_mask


@dataclass(frozen=True)
class RequestedOutputs:
    """The optional fields of a `Prediction` that are computed."""

    confidence: bool = False
    uncertainty: bool = False
    scores: bool = False


@dataclass(frozen=True)
class Prediction:
    """A whole case's result, on the CPU and in the model's axis order.

    Attributes:
        labels: (slices, H, W) class indices.
        quality: An estimate of its Dice, from 0 to 1.
        confidence: The aggregated foreground probability, from 0 to 255.
        uncertainty: The disagreement of the views, from 0 to 255.
        scores: (slices, classes, H, W) values whose arg max is `labels` before whole-case post-processing.
        is_out_of_range: Whether the views agree less than the policy was validated for, so that it was not applied.
    """

    labels: Tensor
    quality: float = 0.0
    confidence: Tensor | None = None
    uncertainty: Tensor | None = None
    scores: Tensor | None = None
    is_out_of_range: bool = False


class Aggregator(Protocol):
    """Running sums over the views of one region, so that memory is constant in the number of views."""

    def add_prediction(self, prediction: ViewPrediction, weight: float | Tensor = 1.0) -> None: ...

    def find_unpredicted_voxels(self) -> Tensor | None:
        """Return a mask that is 1 where no view of positive weight has a prediction, or None if all voxels have one."""

    def find_undecided_voxels(self, remaining_weight: float) -> Tensor:
        """Return the (slices, 1, H, W) mask of the voxels whose label views of `remaining_weight` may still change."""

    def adjust_probabilities(self, function: Callable[[Tensor, float | Tensor], Tensor]) -> None:
        """Decode `function(probabilities, background_weight)` in place of the mean probabilities."""

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        """Move the sums to another grid."""


class PredictionBuffer(Protocol):
    def write_region(self, region: BoundingBox, aggregator: Any) -> None:
        """Decode the task's own `aggregator` into `region`."""

    def get_prediction(self) -> Prediction: ...


class Task(Protocol):
    """The only code that depends on what the output channels mean. `tag` is the value of the card key `task`."""

    tag: ClassVar[str]

    def __init__(self, card: ModelCard, model_name: str) -> None: ...

    def infer_card_keys(self, output: Tensor, input_shape: Size) -> dict[str, Any]:
        """Return the card keys, such as `labels` and `output`, that one raw `output` implies."""

    def convert_output_layout(self, output: Tensor, input_shape: Size) -> Tensor:
        """Return a raw `output` with the batch axis first and the channels second."""

    def activate_output(self, output: Tensor, input_shape: Size) -> Tensor:
        """Return the probabilities of a raw `output`. Raise `ModelError` if it is invalid."""

    def invert_prediction(self, probabilities: Tensor, mapping: ViewMapping) -> ViewPrediction:
        """Map `probabilities` from the model's input back to the region."""

    def create_aggregator(self, mode: str, background_weight: float | Tensor, outputs: RequestedOutputs) -> Aggregator:
        """A foreground class must be `background_weight` times as probable as the background."""

    def create_buffer(self, shape: Size, outputs: RequestedOutputs) -> PredictionBuffer: ...

    def convert_to_probabilities(self, prediction: Prediction) -> Tensor:
        """Return the `scores` of `prediction`, changed where necessary so that they decode to its `labels`."""

    def convert_to_label_values(self, labels: Array) -> Array:
        """Return class indices as the values of a mask file."""

    def compute_score(self, prediction: Array, target: Array, classes: Sequence[int]) -> float:
        """Return the score of class indices against `target`, over the class indices `classes`. Higher is better."""


TASKS = Registry[type[Task]]("task", "ttafit.tasks")
