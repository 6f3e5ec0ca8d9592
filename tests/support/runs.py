"""Helpers that run experiments and read what they leave."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import tomli_w
import torch
from safetensors.torch import load_file

import umbel
from umbel.common.codecs import CODECS
from umbel.common.config.overrides import apply_overrides
from umbel.common.wire.frames import Instruction
from umbel.experiment import load_experiment
from umbel.server.evaluator import new_run
from umbel.server.loop import Coordinator
from umbel.simulation.engines import open_transport
from umbel.simulation.timed import TimedTransport

ROOT = Path(__file__).parents[2]
UMBEL = [sys.executable, "-m", "umbel"]
CLIENT_DP = {"privacy.unit": "client", "privacy.clip": 0.5, "privacy.noise_multiplier": 1.0}
PROVIDER_DP = {**CLIENT_DP, "privacy.unit": "provider", "privacy.sample_rate": 0.5, "privacy.providers_per_round": 4}
EXAMPLE_DP = {**CLIENT_DP, "privacy.unit": "example", "privacy.sample_rate": 0.2, "train.steps": 3}
SEEDED = {"privacy.seeded": True}
SUMMED_ONLY = ("rotation", "shared-lowrank")
TESTED_APART = (*SUMMED_ONLY, "subset")
UPDATE_CODECS = {name: kind for name, kind in CODECS.builtin.items() if not kind.keyed and name not in TESTED_APART}
UNEVEN = {
    "clients.count": 6,
    "clients.per_round": 2,
    "train.steps": 4,
    "speed.distribution": "exponential",
    "speed.slow_share": 0.34,
}
FEDBUFF = UNEVEN | {"strategy.name": "fedbuff"}
QUAFL = UNEVEN | {"strategy.name": "quafl"}
LATTICE = {"uplink.codec": "lattice", "downlink.codec": "lattice"}


def blobs(changes=None):
    table = {
        "rounds": 3,
        "import_path": str(ROOT),
        "task": {"name": "tests.support.tasks:Blobs"},
        "clients": {"count": 3},
        "train": {"lr": 0.1, "batch_size": 16, "device": "cpu"},
    }
    return apply_overrides(table, changes or {})


def simulate(changes=None, out=None):
    return umbel.simulate(blobs(changes), out=out)


def write_experiment(changes=None, path="experiment.toml"):
    Path(path).write_text(tomli_w.dumps(blobs(changes)))
    return str(path)


def simulate_through(tamper, changes=None, *, action=None):
    """Simulate with `tamper(site, round, reply)` on the wire. It returns the bytes that arrive, or None for none.

    Every update travels in its reply, as a real site's does. With an `action`, it sees only the replies to
    instructions of that kind.
    """
    experiment = load_experiment(blobs(changes))
    run, evaluator = new_run(experiment, None)
    sites = experiment.simulated_sites()
    with open_transport(experiment, evaluator.context, sites, run.sites_path) as engine:
        transport = TimedTransport(engine, experiment.config, sites) if experiment.config.timed else engine
        honest_answered = engine.answered
        honest_receive = transport.receive
        honest_send = engine.send
        lost = set()

        def answered(message_id, raw, summed=None):
            request = engine.waiting[message_id]
            instruction = Instruction.decode(request.instruction)
            spared = action not in (None, instruction.action)
            arrived = raw if spared else tamper(request.site, instruction.round, raw)
            if arrived is None:
                lost.add(message_id)
            return honest_answered(message_id, arrived or b"")

        engine.answered = answered
        engine.send = lambda messages: honest_send([each._replace(summed=False) for each in messages])
        transport.receive = lambda ids: (each for each in honest_receive(ids) if each.id not in lost)
        Coordinator(run, evaluator, transport).run()
    return run


def weights(folder, name="model.safetensors"):
    return load_file(Path(folder) / name)


def same_bits(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def flat(tensors):
    return torch.cat([tensors[name].double().flatten() for name in sorted(tensors)])


def lines(path):
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def untimed(metrics):
    return [{name: value for name, value in line.items() if name not in ("seconds", "clock")} for line in metrics]


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def traffic(folder):
    return rows(Path(folder) / "traffic.csv")


def participation(folder):
    return rows(Path(folder) / "participation.csv")


def cli(*arguments, timeout=400, before=()):
    return subprocess.run([*before, *UMBEL, *map(str, arguments)], capture_output=True, text=True, timeout=timeout)


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.02)
    return value


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]
