import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import toys

import ttafit
from ttafit.core.execution import get_thread_count, iterate_parallel, map_parallel
from ttafit.io import sources

pytestmark = pytest.mark.usefixtures("two_threads")


def load_function(function):
    return ttafit.load_model(function, **toys.KEYS)


def test_nested_maps_keep_order_and_run_each_item_once():
    calls = []

    def record(pair):
        calls.append(pair)
        return pair, get_thread_count()

    results = map_parallel(lambda outer: map_parallel(record, [(outer, inner) for inner in range(20)]), range(5))
    assert results == [[((outer, inner), 2) for inner in range(20)] for outer in range(5)] and len(calls) == 100


def test_idle_worker_takes_nested_items():
    barrier = threading.Barrier(2, timeout=60)
    _, arrivals = map_parallel(lambda count: map_parallel(lambda _: barrier.wait(), range(count)), [0, 2])
    assert sorted(arrivals) == [0, 1]


def test_nested_error_propagates():
    with pytest.raises(ZeroDivisionError):
        map_parallel(lambda _: map_parallel(lambda number: 1 / number, [3, 2, 1, 0]), range(2))


def test_function_model_runs_only_on_the_calling_thread(cohort):
    function, threads = toys.create_function(), set()
    model = load_function(lambda batch: threads.add(threading.current_thread()) or function(batch))
    policy = ttafit.fit(model, cohort.images, cohort.labels / "case0.png", budget=300)
    masks = ttafit.predict(model, cohort.images, policy)
    assert threads == {threading.current_thread()}
    torch.set_num_threads(1)
    np.testing.assert_array_equal(masks, ttafit.predict(model, cohort.images, policy))


def test_next_case_is_read_while_the_model_runs(cohort, monkeypatch):
    function, read_pages, is_called, is_read = (
        toys.create_function(),
        sources.read_pages,
        threading.Event(),
        threading.Event(),
    )

    def read_after_call(path, *options):
        if path.name == "case1.png" and is_called.wait(60):
            is_read.set()
        return read_pages(path, *options)

    def wait_for_read(batch):
        is_called.set()
        assert is_read.wait(60)
        return function(batch)

    monkeypatch.setattr(sources, "read_pages", read_after_call)
    assert len(ttafit.predict(load_function(wait_for_read), cohort.images)) == 5


@pytest.mark.parametrize("source", ["model", "progress"])
def test_interrupt_releases_the_workers(cohort, source):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = load_function(interrupt if source == "model" else toys.create_function())
    with pytest.raises(KeyboardInterrupt):
        ttafit.predict(model, cohort.images, tta="d4", progress=interrupt)
    barrier = threading.Barrier(2, timeout=60)
    assert sorted(map_parallel(lambda _: barrier.wait(), range(2))) == [0, 1]


def test_model_and_progress_callback_may_call_ttafit(cohort):
    inner, image, executor = load_function(toys.create_function()), toys.create_scan(0)[0], ThreadPoolExecutor(1)
    expected, function, masks = ttafit.predict(inner, image), toys.create_function(), []

    def call_ttafit(*_):
        masks.append(ttafit.predict(inner, image))
        masks.extend(executor.submit(ttafit.predict, inner, [image, image]).result(60))

    outer = load_function(lambda batch: call_ttafit() or function(batch))
    assert len(ttafit.predict(outer, cohort.images, progress=call_ttafit)) == 5
    np.testing.assert_array_equal(masks, [expected] * 30)


def test_cancelled_items_are_released():
    barrier = threading.Barrier(2, timeout=60)

    def count_live_tensors(_):
        barrier.wait()
        tensors = [torch.zeros(1) for _ in range(3)]
        references = list(map(weakref.ref, tensors))
        map_parallel(len, tensors)
        del tensors
        count = sum(reference() is not None for reference in references)
        barrier.wait()
        return count

    assert map_parallel(count_live_tensors, range(2)) == [0, 0]


def test_prefetching_is_bounded():
    items = iter(range(100))
    results = iterate_parallel(abs, items, prefetch_count=2)
    assert next(results) == 0 and next(items) == 3
