"""One experiment on every engine, with real Ray and real Flower processes."""

import ipaddress
import re
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

import umbel
from tests.support.backends import watching_the_plain_loop
from tests.support.data import require
from tests.support.errors import raises
from tests.support.runs import (
    FEDBUFF,
    LATTICE,
    PROVIDER_DP,
    QUAFL,
    UMBEL,
    UPDATE_CODECS,
    alive,
    blobs,
    cli,
    lines,
    same_bits,
    simulate,
    traffic,
    wait_for,
    weights,
    write_experiment,
)
from umbel.client.settings import pooled_settings
from umbel.common.codecs import CODECS
from umbel.deployment.processes import Children, free_ports
from umbel.experiment import load_experiment
from umbel.simulation.engines import uses_ray
from umbel.transport.ray_actors import RayTransport, plan_workers, spread
from umbel.transport.ray_cluster import private_home, ray_session
from umbel.transport.worker import WorkerConfig

EXPERIMENT = {
    "task.model": "tied",
    "clients.partition": "natural",
    "clients.count": 3,
    "clients.per_round": 2,
    "clients.holdout": 0.3,
    "uplink.codec": "topk",
    "uplink.fraction": 0.2,
    "downlink.codec": "qsgd",
    "evaluate.sites": True,
    "evaluate.every": 0,
}
STACKED = {"task.name": "tests.support.tasks:Stackable", "clients.count": 12}
RAY = {"simulation.engine": "ray"}


def assert_agrees_with_local(folder, changes):
    local = simulate(changes).folder
    torch.testing.assert_close(weights(folder), weights(local), atol=1e-4, rtol=0)
    assert traffic(folder) == traffic(local)


@pytest.mark.slow
def test_ray_agrees_with_local_and_repeats_its_bits():
    with ray_session(None):
        for changes in (
            EXPERIMENT,
            FEDBUFF | {"uplink.codec": "topk"},
            QUAFL | LATTICE | {"rounds": 8},
            STACKED,
            {**PROVIDER_DP, "privacy.seeded": True, "task.model": "dropout"},
        ):
            assert_agrees_with_local(first := simulate(changes | RAY).folder, changes)
        assert same_bits(weights(first), weights(simulate(changes | RAY).folder))
        quick = {"clients.holdout": 0.4, "rounds": 1, "adapt.alone_epochs": 2, "adapt.epochs": 1}
        assert umbel.adapt(simulate(quick).folder, overrides=RAY) == umbel.adapt(simulate(quick).folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3sfc", "fedsynth", "lowrank"])
def test_ray_agrees_with_local_on_the_codecs_that_compute(name):
    changes = {"uplink.codec": name, "rounds": 2} | ({"uplink.steps": 2} if CODECS.builtin[name].synthetic else {})
    assert_agrees_with_local(simulate(changes | RAY | {"simulation.workers": 1}).folder, changes)


@pytest.mark.slow
def test_the_demo_agrees_with_local_and_leaves_no_process():
    process = psutil.Popen([*UMBEL, "demo", write_experiment(EXPERIMENT), "--out", "run"])
    wait_for(lambda: lines("run/metrics.jsonl") or process.poll() is not None, 400)
    seen = {child: " ".join(child.cmdline()) for child in process.children(recursive=True)}
    assert process.wait(200) == 0
    assert [sum(name in command for command in seen.values()) for name in ("flower-superlink", "flower-supernode")] == [
        1,
        3,
    ]
    assert not alive(seen)
    assert_agrees_with_local("run", EXPERIMENT)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_an_interrupted_demo_leaves_no_process_and_resumes(number):
    changes = {"clients.count": 1, "uplink.codec": "topk", "rounds": 30}
    process = psutil.Popen([*UMBEL, "demo", write_experiment(changes), "--out", "run"])
    wait_for(lambda: lines("run/metrics.jsonl"))
    children = process.children(recursive=True)
    process.send_signal(number)
    assert process.wait(60) == (130 if number == signal.SIGINT else -number)
    wait_for(lambda: not alive(children), 0 if number == signal.SIGINT else 30)
    torch.testing.assert_close(
        weights(umbel.resume("run").folder), weights(simulate(changes).folder), atol=1e-4, rtol=0
    )


def addresses_in(trace):
    found = re.findall(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"', trace)
    addresses = {ipaddress.ip_address(old or new) for old, new in found}
    return {getattr(address, "ipv4_mapped", None) or address for address in addresses}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["simulate", "simulate --set simulation.engine=ray", "demo --set clients.count=1"])
def test_a_trace_shows_no_address_beyond_loopback(command):
    require(shutil.which("strace"), "install strace")
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        "trace",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg,execve",
    ]
    done = cli(*command.split(), "--set", "rounds=2", before=strace)
    assert done.returncode == 0, done.stderr
    trace = Path("trace").read_text()
    assert "execve" in trace
    assert bool(addresses_in(trace)) == (command != "simulate")  # so the pattern does find connections
    assert {address for address in addresses_in(trace) if not address.is_loopback} == set()
    assert "htons(53)" not in trace  # nor a name looked up through a resolver on loopback


