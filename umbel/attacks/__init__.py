"""What the faulty sites of a simulation do. Each built-in attack registers itself by its `name`."""

from collections.abc import Sequence

from umbel.attacks.base import Attack, AttackEvaluation, AttackRound
from umbel.attacks.labels import Labels
from umbel.common.config.catalog import Catalog
from umbel.common.config.schema import FaultsConfig
from umbel.common.config.settings import parse
from umbel.common.seeding import numpy_generator

__all__ = ["ATTACKS", "Attack", "AttackEvaluation", "AttackRound", "Labels", "attack_of", "faulty_sites"]

ATTACKS: Catalog[Attack] = Catalog(Attack, __name__, key="kind")


def attack_of(faults: FaultsConfig) -> Attack | None:
    """Return the run's attack, or None if no site is faulty. It gets `scale` and `deviations` if it has such fields."""
    if not faults.share:
        return None
    kind = ATTACKS.find(faults, section="faults")
    common = faults.model_dump(include={"scale", "deviations"} & faults.model_fields_set & kind.model_fields.keys())
    return parse(kind, common | faults.options, section="faults", beside=FaultsConfig.model_fields)


def faulty_sites(sites: Sequence[str], share: float, seed: int) -> set[str]:
    """Return the `share` of the sites that are faulty, which the seed alone picks."""
    count = round(share * len(sites))
    return {sites[index] for index in numpy_generator(seed, "faulty").choice(len(sites), count, replace=False)}
