"""How many Ray workers a run plans on a given cluster, and with which shares."""

from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import blobs, simulate
from umbel.experiment import load_experiment
from umbel.transport.ray_plan import Cluster, plan_workers, spread

MACHINE = {"CPU": 16, "GPU": 4}
QUARTERS = {"simulation.gpus_per_worker": 0.25}


def plan(changes, nodes=(MACHINE,), free=None, **options):
    config = load_experiment(blobs({"clients.count": 50, "train.device": "auto"} | changes)).config
    total = {name: sum(node.get(name, 0) for node in nodes) for name in ("CPU", "GPU")}
    cluster = Cluster({str(number): node for number, node in enumerate(nodes)}, total if free is None else free, "0")
    return plan_workers(config, cluster, most=config.sites_at_once, **options)


@pytest.mark.parametrize(
    ("changes", "cpus", "gpus"),
    [
        ({}, 4, [1] * 4),
        ({"simulation.cpus_per_worker": 2}, 2, [1] * 4),
        ({"simulation.gpus_per_worker": 0.3}, 1, [0.3333] * 12),
        ({"train.gpus": 2}, 4, [2] * 2),
        ({"train.device": "cpu"}, 1, [0] * 16),
        ({"train.device": "cpu", "simulation.cpus_per_worker": 4}, 4, [0] * 4),
        ({"clients.per_round": 3}, 4, [1] * 3),
    ],
)
def test_workers_fill_an_idle_machine(changes, cpus, gpus):
    assert plan(changes) == (cpus, gpus, 0)


@pytest.mark.parametrize(
    ("changes", "free", "gpus"),
    [
        ({"train.device": "cpu"}, {"CPU": 5, "GPU": 4}, [0] * 5),
        ({}, {"CPU": 16, "GPU": 3}, [1] * 3),
        (QUARTERS, {"CPU": 16, "GPU": 1.5}, [0.25] * 6),
        ({}, {}, [1]),
        ({"simulation.workers": 4}, {"CPU": 1, "GPU": 1}, [1] * 4),
    ],
)
def test_workers_are_planned_from_what_other_jobs_have_left(changes, free, gpus):
    assert plan(changes, free=free) == (1, gpus, 0)


def test_no_worker_spans_two_nodes():
    assert len(plan({"simulation.cpus_per_worker": 4}, [{"CPU": 6}, {"CPU": 6}]).gpus) == 2
    with raises("too-few-resources", "simulation.workers", kind=umbel.UsageError):
        plan({"train.gpus": 2}, [{"CPU": 4, "GPU": 1}, {"CPU": 4, "GPU": 1}])


@pytest.mark.parametrize(
    ("changes", "nodes", "gpus", "server_gpus"),
    [
        (QUARTERS, [MACHINE], [0.25] * 15, 0.25),
        (QUARTERS | {"simulation.workers": 4}, [MACHINE], [0.5, 1, 1, 1], 0.5),
        (QUARTERS | {"simulation.workers": 16}, [MACHINE], [0.25] * 16, 0),
        (QUARTERS, [{"CPU": 1}, MACHINE], [0.25] * 16, 0),
        ({}, [MACHINE], [1] * 4, 0),
        ({"clients.per_round": 3}, [MACHINE], [1] * 3, 1),
        ({"train.gpus": 2}, [{"CPU": 4, "GPU": 2}, {"CPU": 4, "GPU": 1}], [2], 0),
    ],
)
def test_the_server_takes_a_share_of_its_gpu_unless_a_whole_gpu_or_an_asked_worker_would_go(
    changes, nodes, gpus, server_gpus
):
    assert plan(changes, nodes, server_on_gpu=True)[1:] == (gpus, server_gpus)


def test_the_server_never_takes_the_last_free_share():
    assert plan(QUARTERS, free={"CPU": 8, "GPU": 0.25}, server_on_gpu=True) == (1, [0.25], 0)


@pytest.mark.parametrize("share", [0.1, 0.25, 0.3, 0.5])
def test_shares_are_widened_until_the_workers_fill_every_gpu(share):
    for workers in range(1, 4 * int(1 / share) + 1):
        shares = spread(workers, 4)
        assert (len(shares), min(shares) >= share) == (workers, True)
        assert sum(shares) == pytest.approx(min(workers, 4), abs=0.01)


def test_a_numbered_gpu_is_refused_before_anything_is_written():
    with raises("numbered-gpu-with-ray", "CUDA_VISIBLE_DEVICES=3", kind=umbel.UsageError):
        simulate({"train.device": "cuda:3", "simulation.gpus_per_worker": 0.5}, out="run")
    assert not Path("run").exists()
