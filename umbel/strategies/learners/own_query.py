"""The server's end of a user's `umbel.Query`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.errors import RunError
from umbel.common.model.layout import Weights
from umbel.common.model.nested import to_device
from umbel.common.plugin_values import named_numbers, named_tensors
from umbel.common.round import Member
from umbel.common.seeding import seeded_globals
from umbel.common.storage.state import State
from umbel.common.wire.binary import all_finite
from umbel.queries.interface import Query, QueryServer, Tensors
from umbel.queries.own import TRAINING, OwnQuery, declared_parts
from umbel.server.sites.federation import Federation
from umbel.strategies.learners.base import ServerLearner, TensorSum


class AnswerSum(TensorSum):
    """The sum of a round's answers to a user's query.

    Args:
        server: What the query's methods are given in this round. Its `metrics` go into the round's metrics.
        source: The name of those metrics in an error message.
    """

    def __init__(self, server: QueryServer, source: str) -> None:
        super().__init__()
        self.server = server
        self._source = source

    def metrics(self) -> dict[str, float]:
        loss, examples = self.total.tensors[TRAINING].tolist() if TRAINING in self.total.tensors else (0, 0)
        training = {"train_loss": float(f"{loss / examples:.7g}")} if examples > 0 else {}
        return training | named_numbers(self.server.metrics, self._source, "query_")


class OwnQueryLearner(ServerLearner):
    """The server's side of a user's `umbel.Query`, which calls its `start`, `ask` and `finish` and keeps its state."""

    def __init__(self, federation: Federation, own: Query) -> None:
        self._federation = federation
        self._context = federation.components.context
        self._own = own
        self._name = type(own).__name__
        self._declared = declared_parts(own, self._context)
        self._guard = AttributeGuard(own, "Return it from finish, as part of the state.")
        self._state: Tensors | None = None

    def begin_round(self, number: int, members: Sequence[Member]) -> None:
        self._server = QueryServer(round=number, task=self._context.task, model=self._context.model)
        if self._state is None:
            self._state = self._call("start", self._federation.downlink.reference, self._server)

    def query(self, number: int) -> OwnQuery:
        asked = self._call("ask", self._federation.downlink.reference, self._copied_state(), self._server)
        return OwnQuery(number, self._federation.current_model, asked, self._declared)

    def new_sum(self, number: int) -> AnswerSum:
        return AnswerSum(self._server, f"{self._name}'s server.metrics")

    def step(self, weights: Weights, total: AnswerSum) -> Weights:
        context = self._context
        sums = {name: total.total.tensors[name].to(context.device, like.dtype) for name, like in self._declared.items()}
        server = replace(self._server, sites=total.total.sites)
        state = self._call("finish", weights, self._copied_state(), sums, server)
        following = context.layout.read(context.model)
        if not all_finite(following.vector):
            raise RunError(f"{self._name}.finish left weights that are not finite.", code="not-finite")
        if undefined := [name for name, tensor in state.items() if tensor.isnan().any()]:
            raise RunError(f"{self._name}.finish gave NaN in {undefined[0]!r}, as 0 / 0 would.", code="not-finite")
        self._state = state
        return following

    def results(self) -> dict[str, Tensors]:
        return {"query": self._state} if self._state else {}

    def state(self) -> State:
        return {"query": self._state}

    def restore(self, state: State) -> None:
        self._state = to_device(state["query"], self._context.device)

    def _copied_state(self) -> Tensors:
        return {name: tensor.clone() for name, tensor in (self._state or {}).items()}

    def _call(self, method: str, weights: Weights, *arguments: Any) -> Tensors:
        """Load `weights` into the model, call a `method` of the user's `umbel.Query`, and return its named tensors."""
        context = self._context
        context.layout.write(context.model, weights)
        context.model.eval()
        with seeded_globals(context.config.seed, self._server.round, method, device=context.device):
            result = getattr(self._own, method)(*arguments)
        self._guard.check()
        return named_tensors(result, f"What {self._name}.{method} returns", context.device)
