"""A coordinator's health and progress, in Prometheus's format."""

import contextlib
import datetime
import logging
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from umbel.common.errors import RunError, UsageError
from umbel.deployment.dispatcher import Dispatcher
from umbel.deployment.overview import overview
from umbel.deployment.processes import LOOPBACK
from umbel.deployment.provisioning import split_address
from umbel.deployment.superlink import SuperLink

logger = logging.getLogger(__name__)


class CoordinatorMetrics(Collector):
    """Gives what `umbel status` gives, as of each scrape."""

    def __init__(self, link: SuperLink, dispatcher: Dispatcher) -> None:
        self._link = link
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("umbel_superlink_restarts", "Restarts of the SuperLink.", self._link.starts - 1)
        yield CounterMetricFamily("umbel_run_restarts", "Restarts of runs.", self._dispatcher.restarts)
        try:
            found = overview(self._link.folder)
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
    """Answer scrapes at `address`, which is HOST:PORT, or a port on loopback."""
    host, port = split_address(address if ":" in address else f"{LOOPBACK}:{address}", key="--metrics")
    registry = CollectorRegistry()
    registry.register(CoordinatorMetrics(link, dispatcher))
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise UsageError(f"--metrics: {host}:{port} can't be opened ({error}).") from None
    logger.info("Metrics are at http://%s:%d/metrics.", host, port)
    with server:
        try:
            yield
        finally:
            server.shutdown()
