"""`umbel demo`: a whole federation on this machine, with the processes, TLS and authentication of a real one."""

import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import tomli_w

from umbel.client.settings import Connection, SiteSettings, pooled_settings
from umbel.common.errors import RunError
from umbel.common.storage.files import exclusive, safe_name
from umbel.common.storage.run_status import Record
from umbel.deployment.certificates import write_node_key
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.dispatcher import Dispatcher
from umbel.deployment.processes import Children, free_ports, last_lines
from umbel.deployment.provisioning import provision
from umbel.deployment.submission import submit_run
from umbel.deployment.superlink import running_superlink
from umbel.server.folder import RunFolder
from umbel.transport.flower.control import Unreachable
from umbel.transport.flower.loopback import LOOPBACK

logger = logging.getLogger(__name__)

MAX_SITES = 32  # each takes two processes and most of a gigabyte
_SITE_GRACE_SECONDS = 20  # longer than a site gives its own SuperNode


def run_demo(run: RunFolder, sites: Collection[str], on_round: Callable[[Record, int], None] | None) -> None:
    """Carry out `run` with a real SuperLink and a process for each site, all on this machine.

    The sites keep their state where a simulation would, so `umbel resume` can continue the run.
    """
    config = run.config()
    logs = run.sites_path.parent / "logs"
    host = pooled_settings(config, run.sites_path)
    threads = {"OMP_NUM_THREADS": max(1, (os.cpu_count() or 1) // len(sites))}
    logger.info("Starting a SuperLink and %d site(s), which can take a minute. Their logs are in %s.", len(sites), logs)
    with tempfile.TemporaryDirectory(prefix="umbel-demo-") as temporary:
        root = Path(temporary)
        fleet_port, control_port = free_ports(2)
        address = f"{LOOPBACK}:{fleet_port}"
        provision(root, address=address, control_port=control_port)
        coordinator = CoordinatorFolder(root / "coordinator")
        for index, name in enumerate(sites):
            connection = Connection(
                address=address,
                transport=coordinator.settings.transport,
                ca_path=coordinator.path / "ca.pem",
                key_path=root / f"{index}.key",
            )
            write_node_key(root / f"{index}.key", coordinator.path / "sites" / f"{name}.pub")
            settings = SiteSettings(**dict(host), name=name, connection=connection)
            (root / f"{index}.toml").write_text(tomli_w.dumps(settings.table()), encoding="utf-8")
        with (
            running_superlink(coordinator, log=logs / "superlink.log") as link,
            exclusive(coordinator.queue.path, "Another demo"),
            Children(grace=_SITE_GRACE_SECONDS) as children,
        ):
            started = {}
            for index, name in enumerate(sites):
                log = logs / f"{safe_name(name)}.log"
                command = [sys.executable, "-P", "-m", "umbel", "site", root / f"{index}.toml"]
                started[name] = children.start(command, log=log, environment=threads), log

            dispatcher = Dispatcher(link, restarts=0, quiet=True)

            def watch() -> None:
                link.require_running()
                with contextlib.suppress(Unreachable):  # the SuperLink may only be busy
                    dispatcher.step()
                for name, (process, log) in started.items():
                    if process.poll() is not None:
                        raise RunError(
                            f"{name} ended with status {process.returncode}.\n{last_lines(log)}", code="site-ended"
                        )

            submit_run(coordinator, run, own_ledger=True, on_round=on_round, watch=watch, outlives_caller=False)
