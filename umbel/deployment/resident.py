"""`umbel site`: a SuperNode, and a long-lived process beside it that keeps torch, the model and the data loaded."""

import contextlib
import logging
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from flwr.app import Context, Message

from umbel.client.app import app, open_site
from umbel.client.records.operator import require_not_left
from umbel.client.records.pruning import prune_runs
from umbel.client.settings import Connection, SiteSettings
from umbel.client.site import Site
from umbel.common.errors import Revoked, UsageError
from umbel.common.storage.files import LOCK_NAME, PRIVATE, exclusive, make_private_folder, safe_name, write_atomic
from umbel.common.storage.trail import TrailError, record, record_or_warn
from umbel.deployment.certificates import read_node_key
from umbel.deployment.identities import describe_roster
from umbel.deployment.network.connection import check_key, check_route, proxy_of
from umbel.deployment.network.proxy import proxy_environment
from umbel.deployment.processes import Children, free_ports, last_lines, rotate
from umbel.deployment.provisioning import split_address
from umbel.transport.flower import programs as flower_programs
from umbel.transport.flower.arrays import join_chunks_once
from umbel.transport.flower.fleet import KEY_REVOKED, WRONG_CLOCK, require_transport
from umbel.transport.flower.loopback import LOOPBACK
from umbel.transport.flower.node import CLOCK_ADVICE, Executor
from umbel.transport.flower.slow_links import upload_in_small_chunks
from umbel.transport.flower.supernode import PULSE_VARIABLE

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RESTART_SECONDS = 5
_ALIVE_SECONDS = 3
_PRUNING_SECONDS = 3600
_KEY_ADVICE = (
    "After a crash, or a stop while the coordinator was down, the coordinator refuses the site's key for about a "
    "minute. If this goes on, stop the site and run `umbel site --check`."
)


def site_file(path: Path) -> Path:
    return (path / "site.toml" if path.is_dir() else path).resolve()


def node_folder_of(settings: SiteSettings) -> Path:
    """Return the folder of the site's SuperNode. A running site holds that folder's lock."""
    return settings.state_path / "nodes" / safe_name(settings.name)


def checked_connection(settings: SiteSettings, *, insecure: bool) -> Connection:
    """Validate the site's `[connection]`, and return it with the port filled in. If `insecure`, drop its keys."""
    if (connection := settings.connection) is None:
        raise UsageError(
            "site.toml has no [connection]. Give it the coordinator's address, ca_path and key_path.",
            code="no-connection",
        )
    require_transport(connection.transport, key="connection.transport in site.toml")
    address = "{}:{}".format(*split_address(connection.address, key="connection.address"))
    if insecure:
        return Connection(address=address, transport=connection.transport)
    if not (connection.ca_path and connection.key_path and connection.ca_path.is_file()):
        raise UsageError(
            "connection.ca_path and connection.key_path must name files. Plain text needs --insecure.",
            code="connection-files-missing",
        )
    read_node_key(connection.key_path)
    return connection.model_copy(update={"address": address})