@pytest.mark.slow
def test_a_cluster_of_two_nodes_survives_a_killed_worker(tmp_path):
    require(
        set(psutil.net_if_addrs()) == {"lo"}, "run it through scripts/loopback-only: a cluster listens on every address"
    )
    (port,) = free_ports(1)
    environment = {**private_home(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    start = ["ray", "start", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
    site = tmp_path / "gate"
    site.mkdir()
    (site / "hold").touch()
    changes = {"task.name": "tests.support.tasks:Gated", "task.path": str(site), "uplink.codec": "topk"}
    cluster = {"simulation.address": f"127.0.0.2:{port}", "simulation.workers": 2}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own, Children() as children:
        environment["RAY_TMPDIR"] = own  # Ray notes a cluster's address there, for later programs to find
        head, second = ["--head", f"--port={port}", "--include-dashboard=false"], [f"--address=127.0.0.2:{port}"]
        for address, role in (("127.0.0.2", head), ("127.0.0.3", second)):  # each has room for one of the two workers
            log = tmp_path / f"{address}.log"
            children.start([*start, f"--node-ip-address={address}", *role], log=log, environment=environment)
            wait_for(lambda log=log: "Ray runtime started" in log.read_text())
        command = [*UMBEL, "simulate", write_experiment(changes | cluster), "--out", "run"]
        run = children.start(command, log=tmp_path / "run.log", environment=environment)
        psutil.Process(int(wait_for(lambda: (site / "holding").exists() and (site / "holding").read_text()))).kill()
        (site / "hold").unlink()
        assert run.wait(200) == 0, (tmp_path / "run.log").read_text()
    assert_agrees_with_local("run", changes)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (4, 1, 1)),
        ({"simulation.gpus_per_worker": 0.3}, (12, 1, 0.3)),
        ({"train.gpus": 2}, (2, 1, 2)),
        ({"train.device": "cpu", "simulation.cpus_per_worker": 4}, (4, 4, 0)),
        ({"clients.per_round": 3}, (3, 1, 1)),
    ],
)
def test_workers_fill_a_machine_of_16_cpus_and_4_gpus(changes, expected):
    config = load_experiment(blobs({"clients.count": 50, "train.device": "auto"} | changes)).config
    assert plan_workers(config, {"CPU": 16, "GPU": 4}) == expected


@pytest.mark.parametrize("share", [0.1, 0.25, 0.3, 0.5])
def test_shares_are_widened_until_the_workers_fill_every_gpu(share):
    for workers in range(1, 4 * int(1 / share) + 1):
        shares = spread(workers, share, 4)
        assert (sum(shares.values()), min(shares) >= share) == (workers, True)
        assert sum(each * number for each, number in shares.items()) == pytest.approx(min(workers, 4), abs=0.01)


@pytest.mark.slow
def test_workers_are_spread_over_declared_gpus(tmp_path):
    import ray

    config = load_experiment(blobs({"simulation.workers": 4, "simulation.gpus_per_worker": 0.25})).config
    setup = WorkerConfig(config, pooled_settings(config, tmp_path), None, {})
    with ray_session(None, num_cpus=4, num_gpus=3), closing(RayTransport({"a": 1}, setup, model_bytes=1)) as transport:
        gpus = Counter(ray.get([worker.visible_gpus.remote() for worker in transport.workers]))
    assert (sorted(gpus), sorted(gpus.values())) == (["0", "1", "2"], [1, 1, 2])


def test_shares_that_do_not_fit_are_refused_rather_than_awaited():
    config = load_experiment(blobs({"simulation.gpus_per_worker": 0.5})).config
    assert uses_ray(config)
    with raises("too-few-resources", "simulation.workers", kind=umbel.UsageError):
        plan_workers(config, {"CPU": 16})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "changes",
    [
        EXPERIMENT,
        FEDBUFF,
        QUAFL | LATTICE,
        STACKED,
        {"lora.rank": 2, "strategy.aggregate": "lora-svd"},
        {"strategy.aggregate": "median"},
        {"train.gpus": 2},
        *({"uplink.codec": name} for name in UPDATE_CODECS),
    ],
)
def test_cuda_learns_as_the_cpu_does(changes):
    if changes.get("train.gpus", 1) > torch.cuda.device_count():
        pytest.skip("needs two CUDA devices")
    with watching_the_plain_loop() as one_by_one:
        cuda = simulate(changes | {"train.device": "cuda", "simulation.engine": "local"}).metrics[-1]
    if changes is STACKED:
        assert not one_by_one
    assert cuda["test_loss"] == pytest.approx(simulate(changes | {"train.gpus": 1}).metrics[-1]["test_loss"], rel=0.1)
