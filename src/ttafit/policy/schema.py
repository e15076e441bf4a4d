"""The fields of a policy. They are data only, and docs/policies.md explains each."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from ttafit.transforms import Transform, View

AggregationMode = Literal["average", "maximum", "vote50", "vote75", "vote100"]
Verdict = Literal["improved", "unchanged", "failed"]
_Sigma = Annotated[float, Field(ge=0, le=16)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ProbeImageProperties(Record):
    """The intensity range and spacing with which an external command receives the probe image."""

    low: float = 0
    high: float = 255
    spacing: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)


class Fingerprint(Record):
    """Per class and cell of the probe image: the fraction of pixels predicted, and the mean log-probability."""

    probe: tuple[PositiveInt, ...] = Field(min_length=3, max_length=4)
    shares: tuple[float, ...]
    logs: tuple[float, ...] | None = None
    file: ProbeImageProperties | None = None


class ModelMetadata(Record):
    """`keys` are the card keys that shaped the model's input. `selected_keys` names those that `fit` selected."""

    name: str
    classes: tuple[int, ...]
    keys: dict[str, Any] = {}
    fingerprint: Fingerprint
    selected_keys: tuple[str, ...] = ()


class CaseScoreRecord(Record):
    """A labelled case's score without and with the policy, on the fraction `share` of its labelled voxels.

    `checksum` identifies the case under any name.
    """

    name: str
    before: float
    after: float
    share: float = 1.0
    checksum: str = ""


class StepRecord(Record):
    """A step's validation: its `gain` on the labels, and the `risk` that the cohort loses that much of it."""

    step: str
    gain: float
    risk: float
    accepted: bool


class CrossValidation(Record):
    """The scores of `cases` under views that were not fitted on them, and their `mean` with its 95% interval."""

    cases: tuple[CaseScoreRecord, ...]
    mean: float
    low: float
    high: float


class CandidateRecord(Record):
    """The state of one search: its `parameters` by name, and the `transforms` that it does not vary."""

    parameters: dict[str, tuple[float, ...]]
    transforms: tuple[dict[str, Any], ...] = ()


class FitMetadata(Record):
    """What the fit measured. `held_out` is a case that was scored before the views were fitted on it.

    `quality_scale` multiplies the quality estimate. It is the root of the labelled cases' Dice.
    """

    method: str
    seed: int
    evaluations: int
    measure: str = "Dice"
    cases: tuple[CaseScoreRecord, ...] = ()
    held_out: CaseScoreRecord | None = None
    unlabelled: int = 0
    notes: tuple[str, ...] = ()
    verdict: Verdict | None = None
    steps: tuple[StepRecord, ...] = ()
    cross_validation: CrossValidation | None = None
    search_state: tuple[CandidateRecord, ...] = ()
    quality_scale: NonNegativeFloat = 1.0


class SubPolicy(Record):
    """Operations of the published methods by name, each with its parameters and AdamW's two moments for them."""

    parameters: dict[str, tuple[float, ...]]
    moments: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {}
    steps_taken: int = Field(default=0, ge=0)


class AdaptationState(Record):
    """The state from which OptTTA and SaGTTA continue to optimize on each image."""

    method: Literal["opttta", "sagtta"]
    steps: PositiveInt
    batch: PositiveInt
    learning_rate: PositiveFloat
    explored_on: str
    sub_policies: tuple[SubPolicy, ...] = Field(min_length=1)


class ResidualMlpWeights(Record):
    """One hidden layer. `output` has a row for each foreground class, over the inputs and the hidden units."""

    shared_input_count: ClassVar[int]
    class_input_count: ClassVar[int]
    hidden: tuple[tuple[float, ...], ...] = Field(min_length=1)
    output: tuple[tuple[float, ...], ...] = Field(min_length=1)

    @classmethod
    def count_inputs(cls, foreground_count: int) -> int:
        return cls.shared_input_count + cls.class_input_count * foreground_count

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        input_count = self.count_inputs(len(self.output))
        feature_count = input_count + len(self.hidden)
        if {*map(len, self.hidden)} != {input_count} or {*map(len, self.output)} != {feature_count}:
            raise ValueError(f"rows of `hidden` need {input_count} numbers, and rows of `output` {feature_count}")
        return self


class BoundaryRefinerWeights(ResidualMlpWeights):
    shared_input_count = 3
    class_input_count = 11


class ShapeCorrectorWeights(ResidualMlpWeights):
    shared_input_count = 8
    class_input_count = 3


class PostprocessorRecord(Record):
    """The tag of a registered post-processor. The other keys are its parameters."""

    model_config = ConfigDict(extra="allow")

    postprocessor: str

    def __hash__(self) -> int:
        return hash(self.postprocessor)  # The parameters may be lists.


class PolicySchema(Record):
    views: tuple[InstanceOf[View], ...] = Field(default=(View(),), min_length=1)
    merge: AggregationMode = "average"
    threshold: float = Field(default=0.5, gt=0, lt=1)
    temperature: PositiveFloat | None = None
    head_starts: tuple[Annotated[float, Field(ge=-1, le=1)], ...] = ()
    plain_above: float | None = Field(default=None, ge=0, le=1)
    min_agreement: float = Field(default=0.0, ge=0, le=1)
    growth: float = Field(default=0.0, ge=0)
    refiner: BoundaryRefinerWeights | None = None
    islands: float = Field(default=0.0, ge=0, le=1)
    smoothing: tuple[_Sigma, _Sigma] = (0.0, 0.0)
    shaper: ShapeCorrectorWeights | None = None
    postprocessors: tuple[PostprocessorRecord, ...] = ()
    tuning: AdaptationState | None = None
    model: ModelMetadata | None = None
    fit: FitMetadata | None = None

    @field_validator("views", mode="before")
    @classmethod
    def _parse_views(cls, views: Any) -> Any:
        return [_parse_view(view) for view in views] if isinstance(views, list | tuple) else views

    @field_serializer("views")
    def _serialize_views(self, views: tuple[View, ...]) -> list[list[dict[str, Any]]]:
        return [[transform.to_json() for transform in view.transforms] for view in views]

    @property
    def is_baseline(self) -> bool:
        """Whether it predicts as the model does without a policy."""
        return self.model_copy(update={"model": None, "fit": None}) == type(self)()

    @property
    def background_weight(self) -> float:
        """How many times as probable as the background a foreground class must be."""
        return self.threshold / (1 - self.threshold)

    @property
    def is_adaptive(self) -> bool:
        """Whether the view weights or the threshold depend on each case's predictions."""
        compares_views = self.temperature or self.min_agreement or self.plain_above is not None
        return bool(self.growth or (compares_views and len(self.views) > 1))


def _parse_view(entries: object) -> View:
    if isinstance(entries, View):
        return entries
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("a view must be a list of transforms")
    return View(tuple(map(Transform.from_json, entries)))
