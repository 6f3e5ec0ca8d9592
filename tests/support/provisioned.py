"""Provisioned hospitals in this process, set up as the tutorial says, under the coordinator's own ServerApp code."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import umbel
from umbel.client.policy.approvals import Approvals
from umbel.common.config.overrides import apply_overrides
from umbel.common.model.layout import digest
from umbel.common.wire.frames import Action, Instruction, Reply
from umbel.experiment import load_experiment, make_plan, read_experiment
from umbel.server.app import work
from umbel.server.evaluator import new_run
from umbel.server.statistics import survey_sites

from .hospitals import HospitalTransport, edit

NAMES = ("east", "north", "south")
COLUMNS = ("age", "chol", "sex", "disease")
CHOSEN = {"policy.unit": "none", "policy.approval": False}
IN_THE_CLEAR = {"policy.secure_aggregation": None, "policy.roster_path": None, "policy.min_peers": None}


def patients(count=200, seed=0):
    generator = np.random.default_rng(seed)
    age = generator.integers(30, 90, count)
    chol = generator.integers(150, 350, count)
    ill = generator.random(count) < 1 / (1 + np.exp(-(age - 60) / 10))
    return pd.DataFrame(
        {"age": age, "chol": chol, "sex": generator.choice(["female", "male"], count), "disease": ill.astype(int)}
    )


def study(changes=None):
    """The tutorial's study.toml, at a coordinator with no data."""
    table = {
        "rounds": 2,
        "task": {"name": "tabular", "target": "disease", "site_column": "hospital", "test_share": 0.3},
        "clients": {"count": 3, "partition": "natural"},
        "train": {"lr": 0.05, "weight_decay": 0.01, "batch_size": 16},
        "strategy": {"join_timeout": 1},
        "evaluate": {"every": 0, "sites": True, "central": False},
    }
    return apply_overrides(table, changes or {})


def table_keys(columns=COLUMNS):
    keys = {"task.path": "patients.csv", "task.one_row_per_patient": True, "task.offer": {name: {} for name in columns}}
    return keys | {"allow.tasks": ["tabular"]}


def provision(tables=None, changes=CHOSEN, root="federation"):
    """Provision a site for each table, and make these `changes` in each generated site.toml beside the table's keys."""
    tables = tables or {name: patients(seed=seed) for seed, name in enumerate(NAMES)}
    umbel.provision(root, address="localhost", sites=list(tables))
    files = [Path(root, "sites", name, "site.toml").resolve() for name in tables]
    for file, frame in zip(files, tables.values(), strict=True):
        frame.to_csv(file.with_name("patients.csv"), index=False)
        edit(file, table_keys() | changes)
    return Hospitals(files)


class _Tapped(HospitalTransport):
    def __init__(self, files, messages):
        super().__init__(files)
        self._messages = messages

    def answered(self, message_id, reply):
        self._messages += [self.waiting[message_id].body, reply]
        return super().answered(message_id, reply)


class Hospitals:
    """Each call finds the sites newly started. `messages` has all that has crossed between them and the coordinator."""

    def __init__(self, files):
        self.files = files
        self.messages = []

    def edit(self, changes):
        for file in self.files:
            edit(file, changes)

    def stats(self, experiment):
        return survey_sites(self._transport(), read_experiment(experiment, None).config, None, False)

    def submit(self, experiment, out=None):
        run, _ = new_run(load_experiment(experiment, survey=partial(survey_sites, self._transport())), out)
        run.set_status(sites="real")
        self.work(run)
        return run

    def work(self, run, job=""):
        work(self._transport(), job, str(run.path), "", "")

    def join(self, name, config, *, run="0" * 16):
        plan = make_plan(config, run).model_dump_json().encode()
        return self.send(name, Instruction(Action.JOIN, digest([plan])), plan)

    def send(self, name, instruction, body):
        self.messages.append(self._transport().sites[name].answer(instruction.encode(), body))
        return Reply.decode(self.messages[-1])

    def approve(self):
        """Approve all that is pending, and return how many requests each site had."""
        counts = []
        for file in self.files:
            counts.append(len(requests := Approvals(file.with_name("state")).pending()))
            for request in requests:
                umbel.site(file, approve=request)
        return counts

    def card(self, name):
        (file,) = (file for file in self.files if file.parent.name == name)
        return "\n".join(path.read_text() for path in file.parent.glob("state/models/*/model_card.md"))

    def _transport(self):
        return _Tapped(self.files, self.messages)
