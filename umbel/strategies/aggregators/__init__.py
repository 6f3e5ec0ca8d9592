"""Aggregators: many updates to one. Each file here that defines a named `Aggregator` registers it."""

from umbel.common.config.catalog import Catalog
from umbel.strategies.aggregators.base import Accumulator, AggregationRound, Aggregator

AGGREGATORS: Catalog[Aggregator] = Catalog(Aggregator, __name__, key="aggregate")

__all__ = ["AGGREGATORS", "Accumulator", "AggregationRound", "Aggregator"]
