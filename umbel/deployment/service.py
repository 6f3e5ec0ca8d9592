"""`umbel serve`: the loop that keeps the SuperLink and the queued runs going, and its Prometheus metrics."""

import contextlib
import datetime
import logging
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from umbel.common.errors import RunError, UsageError
from umbel.common.storage.files import exclusive
from umbel.common.storage.trail import record, record_or_warn
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.dispatcher import Dispatcher
from umbel.deployment.overview import overview
from umbel.deployment.provisioning import split_address
from umbel.deployment.records.outside_runs import OutsideRuns
from umbel.deployment.records.site_keys import KeyWatch
from umbel.deployment.superlink import SuperLink, running_superlink
from umbel.transport.flower.loopback import LOOPBACK

logger = logging.getLogger(__name__)

_STEP_SECONDS = 0.5
_SCRAPE_SECONDS = 4  # for each of two requests to the SuperLink, since Prometheus gives a scrape up after 10 s


def serve_forever(folder: CoordinatorFolder, *, insecure: bool, metrics: str | None) -> None:
    """Run the coordinator until it is interrupted. `metrics` is an address at which to serve metrics, or None."""
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(running_superlink(folder, insecure=insecure))
        stack.enter_context(exclusive(folder.queue.path, "Another `umbel serve`"))
        dispatcher = Dispatcher(link, restarts=folder.settings.restarts)
        keys = KeyWatch(folder)
        keys.notice()
        outside_runs = OutsideRuns(folder.state, link.control, dispatcher.flower_runs)
        record(folder.state, "start-service", folder.path, listen=folder.settings.listen, insecure=insecure)
        stack.callback(record_or_warn, folder.state, "stop-service", folder.path)
        if metrics is not None:
            stack.enter_context(serving_metrics(metrics, link, dispatcher))
        protection = "in PLAIN TEXT, to anyone" if insecure else "with TLS and node authentication"
        logger.info("Serving on %s %s. The SuperLink's log is in %s.", folder.settings.listen, protection, folder.state)
        stack.callback(logger.info, "Stopping. The runs in the queue go on when `umbel serve` starts again.")
        last_problem = ""
        while True:
            time.sleep(_STEP_SECONDS)
            link.keep_running()
            try:
                link.tend()
                dispatcher.step()
                keys.notice()  # after `tend`, so that a full disk can't keep a revoked site in
                outside_runs.notice_when_due()
                last_problem = ""
            except (RunError, OSError) as error:  # a busy SuperLink or a full disk must not take the service down
                if (problem := getattr(error, "strerror", None) or str(error)) != last_problem:
                    logger.warning("%s", error)
                last_problem = problem


class CoordinatorMetrics(Collector):
    """A Prometheus collector of the sites' and runs' states, as `umbel status` shows them, and of restart counts."""

    def __init__(self, link: SuperLink, dispatcher: Dispatcher) -> None:
        self._link = link
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("umbel_superlink_restarts", "Restarts of the SuperLink.", self._link.starts - 1)
        yield CounterMetricFamily("umbel_run_restarts", "Restarts of runs.", self._dispatcher.restarts)
        try:
            found = overview(self._link.folder, _SCRAPE_SECONDS)
        except RunError:
            found = {}
        yield GaugeMetricFamily("umbel_superlink_up", "Whether the SuperLink answers.", bool(found))
        online = GaugeMetricFamily("umbel_site_online", "Whether a site is connected.", labels=["site"])
        contact = GaugeMetricFamily("umbel_site_last_contact_seconds", "Its last contact's time.", labels=["site"])
        for site in found.get("sites", ()):
            online.add_metric([site["name"]], site["state"] == "online")
            if site["last_contact"]:
                moment = datetime.datetime.fromisoformat(site["last_contact"]).replace(tzinfo=datetime.UTC)
                contact.add_metric([site["name"]], moment.timestamp())
        rounds = GaugeMetricFamily("umbel_run_round", "A run's last finished round.", labels=["run"])
        states = GaugeMetricFamily("umbel_run_state", "1 for the state that a run is in.", labels=["run", "state"])
        for run in found.get("runs", ()):
            rounds.add_metric([run["folder"]], run["round"])
            states.add_metric([run["folder"], run["state"]], 1)
        yield from (online, contact, rounds, states)


@contextlib.contextmanager
def serving_metrics(address: str, link: SuperLink, dispatcher: Dispatcher) -> Iterator[None]:
    """Serve Prometheus metrics for the duration of the block, at `address`: HOST:PORT, or a port on loopback."""
    host, port = split_address(address if ":" in address else f"{LOOPBACK}:{address}", key="--metrics")
    registry = CollectorRegistry()
    registry.register(CoordinatorMetrics(link, dispatcher))
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise UsageError(f"--metrics: {host}:{port} can't be opened ({error}).", code="port-unavailable") from None
    logger.info("Metrics are at http://%s:%d/metrics.", host, port)
    with server:
        try:
            yield
        finally:
            server.shutdown()
