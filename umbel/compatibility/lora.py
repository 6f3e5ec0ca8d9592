"""Checks for settings that conflict with a site training only a portion of the LoRA adapters."""

from collections.abc import Iterator

from umbel.common.codecs.subset import Subset
from umbel.common.config.schema import Config
from umbel.compatibility.aggregation import PLAIN_STEP, departures
from umbel.compatibility.algorithms import FEDAVG
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict, Fix


def at_sites(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    if config.lora.ranks:
        yield from _with_mixed_ranks(choices)
    elif not config.lora.alternate:
        return
    key = "lora.ranks" if config.lora.ranks else "lora.alternate"
    without: Fix = {key: None}
    if config.query:
        reason = f"A query takes the place of the updates, so {key} would do nothing."
        yield Conflict("lora-portion-with-query", reason, without)
    if not config.round_kind.synchronous:
        reason = (
            f"{key} needs all updates to start from the same factors, and under {config.round_kind.title} they don't."
        )
        yield Conflict("lora-portion-needs-sync", reason, {"strategy.name": "sync"}, without)
    if choices.algorithm.keeps_client_state or (config.lora.ranks and choices.algorithm.needs_rounds):
        reason = f"{choices.algorithm.name} expects every site to train all the weights, and with {key} it doesn't."
        yield Conflict("lora-portion-with-algorithm", reason, FEDAVG, without)
    if choices.uplink.synthetic or choices.uplink.keeps_state or isinstance(choices.uplink, Subset):
        reason = f"uplink.codec = {config.uplink.codec!r} needs the same tensors in every update, which {key} changes."
        yield Conflict("lora-portion-with-codec", reason, {"uplink.codec": "none"}, without)


def at_server(config: Config) -> Iterator[Conflict]:
    wanted = {"aggregate": "lora-svd", "nearest_neighbor_mixing": 0, **PLAIN_STEP}
    if config.lora.ranks and (fix := departures(config.strategy, wanted)):
        reason = f"lora.ranks has the adapters factored anew in each round, which {' and '.join(fix)} would spoil."
        yield Conflict("mixed-ranks-need-svd", reason, fix, {"lora.ranks": None})


def _with_mixed_ranks(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    if choices.protects_sum:
        yield Conflict(
            "mixed-ranks-with-protected-sum",
            "With lora.ranks the server needs each site's own factors, and secure aggregation and client-level privacy "
            "give it only a sum.",
            {"lora.ranks": None, "lora.rank": config.lora.rank, "lora.alternate": True, "strategy.aggregate": "mean"},
        )
    carried = {
        "train.keep_optimizer": (config.train.keep_optimizer, False),
        "uplink.error_feedback": (choices.uplink.lossy and config.uplink.error_feedback, False),
        "downlink.codec": (choices.downlink.lossy, "none"),
    }
    if fix := {key: plain for key, (is_set, plain) in carried.items() if is_set}:
        reason = (
            f"With lora.ranks the components are sorted anew in each round, and {' and '.join(fix)} builds on the last."
        )
        yield Conflict("mixed-ranks-with-carried-state", reason, fix)
