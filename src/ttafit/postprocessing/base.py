"""The base classes of post-processors, and their construction from a policy."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import ValidationError
from torch import Tensor
from torch.compiler import is_exporting

from ttafit.core.errors import InputError
from ttafit.core.grid import BoundingBox, Size
from ttafit.core.messages import format_validation_error
from ttafit.core.registry import Registry
from ttafit.metrics.surface import compute_bounding_slices
from ttafit.policy.schema import PolicySchema, PostprocessorRecord, Record

MAX_BAND_VOXELS = 2**22
"""A post-processor of whole cases keeps its intermediate tensors to bands of about this size."""


class Postprocessor(Record):
    """Its fields are its parameters in a policy. Its tensor code must hold under `torch.export`."""

    tag: ClassVar[str]

    @property
    def class_count(self) -> int | None:
        """The number of classes that its parameters are for, if they depend on it."""
        return None

    def to_record(self) -> PostprocessorRecord:
        return PostprocessorRecord(postprocessor=self.tag, **self.model_dump(mode="json"))


class RegionPostprocessor(Postprocessor):
    """Adjusts the mean probabilities of each region, which gets `halo` voxels of context on each side."""

    halo: ClassVar[Size]

    @abstractmethod
    def process_probabilities(
        self, probabilities: Tensor, background_weight: float | Tensor, *, image: Tensor, sample: Tensor
    ) -> Tensor:
        """Return non-negative scores of the shape of `probabilities`, (slices, classes, H, W).

        `image` is the normalized (slices, C, H, W) region, and `sample` holds (1, C, 1, S) values of the whole case.
        The background is multiplied by `background_weight` later.
        """


class CasePostprocessor(Postprocessor):
    """Changes the decoded labels of a whole case, on the CPU."""

    @abstractmethod
    def process_labels(self, labels: Tensor, confidence: Tensor, class_count: int) -> Tensor:
        """Return new (slices, H, W) class indices. `confidence` is the foreground probability from 0 to 255."""


POSTPROCESSORS = Registry[type[Postprocessor]]("post-processor", "ttafit.postprocessors")


def build_postprocessors(policy: PolicySchema) -> list[Postprocessor]:
    """Return the post-processors of `policy` in order: those with a key of their own, then its `postprocessors`.

    Raises:
        InputError: A tag is not registered, or a parameter is invalid.
    """
    entries: list[tuple[str, Any]] = [
        ("boundary_refiner", policy.refiner and {"weights": policy.refiner}),
        ("small_component_filter", policy.islands and {"min_fraction": policy.islands}),
        ("label_smoother", any(policy.smoothing) and {"sigmas": policy.smoothing}),
        ("shape_corrector", policy.shaper and {"weights": policy.shaper}),
    ]
    entries = [(tag, parameters) for tag, parameters in entries if parameters]
    postprocessors = []
    for tag, parameters in entries + [(record.postprocessor, record.model_extra) for record in policy.postprocessors]:
        postprocessor_class = POSTPROCESSORS.get(tag)
        try:
            postprocessors.append(postprocessor_class.model_validate(parameters))
        except ValidationError as error:
            cause = format_validation_error(error, postprocessor_class.model_fields)
            raise InputError(f"post-processor {tag}: {cause}") from error
    return postprocessors


def find_foreground_box(labels: Tensor, halo: Sequence[int] = (0, 0, 0)) -> tuple[slice, ...] | None:
    """Return the index of the bounding box of the non-zero `labels` with a `halo`, or None if there are none.

    Cropping only saves time, so an exported graph works on the whole case.
    """
    if is_exporting():
        return (slice(None),) * labels.ndim
    if not (values := labels.numpy()).any():
        return None
    bounds = compute_bounding_slices(values)
    box = BoundingBox.from_bounds((axis.start for axis in bounds), (axis.stop for axis in bounds))
    return box.expand(halo, BoundingBox.from_shape(labels.shape)).slices
