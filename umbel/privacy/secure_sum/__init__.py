"""Secure aggregation: a masked sum that survives dropouts (Bonawitz et al. 2017).

A `Participant` is one site's side of the protocol and a `Collector` is the server's. Both take and return bytes.
docs/secure-aggregation-protocol.md describes the protocol rounds: round keys, masked input, agreement and unmasking.
"""
