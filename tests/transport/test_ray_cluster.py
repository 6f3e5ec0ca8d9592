"""A real Ray cluster of two nodes. Each has a network namespace of its own, whose only link leads to the other."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.data import require
from tests.support.runs import UMBEL, alive, lines, same_bits, simulate, traffic, wait_for, weights, write_experiment
from umbel.deployment.processes import Children
from umbel.transport.ray_cluster import private_home

HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # addresses that are set aside for examples
LINK = "to-peer"
# With its defaults, Ray takes about a minute to declare a silent node dead.
IMPATIENT = {
    "RAY_health_check_period_ms": 500,
    "RAY_health_check_timeout_ms": 2000,
    "RAY_health_check_failure_threshold": 3,
}


def start_node(children, name):
    """Start a process that holds new network and mount namespaces. Return its id, and the command that enters them."""
    log = Path(f"{name}-namespace.log")
    pid = children.start(["unshare", "-nm", "sh", "-c", "echo ready; exec sleep infinity"], log=log).pid
    wait_for(log.read_text)
    return pid, ["nsenter", f"--target={pid}", "--net", "--mount", f"--wd={Path.cwd()}"]


@pytest.fixture
def on_head(tmp_path):
    """Start the cluster, and give a function that starts a simulation on its head. Only the head sees `private`."""
    can_isolate = all(map(shutil.which, ("unshare", "nsenter", "ip"))) and not subprocess.call(
        ["unshare", "-nm", "true"]
    )
    require(can_isolate, "run it through scripts/loopback-only, on a system with network namespaces")
    Path("private").mkdir()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own, Children(grace=2) as children:
        # Ray notes a cluster's address in RAY_TMPDIR, for later programs to find.
        environment = {**private_home(tmp_path), **IMPATIENT, "RAY_TMPDIR": own, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 1}
        (_, head), (pid, other) = start_node(children, "head"), start_node(children, "other")
        veth = f"ip link add name {LINK} type veth peer name {LINK} netns {pid}"
        subprocess.run([*head, *veth.split()], check=True)
        subprocess.run([*other, "mount", "-t", "tmpfs", "none", tmp_path / "private"], check=True)
        for enter, address, role, extra in (
            (head, HEAD, ["--head", "--port=6379", "--include-dashboard=false"], {}),
            (other, OTHER, [f"--address={HEAD}:6379"], {"LINK_TO_CUT": LINK}),
        ):
            connect = f"ip link set lo up && ip address add {address}/30 dev {LINK} && ip link set {LINK} up"
            subprocess.run([*enter, "sh", "-c", connect], check=True)
            start = ["ray", "start", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
            log = Path(f"{address}.log")
            command = [*enter, *start, f"--node-ip-address={address}", *role]
            children.start(command, log=log, environment=environment | extra)
            wait_for(lambda log=log: "Ray runtime started" in log.read_text())

        def start_run(changes, out):
            file = write_experiment(changes | {"simulation.address": f"{HEAD}:6379"})
            command = [*head, *UMBEL, "simulate", file, "--out", out]
            return children.start(command, log=Path(f"{Path(out).name}.log"), environment=environment)

        yield start_run


@pytest.mark.slow
def test_a_cluster_needs_a_shared_folder_and_then_loses_a_node_without_a_trace_in_the_result(on_head, tmp_path):
    changes = {
        "task.name": "tests.support.ray_tasks:CutOff",
        "task.path": str(tmp_path),
        "task.width": 1000,  # so that models and replies go through Ray's object store
        "train.batch_size": 2,
        "train.steps": 3,
        "clients.count": 12,
        "algorithm.name": "scaffold",
        "uplink.codec": "topk",
        "rounds": 6,
    }
    assert on_head(changes, "private/refused").wait(200) == 2
    assert f"{OTHER} doesn't share" in Path("refused.log").read_text()

    run = on_head(changes, "run")
    marker = Path("cut-off")
    wait_for(lambda: (marker.exists() and marker.read_text()) or run.poll() is not None)
    assert marker.exists(), Path("run.log").read_text()
    stranded = psutil.Process(int(marker.read_text()))
    wait_for(lambda: "cut off" in Path("run.log").read_text() or run.poll() is not None)
    finished = len(lines("run/metrics.jsonl"))
    assert 0 < finished < changes["rounds"], Path("run.log").read_text()
    wait_for(lambda: len(lines("run/metrics.jsonl")) > finished or run.poll() is not None)
    assert not alive([stranded])  # it still reaches the folder, where it would overwrite the sites' newer states
    assert run.wait(200) == 0, Path("run.log").read_text()

    undisturbed = simulate(changes | {"simulation.engine": "fork", "simulation.workers": 2}).folder
    assert same_bits(weights("run"), weights(undisturbed))
    assert traffic("run") == traffic(undisturbed)
