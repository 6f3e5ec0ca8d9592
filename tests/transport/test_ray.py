"""The `ray` engine on a real Ray of this machine, which other jobs use too. Its GPUs are declared, and not real."""

import logging
import os
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import blobs, same_bits, simulate, wait_for, weights
from umbel.client.settings import pooled_settings
from umbel.experiment import load_experiment
from umbel.transport.ray_actors import RayTransport
from umbel.transport.ray_cluster import ray_session
from umbel.transport.ray_pool import ActorPool
from umbel.transport.worker import WorkerConfig

pytestmark = pytest.mark.slow

CPUS = 4
STATEFUL = {"task.name": "tests.support.tasks:Stackable", "clients.count": 12, "uplink.codec": "topk"}
RAY = {"simulation.engine": "ray"}


@pytest.fixture(scope="module")
def ray():
    with ray_session(None, num_cpus=CPUS, num_gpus=3, object_store_memory=100 << 20):
        import ray

        yield ray


@contextmanager
def another_job(ray, **resources):
    """Hold some of Ray's resources during the block."""
    job = ray.util.placement_group([resources])
    wait_for(lambda: ray.available_resources().get("CPU", 0) == CPUS - resources["CPU"])
    try:
        yield
    finally:
        ray.util.remove_placement_group(job)
        wait_for(lambda: ray.available_resources().get("CPU") == CPUS)


def transport(changes, **options):
    config = load_experiment(blobs({"clients.count": 12} | changes)).config
    setup = WorkerConfig(config, pooled_settings(config, Path("state").resolve()), None, {})
    return closing(RayTransport({"a": 1}, setup, umbel.Data([]), model_bytes=1, **options))


def forked(changes, workers):
    return weights(simulate(changes | {"simulation.engine": "fork", "simulation.workers": workers}).folder)


def test_a_run_takes_the_free_cpu_says_so_and_keeps_its_batches_when_resumed_on_more(ray, caplog):
    caplog.set_level(logging.INFO, "umbel")
    with another_job(ray, CPU=CPUS - 1):
        run = simulate(STATEFUL | RAY | {"rounds": 1})
    umbel.resume(run, overrides={"rounds": 3})
    assert ["simulation.workers=1" in message for message in logged(caplog, "workers-planned")] == [True, True]
    assert not logged(caplog, "worker-pending")
    assert same_bits(weights(run.folder), forked(STATEFUL, 1))


def test_one_worker_does_the_batches_of_four_and_is_replaced_when_it_dies(ray, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr("umbel.transport.ray_pool.NOTICE_SECONDS", 1)
    changes = STATEFUL | {"task.name": "tests.support.ray_tasks:Doomed", "task.path": str(tmp_path)}
    Path("doom").touch()
    with another_job(ray, CPU=CPUS - 1):
        run = simulate(changes | {"simulation.workers": 4})
    assert logged(caplog, "worker-pending")
    assert len(logged(caplog, "worker-replaced")) == 1
    assert same_bits(weights(run.folder), forked(changes, 4))


def test_a_run_with_no_room_says_what_it_waits_for_and_then_fails(ray, caplog, monkeypatch):
    monkeypatch.setattr("umbel.transport.ray_pool.NOTICE_SECONDS", 0)
    monkeypatch.setattr("umbel.transport.ray_pool.PATIENCE_SECONDS", 2)
    with another_job(ray, CPU=CPUS), raises("no-room-for-workers", "0 of 4 CPUs", kind=umbel.RunError):
        simulate(RAY)
    (warning,) = logged(caplog, "worker-pending")
    assert "0 of 4 CPUs" in warning


def test_a_model_is_stored_once_a_round_however_many_batches_need_it(ray, monkeypatch):
    monkeypatch.setattr("umbel.transport.pool.BATCH_BYTES", 1)  # a batch for each site, as with a large model
    put = ray.put
    sizes = []
    monkeypatch.setattr(ray, "put", lambda body: sizes.append(len(body)) or put(body))
    changes = {"task.width": 4000, "rounds": 2, "algorithm.name": "scaffold"}
    run = simulate(changes | {"simulation.workers": 1})
    assert len(sizes) == 2
    assert 3 * sum(sizes) == pytest.approx(sum(line["bytes_down"] for line in run.metrics), rel=0.01)
    assert same_bits(weights(run.folder), forked(changes, 1))


def test_a_worker_with_other_data_than_the_server_stops_the_run(ray):
    with raises("data-differs", "127.0.0.1", kind=umbel.RunError):
        simulate({"task.name": "tests.support.ray_tasks:Reordered", "simulation.workers": 1})


@pytest.mark.parametrize("dies_in", ["sign_lease", "answer"])
def test_workers_that_keep_dying_fail_the_run(ray, tmp_path, monkeypatch, dies_in):
    monkeypatch.setattr("umbel.transport.ray_pool._RETRIES", 1)

    @ray.remote
    class Dying:
        def __init__(self, lease):
            lease.write_text("here")

        def sign_lease(self):
            return os._exit(1) if dies_in == "sign_lease" else "here"

        def answer(self):
            os._exit(1)

    with closing(ActorPool(lambda _, lease: Dying.remote(lease), 1, tmp_path)) as pool, raises("workers-died"):
        pool.add([0])
        pool.submit(0, [])
        pool.results()


@pytest.mark.parametrize(("server_on_gpu", "expected"), [(False, [2, 1, 1]), (True, [1, 2, 1])])
def test_workers_are_spread_over_the_gpus_beside_the_server(ray, caplog, server_on_gpu, expected):
    with transport({"simulation.workers": 4, "simulation.gpus_per_worker": 0.25}, server_on_gpu=server_on_gpu) as open_:
        gpus = Counter(ray.get([actor.visible_gpus.remote() for actor in open_.pool.actors]))
    assert [gpus[number] for number in "012"] == expected
    assert not logged(caplog, "server-gpu-unreserved")
    assert ray.available_resources()["GPU"] == 3  # or the next run would plan fewer workers


def test_a_server_on_another_jobs_gpu_is_warned(ray, caplog):
    changes = {"simulation.workers": 1, "simulation.gpus_per_worker": 1}
    with another_job(ray, CPU=1, GPU=1), transport(changes, server_on_gpu=True):
        assert logged(caplog, "server-gpu-unreserved")
