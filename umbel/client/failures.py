"""A site's own log of what went wrong."""

import logging
import traceback

from umbel.common.errors import UmbelError

logger = logging.getLogger(__name__)


class FailureLog:
    """Logs an error once for each place in the code, since one bug fails at every site, provider and round.

    With `discreet`, the log leaves out an unexpected exception's text, which may quote a patient's record.
    """

    def __init__(self, *, discreet: bool = False) -> None:
        self._discreet = discreet
        self._seen = set[object]()

    def add(self, what: str, error: Exception) -> bool:
        """Log `error` unless its type has come from the same place before, and return whether it was new."""
        place = type(error), *((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))
        if place in self._seen:
            return False
        self._seen.add(place)
        if isinstance(error, UmbelError):
            logger.warning("%s The reason: %s", what, error)
        elif self._discreet:
            logger.error("%s\n%s%s", what, "".join(traceback.format_tb(error.__traceback__)), type(error).__name__)
        else:
            logger.error("%s", what, exc_info=error)
        return True
