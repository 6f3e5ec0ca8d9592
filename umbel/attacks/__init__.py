"""What the faulty sites of a simulation do. Each built-in attack registers itself by its `name`."""

from collections.abc import Sequence

from umbel.algorithms.declarations import check_method_names
from umbel.attacks.base import Attack, AttackEvaluation, AttackRound, state_on_self
from umbel.attacks.labels import Labels
from umbel.common.config.catalog import Catalog
from umbel.common.config.schema import FaultsConfig
from umbel.common.config.settings import parse
from umbel.common.errors import UsageError
from umbel.common.seeding import numpy_generator

__all__ = ["ATTACKS", "Attack", "AttackEvaluation", "AttackRound", "Labels", "attack_of", "faulty_sites"]

ATTACKS: Catalog[Attack] = Catalog(Attack, __name__, key="kind")


def attack_of(faults: FaultsConfig) -> Attack | None:
    """Build the attack that `[faults]` names, or return None if `faults.share` is zero.

    The section's keys `scale` and `deviations` are passed on only to an attack that has fields of those names.
    """
    if not faults.share:
        return None
    kind = ATTACKS.find(faults, section="faults")
    _check_class(kind)
    common = faults.model_dump(include={"scale", "deviations"} & faults.model_fields_set & kind.model_fields.keys())
    return parse(kind, common | faults.options, section="faults", beside=FaultsConfig.model_fields)


def faulty_sites(sites: Sequence[str], share: float, seed: int) -> set[str]:
    """Pick the faulty sites: a `share` of `sites`, rounded to a whole number, at random from the run's seed."""
    count = round(share * len(sites))
    return {sites[index] for index in numpy_generator(seed, "faulty").choice(len(sites), count, replace=False)}


def _check_class(kind: type[Attack]) -> None:
    """Refuse an attack that would silently do nothing, or that would lose its state on a resume."""
    check_method_names(kind, Attack)
    if all(getattr(kind, method) is getattr(Attack, method) for method in ("poison", "spoil", "collude")):
        raise UsageError(f"{kind.__name__} must define poison, spoil or collude.", code="attack-does-nothing")
    if private := list(kind.__private_attributes__):
        raise state_on_self(kind, private[0])
