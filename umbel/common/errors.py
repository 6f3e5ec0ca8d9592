"""The errors that Umbel raises on purpose."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn


class UmbelError(Exception):
    """The base class of Umbel's errors. Each has a message that is written for the user, and a code for programs.

    Args:
        message: What went wrong, and what to do about it. The wording may change in any release.
        code: A short name for the kind of failure, such as "unknown-column", for programs and tests to check.

    Example:
        try:
            umbel.simulate("digits", overrides={"train.rate": 0.1})
        except umbel.UmbelError as error:
            print(error.code)  # unknown-key
    """

    def __init__(self, message: str = "", *, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class UsageError(UmbelError):
    """A mistake in a setting or an input file. The message names it and gives the remedy."""


class Unsupported(UsageError):
    """Raised when the user's model or training code does what Umbel can't federate, such as use a lazy layer."""


class Revoked(UsageError):
    """Raised at a site that is revoked, or that has left its federation. No restart can mend that."""


class RunError(UmbelError):
    """Raised when a run fails and has to stop. Its last checkpoint is intact."""


class Outage(RunError):
    """A run stopped for want of a site, a link or a disk, and may well go on if it is tried again."""


class StopEarly(Exception):
    """Ends a run early and as finished, when an `on_round` callback raises it. Its message is kept as the reason.

    Example:
        def stop_when_good(metrics, rounds):
            if metrics["test_accuracy"] > 0.8:
                raise umbel.StopEarly("the accuracy is above 0.8")

        umbel.simulate("digits", on_round=stop_when_good)
    """


class Terminated(KeyboardInterrupt):
    """Raised in the `umbel` command on SIGTERM. It cleans up as Ctrl-C does, but is no request to stop a real run."""


class WireError(UmbelError):
    """Received bytes are not a valid message. Raise it in a codec or an algorithm to set a site's update aside."""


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
        raise RunError(describe(error), code="exception") from error


class ReadOnly(dict[str, Any]):
    """A read-only dict to hand to a user's plug-in. Changing it raises a `UsageError` with the message `remedy`."""

    def __init__(self, values: Mapping[str, Any], remedy: str) -> None:
        super().__init__(values)
        self._remedy = remedy

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(self._remedy, code="read-only")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse
