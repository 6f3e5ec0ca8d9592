"""A real site: a SuperNode, and this process beside it, which keeps torch, the model and the data loaded."""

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
from umbel.client.settings import Connection, SiteSettings
from umbel.client.site import Site
from umbel.common.errors import UsageError
from umbel.common.protocol.flower_arrays import join_chunks_once
from umbel.common.storage.files import PRIVATE, exclusive, safe_name, write_atomic
from umbel.deployment import flower_programs
from umbel.deployment.certificates import read_node_key
from umbel.deployment.flower_node import Executor
from umbel.deployment.identities import describe_roster
from umbel.deployment.processes import LOOPBACK, Children, free_ports, last_lines
from umbel.deployment.provisioning import split_address

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RESTART_SECONDS = 5
_ALIVE_SECONDS = 3


def site_file(path: Path) -> Path:
    return (path / "site.toml" if path.is_dir() else path).resolve()


def node_folder_of(settings: SiteSettings) -> Path:
    """Return the folder of the site's SuperNode. A running site holds that folder's lock."""
    return settings.state_path / "nodes" / safe_name(settings.name)


def checked_connection(settings: SiteSettings, *, insecure: bool) -> Connection:
    """Check the site's connection settings, and return them with the port filled in and, if `insecure`, no keys."""
    if (connection := settings.connection) is None:
        raise UsageError("site.toml has no [connection]. Give it the coordinator's address, ca_path and key_path.")
    address = "{}:{}".format(*split_address(connection.address, key="connection.address"))
    if insecure:
        return Connection(address=address)
    if not (connection.ca_path and connection.key_path and connection.ca_path.is_file()):
        raise UsageError("connection.ca_path and connection.key_path must name files. Plain text needs --insecure.")
    read_node_key(connection.key_path)
    return connection.model_copy(update={"address": address})


def run_site(path: Path, *, insecure: bool = False) -> None:
    """Answer the coordinator until interrupted. It runs the ClientApp that is installed here, and nothing else."""
    join_chunks_once()
    site = open_site(path)
    settings = site.settings
    site.environment.resident = True
    connection = checked_connection(settings, insecure=insecure)
    node_folder = node_folder_of(settings)
    log = node_folder / "supernode.log"

    def answer(message: Message, context: Context) -> Message:
        context.node_config = {"site": str(path)}
        return app(message, context)

    with exclusive(node_folder, "Another `umbel site`"), tempfile.TemporaryDirectory() as home, Children() as children:
        site.ledger()  # one that is corrupt or lost stops the site here
        if settings.policy.roster_path:
            logger.info("Its roster has %s.", describe_roster(settings))
        secret = secrets.token_bytes(32)  # so that no other user of this machine can take the SuperNode's messages
        write_atomic(Path(home, "secret"), secret, mode=PRIVATE)
        command: list[object] = [*flower_programs.command("flower-supernode"), "--superlink", connection.address]
        command += ["--isolation", "process", "--superexec-auth-secret-file", Path(home, "secret"), "--host", LOOPBACK]
        keys = ["--root-certificates", connection.ca_path, "--auth-supernode-private-key", connection.key_path]
        command += ["--insecure"] if insecure else keys
        logger.info("%s is connecting to %s. The SuperNode's log is %s.", settings.name, connection.address, log)
        while True:
            (port,) = free_ports(1)
            node = children.start([*command, "--port", port], log=log, environment={"FLWR_HOME": home})
            with contextlib.closing(Executor(port, secret)) as executor, _sign_of_life(node_folder / "alive", executor):
                while node.poll() is None:
                    if not executor.work(answer):
                        time.sleep(_POLL_SECONDS)
            children.stop(node)
            logger.warning(
                "The SuperNode ended, and starts again in %d s. After a crash the coordinator refuses its key for "
                "about a minute. If this goes on for longer, the site may have been revoked. Its log ends:\n%s",
                _RESTART_SECONDS,
                last_lines(log, 3),
            )
            time.sleep(_RESTART_SECONDS)


def adapt_site(path: Path) -> list[Path]:
    """Do the adaptation that a site with provider-level privacy has put off, and return the results' folders.

    It refuses to work beside the running site, whose replies it would slow.
    """
    site = Site(path)
    with exclusive(node_folder_of(site.settings), "A running `umbel site`"):
        return site.adapt()


@contextlib.contextmanager
def _sign_of_life(path: Path, executor: Executor) -> Iterator[None]:
    """Keep touching `path` while the SuperNode answers, through hours of training too. Health checks read its age."""
    over = threading.Event()

    def touch() -> None:
        while not over.wait(_ALIVE_SECONDS):
            if executor.reached:
                path.touch()

    thread = threading.Thread(target=touch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        path.unlink(missing_ok=True)
