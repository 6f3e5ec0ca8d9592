"""FedRep (Collins et al. 2021): a site fits its own head to the shared body, and then trains the body under it."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from pydantic import Field
from torch import nn

import umbel


class FedRep(umbel.Algorithm):
    """Personalised FedAvg: each round a site first trains its private last layers, and then the shared layers."""

    name: ClassVar[str] = "fedrep"

    head: tuple[str, ...] | None = Field(None, description="The head's modules, by name. Unset: the task's head.")
    head_epochs: int = Field(2, ge=1, le=10**6, description="Passes that train the head, before the body's steps.")

    def site_only(self, model: nn.Module, task: umbel.Task) -> Collection[str]:
        return task.head(model) if self.head is None else self.head

    def phases(self) -> Sequence[umbel.Phase]:
        return [umbel.Phase("site_only", epochs=self.head_epochs), umbel.Phase("shared")]
