"""The entry point, and the exit statuses.

They are 2 for the user's mistake, 1 for a failed run, 77 for a site that is revoked or has left, and 130 for Ctrl-C.
"""

import logging
import signal
import sys
from typing import Annotated

import typer

import umbel
from umbel.cli import backups, experiments, federation, projects, records, studies
from umbel.cli.display import ConsoleHandler, err
from umbel.common.errors import Revoked
from umbel.common.interrupts import InterruptHandler

REVOKED_STATUS = 77  # EX_NOPERM. The files in deploy/ restart no site that ends with it.

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(experiments.app)
app.add_typer(projects.app)
app.add_typer(studies.app)
app.add_typer(federation.app)
app.add_typer(records.app)
app.add_typer(backups.app)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Train one model across sites that can't pool their data."""
    if version:
        print(f"umbel {umbel.__version__}")


def _prepare_process() -> None:
    """Send Umbel's log to the terminal, and make SIGINT and SIGTERM both raise `KeyboardInterrupt`."""
    logger = logging.getLogger("umbel")
    logger.addHandler(ConsoleHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = logging.getLogger("flwr").propagate = False  # a library may give the root a handler too
    # Being stopped by a service manager cleans up as Ctrl-C does. A shell's background job starts with Ctrl-C ignored.
    handler = InterruptHandler()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def main() -> None:
    """Run the `umbel` command. Umbel's own errors are printed as a message, without a traceback."""
    _prepare_process()
    try:
        app(prog_name="umbel")
    except (umbel.UmbelError, OSError) as error:
        err.print(f"Error: {error}", style="red")
        if isinstance(error, Revoked):
            sys.exit(REVOKED_STATUS)
        sys.exit(2 if isinstance(error, umbel.UsageError) else 1)
