"""One experiment on every engine, with real Ray and real Flower processes."""

import ipaddress
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch

import umbel
from tests.support.backends import watching_the_plain_loop
from tests.support.data import require
from tests.support.runs import (
    FEDBUFF,
    LATTICE,
    PROVIDER_DP,
    QUAFL,
    UMBEL,
    UPDATE_CODECS,
    alive,
    cli,
    lines,
    same_bits,
    simulate,
    traffic,
    wait_for,
    weights,
    write_experiment,
)
from umbel.common.codecs import CODECS
from umbel.transport.ray_cluster import ray_session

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
