"""Experiment files: their schema, overrides and recipes, and finding the plug-ins that they name."""
