"""A real site's host, spoken to in bytes as a server would."""

from dataclasses import replace
from pathlib import Path

import torch

from umbel import assembly
from umbel.client.environment import Environment
from umbel.client.policy.timing import Stopwatch
from umbel.client.request import Request
from umbel.client.runtime import ClientRuntime
from umbel.client.settings import Policy, pooled_settings
from umbel.common.model.layout import digest
from umbel.common.wire.frames import NO_TOKEN, Action, Instruction, Reply
from umbel.experiment import load_experiment, make_plan
from umbel.server.sites.downlink import Downlink
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext

from .hospitals import TRUSTING
from .runs import blobs


class Line:
    """One site that holds all of the task's data, and enough of a server to instruct it."""

    def __init__(self, changes=None, *, policy=None, run="0" * 16, state="state", forged=None):
        self.config = load_experiment(blobs(changes)).config
        own = {"pooled": False, "policy": Policy(**TRUSTING | (policy or {}))}
        self.settings = pooled_settings(self.config, Path(state).resolve()).model_copy(update=own)
        self.plan = make_plan(self.config, run)
        self.plan = forged(self.plan) if forged else self.plan
        self.context = ModelContext(self.config, torch.device("cpu"))
        self.components = Components(self.context)
        self.downlink = Downlink(self.components, self.context.initial)
        self.sent = []
        self.restart()

    def restart(self):
        self.runtime = ClientRuntime(self.settings)

    def session(self, **settings):
        own = self.settings.model_copy(update=settings)
        return assembly.open_session(assembly.admitted_run(self.plan, own), Environment(own), Stopwatch())

    def instruction(self, number=1, accepted=NO_TOKEN, action=Action.TRAIN):
        return Instruction(
            action, digest([self.plan.model_dump_json().encode()]), number, self.downlink.digest, accepted
        )

    def send(self, instruction, body=None):
        self.sent += self.runtime.answer([Request("hospital", instruction.encode(), body or self.downlink.body())])
        return Reply.decode(self.sent[-1])

    def join(self):
        return self.send(replace(self.instruction(0), action=Action.JOIN), self.plan.model_dump_json().encode())

    def train(self, number=1, accepted=NO_TOKEN):
        return self.send(self.instruction(number, accepted))

    def decode(self, reply, number=1):
        return self.components.uplink.codec.decode(
            reply.payload, self.components.uplink.context(self.downlink.reference, number=number)
        )
