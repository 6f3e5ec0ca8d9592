"""The Compose demo without Docker: each service's own command, volumes and health check, in namespaces of its own.

This machine's files stand in for the image's, unless `make image` names a real one.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.data import require
from tests.support.runs import ROOT, lines, wait_for
from umbel.cli.main import REVOKED_STATUS
from umbel.deployment.processes import Children

pytestmark = pytest.mark.slow

IMAGE = Path(os.environ.get("UMBEL_IMAGE_ROOT", "/"))
IMAGE_CONFIG = json.loads(os.environ.get("UMBEL_IMAGE_CONFIG", "{}")).get("OCIv1", {}).get("config")


def compose(*files):
    require(shutil.which("docker-compose"), "install docker-compose")
    flags = [part for file in files for part in ("-f", ROOT / "deploy" / file)]
    merged = subprocess.check_output(["docker-compose", *flags, "config", "--format", "json"], text=True)
    return json.loads(merged.replace("$$", "$"))  # as Compose does when it starts a container


def test_the_files_are_valid_publish_no_port_and_keep_sites_apart():
    services = compose("compose.yaml", "compose.gpu.yaml")["services"]
    assert not [name for name, service in services.items() if "ports" in service]
    stages = (ROOT / "deploy/Dockerfile").read_text()
    assert all(f"AS {service['build']['target']}\n" in stages for service in services.values() if "build" in service)
    for name in ("site-0", "site-1", "site-2"):
        assert [volume["source"] for volume in services[name]["volumes"]] == [name]
        assert services[name]["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"


def test_a_site_container_passes_on_a_stop_and_a_failure_and_idles_once_revoked(tmp_path):
    service = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["site-0"]
    command = [part.replace("$$", "$") for part in service["command"]]
    (stand_in := tmp_path / "umbel").write_text('#!/bin/sh\neval "$SCRIPT"\n')
    stand_in.chmod(0o755)

    def start(script):
        return subprocess.Popen(command, env={"PATH": f"{tmp_path}:{os.defpath}", "SCRIPT": script})

    assert start("exit 1").wait(60) == 1
    running = start("trap 'touch stopped; exit' TERM; sleep 0.2; touch ready; while sleep 0.05; do :; done")
    wait_for(Path("ready").exists)
    running.terminate()
    running.wait(60)
    assert Path("stopped").exists()
    revoked = start(f"exit {REVOKED_STATUS}")
    try:
        wait_for(lambda: psutil.Process(revoked.pid).name() == "sleep")
    finally:
        revoked.terminate()
    assert revoked.wait(60) == -signal.SIGTERM


class Containers:
    """A network namespace for each service, all on a bridge in one more, and a root of its own for its mounts."""

    def __init__(self, services, children, folder):
        self.services, self.children, self.folder = services, children, folder
        self.switch = self._namespace("switch")
        self._in(self.switch, "ip link add bridge0 type bridge && ip link set bridge0 up")
        self.networks, hosts = {}, ["127.0.0.1 localhost"]
        for index, (name, service) in enumerate(services.items(), 2):
            if service.get("network_mode", "").startswith("service:"):
                continue
            self.networks[name] = own = self._namespace(name)
            if service.get("network_mode") != "none":
                self._in(
                    self.switch,
                    f"ip link add v{index} type veth peer eth0 netns {own} && ip link set v{index} master bridge0 up",
                )
                self._in(own, f"ip addr add 10.77.0.{index}/24 dev eth0 && ip link set eth0 up")
                hosts.append(f"10.77.0.{index} {name}")
        (folder / "hosts").write_text("\n".join(hosts) + "\n")

    def start(self, name, command):
        service, root = self.services[name], self.folder / "root"
        root.mkdir(exist_ok=True)
        steps = [f"mount -t tmpfs none {root}"]
        entries = {entry.name: entry for entry in [*IMAGE.iterdir(), Path("/proc"), Path("/dev"), Path("/sys")]}
        for entry in entries.values():
            if entry.is_symlink():
                steps.append(f"cp -P {entry} {root}")
            elif entry.is_dir():
                steps.append(f"mkdir {root}/{entry.name} && mount --rbind {entry} {root}/{entry.name}")
        steps.append(f"touch -a {root}/etc/hosts && mount --bind {self.folder}/hosts {root}/etc/hosts")
        for volume in service["volumes"]:
            (source := self.folder / "volumes" / volume["source"]).mkdir(parents=True, exist_ok=True)
            if IMAGE_CONFIG:  # as Docker does for a new volume
                os.chown(source, Path(f"{IMAGE}{volume['target']}").stat().st_uid, -1)
            steps.append(f"mkdir -p {root}{volume['target']} && mount --bind {source} {root}{volume['target']}")
        user = ["--userspec", IMAGE_CONFIG["User"]] if IMAGE_CONFIG else []
        variables = ["-i", "HOME=/home/umbel", *IMAGE_CONFIG["Env"]] if IMAGE_CONFIG else []
        inside = ["env", "-C", service.get("working_dir", "/"), *variables, *command]
        steps.append(shlex.join(["exec", "chroot", *user, str(root), *inside]))
        network = self.networks.get(name) or self.networks[service["network_mode"].removeprefix("service:")]
        line = ["nsenter", "-t", network, "-n", "unshare", "-m", "sh", "-c", " && ".join(steps)]
        return self.children.start(line, log=self.folder / f"{name}.log")

    def healthy(self, name):
        kind, *test = self.services[name]["healthcheck"]["test"]
        return self.start(name, ["sh", "-c", *test] if kind == "CMD-SHELL" else test).wait(120) == 0

    def _namespace(self, name):
        holder = self.children.start(["unshare", "-n", "sleep", "infinity"], log=self.folder / f"{name}.log")
        wait_for(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        self._in(holder.pid, "ip link set lo up")
        return holder.pid

    def _in(self, namespace, script):
        subprocess.run(["nsenter", "-t", str(namespace), "-n", "sh", "-c", script], check=True)


def test_the_services_train_a_model_across_separate_networks(tmp_path):
    require(os.geteuid() == 0 and shutil.which("nsenter") and shutil.which("ip"), "needs root, nsenter and ip")
    services, started = compose("compose.yaml")["services"], {}
    with Children(grace=20) as children:
        containers = Containers(services, children, tmp_path)
        assert not containers.healthy("coordinator")
        assert not containers.healthy("site-0")

        def up(name):
            for needed, how in services[name].get("depends_on", {}).items():
                if needed not in started:
                    up(needed)
                if how["condition"] == "service_healthy":
                    wait_for(lambda needed=needed: containers.healthy(needed) or time.sleep(2))
                elif how["condition"] == "service_completed_successfully":
                    assert started[needed].wait(120) == 0, (tmp_path / f"{needed}.log").read_text()
            started[name] = containers.start(name, services[name]["command"])

        up("submit")
        assert started["submit"].wait(400) == 0, (tmp_path / "submit.log").read_text()
        assert containers.start("provision", services["provision"]["command"]).wait(60) == 0  # as on a second `up`
        assert containers.healthy("coordinator")
    (run,) = (tmp_path / "volumes/runs/runs").iterdir()
    metrics = lines(run / "metrics.jsonl")
    assert [line["clients"] for line in metrics] == [3] * 5
    assert metrics[-1]["test_accuracy"] > 0.8
