"""Withdrawing a site: listing what it has contributed to, and deleting its results. See docs/withdrawal.md."""
