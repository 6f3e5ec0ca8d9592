"""From the integers of a secure sum to a round's means, with the state that this keeps at the server."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.algorithms import Tensors
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError, WireError
from umbel.common.model.layout import Weights
from umbel.common.model.nested import to_device
from umbel.common.storage.state import State
from umbel.common.wire.frames import STEPS
from umbel.privacy.secure_sum.numbers import WIDE, Total
from umbel.privacy.secure_sum.scales import GaussianScale, NoiseScale, PeakScale, Scale
from umbel.privacy.units.distributed import DistributedPrivacy
from umbel.server.sites.recorder import Participation
from umbel.strategies.aggregate import RoundAggregate
from umbel.tasks.context import ModelContext
from umbel.tasks.summands import Others, Summands


class SecureAggregate(RoundAggregate):
    """A round's means, of which no site's part is known. It is empty until `fill` is called."""

    wrapped = False
    _steps: float | None = None

    def fill(self, sites: Sequence[str], delta: Tensor, others: Others) -> None:
        self._delta = [delta]
        self._others = others
        self.used = [Participation(site, None, 0) for site in sites]
        self.weight = round(others.weight)
        self.lost_state = ["a site"] * others.lost_state
        self._steps = others.metrics.get(STEPS)
        self._metrics.add({name: value for name, value in others.metrics.items() if name != STEPS}, 1)

    def delta(self) -> Tensor:
        return self._delta.pop()

    def buffer_changes(self) -> Tensor | None:
        return self._others.buffer_changes

    def means(self) -> Tensors:
        return self._others.terms

    def _figures(self) -> dict[str, float]:
        return {"wrapped": int(self.wrapped)}

    def _local_steps(self) -> int | None:
        return None if self._steps is None else round(self._steps)


class SumDecoder:
    """Holds the scale and the codec's shared state, which each round's sum moves on."""

    def __init__(self, config: Config, context: ModelContext) -> None:
        self._context = context
        self.summands = Summands(context, weighted=config.strategy.weighting == "examples")
        self.shared = self.summands.first_shared
        self.scale = _scale(config, context, self.summands.size)

    def read(self, total: Total, sites: Sequence[str], reference: Weights, aggregate: SecureAggregate) -> None:
        """Fill `aggregate` with the round's means, unless the sum has wrapped too badly to be used."""
        used = self.scale.format()
        if total.wrapped and used.bits == WIDE.bits:
            raise WireError("a site's numbers are too large for it, or its bytes are wrong; try a lower train.lr")
        aggregate.wrapped = total.wrapped
        if not self.scale.observe(total):
            return
        others = self.summands.read_others(total.others, sites=len(sites))
        privacy = self._context.privacy
        divisor = others.weight * (privacy.divisor if privacy.shares_noise else 1)
        mapping = self.summands.round_map(aggregate.server.round, reference, self.shared)
        mean = mapping.unrotate(torch.from_numpy(total.update * (used.step / divisor)))
        delta = mapping.lift(mean)
        if delta.shape != reference.vector.shape:
            raise UsageError(f"{type(mapping.codec).__name__}.lift must return a vector like the update.")
        aggregate.fill(sites, delta, others)
        self.shared = self.summands.next_shared(mapping, mean)

    def state(self) -> State:
        return {"scale": self.scale.state, "shared": self.shared}

    def restore(self, state: State) -> None:
        self.scale.state = state["scale"]
        self.shared = to_device(state["shared"], self._context.device)


def _scale(config: Config, context: ModelContext, size: int) -> Scale:
    bits = config.secure_aggregation.bits
    if isinstance(context.privacy, DistributedPrivacy):
        return NoiseScale(context.privacy.format(size))
    if not context.uplink.codec.lossy:
        return PeakScale(bits or 32)
    return GaussianScale(
        bits or 6 + math.ceil(math.log2(config.clients.cohort) / 2),
        weighted=config.strategy.weighting == "examples",
        tolerant=not context.algorithm.algorithm.coupled_state,  # the sites' states know nothing of a wrap
    )
