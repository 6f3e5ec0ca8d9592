"""The attack interface. docs/robustness.md is the guide to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from umbel.attacks.labels import Labels
from umbel.common.config.catalog import Plugin
from umbel.common.errors import UsageError
from umbel.common.plugin_values import named_tensors

if TYPE_CHECKING:
    from umbel.strategies.aggregators.cohort import Cohort


@dataclass(frozen=True)
class AttackRound:
    """What an attack's methods know of a faulty site's round or, in `collude`, of the round as a whole.

    Attributes:
        round: The round, from 1.
        site: The site's name. It is empty in `collude`.
        weights: The global weights, as one flat vector.
        named: A function from such a vector to a view of each parameter in it, under that parameter's name.
        generator: Random numbers that follow from the run's seed, the round and the site.
        state: Named tensors that you put here are here again in the next round, after a resume too. Each faulty site
            has its own, and `collude` has one for all the sites.
        labels: The class of each training example. It is None in `collude`.
        faulty: In `collude`, the number of faulty sites in the round.
    """

    round: int
    site: str
    weights: Tensor
    named: Callable[[Tensor], dict[str, Tensor]]
    generator: torch.Generator
    state: dict[str, Tensor]
    labels: Labels | None = None
    faulty: int = 0


@dataclass(frozen=True)
class AttackEvaluation:
    """What an attack may use to measure its success.

    Attributes:
        model: The global model after the round.
        labels: The class of each example of the server's test split.
        score: A function that returns the task's metrics on some of those examples. It takes their indices, and a
            function `change(batch, indices)` that alters each batch first.
    """

    model: nn.Module
    labels: Labels
    score: Callable[[Tensor, Callable[[Any, Tensor], Any]], Mapping[str, float]]


class Attack(Plugin):
    """What a simulation's faulty sites do, beside any algorithm and aggregator.

    A subclass's fields are its keys under `[faults]`. It writes any of `poison`, `spoil` and `collude`, and
    `metrics` to measure how well the attack works.

    Example:
        class Lazy(umbel.Attack):
            def spoil(self, update, current):
                return torch.zeros_like(update)

    Attributes:
        keeps_state: Whether faulty sites store `AttackRound.state` between rounds. An attack that never uses that state
            can turn this off, so that the sites write no file for it.
        metric_prefix: What the names from `metrics` get in front of them in metrics.jsonl.
    """

    keeps_state: ClassVar[bool] = True
    metric_prefix: ClassVar[Literal["attack_", "backdoor_"]] = "attack_"

    def __setattr__(self, name: str, value: Any) -> None:
        raise state_on_self(type(self), name)

    def poison(self, batch: Any, indices: Tensor, current: AttackRound) -> Any:
        """Return the batch that a faulty site trains on in place of `batch`. Don't change its tensors in place.

        Args:
            batch: A training batch, as the task's `batch` made it.
            indices: The positions of its examples in the training data.
            current: The site's round.
        """
        return batch

    def spoil(self, update: Tensor, current: AttackRound) -> Tensor:
        """Return what a faulty site sends in place of its update. Compression comes after this.

        Args:
            update: The change in the weights after training, with any clipping and noise, as one flat vector.
            current: The site's round.
        """
        return update

    def collude(self, honest: "Cohort", current: AttackRound) -> Tensor:
        """Return the one update that all the round's faulty sites send, knowing the honest sites' updates.

        Args:
            honest: The honest sites' updates, of which there is at least one. Iterate over them to get flat vectors.
            current: The round.
        """
        raise NotImplementedError

    def metrics(self, evaluation: AttackEvaluation) -> Mapping[str, float]:
        """Return named numbers to log as `attack_NAME`, in each round in which the server scores its test split.

        Args:
            evaluation: The global model, and a way to score it on altered test examples.
        """
        return {}

    def require_labels(self, labels: Labels) -> None:
        """Raise `umbel.UsageError` if the attack can't work with the training data. Umbel calls this before round 1.

        Args:
            labels: The class of each training example.
        """

    @property
    def poisons(self) -> bool:
        return type(self).poison is not Attack.poison

    @property
    def spoils(self) -> bool:
        return type(self).spoil is not Attack.spoil

    @property
    def colludes(self) -> bool:
        return type(self).collude is not Attack.collude

    def checked(self, method: str, update: Any, current: AttackRound) -> Tensor:
        """Return the vector that `spoil` or `collude` gave, after checking its shape and the attack's state.

        Umbel calls this method, and a subclass leaves it alone.

        Args:
            method: "spoil" or "collude", for the error message.
            update: What that method returned.
            current: What that method was given.
        """
        name = type(self).__name__
        if not (isinstance(update, Tensor) and update.shape == current.weights.shape):
            raise UsageError(f"{name}.{method} must return a vector like the update.", code="not-a-vector")
        current.state.update(named_tensors(current.state, f"{name}'s current.state", current.weights.device))
        return update.detach().to(current.weights)


def state_on_self(kind: type[Attack], attribute: str) -> UsageError:
    """Return the error for an attack that keeps state in one of its own attributes."""
    return UsageError(
        f"{kind.__name__}'s self.{attribute} would be shared by a process's sites, and lost on a resume. "
        "Keep it as tensors in current.state.",
        code="state-on-self",
    )
