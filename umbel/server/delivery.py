"""Handing each real site the run's last model, with its card."""

from collections.abc import Sequence

from flwr.serverapp import Grid

from umbel.common.wire.binary import sized
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.reports.card import model_card
from umbel.server.folder import RunFolder
from umbel.server.sites.exchange import Exchange, Member
from umbel.server.sites.recorder import Event, RoundRecorder
from umbel.strategies.session import LATE, ServerSession


def deliver(run: RunFolder, session: ServerSession, grid: Grid, members: Sequence[Member], number: int) -> None:
    """Send the model of round `number` outside any round. A site that doesn't get it gets an event.

    A model that one site has trained alone is delivered to that site only.
    """
    config = session.config
    model = run.model_path.read_bytes()
    exchange = Exchange(RoundRecorder(session.recorder.notify), session.clock, deadline=config.strategy.deadline)
    missed = {}
    for member in members:
        if session.sole_trainer in (None, member.name):
            card = model_card(run, config, session.context.task, number, reader=member.name).encode()
            exchange.ask(member, Instruction(Action.DELIVER, session.roster.plan_digest, number), sized(card) + model)
            missed[member.name] = LATE
    for call, reply in map(exchange.read, exchange.collect(grid)):
        del missed[call.site]
        if reply.status is not Status.OK:
            missed[call.site] = reply.reason or "it has lost the run's plan"
    for site, reason in missed.items():
        session.recorder.notify(Event(number, "undelivered", site, reason))
