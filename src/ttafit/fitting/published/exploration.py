"""Optimization of the pool of sub-policies, with a checkpoint from which an interrupted fit resumes."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from ttafit.core.execution import get_thread_count
from ttafit.core.messages import format_count
from ttafit.core.progress import ProgressCallback
from ttafit.fitting.published.optimizer import SubPolicyOptimizer
from ttafit.fitting.published.schedule import Schedule
from ttafit.inference.cluster import open_cluster
from ttafit.io.atomic import check_output_path, write_atomically
from ttafit.policy.schema import SubPolicy

_STEPS_PER_WORK_ITEM = 25
_CHECKPOINT_INTERVAL_SECONDS = 5
_CHECKPOINT_FORMAT = "ttafit-checkpoint"
_LOSS_MOMENTUM = 0.02


class SubPolicyState(BaseModel):
    """`loss` is the running mean of the losses of `sub_policy`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    sub_policy: SubPolicy
    loss: float = math.inf

    @property
    def step_count(self) -> int:
        return self.sub_policy.steps_taken


class _CheckpointContent(BaseModel):
    format: str = _CHECKPOINT_FORMAT
    fit: str
    states: list[SubPolicyState]


@dataclass(frozen=True)
class Checkpoint:
    """`fit_hash` identifies the model, the cases and the options. The file of any other fit is not resumed."""

    path: Path
    fit_hash: str

    def load_states(self) -> list[SubPolicyState] | None:
        if not self.path.exists():
            return None
        check_output_path(self.path, _CHECKPOINT_FORMAT.encode(), "checkpoint")
        try:
            content = _CheckpointContent.model_validate_json(self.path.read_bytes())
        except ValidationError:
            return None
        return content.states if content.fit == self.fit_hash else None

    def save_states(self, states: list[SubPolicyState]) -> None:
        write_atomically(self.path, _CheckpointContent(fit=self.fit_hash, states=states).model_dump_json().encode())


type _WorkItem = tuple[list[SubPolicyState], int]
"""A group of sub-policies, and the number of steps to take."""
type _MapWorkItems = Callable[[Sequence[_WorkItem]], list[list[SubPolicyState]]]


def explore_sub_policies(
    optimizer: SubPolicyOptimizer,
    pool: Sequence[SubPolicy],
    schedule: Schedule,
    checkpoint: Checkpoint | None,
    progress: ProgressCallback,
    workers: int | None = None,
    scheduler: str | None = None,
) -> list[SubPolicyState]:
    """Return the sub-policies of the last round of `schedule`, in order of increasing loss."""
    states = (checkpoint and checkpoint.load_states()) or [SubPolicyState(sub_policy=entry) for entry in pool]
    active_indices, target_step_count, save_time = list(range(len(states))), 0, time.monotonic()
    remaining_step_count = schedule.total_step_count - sum(state.step_count for state in states)
    stage, call_count = f"Fitting {remaining_step_count * optimizer.step_cost:,.0f} evaluations", 0
    with _create_executor(optimizer, workers, scheduler) as (map_work_items, worker_count):
        for count, step_count in schedule.rounds:
            # Those with more steps come first, so that a resumed fit keeps the sub-policies that it had kept.
            ranking = sorted(active_indices, key=lambda index: (-states[index].step_count, states[index].loss))
            active_indices, target_step_count = sorted(ranking[:count]), target_step_count + step_count
            # The groups are the same for any number of workers, and so is the rounding.
            groups = list(batched(active_indices, optimizer.group_size))
            while pending := [group for group in groups if states[group[0]].step_count < target_step_count]:
                progress(stage, sum(state.step_count for state in states) / schedule.total_step_count)
                # The first call warms up and the second is timed. Both are short, so that the estimate appears early.
                pending, call_count, start_time = pending[: 2 * worker_count], call_count + 1, time.monotonic()
                limit = call_count if call_count <= 2 else _STEPS_PER_WORK_ITEM
                items = [
                    ([states[index] for index in group], min(limit, target_step_count - states[group[0]].step_count))
                    for group in pending
                ]
                for index, state in zip(chain(*pending), chain(*map_work_items(items)), strict=True):
                    states[index] = state
                if call_count == 2:
                    fraction = sum(len(group) * steps for group, steps in items) / remaining_step_count
                    stage += f", which will take about {_format_duration((time.monotonic() - start_time) / fraction)}"
                if checkpoint and time.monotonic() - save_time >= _CHECKPOINT_INTERVAL_SECONDS:
                    checkpoint.save_states(states)
                    save_time = time.monotonic()
    if checkpoint:
        checkpoint.save_states(states)
    return sorted((states[index] for index in active_indices), key=lambda state: state.loss)


def _run_work_item(optimizer: SubPolicyOptimizer, item: _WorkItem) -> list[SubPolicyState]:
    states, step_count = item
    results, updated_states = optimizer.run_steps([state.sub_policy for state in states], step_count), []
    for state, (sub_policy, history) in zip(states, results, strict=True):
        mean = state.loss
        for step_number, loss in enumerate(history, state.step_count + 1):
            # An arithmetic mean at first, so that a short run is not ranked by its first batch.
            weight = max(_LOSS_MOMENTUM, 1 / step_number)
            mean = loss if step_number == 1 else (1 - weight) * mean + weight * loss
        updated_states.append(SubPolicyState(sub_policy=sub_policy, loss=mean))
    return updated_states


@contextmanager
def _create_executor(
    optimizer: SubPolicyOptimizer, workers: int | None, scheduler: str | None
) -> Iterator[tuple[_MapWorkItems, int]]:
    """Yield a function that runs work items, and the number of them that run concurrently."""
    with open_cluster(workers, scheduler) as cluster:
        if cluster:
            yield partial(cluster.map_items, _run_work_item, optimizer), cluster.slot_count
        else:
            is_thread_safe = optimizer.predictor.model.backend.capabilities.is_thread_safe
            run_work_item = partial(_run_work_item, optimizer)
            yield partial(optimizer.map_groups, run_work_item), get_thread_count() if is_thread_safe else 1


def _format_duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else format_count(math.ceil(seconds / 60), "minute")
