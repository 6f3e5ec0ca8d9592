"""Reply times that don't depend on a site's data."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from umbel.client.policy.refusal import Refusal, Voided
from umbel.client.settings import Policy
from umbel.privacy.ledger import Ledger, Void

logger = logging.getLogger(__name__)

_OVERRUN = "policy.{}: this site has overrun its fixed time, and waits for its operator"


class Stopwatch:
    """Adds up the time that is spent on the data."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - start


@contextmanager
def fixed_time(policy: Policy, limit: Void, ledger: Callable[[], Ledger], run: str) -> Iterator[Stopwatch]:
    """Wait at the end of the block until the stopwatch's time has been made up to the policy's, if it has one.

    Only the work on the data counts. The server decides how long the rest takes, and could otherwise use up just so
    much of the time that one large provider causes an overrun. No work is ever cut short.
    """
    allowed = policy.seconds(limit)
    stopwatch = Stopwatch()
    try:
        yield stopwatch
    finally:
        if allowed is not None and stopwatch.seconds > allowed:
            ledger().void(limit, run=run, seconds=allowed)
            logger.error(
                "The work on the data took %.3g s, over policy.%s = %g. The server may have seen that, so this "
                "site's total is void. It releases nothing more until that key is raised.",
                stopwatch.seconds,
                limit,
                allowed,
            )
            raise Voided(_OVERRUN.format(limit))
        if allowed is not None:
            time.sleep(allowed - stopwatch.seconds)


def require_no_overrun(policy: Policy, ledger: Ledger) -> None:
    """Refuse to work within a time that has been overrun before, or the server could probe the data with it."""
    for limit in (Void.REPLY_OVERRUN, Void.LOAD_OVERRUN):
        allowed = policy.seconds(limit)
        if allowed is not None and allowed <= ledger.voids.get(limit, {}).get("seconds", 0):
            raise Refusal(_OVERRUN.format(limit))
