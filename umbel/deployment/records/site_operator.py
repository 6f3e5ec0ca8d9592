"""The commands by which a site's operator changes what the site does. Each writes to the site's audit trail."""

import logging
import shlex
from pathlib import Path

from umbel.client.policy.approvals import Approvals
from umbel.client.records import operator
from umbel.client.records.audit import Audit
from umbel.client.records.pruning import prune_runs
from umbel.client.settings import read_site_file
from umbel.common.wire.frames import printable

logger = logging.getLogger(__name__)


class SiteOperator:
    """Carries out an operator's commands at the site whose site.toml is at `path`, whether or not it is running."""

    def __init__(self, path: Path) -> None:
        self._settings = settings = read_site_file(path)
        self._approvals = Approvals(settings.state_path)
        operator.DecisionWatch(path, settings).notice()  # so that the trail has the settings that the command met

    def approve(self, request: str) -> None:
        operator.require_not_left(self._settings)
        self._approvals.grant(request)
        logger.info("Approved. The site joins when the coordinator next asks, within a minute or at the next round.")

    def approved(self) -> str:
        """Return a line for each approved study, with its id, its task, the run that asked, and its columns."""
        lines = []
        for request, (plan, columns) in self._approvals.granted().items():
            reads = f", reads {', '.join(columns)}" if columns else ""
            lines.append(printable(f"{request}  {plan.task.name}, asked for by run {plan.run}{reads}"))
        return "\n".join(lines) or "No study is approved."

    def unapprove(self, request: str) -> None:
        self._approvals.take_back(request)
        logger.info("The approval is taken back. From the coordinator's next request on, the study awaits a new one.")

    def prune(self) -> None:
        if not prune_runs(self._settings.state_path, ended=True, idle_days=self._settings.prune_after_days):
            logger.info("No run's state is due to be pruned.")

    def leave(self) -> None:
        name = self._settings.name
        operator.leave(self._settings)
        logger.info("%s has left its federation. It sends nothing more, and a running `umbel site` ends.", name)
        logger.info("So far: %s.", Audit(self._settings.state_path, name).summary())
        logger.info(
            "The coordinator still holds what was sent. Ask its operator to run `umbel withdraw %s --coordinator DIR`.",
            shlex.quote(name),
        )
