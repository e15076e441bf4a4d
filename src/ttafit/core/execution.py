"""A thread pool whose threads each run PyTorch single-threaded, which suits small tensors better than its own pool."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

_worker_state = threading.local()


def get_thread_count() -> int:
    """Return the size of the pool: PyTorch's thread count, which `OMP_NUM_THREADS` sets."""
    return getattr(_worker_state, "thread_count", 0) or torch.get_num_threads()


def map_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, computed on the pool without gradients. Calls may be nested."""
    if len(items) < 2 or not _is_worker_thread():
        return list(iterate_parallel(function, items, len(items) - 1))
    # A worker runs every item that no idle worker has started, so it never waits for queued work.
    pending = list(items)
    futures = [_get_pool().submit(lambda i: function(pending[i]), index) for index in reversed(range(len(items)))]
    try:
        pairs = zip(items, reversed(futures), strict=True)
        return [function(item) if future.cancel() else future.result() for item, future in pairs]
    finally:
        for future in futures:
            future.cancel()
        pending.clear()  # Cancelled work stays in the queue, and must not keep tensors alive.


def iterate_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int
) -> Iterator[Result]:
    """Yield `function` of each item in order, computing up to `prefetch_count` further results on the pool.

    `items` is advanced by the calling thread. With `prefetch_count=0`, so is `function`.
    """
    if prefetch_count < 1 or get_thread_count() == 1 or _is_worker_thread() or torch.compiler.is_exporting():
        yield from map(torch.no_grad()(function), items)
        return
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            futures.append(_get_pool().submit(function, item))
            if len(futures) > prefetch_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def _is_worker_thread() -> bool:
    return hasattr(_worker_state, "thread_count")


def _get_pool() -> ThreadPoolExecutor:
    return _create_pool(get_thread_count(), os.getpid())


@functools.cache
def _create_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key because threads do not survive a fork."""
    pool, barrier = ThreadPoolExecutor(thread_count, "ttafit"), threading.Barrier(thread_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # A thread's first PyTorch call resets its thread count.
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        _worker_state.thread_count = thread_count
        barrier.wait()

    list(pool.map(initialize_worker, range(thread_count)))
    torch.set_num_threads(thread_count)  # The workers also changed the default of new threads.
    return pool
