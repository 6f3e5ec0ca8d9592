"""The errors that Umbel raises on purpose."""


class UmbelError(Exception):
    """A failure whose message is written for the user."""


class UsageError(UmbelError):
    """A mistake in a setting or an input file. The message names it and gives the remedy."""


class RunError(UmbelError):
    """A run could not go on. Its last checkpoint is whole."""


class WireError(UmbelError):
    """Received bytes are not a valid message."""
