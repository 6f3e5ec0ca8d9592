"""Tasks as a user would write them, small enough to train in milliseconds."""

import contextlib
import itertools
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import umbel

WIDTH, CLASSES = 12, 3
SECRET = "patient Jane Roe"


class Tied(nn.Module):
    """Two layers with one weight, around BatchNorm, and a mask that holds an infinity."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.second, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.second.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0.0, float("-inf")]))

    def forward(self, inputs):
        return self.head(self.second(self.norm(self.first(inputs)).tanh()).tanh())


_BATCHES = itertools.count()


class Blobs(umbel.Task):
    """Three Gaussian blobs. Provider N holds the same records however many providers there are."""

    continuous_inputs: ClassVar[bool] = True
    headline: ClassVar[str] = "accuracy"

    model: str = "mlp"
    dtype: str = "float32"
    groups: int = 24
    each: int = 10
    width: int = 16
    nan_groups: tuple[int, ...] = ()
    raising_groups: tuple[int, ...] = ()

    def build_model(self):
        layers = [nn.Linear(WIDTH, self.width), nn.Tanh(), nn.Linear(self.width, CLASSES)]
        if self.model == "dropout":
            layers.insert(1, nn.Dropout(0.3))
        model = Tied() if self.model == "tied" else nn.Sequential(*layers)
        if self.model == "frozen":
            model[0].requires_grad_(False)
        return model.to(getattr(torch, self.dtype))

    def site_only(self, model):
        return ["2.bias"] if self.model == "personal" else []

    def load(self, split):
        groups = range(self.groups) if split == "train" else range(10_000, 10_012)
        inputs, labels, owners = (torch.cat(column) for column in zip(*map(self._records, groups), strict=True))
        dataset = TensorDataset(inputs.to(getattr(torch, self.dtype)), labels, owners)
        return umbel.Data(dataset, labels=labels, providers=owners, sites=[f"clinic {n % 3}" for n in owners.tolist()])

    def loss(self, model, batch):
        if self.raising_groups and set(batch[2].tolist()) & set(self.raising_groups):
            raise ValueError(f"bad record of {SECRET}")
        loss = cross_entropy(model(batch[0]).float(), batch[1])
        return {"loss": loss, "half": loss / 2}

    def logits(self, model, batch):
        return model(batch[0])

    def score(self, model, batch):
        logits = model(batch[0]).float()
        return {"loss": cross_entropy(logits, batch[1]), "accuracy": (logits.argmax(1) == batch[1]).float().mean()}

    def synthetic_shape(self):
        return umbel.SyntheticShape((WIDTH,), CLASSES)

    def _records(self, group):
        generator = torch.Generator().manual_seed(group)
        labels = torch.randint(CLASSES, (self.each,), generator=generator)
        inputs = torch.randn(self.each, WIDTH, generator=generator) + 2.5 * torch.eye(CLASSES, WIDTH)[labels]
        return inputs * (torch.nan if group in self.nan_groups else 1), labels, torch.full((self.each,), group)


class Stackable(Blobs):
    def stackable(self):
        return True


class Tokens(Blobs):
    continuous_inputs: ClassVar[bool] = False


class Gated(Blobs):
    """Holds up training while the site's own folder has a file named `hold`, and says so in `holding`.

    Each step also takes the seconds that a file named `pause` holds.
    """

    def loss(self, model, batch):
        if self.path and (self.path / "pause").exists():
            time.sleep(float((self.path / "pause").read_text()))
        while self.path and (self.path / "hold").exists():
            (self.path / "holding").write_text(str(os.getpid()))
            time.sleep(0.05)
        return super().loss(model, batch)

    def build_model(self):
        other = self.path and Path(self.path, "other-model").exists()
        return nn.Linear(WIDTH, CLASSES) if other else super().build_model()


class Threaded(Blobs):
    """Asks for threads, and uses them, wherever its model is built."""

    def build_model(self):
        torch.set_num_threads(2)
        torch.ones(1000, 1000).square()
        return super().build_model()


class Forkable(Blobs):
    fork_safe: ClassVar[bool] = True


class Mortal(Blobs):
    """While a file named `doom` exists, the first worker to take a 12th batch removes it and is killed."""

    parent: int

    def batch(self, examples, indices, *, training):
        if os.getppid() == self.parent and next(_BATCHES) == 12:
            with contextlib.suppress(FileNotFoundError):
                (self.path / "doom").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().batch(examples, indices, training=training)


class Seeking(Blobs):
    """Its data keeps a file open, whose byte N is N. Processes that shared its position would read the wrong ones."""

    def load(self, split):
        data = super().load(split)
        return umbel.Data(_Sought(data.examples, self.path.open("rb", buffering=0)), labels=data.labels)


class _Sought:
    def __init__(self, examples, file):
        self._examples = examples
        self._file = file

    def __len__(self):
        return len(self._examples)

    def __getitem__(self, index):
        self._file.seek(index)
        time.sleep(0.001)
        return self._examples[self._file.read(1)[0]]


class Talkative(Blobs):
    """Prints, logs to a logger of its own, and exits if it is told to."""

    status: int = 0

    def loss(self, model, batch):
        print("step", end=" ")
        logging.getLogger("talkative").warning("loss")
        if self.status:
            sys.exit(self.status)
        return super().loss(model, batch)


class Canaries(umbel.Task):
    """Each unit that is present pushes its own coordinate as hard as it can, and no other."""

    count: int

    def build_model(self):
        model = nn.Linear(self.count, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def load(self, split):
        present = torch.arange(0, self.count, 2)
        return umbel.Data(TensorDataset(present), providers=present)

    def loss(self, model, batch):
        return -1000 * model.weight[0, batch[0]].sum()
