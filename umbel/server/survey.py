"""Asking real sites for their tables' statistics. The server needs no data and no model for it."""

import time
from collections.abc import Callable
from dataclasses import replace

from flwr.serverapp import Grid
from pydantic import TypeAdapter, ValidationError

from umbel.common.config.schema import Config
from umbel.common.errors import RunError, WireError
from umbel.common.model.layout import digest
from umbel.common.protocol.binary import Bytes, sized
from umbel.common.protocol.clock import POLL_SECONDS, WallClock
from umbel.common.protocol.survey import Question, Step
from umbel.common.protocol.wire import AWAITS_APPROVAL, Action, Instruction, Reply, Status, printable
from umbel.common.storage.files import write_atomic
from umbel.experiment import make_plan
from umbel.privacy.secure_sum.collector import Collector, read_card
from umbel.privacy.secure_sum.keys import Scope, Violation
from umbel.privacy.secure_sum.masks import Block
from umbel.privacy.secure_sum.messages import Attempt, encode_kits
from umbel.privacy.secure_sum.thresholds import Thresholds
from umbel.server.folder import RunFolder
from umbel.strategies.exchange import Exchange, Member
from umbel.strategies.recorder import RoundRecorder
from umbel.tables import totals
from umbel.tables.summary import Column, Description, merged
from umbel.tasks.survey import Survey

_FILE = "survey.json"
_APPROVAL_SECONDS = 10  # between questions to a site whose operator has yet to approve
_SURVEY = TypeAdapter(Survey)


def survey_into(run: RunFolder, grid: Grid) -> None:
    """Survey the sites for the folder's config, and leave the result there. Its status says which rows are meant."""
    with run.job("survey"):
        status = run.status()
        found = Surveyor(run.config(), status["id"], grid, training=status["training_rows"]).survey()
        write_atomic(run.path / _FILE, _SURVEY.dump_json(found))


def read_survey(run: RunFolder) -> Survey:
    return _SURVEY.validate_json((run.path / _FILE).read_bytes())


class Surveyor:
    """Every site must answer, since statistics that lacked one would be wrong without anyone knowing."""

    def __init__(self, config: Config, run: str, grid: Grid, *, training: bool) -> None:
        self._config = config.model_copy(update={"clients": config.clients.model_copy(update={"per_round": None})})
        self._run = run
        self._grid = grid
        self._training = training
        self._plan = make_plan(self._config, run).model_dump_json().encode()

    def survey(self) -> Survey:
        told: dict[str, Description] = {}
        members = {}
        for member, raw in self._ask(self._connected(), Step.DESCRIBE, lambda _: b"").items():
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
        limits = Thresholds.of(self._config)
        scope = Scope(self._run, next(iter(told.values())).roster)
        cards = [read_card(bytes.fromhex(each.card), site, scope) for site, each in told.items()]
        attempt = Attempt(
            scope=scope, plan=digest([self._plan]), round=0, threshold=limits.threshold, number=1, cards=cards
        )
        collector = Collector(attempt)

        def trip(step: Step, body: Callable[[str], bytes], take: Callable[[str, Bytes], None]) -> None:
            for member, raw in self._ask(members, step, body).items():
                take(member.name, raw)

        trip(Step.KIT, lambda _: attempt.encode(), collector.take_kit)
        shown = Description(columns=outlines).model_dump_json().encode()
        collector.expect_inputs([shown], [Block(len(totals.pack([], outlines)), 64)])
        trip(Step.TOTALS, lambda _: sized(shown) + encode_kits(collector.kits), collector.take_input)
        if limits.lying:
            trip(Step.AGREE, collector.to_agree, collector.take_signature)
        trip(Step.UNMASK, collector.to_unmask, collector.take_shares)
        return totals.unpack(collector.total()[0], outlines)

    def _connected(self) -> list[Member]:
        count = self._config.clients.count
        timeout = self._config.strategy.join_timeout
        end = time.monotonic() + timeout
        while len(nodes := list(self._grid.get_nodes())) < count:
            if time.monotonic() > end:
                raise RunError(f"{len(nodes)} of {count} sites connected within strategy.join_timeout ({timeout:g} s).")
            time.sleep(POLL_SECONDS)
        return [
            Member(each.name or f"node {each.node_id}", each.node_id, each.last_activated_at, b"") for each in nodes
        ]

    def _ask(self, members: list[Member], step: Step, rest: Callable[[str], bytes]) -> dict[Member, Bytes]:
        end = time.monotonic() + self._config.strategy.join_timeout
        replies = self._replies(members, step, rest)
        while time.monotonic() < end and (undecided := [each for each in members if _awaits(replies.get(each.name))]):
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
            exchange.ask(member, instruction, Question(self._plan, self._training, step, rest(member.name)).encode())
        return {call.site: reply for call, reply in map(exchange.read, exchange.collect(self._grid))}


def _awaits(reply: Reply | None) -> bool:
    return reply is not None and reply.status is Status.FAILED and reply.reason == AWAITS_APPROVAL
