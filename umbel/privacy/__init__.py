"""Differential privacy: the Gaussian mechanism, its accounting and its ledger."""
