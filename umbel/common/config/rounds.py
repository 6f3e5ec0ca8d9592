"""What each strategy declares about its rounds. Other code reads these traits, and never compares strategy names."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RoundKind:
    """How a strategy's rounds behave."""

    title: str
    own_keys: tuple[str, ...] = ()  # the keys of [strategy] that no other strategy has
    synchronous: bool = False  # every update of a round starts from that round's weights, and the server waits
    overlapping: bool = False  # a site may still train for one round when the next begins
    exchanges_models: bool = False  # sites train a model of their own between contacts, and send that


ROUND_KINDS = {
    "sync": RoundKind(title="a synchronous round", synchronous=True),
    "fedbuff": RoundKind(title="FedBuff", own_keys=("concurrency", "max_staleness"), overlapping=True),
    "quafl": RoundKind(
        title="QuAFL", own_keys=("interval", "server_averaging", "site_averaging", "damping"), exchanges_models=True
    ),
}
