"""The order of a site's checks, and the lines of their report."""

import logging
import shutil
import tempfile
from pathlib import Path

from umbel.client.policy.data_terms import deal_path
from umbel.client.records.audit import Audit
from umbel.client.settings import read_site_file
from umbel.common.config.catalog import import_from
from umbel.common.errors import UsageError
from umbel.common.model.devices import pick_device
from umbel.common.storage.files import is_held
from umbel.deployment.check.data import Lines, check_data_sets, check_experiment, missing_declarations
from umbel.deployment.check.privacy import privacy_spent
from umbel.deployment.identities import describe_roster
from umbel.deployment.network.connection import check_key, check_route
from umbel.deployment.resident import checked_connection, node_folder_of
from umbel.experiment import Source
from umbel.tasks.census import SHEET_NAME

logger = logging.getLogger(__name__)


def check_site(path: Path, *, experiment: Source = None, insecure: bool = False) -> Lines:
    """Test a site's data, policy and connection, and yield a (subject, finding) pair for each line of the report.

    The first problem raises `UsageError`. The check sends no data and leaves the site's state folder unchanged.

    Args:
        path: The site's site.toml.
        experiment: An experiment to try against the site's data and policy. Without one, each data set is only read.
        insecure: Try the connection in plain text, with no TLS and no authentication.
    """
    settings = read_site_file(path)
    import_from(settings.import_path)
    yield "device", str(pick_device(settings.device or "auto"))
    undecided = list(missing_declarations(settings))
    if settings.policy.unit is None:
        undecided.append("policy.unit is not set, so this site sends nothing. Choose a policy: the file explains two.")
    if undecided:
        raise UsageError("\n\n".join([f"{path} is not ready.", *undecided]), code="site-not-ready")
    sheet = path.with_name(SHEET_NAME)
    with tempfile.TemporaryDirectory() as folder:  # a check leaves nothing in the site's state
        scratch = Path(folder)
        if (deals := deal_path(settings.state_path, None).parent).is_dir():
            shutil.copytree(deals, deal_path(scratch, None).parent)
        if experiment is not None:
            yield from check_experiment(settings, experiment, scratch, sheet)
        else:
            yield from check_data_sets(settings, scratch, sheet)
    for warning in settings.policy.warnings():
        logger.warning("%s", warning)
    yield "policy", privacy_spent(settings)
    if closed := settings.policy.why_closed:
        yield "new runs", closed
    elif settings.policy.needs_approval:
        yield "approval", "each study waits for `umbel site --pending` and `umbel site --approve ID`"
    if settings.policy.roster_path:
        yield "roster", describe_roster(settings)
    yield "sent", Audit(settings.state_path, settings.name).summary()
    connection = checked_connection(settings, insecure=insecure)
    yield "route", check_route(connection)
    if (node_folder := node_folder_of(settings)).exists() and is_held(node_folder):
        yield (
            "connection",
            "the key is not tried, since this site is running; the coordinator's `umbel status` shows it",
        )
    else:
        yield "connection", check_key(connection)
