"""FedPer (Arivazhagan et al. 2019): sites share the model's body, and each trains its own head along with it."""

from collections.abc import Collection
from typing import ClassVar

from pydantic import Field
from torch import nn

import umbel


class FedPer(umbel.Algorithm):
    """Personalised FedAvg: each site keeps its own last layers (the head), and only the other layers are averaged."""

    name: ClassVar[str] = "fedper"

    head: tuple[str, ...] | None = Field(None, description="The head's modules, by name. Unset: the task's head.")

    def site_only(self, model: nn.Module, task: umbel.Task) -> Collection[str]:
        return task.head(model) if self.head is None else self.head
