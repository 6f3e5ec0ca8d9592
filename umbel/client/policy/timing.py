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
    """Adds up the seconds spent inside its `running` blocks, which mark the work that depends on a site's data."""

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
    """Pad the work timed by the yielded stopwatch to the policy's fixed time, so its duration hides the site's data.

    Longer work is not cut short, but marks the privacy ledger's total as invalid and raises `Voided`. Only work on the
    data is timed. The server controls how long the rest takes, and could tune it so that one large provider overruns.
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
                extra={"code": "total-voided"},
            )
            raise Voided(_OVERRUN.format(limit), code="overrun")
        if allowed is not None:
            time.sleep(allowed - stopwatch.seconds)


def require_no_overrun(policy: Policy, ledger: Ledger) -> None:
    """Refuse to work if the site once exceeded its fixed time to load or reply, and the operator hasn't raised it.

    Each late reply would tell the server something of the data's size.
    """
    for limit in (Void.REPLY_OVERRUN, Void.LOAD_OVERRUN):
        allowed = policy.seconds(limit)
        if allowed is not None and allowed <= ledger.voids.get(limit, {}).get("seconds", 0):
            raise Refusal(_OVERRUN.format(limit), code="overrun")
