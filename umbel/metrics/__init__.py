"""Evaluation metrics, computed from sums that add up across sites."""
