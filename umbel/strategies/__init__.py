"""The server's side of a round: Flower strategies, aggregators and the downlink."""
