"""The checks by which a site decides what it takes part in, and what may leave it."""
