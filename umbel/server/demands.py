"""Asking real sites, before a run begins, whether their policies demand secure aggregation."""

from collections.abc import Callable

from umbel.common.config.schema import Config
from umbel.common.errors import UsageError
from umbel.common.round import Gathered
from umbel.experiment import Experiment, resolve
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.queries.join import Poll
from umbel.server.sites.asker import Asker
from umbel.server.sites.exchange import listed
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.server.sites.roster import Membership, connected
from umbel.transport.base import Transport


def as_sites_demand(config: Config, transport: Transport, notify: Callable[[Event], None] = log_event) -> Config:
    """Return `config` with secure aggregation turned on if any site's policy demands that, or else unchanged.

    A site that doesn't answer is ignored here, and is reported later when it fails to join the run.
    """
    if (with_masks := sum_mode(config).turned_on(config)) is None:
        return config
    asker = Asker(config, transport, RoundRecorder(), Membership())
    asker.deadline = config.strategy.join_timeout
    answers = Gathered()
    asker.ask(Poll(), connected(transport, config, notify), answers)
    demanding = [site for site, answer in answers.items() if answer.parts["demands"].secure_sum]
    if not demanding:
        return config
    try:
        secured = resolve(Experiment("", with_masks), None).config
    except UsageError as error:
        problem = f"Secure aggregation is demanded by {listed(demanding)}, and this experiment can't have it. {error}"
        raise UsageError(problem, code="sum-demanded") from None
    notify(Event(0, "secured", "", f"secure aggregation is turned on, since it is demanded by {listed(demanding)}"))
    return secured
