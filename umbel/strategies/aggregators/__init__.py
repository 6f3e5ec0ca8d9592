"""Aggregators: rules that combine the sites' updates into one. A named `Aggregator` in this folder is registered."""

from umbel.common.config.catalog import Catalog
from umbel.strategies.aggregators.base import Accumulator, AggregationRound, Aggregator

AGGREGATORS: Catalog[Aggregator] = Catalog(Aggregator, __name__, key="aggregate")

__all__ = ["AGGREGATORS", "Accumulator", "AggregationRound", "Aggregator"]
