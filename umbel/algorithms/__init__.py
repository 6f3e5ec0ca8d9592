"""Federated algorithms. Each file here that defines a named `Algorithm` registers it, and uses only public names."""

from umbel.algorithms.base import Algorithm, Part, Phase
from umbel.algorithms.rounds import ClientRound, LocalStep, ServerRound, Tensors
from umbel.common.config.catalog import Catalog

ALGORITHMS: Catalog[Algorithm] = Catalog(Algorithm, __name__, key="name")

__all__ = ["ALGORITHMS", "Algorithm", "ClientRound", "LocalStep", "Part", "Phase", "ServerRound", "Tensors"]
