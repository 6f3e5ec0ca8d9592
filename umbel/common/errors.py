"""The errors that Umbel raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class UmbelError(Exception):
    """A failure whose message is written for the user."""


class UsageError(UmbelError):
    """A mistake in a setting or an input file. The message names it and gives the remedy."""


class RunError(UmbelError):
    """A run could not go on. Its last checkpoint is whole."""


class WireError(UmbelError):
    """Received bytes are not a valid message."""


def describe(error: BaseException) -> str:
    """Return an error in words, with its kind unless it is one of Umbel's own."""
    return str(error) if isinstance(error, UmbelError) else f"{type(error).__name__}: {error}"


@contextmanager
def as_run_error() -> Iterator[None]:
    """Make an exception from the user's model, data or plug-ins the cause of a `RunError`."""
    try:
        yield
    except (UmbelError, OSError):
        raise
    except Exception as error:
        raise RunError(describe(error)) from error
