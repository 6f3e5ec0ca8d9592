"""Scoring a finished model: its threshold, its subgroups, external sites, and its difference from another model."""
