"""The server's side of training under secure aggregation, which decodes each round's integer sum into a mean update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.algorithms import ServerRound, Tensors
from umbel.common.errors import UsageError, WireError
from umbel.common.model.layout import Weights
from umbel.common.model.nested import to_device
from umbel.common.round import Contribution, Member, Summands
from umbel.common.storage.state import State
from umbel.common.wire.frames import STEPS
from umbel.privacy.secure_sum.numbers import WIDE, read_total
from umbel.privacy.secure_sum.scales import Scale
from umbel.queries.train import Train
from umbel.queries.train.summands import Others, UpdateSummands
from umbel.server.sites.federation import Federation
from umbel.server.sites.recorder import Event, Participation
from umbel.strategies.learners.training import Training
from umbel.strategies.learners.update_sums import UpdateSum
from umbel.tasks.lora import in_turn


class MaskedTrain(Train):
    """The request that asks sites to train and to send their updates as masked integers, for secure aggregation.

    Attributes:
        outline: Placeholders with the lengths and bit widths of each site's integers.
        parameters: The integers' format and the codec's shared state, which the sites are sent.
    """

    outline: Summands
    parameters: bytes

    def summands(self) -> Summands:
        return self.outline

    def sum_parameters(self) -> bytes:
        return self.parameters


class MaskedUpdateSum(UpdateSum):
    """A round's mean update and training metrics under secure aggregation, which `decode` gets from the integer sum."""

    def __init__(
        self,
        federation: Federation,
        server: ServerRound,
        decode: Callable[[Contribution, "MaskedUpdateSum"], tuple[Tensor, Others] | None],
    ) -> None:
        super().__init__(federation, server)
        self._decode = decode
        self._steps = math.nan
        self.extra_metrics["wrapped"] = 0

    def add(self, contribution: Contribution) -> None:
        if (decoded := self._decode(contribution, self)) is None:
            return
        self._delta, self._others = [decoded[0]], decoded[1]
        self.used = [Participation(site, None, 0) for site in contribution.sites]
        self.weight = round(self._others.weight)
        if self._others.lost_state:
            self.lost_state = ["a site"]
        metrics = dict(self._others.metrics)
        self._steps = metrics.pop(STEPS, math.nan)
        self._means.add(metrics, 1)

    def delta(self) -> Tensor:
        return self._delta.pop()  # so that the caller can free it

    def buffer_changes(self) -> Tensor | None:
        return self._others.buffer_changes

    def means(self) -> Tensors:
        return self._others.terms


@dataclass
class SumTurn:
    """The secure sums of the rounds that train one portion of the weights. Another portion's differ in size and scale.

    Attributes:
        summands: The layout of the sum.
        scale: Picks the width and the step of the integers for each round.
        shared: The state that the codec shares with all the sites.
    """

    summands: UpdateSummands
    scale: Scale
    shared: Tensors


class MaskedTraining(Training):
    """The server's end of training under secure aggregation, where it sees only the sum of each round's updates.

    Each sum also sets the next round's fixed-point format, and the state that the codec shares with all the sites.

    Args:
        turns: The sums of each of the turns that the rounds take.
        divisor: What the sum of the updates is divided by, beside the sum of the sites' weights.
    """

    def __init__(self, federation: Federation, turns: Sequence[SumTurn], divisor: float) -> None:
        super().__init__(federation, taps=())
        self._turns = turns
        self._divisor = divisor
        self._everyone = 0

    def begin_round(self, number: int, members: Sequence[Member]) -> None:
        super().begin_round(number, members)
        self._everyone = len(members)

    def query(self, number: int) -> Train:
        federation = self._federation
        query = MaskedTrain(federation, number, federation.downlink.reference, self.broadcast)
        turn = in_turn(self._turns, number)
        used = turn.scale.format()
        query.outline = turn.summands.outline(used)
        query.parameters = turn.summands.pack_parameters(used, turn.shared)
        return query

    def new_sum(self, number: int) -> MaskedUpdateSum:  # type: ignore[override]
        return MaskedUpdateSum(self._federation, self._server_round(number), self._decode)

    def step(self, weights: Weights, total: UpdateSum, *, share: float = 1.0) -> Weights:
        """Return the next global weights, after working out the total aggregation weight of all the run's sites.

        Secure aggregation hides each site's weight, so the total is known only once a sum has included every site.
        Until then the missing sites count as average ones, and an algorithm that needs the exact total, such as
        SCAFFOLD, resets its state in each round.
        """
        if len(total.used) == self._everyone:
            self._summed_weight = total.weight
        self._total_weight = self._summed_weight or total.weight * self._everyone / len(total.used)
        if not self._summed_weight and self._federation.plan.weighting == "examples":
            self._broken = "no sum has yet had all the sites, whose total weight it needs"
        return super().step(weights, total, share=share)

    def state(self) -> State:
        first, *later = ({"scale": turn.scale.state, "shared": turn.shared} for turn in self._turns)
        return {**super().state(), "secure": first, "secure_later_turns": later}

    def restore(self, state: State) -> None:
        super().restore(state)
        for turn, saved in zip(self._turns, [state["secure"], *state.get("secure_later_turns", [])], strict=True):
            turn.scale.state = saved["scale"]
            turn.shared = to_device(saved["shared"], self._context.device)

    def _decode(self, contribution: Contribution, into: MaskedUpdateSum) -> tuple[Tensor, Others] | None:
        """Decode a secure sum's integers into the mean update and the other results, such as training metrics.

        Return None if the sum overflowed its modulus too badly to be used.
        """
        total = read_total([each.numpy() for each in contribution.parts["total"].values()])
        turn = in_turn(self._turns, into.server.round)
        used = turn.scale.format()
        if total.wrapped and used.bits == WIDE.bits:
            raise WireError("a site's numbers are too large for it, or its bytes are wrong; try a lower train.lr")
        is_usable = turn.scale.observe(total)
        if total.wrapped:
            into.extra_metrics["wrapped"] = 1
            outcome = "it is used with those few entries wrong" if is_usable else "the round counts as empty"
            detail = f"the sum didn't fit its modulus, so {outcome}, and the next round has more room"
            self._federation.recorder.notify(Event(into.server.round, "wrapped", "", detail))
        if not is_usable:
            return None
        others = turn.summands.read_others(total.others, sites=len(contribution.sites))
        reference = self._federation.downlink.reference
        mapping = turn.summands.round_map(into.server.round, reference, turn.shared)
        mean = mapping.unrotate(torch.from_numpy(total.update * (used.step / (others.weight * self._divisor))))
        delta = mapping.lift(mean)
        if delta.shape != reference.vector.shape:
            problem = f"{type(mapping.codec).__name__}.lift must return a vector like the update."
            raise UsageError(problem, code="not-a-vector")
        turn.shared = turn.summands.next_shared(mapping, mean)
        return delta, others
