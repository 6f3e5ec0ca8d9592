"""The manual's commands for a researcher on another machine, against a real sshd on loopback."""

import getpass
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import umbel
from tests.support.data import require
from tests.support.federation import GATED, Federation
from tests.support.runs import ROOT, lines, same_bits, wait_for, weights, write_experiment
from umbel.deployment.processes import free_ports

pytestmark = [pytest.mark.slow, pytest.mark.long]

SSHD = Path("/usr/sbin/sshd")


def start_sshd(federation, folder):
    """Start an sshd whose sessions begin in the federation's folder, and return a client's configuration for it."""
    (port,) = free_ports(1)
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    home = f"cd {federation.root} && PYTHONPATH={ROOT} OMP_NUM_THREADS=1"
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f'Subsystem sftp /usr/lib/openssh/sftp-server\nForceCommand {home} exec sh -c "exec $SSH_ORIGINAL_COMMAND"\n'
    )
    # sshd wants the folder /run/sshd, which it gets in a mount namespace of its own.
    script = f"mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd && exec {SSHD} -D -e -f {folder}/sshd_config"
    federation.start("sshd", "unshare", "-m", "sh", "-c", script, program=[])
    wait_for(lambda: "listening" in federation.log("sshd").read_text())
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (config := folder / "ssh_config").write_text(
        f"Host coordinator\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
        f"IdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {folder}/known\nBatchMode yes\n"
    )
    return config


def documented(config):
    page = (ROOT / "docs/networks.md").read_text().replace("/opt/umbel/bin/umbel", f"{sys.executable} -m umbel")
    commands = map(shlex.split, re.findall(r"^(?:ssh|scp) .*", page, re.M))
    return [[program, "-F", config, *arguments] for program, *arguments in commands]


def test_a_run_outlasts_a_dropped_connection_and_its_results_can_be_fetched(tmp_path):
    require(os.geteuid() == 0 and SSHD.exists(), "needs root and openssh-server")
    federation = Federation(tmp_path / "federation", ["site-0"])
    out = federation.root / "runs/study"
    write_experiment(GATED | {"clients.count": 1, "rounds": 3}, "study.toml")
    with federation.children:
        copy, submit, status, fetch = documented(start_sshd(federation, tmp_path))
        federation.serve()
        federation.start_sites("site-0")
        subprocess.run(copy, check=True)
        keyboard, terminal = os.openpty()
        session = subprocess.Popen(submit, stdin=terminal)
        federation.hold("site-0")
        (remote,) = federation.tree("sshd", "umbel submit")
        session.kill()
        session.wait()
        wait_for(lambda: not remote.is_running() or remote.status() == "zombie")
        os.close(keyboard)
        os.close(terminal)
        federation.release("site-0")
        wait_for(lambda: len(lines(out / "metrics.jsonl")) == 3)
        wait_for(lambda: "finished" in subprocess.check_output(status, text=True, stdin=subprocess.DEVNULL))
        subprocess.run(fetch, check=True)
    assert same_bits(weights(Path("study")), weights(out))
    assert Path(umbel.report("study")).is_file()
