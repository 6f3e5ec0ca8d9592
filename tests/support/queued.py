"""A coordinator's real queue, dispatcher and commands over hospitals in this process, with no Flower between them."""

import contextlib
import itertools
import time
from pathlib import Path
from types import SimpleNamespace

from umbel.common.errors import UmbelError
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.dispatcher import Dispatcher
from umbel.server.folder import RunFolder
from umbel.transport.flower.control import FlowerRun

COORDINATOR = Path("federation/coordinator")


class Service:
    """Stands in for the SuperLink. When a command polls, `before_step` is called and the dispatcher takes a step."""

    def __init__(self, monkeypatch, hospitals):
        self.hospitals = hospitals
        self.folder = CoordinatorFolder(COORDINATOR)
        self.control = self
        self.starts = 1
        self.flower_runs = []
        self.before_step = lambda: None
        self.dispatcher = Dispatcher(self, restarts=0)
        self._ids = itertools.count(1)
        monkeypatch.setattr(CoordinatorFolder, "control", lambda *_: self)
        monkeypatch.setattr("umbel.deployment.submission.require_serving", lambda _: None)
        monkeypatch.setattr("umbel.deployment.run_queue.RunQueue.is_served", lambda _: True)
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: self.step())
        monkeypatch.setattr("umbel.deployment.submission.time", clock)

    def step(self):
        self.before_step()
        self.dispatcher.step()

    def start(self, app, run_config):
        number = next(self._ids)
        self.flower_runs.append(
            FlowerRun(number, run_config["out"], f"2030-01-01T00:00:{number:02}", True, "completed")
        )
        with contextlib.suppress(UmbelError):
            self.hospitals.work(RunFolder(Path(run_config["out"])), run_config["job"])
        return number

    def runs(self, run=None):
        return [each for each in self.flower_runs if run in (None, each.id)]

    def nodes(self):
        return []

    def stop_runs(self, folder=None):
        pass

    def close(self):
        pass
