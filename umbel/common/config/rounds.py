"""The traits of each training strategy's rounds, such as being synchronous. Code tests these, not strategy names."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RoundKind:
    """The traits of a training strategy's rounds, such as whether the server waits for the sites or rounds overlap."""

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
