"""Differential privacy: the units of privacy, and the mechanism, the accounting and the ledger that they share.

This file imports nothing, because `import umbel` loads it and must stay fast.
"""
