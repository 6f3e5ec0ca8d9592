"""Local training: the plain loop, and the backends that compute the same steps faster."""
