"""Hospitals with a pinned roster, and a server that takes them through a secure sum as it pleases."""

from pathlib import Path

import torch

from umbel.client.settings import read_site_file
from umbel.client.site import Site
from umbel.common.model.layout import digest
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.details import Greeting
from umbel.common.wire.frames import Action, Instruction, Reply, Status
from umbel.deployment.identities import identity_line
from umbel.experiment import load_experiment, make_plan
from umbel.privacy.secure_sum.collector import Collector, read_signed_keys
from umbel.privacy.secure_sum.fixed_point import blocks_for
from umbel.privacy.secure_sum.keys import Scope
from umbel.privacy.secure_sum.messages import Attempt, encode_round_keys
from umbel.privacy.secure_sum.numbers import Format
from umbel.privacy.secure_sum.roster import IdentityRoster
from umbel.queries.train.summands import UpdateSummands
from umbel.server.sites.downlink import whole_model
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext

from .hospitals import study, write_hospital

SECURE = {"secure_aggregation.enabled": True}
DISTRIBUTED = SECURE | {"privacy.noise": "distributed"}
NAMES = ["a", "b", "c", "d"]
DEMANDS = {"secure_aggregation": True, "roster_path": "../roster.toml"}


def write_peers(policy=DEMANDS, names=NAMES):
    files = [write_hospital(name, policy) for name in names]
    lines = [identity_line(read_site_file(file)) for file in files]
    IdentityRoster(sites=dict(line.split("=") for line in lines)).write(Path("roster.toml"))
    return files


class Liar:
    """Each step's method does what an honest server would, unless its arguments say otherwise.

    The threshold is 3 of the 4 sites. With `restarts`, every message finds a site that has just been started.
    """

    def __init__(self, files, changes=None, *, restarts=False, run="0" * 16, forged=None):
        self.files = {file.parent.name: file for file in files}
        self.restarts = restarts
        self.sites = {name: Site(file) for name, file in self.files.items()}
        table = study({"clients.count": len(files), "privacy.unit": "none", **SECURE} | (changes or {}))
        self.config = load_experiment(table).config
        self.plan = make_plan(self.config, run).model_copy(update=forged).model_dump_json().encode()
        self.context = ModelContext(self.config, torch.device("cpu"))
        self.components = Components(self.context)
        rotated = self.components.uplink.codec.lossy or self.context.privacy.shares_noise
        weighted = self.config.strategy.weighting == "examples"
        self.summands = UpdateSummands(self.components, weighted=weighted, rotated=rotated)
        self.format = Format(32, 2.0**-20)
        self.signed_keys = {}
        for name in self.files:
            greeting = self.good(name, Instruction(Action.JOIN, digest([self.plan])), self.plan)
            told = Greeting.decode(greeting).introduction
            self.scope = Scope(run, told.roster)
            self.signed_keys[name] = read_signed_keys(bytes.fromhex(told.signed_keys), name, self.scope)

    def send(self, name, instruction, body):
        if self.restarts:
            self.sites[name] = Site(self.files[name])
        return Reply.decode(self.sites[name].answer(instruction.encode(), body))

    def good(self, name, instruction, body):
        reply = self.send(name, instruction, body)
        assert reply.status is Status.OK, reply.reason
        return bytes(reply.payload)

    def instruction(self, action, **fields):
        return Instruction(**{"action": action, "plan": digest([self.plan]), "round": 1} | fields)

    def attempt(self, number=1, signed_keys=None):
        fields = {"plan": digest([self.plan]), "round": 1, "threshold": self.config.secure_aggregation.threshold}
        return Attempt(scope=self.scope, number=number, sites=signed_keys or list(self.signed_keys.values()), **fields)

    def round_keys(self, number=1, names=None):
        self.collector = Collector(self.attempt(number))
        for name in names or self.files:
            keys = self.good(name, self.instruction(Action.ROUND_KEYS), self.collector.attempt.encode())
            self.collector.take_round_keys(name, keys)

    def training(self, *, round_keys=None, weights=None, used=None, **fields):
        """Return an instruction to train and its body."""
        weights = weights or self.context.initial
        model = self.context.layout.digest(weights)
        parts = encode_round_keys(round_keys or self.collector.round_keys)
        parts += self.summands.pack_parameters(used or self.format, self.summands.first_shared)
        self.envelope = Broadcast(model=model, epoch=self.collector.attempt.number, parts=parts)
        body = self.envelope.wrap(whole_model(self.context.layout, weights))
        return self.instruction(Action.TRAIN, model=self.envelope.digest, **fields), body

    def inputs(self, names=None):
        message = self.training()
        self.collector.expect_inputs(
            [self.envelope.model, self.envelope.parts], blocks_for(self.summands.outline(self.format))
        )
        self.masked = {name: self.good(name, *message) for name in names or self.files}
        for name, masked in self.masked.items():
            self.collector.take_input(name, masked)

    def agreement(self, names=None):
        for name in names or self.masked:
            signature = self.good(name, self.instruction(Action.AGREE), self.collector.to_agree(name))
            self.collector.take_signature(name, signature)

    def total(self, names=None):
        for name in names or self.masked:
            shares = self.good(name, self.instruction(Action.UNMASK), self.collector.to_unmask(name))
            self.collector.take_shares(name, shares)
        return self.collector.total()
