"""Asking real sites for their tables' statistics. The server needs no data and no model for it."""

import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from flwr.serverapp import Grid
from pydantic import TypeAdapter, ValidationError

from umbel.common.config.plans import for_all_sites
from umbel.common.config.schema import Config
from umbel.common.errors import RunError, WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.storage.files import write_atomic
from umbel.common.wire.binary import Bytes, sized
from umbel.common.wire.clock import WallClock
from umbel.common.wire.frames import Action, Instruction, Reply, Status, printable
from umbel.common.wire.survey import Question, Step
from umbel.data.tables import totals
from umbel.data.tables.summary import Column, Description, merged
from umbel.experiment import before_statistics, make_plan
from umbel.privacy.secure_sum.collector import Collector, read_signed_keys
from umbel.privacy.secure_sum.keys import Scope, Violation
from umbel.privacy.secure_sum.masks import Block
from umbel.privacy.secure_sum.messages import Attempt, encode_round_keys
from umbel.privacy.secure_sum.thresholds import Thresholds
from umbel.server.demands import as_sites_demand, connected
from umbel.server.folder import RunFolder
from umbel.server.sites.exchange import Exchange, Member, listed
from umbel.server.sites.recorder import Event, RoundRecorder, log_event
from umbel.tasks.base import Task
from umbel.tasks.survey import Survey

_FILE = "survey.json"
_APPROVAL_SECONDS = 3  # between questions to a site whose operator has yet to approve
_SURVEY = TypeAdapter(Survey)


def survey_into(run: RunFolder, grid: Grid) -> None:
    """Survey the sites for the folder's config, and leave the result there."""
    with run.job("survey"):
        notify = partial(run.log_event, secret=False)
        found = Surveyor(as_sites_demand(run.config(), grid, notify), run.status()["id"], grid, notify).survey()
        write_atomic(run.path / _FILE, _SURVEY.dump_json(found))


def survey_sites(grid: Grid, config: Config, task: Task, training: bool) -> Survey:
    """Survey the sites of `grid` for an experiment that has no run folder yet."""
    return Surveyor(as_sites_demand(before_statistics(config), grid), secrets.token_hex(8), grid).survey()


def read_survey(run: RunFolder) -> Survey:
    return _SURVEY.validate_json((run.path / _FILE).read_bytes())


class Surveyor:
    """Every site must answer, since statistics that lacked one would be wrong without anyone knowing."""

    def __init__(self, config: Config, run: str, grid: Grid, notify: Callable[[Event], None] = log_event) -> None:
        """`config` is the study as `before_statistics` gives it."""
        self._config = config
        self._run = run
        self._grid = grid
        self._notify = notify
        plan = make_plan(config, run)
        self._plan = plan.model_dump_json().encode()
        self._limits = Thresholds.of(for_all_sites(plan))

    def survey(self) -> Survey:
        told: dict[str, Description] = {}
        members = {}
        for member, raw in self._ask(connected(self._grid, self._config), Step.DESCRIBE, lambda _: b"").items():
            try:
                description = Description.model_validate_json(bytes(raw))
            except ValidationError:
                raise RunError(f"The statistics from {member.name} can't be read.") from None
            site = printable(description.site)
            if site in told or member.name not in (site, f"node {member.node}"):
                raise RunError(f"{member.name} calls itself {site!r}, which is not its name or is taken.")
            told[site] = description
            members[site] = replace(member, name=site)
        told = dict(sorted(told.items()))
        overall = merged(each.columns for each in told.values())
        if not self._config.secure_aggregation.enabled:
            return Survey(overall, {site: each.columns for site, each in told.items()})
        try:
            return Survey(self._totals(told, list(members.values()), totals.outline(overall)), {})
        except (Violation, WireError, ValidationError) as error:
            raise RunError(f"The secure sum of the statistics failed: {error}") from None

    def _totals(self, told: dict[str, Description], members: list[Member], outlines: list[Column]) -> list[Column]:
        limits = self._limits
        if len({each.roster for each in told.values()}) > 1:
            raise RunError("The sites have not all pinned the same roster. `umbel site --check` shows each one's.")
        scope = Scope(self._run, next(iter(told.values())).roster)
        cards = [read_signed_keys(bytes.fromhex(each.card), site, scope) for site, each in told.items()]
        attempt = Attempt(
            scope=scope, plan=digest([self._plan]), round=0, threshold=limits.threshold, number=1, sites=cards
        )
        collector = Collector(attempt)

        def trip(step: Step, body: Callable[[str], bytes], take: Callable[[str, Bytes], None]) -> None:
            for member, raw in self._ask(members, step, body).items():
                take(member.name, raw)

        trip(Step.KIT, lambda _: attempt.encode(), collector.take_round_keys)
        shown = Description(columns=outlines).model_dump_json().encode()
        collector.expect_inputs([shown], [Block(len(totals.pack([], outlines)), 64)])
        trip(Step.TOTALS, lambda _: sized(shown) + encode_round_keys(collector.round_keys), collector.take_input)
        if limits.lying:
            trip(Step.AGREE, collector.to_agree, collector.take_signature)
        trip(Step.UNMASK, collector.to_unmask, collector.take_shares)
        return totals.unpack(collector.total()[0], outlines)

    def _ask(self, members: list[Member], step: Step, rest: Callable[[str], bytes]) -> dict[Member, Bytes]:
        end = time.monotonic() + self._config.strategy.join_timeout
        replies = self._replies(members, step, rest)
        if undecided := _undecided(members, replies):
            names = listed(member.name for member in undecided)
            self._notify(Event(0, "waiting", "", f"for the operators of {names} to approve this study"))
        while time.monotonic() < end and (undecided := _undecided(members, replies)):
            time.sleep(_APPROVAL_SECONDS)
            replies |= self._replies(undecided, step, rest)
        for member in members:
            reply = replies.get(member.name)
            if reply is None or reply.status is not Status.OK:
                raise RunError(f"{member.name} gave no statistics: {reply.reason if reply else 'it was too late'}")
        return {member: replies[member.name].payload for member in members}

    def _replies(self, members: list[Member], step: Step, rest: Callable[[str], bytes]) -> dict[str, Reply]:
        exchange = Exchange(RoundRecorder(), WallClock(), deadline=self._config.strategy.deadline)
        instruction = Instruction(Action.SURVEY, digest([self._plan]))
        for member in members:
            exchange.ask(member, instruction, Question(self._plan, step, rest(member.name)).encode())
        return {call.site: reply for call, reply in map(exchange.read, exchange.collect(self._grid))}


def _undecided(members: list[Member], replies: dict[str, Reply]) -> list[Member]:
    """Return the sites whose operator has yet to approve the study."""
    return [each for each in members if each.name in replies and replies[each.name].failure is Failure.AWAITS_APPROVAL]
