"""The masked sum with recovery from dropouts (Bonawitz et al. 2017). docs/secure-aggregation.md has the protocol.

A `Participant` is one site's side and a `Collector` the server's. Both take bytes and return bytes.
"""
