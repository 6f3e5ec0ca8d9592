"""Synchronous rounds (McMahan et al. 2017). docs/architecture.md walks through `play_round`."""

from umbel.common.model.layout import Weights
from umbel.common.storage.state import State
from umbel.server.sites.federation import Federation
from umbel.strategies.base import BaseStrategy, Metrics
from umbel.strategies.learners.base import ServerLearner
from umbel.strategies.selection.selector import Selector


class SyncStrategy(BaseStrategy):
    """Asks a cohort of sites, waits for them all, and takes one step at the server."""

    def __init__(self, federation: Federation, learner: ServerLearner) -> None:
        super().__init__(federation, learner)
        self._selector = Selector(federation)

    def play_round(self, number: int, weights: Weights) -> tuple[Weights, Metrics]:
        federation = self.federation
        learner = self.learner

        # Stop here if the run's privacy budget can't pay for another round.
        federation.budget.begin_round()

        # Make these weights the ones that sites are sent, whole or as compressed patches.
        federation.downlink.publish(number - 1, weights)

        # Find out which sites are connected, and choose the round's cohort among them.
        members = federation.gather(number)
        learner.begin_round(number, members)
        cohort = self._selector.choose(number, learner.candidates(number, members))

        # Ask the cohort. Each site pays for its answer, trains, takes its update through the stages and passes it
        # through its disclosure gate. The answers are added up as they come: in the clear, where the server may clip
        # them and add noise, or under masks that cancel only in the sum. A site that fails is set aside.
        query = learner.query(number)
        total = learner.new_sum(number)
        outcome = federation.ask(query, cohort, into=total)
        federation.require_quorum(number, outcome)

        # Turn the sum into the next weights, and tell each site that was used to build on this round's state. The
        # other sites roll back, so that an answer that was late or lost leaves no trace.
        if total.has_result:
            weights = learner.step(weights, total)
            federation.accept(outcome.used)

        # The coordinator now evaluates the weights, logs the round and commits its checkpoint.
        return weights, self._record(total, outcome)

    def state(self) -> State:
        return {**super().state(), "selection": self._selector.state}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._selector.state = state["selection"]
