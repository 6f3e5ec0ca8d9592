"""Real sites in this process, each with its own folder, file and images, and a coordinator that runs over them."""

import time
from pathlib import Path

import numpy as np
import tomli_w
import torch
from PIL import Image

from umbel.client.site import Site
from umbel.common.config.overrides import apply_overrides
from umbel.common.config.settings import read_toml
from umbel.common.model.layout import Weights, digest
from umbel.common.wire.binary import sized
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction, Reply
from umbel.experiment import load_experiment, make_plan
from umbel.server.callbacks import RealSites
from umbel.server.evaluator import CentralEvaluator, new_run
from umbel.server.folder import RunFolder
from umbel.server.loop import Coordinator
from umbel.server.resuming import resumed_experiment
from umbel.server.sites.downlink import whole_model
from umbel.tasks.context import ModelContext
from umbel.transport.simulated import SimulatedTransport

IMAGES = {"classes": ["dark", "light"], "size": [4, 4], "channels": 1}
TRUSTING = {"unit": "none", "approval": False, "min_cell_size": 1, "share_own_model": True}
STRICT = {"unit": "provider", "epsilon": 50.0}
STUDY = {
    "rounds": 2,
    "task": {"name": "image", "dataset": "folder", "hidden": [4], **IMAGES},
    "clients": {"count": 1},
    "train": {"steps": 2, "batch_size": 4, "device": "cpu"},
    "privacy": {"unit": "provider", "clip": 0.5, "noise_multiplier": 1.0, "sample_rate": 0.5, "providers_per_round": 4},
    "evaluate": {"central": False},
}


def study(changes=None):
    return apply_overrides(STUDY, changes or {})


def write_patients(root, patients):
    """`patients` has each one's number of images. A patient's images are the same whoever else is there."""
    for patient, count in patients.items():
        generator = np.random.default_rng(list(patient.encode()))
        for number in range(count):
            label = int(generator.integers(2))
            folder = Path(root, "train", IMAGES["classes"][label], patient)
            folder.mkdir(parents=True, exist_ok=True)
            pixels = generator.integers(128 * label, 128 * (label + 1), IMAGES["size"], np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")


def usual_patients(name):
    return {f"{name}-{number}": 3 for number in range(8)}


def write_hospital(name, policy=STRICT, patients=None, **keys):
    write_patients(f"{name}/data", patients or usual_patients(name))
    table = {
        "name": name,
        "task": {"path": "data", "providers": "folders", **IMAGES},
        "policy": TRUSTING | policy,
        **keys,
    }
    (path := Path(name, "site.toml").resolve()).write_text(tomli_w.dumps(table))
    return path


def edit(path, changes):
    path.write_text(tomli_w.dumps(apply_overrides(read_toml(path), changes)))


class HospitalTransport(SimulatedTransport):
    def __init__(self, files):
        self.sites = {site.settings.name: site for site in map(Site, files)}
        super().__init__(self.sites)

    def receive(self, ids):
        for key in [key for key in ids if key in self.waiting]:
            name, instruction, body, *_ = self.waiting[key]
            yield self.answered(key, self.sites[name].answer(instruction, body))


def submit(files, changes=None, *, out=None, resume=None, on_round=None):
    """Run the study over these sites' files, or go on with the run in `resume`, and return the run folder."""
    if resume:
        run = RunFolder.open(Path(resume))
        evaluator = CentralEvaluator(resumed_experiment(run, changes))
    else:
        run, evaluator = new_run(load_experiment(study({"clients.count": len(files), **(changes or {})})), out)
        run.set_status(sites="real")
    Coordinator(run, evaluator, HospitalTransport(files), callbacks=[RealSites()]).run(on_round=on_round)
    return run


class Server:
    """Speaks to one site in bytes, and chooses every one of them. `seconds` is how long the last answer took."""

    def __init__(self, site, changes=None, *, run="0" * 16):
        self.site = site if isinstance(site, Site) else Site(site)
        self.config = load_experiment(study(changes)).config
        self.plan = make_plan(self.config, run).model_dump_json().encode()
        self.context = ModelContext(self.config, torch.device("cpu"))
        self.weights = self.context.initial

    def send(self, instruction, body):
        start = time.monotonic()
        raw = self.site.answer(instruction.encode(), body)
        self.seconds = time.monotonic() - start
        return Reply.decode(raw)

    def join(self):
        return self.send(Instruction(Action.JOIN, digest([self.plan])), self.plan)

    def instruction(self, number=1, accepted=NO_TOKEN, action=Action.TRAIN):
        return Instruction(action, digest([self.plan]), number, self.context.layout.digest(self.weights), accepted)

    def train(self, number=1, accepted=NO_TOKEN):
        return self.send(self.instruction(number, accepted), whole_model(self.context.layout, self.weights))

    def adapt(self):
        body = sized(self.config.adapt.model_dump_json().encode()) + whole_model(self.context.layout, self.weights)
        return self.send(self.instruction(action=Action.ADAPT), body)

    def scale_weights(self, factor):
        self.weights = Weights(self.context.initial.vector * factor, self.weights.buffers)
