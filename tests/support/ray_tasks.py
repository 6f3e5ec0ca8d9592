"""Tasks that misbehave in a Ray worker, and nowhere else."""

import itertools
import os
import subprocess
import time
from pathlib import Path

from .tasks import Stackable

_CALLS = itertools.count(1)


class CutOff(Stackable):
    """On a node whose environment names a `LINK_TO_CUT`, takes that link down once a round is logged, and hangs.

    The task's folder has the run in `run`, and gets the worker's process id in `cut-off`.
    """

    def loss(self, model, batch):
        if (link := os.environ.get("LINK_TO_CUT")) and Path(self.path, "run/metrics.jsonl").exists():
            subprocess.run(["ip", "link", "set", link, "down"], check=True)
            Path(self.path, "cut-off").write_text(str(os.getpid()))
            time.sleep(1000)
        return super().loss(model, batch)


class Doomed(Stackable):
    """A Ray worker dies at its fifth loss if it can remove the file `doom`."""

    def loss(self, model, batch):
        if "RAY_RAYLET_PID" in os.environ and next(_CALLS) == 5 and Path(self.path, "doom").exists():
            Path(self.path, "doom").unlink()
            os._exit(1)
        return super().loss(model, batch)


class Reordered(Stackable):
    """A Ray worker finds as many examples as the server does, in another order."""

    def _records(self, group):
        return super()._records(self.groups - 1 - group if "RAY_RAYLET_PID" in os.environ else group)
