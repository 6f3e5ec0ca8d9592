"""Differential privacy: a file for each unit, and the mechanism, the accounting and the ledger that they share.

`import umbel` loads this file, so it imports nothing.
"""
