"""A worker that dies costs no case but its own, and never stalls the run. All clusters listen on loopback."""

import os
import signal
import time

import dask
import distributed
import numpy as np
import pytest
import torch
from file_factories import LABEL, write_raster

import ttafit
from ttafit import ModelError
from ttafit.inference import cluster
from ttafit.inference.cluster import WorkerLostError, open_cluster


@pytest.fixture
def threaded_cluster():
    """Two workers of three threads each in this process, which no nanny restarts."""
    thread_count = torch.get_num_threads()
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=3, processes=False, **options) as local_cluster:
        yield local_cluster
    torch.set_num_threads(thread_count)


def stop_worker_on_items(fatal_items, item):
    if item in fatal_items:
        worker = distributed.get_worker()
        worker.loop.add_callback(worker.close, executor_wait=False)
        time.sleep(1)
    return -item


def inspect_worker(_, item):
    worker = distributed.get_worker()
    time.sleep(0.05)
    return item, len(worker.state.executing), torch.get_num_threads()


def test_case_that_terminates_its_worker_is_named_and_the_others_match_a_local_run(tmp_path):
    parent_process_id = os.getpid()

    def compute_logits_or_exit(batch):
        if batch.min() > 0.9 and os.getpid() != parent_process_id:
            os._exit(1)
        return 20 * (batch - 0.3)

    write_raster(tmp_path / "images" / "case0.png", np.full_like(LABEL, 255))
    for index in range(1, 8):
        write_raster(tmp_path / "images" / f"case{index}.png", 100 * np.roll(LABEL, index))
    model = ttafit.load_model(compute_logits_or_exit, output="logits", channels=1)
    run = ttafit.predict(model, tmp_path / "images", out=tmp_path / "workers", workers=2)
    local_run = ttafit.predict(model, tmp_path / "images", out=tmp_path / "local")
    (failure,) = run.failed
    assert "case0.png: its worker process terminated" in str(failure.error)
    assert [case.path.read_bytes() for case in run.done] == [case.path.read_bytes() for case in local_run.done[1:]]


def test_local_worker_is_restarted_however_long_that_takes():
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"}), open_cluster(2, None) as workers:
        client = workers._client
        client.wait_for_workers(2, timeout=60)
        address, process_id = client.run(os.getpid).popitem()
        os.kill(process_id, signal.SIGKILL)
        while address in client.nthreads():
            time.sleep(0.05)
        client.wait_for_workers(2, timeout=60)
        assert workers.slot_count == 2


def test_worker_runs_one_task_at_a_time_with_all_its_threads(threaded_cluster):
    with open_cluster(None, threaded_cluster.scheduler_address) as workers:
        results = workers.map_items(inspect_worker, None, range(12))
        assert workers.slot_count == 2
    assert results == [(item, 1, 3) for item in range(12)]


def test_run_ends_when_no_worker_is_left_and_the_other_items_are_done_first(threaded_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "_REPLACEMENT_WORKER_TIMEOUT", 2)
    with open_cluster(None, threaded_cluster.scheduler_address) as workers:
        results = dict(workers.iterate_completed(stop_worker_on_items, {0}, range(6)))
        assert isinstance(results.pop(0), WorkerLostError)
        assert results == {item: -item for item in range(1, 6)}
        with pytest.raises(WorkerLostError, match="no worker was available for 2 s"):
            workers.map_items(stop_worker_on_items, (), [1])


def test_item_of_a_lost_worker_is_completed_by_another(threaded_cluster, tmp_path):
    def stop_worker_once(marker_path, item):
        if item == 0 and not marker_path.exists():
            marker_path.touch()
            stop_worker_on_items({0}, item)
        return item

    with open_cluster(None, threaded_cluster.scheduler_address) as workers:
        assert workers.map_items(stop_worker_once, tmp_path / "marker", range(4)) == list(range(4))
        assert workers.slot_count == 1


def test_run_ends_when_the_scheduler_is_lost(threaded_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "_REPLACEMENT_WORKER_TIMEOUT", 1)
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT", 3)
    with open_cluster(None, threaded_cluster.scheduler_address) as workers:
        results = workers.iterate_completed(inspect_worker, None, range(20))
        next(results)
        threaded_cluster.close()
        remaining_results = dict(results)
    assert len(remaining_results) == 19 and isinstance(remaining_results[19], WorkerLostError)


def test_exception_in_a_worker_is_reported_with_its_cause(threaded_cluster):
    with open_cluster(None, threaded_cluster.scheduler_address) as workers, pytest.raises(ModelError, match="by zero"):
        workers.map_items(divmod, 1, [0])
