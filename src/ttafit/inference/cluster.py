"""Worker processes on this machine or on a Dask cluster.

When a worker dies, Dask blames every task that was queued on it, and reruns them on other workers until those die too.
So each task is pinned to one worker, which gets no other task meanwhile: a death then identifies its cause. This also
means that the threads of a worker, on which Dask would run several tasks at once, never share a model.
"""

import functools
import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from ttafit.core.errors import InputError, ModelError, TtafitError
from ttafit.core.execution import get_thread_count
from ttafit.core.extras import import_extra
from ttafit.core.messages import format_exception

_CONNECT_TIMEOUT, _FIRST_WORKER_TIMEOUT, _REPLACEMENT_WORKER_TIMEOUT, _POLL_INTERVAL = 15, 600, 60, 0.5  # Seconds.
_MAX_ATTEMPT_COUNT = 2  # A worker can also be lost for another reason than its task.
_MAX_LOSSES_WITHOUT_RESULT = 20


class WorkerLostError(ModelError):
    """No worker survived to complete an item."""


class Cluster:
    """A Dask client. A task uses `thread_count` PyTorch threads, or with None, as many as its worker has."""

    def __init__(self, client: Any, thread_count: int | None) -> None:
        self._client, self._thread_count = client, thread_count
        self._pickled_context = b""
        self._context_by_worker: dict[str, Any] = {}

    @property
    def slot_count(self) -> int:
        """The number of tasks that run at once."""
        return max(1, len(self._list_workers()))

    def map_items[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> list[Result]:
        """Return `function(context, item)` for each of `items`, in order. Raises the first error."""
        results = {}
        for index, result in self.iterate_completed(function, context, items):
            if isinstance(result, TtafitError):
                raise result
            results[index] = result
        return [results[index] for index in range(len(items))]

    def iterate_completed[Context, Item, Result](
        self, function: Callable[[Context, Item], Result], context: Context, items: Sequence[Item]
    ) -> Iterator[tuple[int, Result | TtafitError]]:
        """Yield the index of each of `items` as it completes, with `function(context, item)` or its error.

        An item whose worker dies is tried again after all others, and then fails with `WorkerLostError`.
        """
        self._set_context(context)
        pending_indices, loss_counts, result_count = deque(range(len(items))), Counter[int](), 0
        tasks: dict[str, tuple[int, Any]] = {}
        completed: list[tuple[int, Result | TtafitError]] = []
        while pending_indices or tasks:
            workers = self._list_workers()
            for address, (index, future) in list(tasks.items()):
                if future.done() or address not in workers:
                    del tasks[address]
                    result = _fetch_result(future)
                    if not isinstance(result, WorkerLostError):
                        result_count += 1
                    else:
                        workers.pop(address, None)
                        self._context_by_worker.pop(address, None)
                        loss_counts[index] += 1
                        if loss_counts[index] < _MAX_ATTEMPT_COUNT:
                            pending_indices.append(index)
                            continue
                    completed.append((index, result))
            if not result_count and loss_counts.total() >= _MAX_LOSSES_WITHOUT_RESULT:
                raise _make_loss_error(f"{loss_counts.total()} worker processes terminated before any result")
            for address, thread_count in workers.items():
                if address not in tasks and pending_indices:
                    with suppress(TimeoutError, OSError):  # The worker has just left.
                        future = self._submit_task(address, function, items[pending_indices[0]], thread_count)
                        tasks[address] = pending_indices.popleft(), future
            yield from completed  # The workers run their next tasks while the caller handles these results.
            completed.clear()
            if tasks:
                _wait_for_any(self._client, [future for _, future in tasks.values()])
            elif pending_indices and not self._wait_for_worker():
                for index in pending_indices:
                    cause = "its worker process terminated, and " * (index in loss_counts)
                    yield index, _make_loss_error(f"{cause}no worker was available for {_REPLACEMENT_WORKER_TIMEOUT} s")
                return

    def _set_context(self, context: object) -> None:
        pickled_context = import_extra("cloudpickle", "cluster", "--workers").dumps(context)
        if pickled_context != self._pickled_context:
            self._pickled_context, self._context_by_worker = pickled_context, {}

    def _list_workers(self) -> dict[str, int]:
        """Return the thread count of each worker, by address. There are none once the scheduler is lost."""
        with suppress(OSError, CancelledError):
            if self._client.status == "running":
                return self._client.nthreads()
        return {}

    def _wait_for_worker(self) -> bool:
        deadline = time.monotonic() + _REPLACEMENT_WORKER_TIMEOUT
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            if self._list_workers():
                return True
        return False

    def _submit_task(self, address: str, function: Callable[..., object], item: object, thread_count: int) -> Any:
        if address not in self._context_by_worker:
            self._context_by_worker[address] = self._client.scatter(
                self._pickled_context, workers=[address], hash=False, timeout=_CONNECT_TIMEOUT
            )
        arguments = self._context_by_worker[address], pickle.dumps(item), self._thread_count or thread_count
        return self._client.submit(_run_task, function, *arguments, workers=[address], pure=False)


def _wait_for_any(client: Any, futures: list[Any]) -> None:
    import distributed

    with client.as_current(), suppress(TimeoutError, CancelledError):
        distributed.wait(futures, _POLL_INTERVAL, return_when="FIRST_COMPLETED")


def _fetch_result(future: Any) -> Any:
    """Return the result of a task that is done or whose worker has left, or a `TtafitError`."""
    import distributed

    try:
        if future.done():
            return future.result(timeout=_REPLACEMENT_WORKER_TIMEOUT)
    except TtafitError as error:
        return error
    except (CancelledError, TimeoutError, distributed.KilledWorker):
        pass
    except Exception as error:
        return ModelError(f"its worker failed ({format_exception(error)}). Give the workers the same ttafit and files.")
    return _make_loss_error("its worker process terminated")


def _make_loss_error(cause: str) -> WorkerLostError:
    return WorkerLostError(f"{cause}. Give the workers more memory, or run it without workers to see the cause.")


@contextmanager
def open_cluster(workers: int | None, scheduler: str | None) -> Iterator[Cluster | None]:
    """Start `workers` local processes or connect to `scheduler`. Yield None if the work stays in this process."""
    if (workers is not None and workers < 1) or (workers and scheduler):
        raise InputError("Pass either `workers`, as 1 or more, or a `scheduler`.")
    if workers in (None, 1) and not scheduler:
        yield None
        return
    distributed = import_extra("distributed", "cluster", "--workers and --scheduler")
    with ExitStack() as stack:
        if workers:
            # By default, a local worker is never restarted again if it is down 15 seconds after any earlier death.
            dask = import_extra("dask", "cluster", "--workers")
            stack.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "365 days"}))
        try:
            address = scheduler or stack.enter_context(
                distributed.LocalCluster(
                    n_workers=workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    worker_dashboard_address=None,
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,  # Failures are reported by case.
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                )
            )
            client = stack.enter_context(distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False))
            client.wait_for_workers(1, timeout=_FIRST_WORKER_TIMEOUT)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{scheduler or f'--workers {workers}'}: no workers were reached ({format_exception(error)}). "
                "Check the address, and that workers have started."
            ) from error
        yield Cluster(client, max(1, get_thread_count() // workers) if workers else None)


def _run_task[Result](function: Callable[[Any, Any], Result], context: bytes, item: bytes, thread_count: int) -> Result:
    torch.set_num_threads(thread_count)
    if (device_count := torch.cuda.device_count()) > 1:
        import distributed

        # Local workers are numbered. On a cluster, CUDA_VISIBLE_DEVICES gives each worker its GPU.
        torch.cuda.set_device(name % device_count if isinstance(name := distributed.get_worker().name, int) else 0)
    return function(_unpickle_context(context), pickle.loads(item))


_unpickle_context = functools.lru_cache(maxsize=1)(pickle.loads)
