"""Logistic, linear, Poisson and Cox regression across sites, by Newton's method. docs/regression.md is the guide."""