def run_site(path: Path, *, insecure: bool = False) -> None:
    """Run the site whose site.toml is at `path` until it is interrupted, restarting its SuperNode whenever that ends.

    The site runs only the ClientApp that is installed here, and never code that the coordinator sends. It raises
    `Revoked` once the coordinator says that it has revoked the site's key.
    """
    join_chunks_once()
    upload_in_small_chunks()
    site = open_site(path)
    settings = site.settings
    require_not_left(settings)
    site.environment.resident = True
    connection = checked_connection(settings, insecure=insecure)
    node_folder = node_folder_of(settings)
    log = node_folder / "supernode.log"

    def answer(message: Message, context: Context) -> Message:
        context.node_config = {"site": str(path)}
        return app(message, context)

    with _Housekeeping(site) as housekeeping, tempfile.TemporaryDirectory() as home, Children() as children:
        site.ledger()  # raises if the privacy ledger is corrupt or lost
        site.decisions.notice()
        record(settings.state_path, "start-service", settings.name, address=connection.address, insecure=insecure)
        housekeeping.callback(record_or_warn, settings.state_path, "stop-service", settings.name)
        if settings.policy.roster_path:
            logger.info("Its roster has %s.", describe_roster(settings))
        secret = secrets.token_bytes(32)  # so that no other user of this machine can take the SuperNode's messages
        write_atomic(Path(home, "secret"), secret, mode=PRIVATE)
        command: list[object] = [*flower_programs.command("flower-supernode"), "--superlink", connection.address]
        command += ["--isolation", "process", "--superexec-auth-secret-file", Path(home, "secret"), "--host", LOOPBACK]
        keys = ["--root-certificates", connection.ca_path, "--auth-supernode-private-key", connection.key_path]
        command += ["--insecure"] if insecure else keys
        logger.info("%s is connecting to %s. The SuperNode's log is %s.", settings.name, connection.address, log)
        pulse = Path(home, "pulse")
        environment = {"FLWR_HOME": home, PULSE_VARIABLE: pulse, **proxy_environment(proxy_of(connection))}
        try:
            logger.info("Its route is %s.", check_route(connection))
        except UsageError as error:  # the SuperNode would go on trying, and say why only in its own log
            logger.warning("%s The site keeps trying.", error, extra={"code": error.code})
        while True:
            (port,) = free_ports(1)
            node = children.start([*command, "--port", port], log=log, environment=environment)
            with (
                contextlib.closing(Executor(port, secret)) as executor,
                _signs_of_life(pulse, node_folder / "alive", executor),
            ):
                while node.poll() is None:
                    housekeeping.step()
                    if not executor.work(answer):
                        time.sleep(_POLL_SECONDS)
            children.stop(node)
            ending = last_lines(log, 3)
            advice = _advice_after_end(connection, last_lines(log, 10))
            logger.warning(
                "The SuperNode ended, and starts again in %d s. %s Its log ends:\n%s", _RESTART_SECONDS, advice, ending
            )
            time.sleep(_RESTART_SECONDS)


def _advice_after_end(connection: Connection, log_end: str) -> str:
    """Return what the operator can do about a SuperNode that has ended, or raise `Revoked`.

    The log only hints at a revocation, since its last lines may be about an earlier key. The coordinator's own answer
    decides. Over gRPC it is asked only after that hint, because a process that has used gRPC can't safely fork workers.
    """
    try:
        check_route(connection)
        if KEY_REVOKED in log_end or connection.transport == "https":
            check_key(connection)
    except Revoked:
        raise
    except UsageError as error:
        return str(error)
    return CLOCK_ADVICE if WRONG_CLOCK in log_end else _KEY_ADVICE


def adapt_site(path: Path) -> list[Path]:
    """Fine-tune the models whose local adaptation the site deferred, and return the folders of the results.

    A site with provider-level privacy defers adaptation because the work would affect its reply times. For the same
    reason this function refuses to run while the site is running.
    """
    site = Site(path)
    with exclusive(node_folder_of(site.settings), "A running `umbel site`"):
        return site.adapt()


class _Housekeeping(contextlib.ExitStack):
    """Holds the lock of the site's node folder. Between messages, `step` rotates the log and deletes idle runs."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self._site = site
        self._folder = node_folder_of(site.settings)
        self._due = self._pruning_due = 0.0
        self._held = self.enter_context(contextlib.ExitStack())
        self._lock()

    def step(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _ALIVE_SECONDS
        settings = self._site.settings
        rotate(self._folder / "supernode.log")
        require_not_left(settings)
        with contextlib.suppress(OSError, UsageError, TrailError):  # the site's replies report an unwritable folder
            if not (self._folder / LOCK_NAME).exists():
                self._held.close()
                make_private_folder(settings.state_path)
                self._lock()
                logger.warning("%s was deleted while the site ran.", self._folder)
            self._site.decisions.notice()
            if settings.prune_after_days and now >= self._pruning_due:
                self._pruning_due = now + _PRUNING_SECONDS
                prune_runs(settings.state_path, ended=False, idle_days=settings.prune_after_days, automatic=True)

    def _lock(self) -> None:
        self._held.enter_context(exclusive(self._folder, "Another `umbel site`"))


@contextlib.contextmanager
def _signs_of_life(pulse: Path, path: Path, executor: Executor) -> Iterator[None]:
    """Touch two files every few seconds from a thread, to show that the site is alive even during long training.

    The SuperNode stops if `pulse` goes stale. Health checks read the age of `path`, which is touched only while the
    SuperNode answers.
    """
    over = threading.Event()

    def touch() -> None:
        while not over.wait(_ALIVE_SECONDS):
            for each in (pulse, path) if executor.reached else (pulse,):
                with contextlib.suppress(OSError):
                    each.touch()

    thread = threading.Thread(target=touch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        with contextlib.suppress(OSError):
            path.unlink()
