"""Checks for settings that conflict with a site training only a portion of the LoRA adapters."""

from collections.abc import Iterator

from umbel.common.codecs.subset import Subset
from umbel.compatibility.algorithms import FEDAVG
from umbel.compatibility.choices import Choices
from umbel.compatibility.conflict import Conflict, Fix


def at_sites(choices: Choices) -> Iterator[Conflict]:
    config = choices.config
    if not config.lora.alternate:
        return
    key = "lora.alternate"
    without: Fix = {key: None}
    if config.query:
        reason = f"A query takes the place of the updates, so {key} would do nothing."
        yield Conflict("lora-portion-with-query", reason, without)
    if not config.round_kind.synchronous:
        reason = (
            f"{key} needs all updates to start from the same factors, and under {config.round_kind.title} they don't."
        )
        yield Conflict("lora-portion-needs-sync", reason, {"strategy.name": "sync"}, without)
    if choices.algorithm.keeps_client_state:
        reason = (
            f"{choices.algorithm.name}'s state takes every weight to train in every round, and with {key} some don't."
        )
        yield Conflict("lora-portion-with-algorithm", reason, FEDAVG, without)
    if choices.uplink.synthetic or choices.uplink.keeps_state or isinstance(choices.uplink, Subset):
        reason = f"uplink.codec = {config.uplink.codec!r} needs the same tensors in every update, which {key} changes."
        yield Conflict("lora-portion-with-codec", reason, {"uplink.codec": "none"}, without)
