"""The Python counterpart of each command."""
