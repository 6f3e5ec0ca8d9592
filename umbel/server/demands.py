"""Asking real sites, before a run begins, whether their policies demand secure aggregation."""

import json
from collections.abc import Callable
from functools import partial

from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.round import Gathered
from umbel.common.storage.files import write_atomic
from umbel.common.storage.run_status import read_json
from umbel.experiment import Experiment, resolve
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.queries.join import Poll
from umbel.server.folder import RunFolder
from umbel.server.sites.asker import Asker
from umbel.server.sites.attendance import connected
from umbel.server.sites.exchange import listed
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.roster import Membership
from umbel.transport.base import Transport

_FILE = "demands.json"


def as_sites_demand(config: Config, transport: Transport, notify: Callable[[Event], None] = log_event) -> Config:
    """Return `config` with secure aggregation turned on if any site's policy demands that, or else unchanged.

    A site that doesn't answer is ignored here, and is reported later when it fails to join the run.
    """
    if (with_masks := sum_mode(config).turned_on(config)) is None:
        return config
    demanding = [site for site, demanded in _poll(config, transport, notify).items() if demanded]
    if not demanding:
        return config
    try:
        secured = resolve(Experiment("", with_masks), None).config
    except UsageError as error:
        problem = f"Secure aggregation is demanded by {listed(demanding)}, and this experiment can't have it. {error}"
        raise UsageError(problem, code="sum-demanded") from None
    notify(Event(0, "secured", "", f"secure aggregation is turned on, since it is demanded by {listed(demanding)}"))
    return secured


def poll_into(run: RunFolder, transport: Transport) -> None:
    """Ask the sites of the experiment in a run folder whether they demand secure aggregation, and store that there."""
    with run.job("poll"):
        found = _poll(run.config(), transport, partial(run.log_event, secret=False))
        write_atomic(run.path / _FILE, json.dumps(found).encode())


def read_demands(run: RunFolder) -> dict[str, bool | None]:
    """Return the answers that `poll_into` has stored in a run folder."""
    return read_json(run.path / _FILE)


def _poll(config: Config, transport: Transport, notify: Callable[[Event], None]) -> dict[str, bool | None]:
    """Return whether each site demands secure aggregation, or None for a site that doesn't answer."""
    asker = Asker(config, transport, RoundRecorder(), Membership())
    asker.deadline = config.strategy.join_timeout
    answers = Gathered()
    members = connected(transport, config, notify)
    asker.ask(Poll(), members, answers)
    demands = {site: answer.parts["demands"].secure_sum for site, answer in answers.items()}
    return {member.name: demands.get(member.name) for member in members}
