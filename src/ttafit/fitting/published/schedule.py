"""The number of steps of each sub-policy: as published, or by successive halving within a budget."""

import math
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt

from ttafit.fitting.published.optimizer import MethodName

_PUBLISHED_BATCH_SIZE, _BUDGET_BATCH_SIZE = 12, 4
_MAX_LEARNING_RATE = 0.05
_ROUND_COUNT = 3


class GradientMethodOptions(BaseModel):
    """N, k and M of the papers, and the optimizer's settings. None is the published value, which a budget scales."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    operations: PositiveInt = 5
    top: PositiveInt = 3
    samples: PositiveInt = 128
    steps: PositiveInt | None = None
    batch: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    exploit: NonNegativeInt = 100


@dataclass(frozen=True)
class Schedule:
    """`rounds` holds the number of sub-policies in each round, and the number of steps that each of them takes."""

    rounds: list[tuple[int, int]]
    batch_size: int
    learning_rate: float

    @property
    def total_step_count(self) -> int:
        return sum(count * step_count for count, step_count in self.rounds)


def create_published_schedule(method: MethodName, options: GradientMethodOptions, pool_size: int) -> Schedule:
    return Schedule(
        [(pool_size, options.steps or (3000 if method == "osatta" else 1000))],
        options.batch or _PUBLISHED_BATCH_SIZE,
        options.learning_rate or (1e-2 if method == "opttta" else 1e-3),
    )


def limit_schedule(published: Schedule, options: GradientMethodOptions, max_image_count: float) -> Schedule:
    """Return a schedule whose batches hold at most `max_image_count` images in all. It has no rounds if none fits."""
    if published.total_step_count * published.batch_size <= max_image_count:
        return published
    ((pool_size, published_steps),), batch_size = published.rounds, options.batch or _BUDGET_BATCH_SIZE
    steps_per_round = int(max_image_count / batch_size / _ROUND_COUNT)
    if not (first_count := min(pool_size, steps_per_round // 2)):
        return Schedule([], batch_size, published.learning_rate)
    ratio = min(1, 2 * options.top / first_count)
    counts = [round(first_count * ratio ** (index / (_ROUND_COUNT - 1))) for index in range(_ROUND_COUNT)]
    rounds = [(count, min(steps_per_round // count, math.ceil(published_steps / _ROUND_COUNT))) for count in counts]
    # Adam moves a parameter by about the learning rate per step, so fewer steps require a higher rate.
    scaled_rate = published.learning_rate * published_steps / sum(step_count for _, step_count in rounds)
    return Schedule(rounds, batch_size, options.learning_rate or min(_MAX_LEARNING_RATE, scaled_rate))
