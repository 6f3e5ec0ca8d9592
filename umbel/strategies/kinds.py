"""The strategies, by name."""

from umbel.common.model.layout import Weights
from umbel.strategies.base import BaseStrategy
from umbel.strategies.fedbuff import FedBuffStrategy
from umbel.strategies.quafl import QuaflStrategy
from umbel.strategies.secure import SecureStrategy
from umbel.strategies.session import ServerSession
from umbel.strategies.sync import SyncStrategy

STRATEGIES: dict[str, type[BaseStrategy]] = {"sync": SyncStrategy, "fedbuff": FedBuffStrategy, "quafl": QuaflStrategy}


def build_strategy(session: ServerSession, first: Weights) -> BaseStrategy:
    if session.config.secure_aggregation.enabled:
        return SecureStrategy(session, first)
    return STRATEGIES[session.config.strategy.name](session, first)
