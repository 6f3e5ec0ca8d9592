"""`umbel serve`: the loop that keeps the SuperLink and the queue's runs going."""

import contextlib
import logging
import time

from umbel.common.errors import RunError
from umbel.common.storage.files import exclusive
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.dispatcher import Dispatcher
from umbel.deployment.metrics import serving_metrics
from umbel.deployment.superlink import running_superlink

logger = logging.getLogger(__name__)

_STEP_SECONDS = 0.5


def serve_forever(folder: CoordinatorFolder, *, insecure: bool, metrics: str | None) -> None:
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(running_superlink(folder, insecure=insecure))
        stack.enter_context(exclusive(folder.queue.path, "Another `umbel serve`"))
        dispatcher = Dispatcher(link, restarts=folder.settings.restarts)
        if metrics is not None:
            stack.enter_context(serving_metrics(metrics, link, dispatcher))
        protection = "in PLAIN TEXT, to anyone" if insecure else "with TLS and node authentication"
        logger.info("Serving on %s %s. The SuperLink's log is in %s.", folder.settings.listen, protection, folder.state)
        stack.callback(logger.info, "Stopping. The runs in the queue go on when `umbel serve` starts again.")
        trouble = ""
        while True:
            time.sleep(_STEP_SECONDS)
            link.keep_running()
            try:
                link.tend()
                dispatcher.step()
                trouble = ""
            except (RunError, OSError) as error:  # a busy SuperLink or a full disk must not take the service down
                if (words := getattr(error, "strerror", None) or str(error)) != trouble:
                    logger.warning("%s", error)
                trouble = words
