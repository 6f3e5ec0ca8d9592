"""Everything that depends on Flower's internals. No other package imports a name outside Flower's public API."""
