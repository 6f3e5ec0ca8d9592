"""Experiment files: their schema, overrides and recipes, and finding the stages that they name."""
