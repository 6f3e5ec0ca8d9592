"""Random faults on a real federation of three sites. It mounts file systems, so it needs a mount namespace."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import psutil

import umbel
from umbel.privacy.ledger import Ledger
from umbel.server.folder import RunFolder

from . import witnessed
from .federation import GATED, Cable, Federation
from .runs import PROVIDER_DP, ROOT, lines, wait_for, weights, write_experiment

NAMES = ("site-0", "site-1", "site-2")
# Every round needs every site, and the noise is seeded, so the run must equal its simulation.
CHANGES = {**PROVIDER_DP, "privacy.seeded": True, "privacy.accountant": "rdp", "uplink.fraction": 0.3}
CHANGES |= {"clients.count": 3, "strategy.quorum": 3, "rounds": 100_000}
# Both codecs keep a residual at the site, so a site that lost or repeated an update would change the weights.
IN_THE_CLEAR = CHANGES | {"uplink.codec": "topk"}
MASKED = CHANGES | {"uplink.codec": "random-k", "secure_aggregation.enabled": True, "secure_aggregation.bits": 32}
KILLS = {
    "kill umbel serve": ("serve", "umbel serve"),
    "kill the SuperLink": ("serve", "flower-superlink"),
    "kill the executor": ("serve", "flower-superexec"),
    "kill the ServerApp": ("serve", "flwr-serverapp"),
    "kill umbel site": (None, "witnessed site"),
    "kill a SuperNode": (None, "flower-supernode"),
}
STALLS = {name.replace("kill", "stall"): target for name, target in KILLS.items() if "executor" not in name}
KINDS = [*KILLS, *STALLS, "cut a link", "fill a site's disk", "fill the coordinator's disk"]
RECOVERY_SECONDS = 420


class Soak:
    def __init__(self, root, seed, *, masked):
        self.changes = MASKED if masked else IN_THE_CLEAR
        self.random = random.Random(seed)
        self.disks = {"serve": root / "coordinator", **{name: root / "sites" / name for name in NAMES}}
        for folder in self.disks.values():
            folder.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", folder], check=True)
        self.federation = Federation(root, NAMES)
        self.out = self.federation.coordinator / "run"
        self.cables = {name: Cable(self.federation.port) for name in NAMES}
        for name, cable in self.cables.items():
            self.federation.edit(name, {"connection.address": f"127.0.0.1:{cable.port}"})
        self.over = threading.Event()
        self.done = Counter()
        self.recoveries = []

    def run(self, kinds, say=print):
        """Bring on a fault of each of `kinds`, some of them two at a time, and return what became of the run."""
        federation = self.federation
        with federation.children:
            federation.serve()
            for name in NAMES:
                self.start(name)
            wait_for(lambda: all(federation.states().get(name) == "online" for name in NAMES))
            submit = federation.submit(self.changes, federation.root / "run", self.out)
            manager = threading.Thread(target=self.restart_as_systemd_would)
            manager.start()
            try:
                finished = self.next_round()
                charged = self.charges()
                kinds = list(kinds)
                while kinds:
                    time.sleep(self.random.uniform(0, 2))
                    burst = [kinds.pop() for _ in range(min(len(kinds), self.random.choice([1, 2, 2])))]
                    for kind in burst:
                        if not self.strike(kind):
                            kinds.append(kind)
                    began = time.monotonic()
                    latest = self.next_round()
                    self.recoveries.append(time.monotonic() - began)
                    assert latest[: len(finished)] == finished, "a finished round was lost"
                    finished = latest
                    charged, before = self.charges(), charged
                    assert all(map(bytes.startswith, charged, before)), "a ledger has lost a charge"
                    say(f"{self.done.total()} faults, round {len(latest)}, {self.recoveries[-1]:.0f} s after {burst}")
                submit.send_signal(signal.SIGINT)  # the run has no end of its own, since it must outlast the faults
                federation.ends_with(130)
                rounds = len(self.metrics()) + 3
                wait_for(lambda: not RunFolder(self.out).in_use())
                federation.resume(self.out, "--set", f"rounds={rounds}")
                federation.ends_with(0)
            finally:
                self.over.set()
                manager.join()
        return self.verdict(rounds)

    def verdict(self, rounds):
        file = write_experiment(GATED | self.changes | {"rounds": rounds}, self.federation.root / "simulated.toml")
        expected = weights(umbel.simulate(file, out=self.federation.root / "simulated").folder)
        found = weights(self.out)
        updates, unpaid = zip(
            *(witnessed.unpaid_updates(self.witness(name), self.ledger(name)) for name in NAMES), strict=True
        )
        return {
            "faults": dict(self.done),
            "rounds": rounds,
            "logged": [line["round"] for line in self.metrics()] == list(range(1, rounds + 1)),
            "charges": [self.ledger(name).spent().total() for name in NAMES],
            "updates": updates,
            "unpaid": unpaid,
            "distance": max(float((found[name] - expected[name]).abs().max()) for name in expected),
            "recoveries": sorted(round(seconds) for seconds in self.recoveries),
        }

    def ledger(self, name):
        return Ledger(self.federation.folder(name) / f"state/ledger-{name}.jsonl")

    def charges(self):
        """Return the committed lines of each site's ledger."""
        return [ledger.path.read_bytes()[: ledger.head()["bytes"]] for ledger in map(self.ledger, NAMES)]

    def witness(self, name):
        return self.federation.root / f"{name}.updates"  # outside the disks that are filled

    def start(self, name):
        if name == "serve":
            self.federation.start(name, "serve", self.federation.coordinator, keep_log=True)
            return
        program = [sys.executable, "-m", witnessed.__name__]
        environment = {"PYTHONPATH": ROOT, witnessed.VARIABLE: self.witness(name)}
        folder = self.federation.folder(name)
        self.federation.start(name, "site", folder, program=program, environment=environment, keep_log=True)

    def metrics(self):
        return lines(self.out / "metrics.jsonl")

    def next_round(self):
        """Wait until a round that began from now on is logged, and return the lines of the committed rounds."""
        wanted = len(self.metrics()) + 2

        def reached():
            assert self.federation.processes["submit"].poll() is None, self.federation.log("submit").read_text()[-2000:]
            return len(self.metrics()) >= wanted

        wait_for(reached, RECOVERY_SECONDS)
        return self.metrics()[: wanted - 1]

    def restart_as_systemd_would(self):
        while not self.over.wait(1):
            for name in self.disks:
                process = self.federation.processes[name]
                if process.poll() not in (None, 0, 2):
                    time.sleep(5)
                    self.start(name)

    def strike(self, kind):
        """Return False if the fault's process isn't there just now."""
        site = self.random.choice(NAMES)
        seconds = self.random.choice([3, 8, 15, 15, 75]) if kind.startswith(("stall", "cut")) else 8
        if kind == "cut a link":
            self.cables[site].cut()
            time.sleep(seconds)
            self.cables[site].connected = True
        elif kind.startswith("fill"):
            ballast = self.disks[site if "site" in kind else "serve"] / "ballast"
            with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
                for size in (1 << 20, 1 << 12):
                    with contextlib.suppress(OSError):
                        while file.write(bytes(size)):
                            continue
            time.sleep(seconds)
            ballast.unlink(missing_ok=True)
        else:
            owner, words = (KILLS | STALLS)[kind]
            try:
                victim = self.federation.tree(owner or site, words)[0].pid
                os.kill(victim, signal.SIGKILL if kind in KILLS else signal.SIGSTOP)
            except (IndexError, psutil.Error, ProcessLookupError):
                return False
            if kind in STALLS:
                time.sleep(seconds)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(victim, signal.SIGCONT)
        self.done[kind] += 1
        return True
