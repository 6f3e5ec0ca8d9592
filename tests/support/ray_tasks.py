"""Tasks that misbehave in a Ray worker, and nowhere else."""

import itertools
import os
import subprocess
import time
from pathlib import Path

from .tasks import Stackable

_CALLS = itertools.count(1)


class CutOff(Stackable):
    """On a node whose environment names a `LINK`, takes that link down in mid-training, and then never finishes.

    The file `cut-off` then has the worker's process id.
    """

    def loss(self, model, batch):
        if (link := os.environ.get("LINK")) and next(_CALLS) == 5:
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
