"""The model card: how to load a model, what it expects, and what it returns."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception, format_validation_error

BUNDLED_CARD_PATHS = {"pages": Path(__file__).parent.parent / "documents" / "pages.toml"}

Output = Literal["logits", "probabilities", "labels"]
Normalisation = Literal["percentile", "minmax", "zscore", "zscore_nonzero", "dtype", "window", "none"]
TaskName = Literal["segmentation", "multilabel", "classification"]
_PerChannel = Annotated[
    tuple[float, ...], BeforeValidator(lambda value: [value] if isinstance(value, int | float) else value)
]
_Size = Annotated[
    tuple[PositiveInt, ...],
    Field(min_length=2, max_length=3),
    BeforeValidator(lambda value: [value] * 2 if isinstance(value, int) else value),
]
_Spacing = Annotated[
    tuple[PositiveFloat, ...],
    Field(min_length=2, max_length=3),
    BeforeValidator(lambda value: [value] * 2 if isinstance(value, int | float) else value),
]


class NnUnetPreprocessing(BaseModel):
    """The part of nnU-Net's plans that applies outside the network. The first three fields have one entry per channel.

    It is card data, so that an exported model keeps it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    schemes: tuple[str, ...]
    use_mask: tuple[bool, ...]
    statistics: tuple[dict[str, float], ...]
    transpose: tuple[int, int, int]
    resampling: str
    resampling_arguments: dict[str, JsonValue]
    has_regions: bool


class ModelCard(BaseModel):
    """docs/models.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = None
    weights: str | None = None
    arguments: dict[str, JsonValue] | None = None
    folds: Annotated[tuple[NonNegativeInt | Literal["all"], ...], Field(min_length=1)] | None = None
    command: tuple[str, ...] | None = None
    suffix: str | None = None
    timeout: PositiveFloat | None = None
    device: str | None = None
    exact: bool = False
    channels: PositiveInt | None = None
    channels_last: bool | None = None
    dimensions: Literal[2, 3] | None = None
    size: _Size | None = None
    other_sizes: Literal["tile", "resize"] = "tile"
    batch: PositiveInt | None = None
    border: NonNegativeInt = 0
    whole_case: bool = False
    input_name: str | None = None
    output_name: str | int | None = None
    multiple_of: PositiveInt = 32
    normalize: Normalisation | None = None
    window: tuple[float, float] | None = None
    bits: Annotated[int, Field(ge=1, le=32)] | None = None
    mean: _PerChannel = (0.0,)
    std: _PerChannel = (1.0,)
    output: Output | None = None
    labels: tuple[Annotated[int, Field(ge=0, le=65535)], ...] | None = None
    axes: str | None = None
    mirror_pairs: tuple[tuple[int, int], ...] = ()
    task: TaskName = "segmentation"
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    channel_order: Literal["rgb", "bgr"] = "rgb"
    spacing: _Spacing | None = None
    scale: _Spacing | None = None
    prompts: str | None = None
    nnunet: NnUnetPreprocessing | None = None
    class_names: tuple[Annotated[str, Field(min_length=1)], ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _set_task_defaults(cls, keys: Any) -> Any:
        is_classifier = isinstance(keys, dict) and keys.get("task") == "classification"
        return {"other_sizes": "resize", **keys} if is_classifier else keys

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.task == "classification":
            if (
                self.command
                or self.border
                or self.other_sizes == "tile"
                or 3 in (self.dimensions, len(self.size or ()))
            ):
                raise ValueError(
                    "a classifier takes whole 2D images: remove `command`, `border`, tiling or a third axis"
                )
            if {"name", "label"} & set(self.class_names or ()):
                raise ValueError('`class_names` must not include "name" or "label", which are columns of the results')
        if self.command is not None:
            has_placeholders = all(
                any(placeholder in argument for argument in self.command) for placeholder in ("{input}", "{output}")
            )
            if self.model or not has_placeholders:
                raise ValueError("`command` replaces `model`, and its arguments must contain {input} and {output}")
            if self.labels is None:
                raise ValueError("`command` requires `labels`: the values in its masks, background first")
        if self.size and (len(self.size) != (self.dimensions or len(self.size)) or min(self.size) <= 2 * self.border):
            raise ValueError("`size` needs one length for each of the `dimensions`, each above twice the `border`")
        if (self.normalize == "window") != (self.window is not None):
            raise ValueError('`normalize = "window"` and `window = [low, high]` must be set together')
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("`window` must be [low, high], with low below high")
        if self.labels is not None and not 2 <= len(set(self.labels)) == len(self.labels):
            raise ValueError("`labels` must list two or more different values, background first")
        if self.class_names and len(set(self.class_names)) < len(self.class_names):
            raise ValueError("`class_names` must not repeat a name")
        if self.class_names and self.labels and len(self.class_names) != len(self.labels):
            raise ValueError(
                f"`class_names` has {len(self.class_names)} entries and `labels` has {len(self.labels)}: "
                "each needs one per class, the background included"
            )
        if not self.mean or min(self.std, default=0) <= 0:
            raise ValueError("`mean` and `std` need a value each, and `std` must be positive")
        if self.axes is not None and sorted(self.axes.translate(str.maketrans("LPI", "RAS"))) != ["A", "R", "S"]:
            raise ValueError('`axes` must hold one each of R or L, A or P, and S or I, such as "SPL"')
        return self


def create_card(source_name: str, keys: dict[str, Any]) -> ModelCard:
    """Validate `keys`, or raise an `InputError` that names `source_name`."""
    try:
        return ModelCard.model_validate(keys)
    except ValidationError as error:
        raise InputError(
            f"{source_name}: {format_validation_error(error, ModelCard.model_fields)}. Correct the model card."
        ) from error


def read_card(source: str, **overrides: Any) -> tuple[ModelCard, Path]:
    """Return the card of `source`, a TOML file or a bare model, and the directory that its paths are relative to."""
    path = BUNDLED_CARD_PATHS.get(source, Path(source))
    if path.suffix.lower() != ".toml":
        return create_card(str(source), {"model": str(source), **overrides}), Path()
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: the model card cannot be read ({format_exception(error)}). "
            "Check that the file exists and is TOML in UTF-8."
        ) from error
    return create_card(str(path), keys | overrides), path.parent


def serialize_card(card: ModelCard) -> bytes:
    """Return `card` as TOML, without the keys that have their default value."""
    return tomli_w.dumps(card.model_dump(exclude_defaults=True)).encode()
