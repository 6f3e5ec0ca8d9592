"""The query by which a solver, such as Newton's method, gets exact sums over all the sites' training rows."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import safetensors.numpy
import torch

from umbel.client.payment import NoPayment
from umbel.client.policy import least_sizes
from umbel.client.policy.refusal import Refusal
from umbel.client.policy.site_sets import remember_sites
from umbel.client.records.store import SiteState, storage_errors
from umbel.client.request import SiteRequest
from umbel.client.session import SiteLearner, SiteSession
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Member, Query, Question, Summands, enclosure
from umbel.common.storage.files import append_synced
from umbel.common.wire.binary import Bytes, Reader
from umbel.common.wire.frames import Action, Reply, Status
from umbel.common.wire.tensors import read_tensors
from umbel.metrics import patients_of
from umbel.queries.statistics import differs_by_a_few
from umbel.statistics.solver import Arrays, Guards, SiteRows, Solver, SolverSite
from umbel.tasks.splits.subset import subset
from umbel.tasks.tables.survey import table_task


class Solve(Query):
    """Sends every site a solver's question for round `number`. The question has all that a site needs of the model."""

    action = Action.TRAIN
    parts: ClassVar[Mapping[str, AnswerPart]] = {"sums": AnswerPart(("statistics",), adds=True)}
    summed = "cohort"
    needs_every_site = True
    failure_event = "set aside"

    def __init__(self, number: int, question: Arrays, declared: Arrays) -> None:
        self.round = number
        self._declared = _tensors(declared)
        self._question = enclosure(safetensors.numpy.save(question))(Question())

    def question(self, site: Member) -> Question:
        return self._question

    def summands(self) -> Summands:
        return self._declared

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        return request.session().learner.answer(request)

    def read(self, site: Member, reply: Reply) -> Contribution:
        reader = Reader(super().read(site, reply).parts["sums"])
        sums = read_tensors(reader, self._declared)
        reader.finish()
        return Contribution([site.name], {"sums": sums})


class SolverAtSite(SiteLearner):
    """Answers a solver's questions for the sites of one process, within each real site's guards."""

    def __init__(self, session: SiteSession, solver: Solver) -> None:
        super().__init__(session)
        self._solver = solver
        self._payment = NoPayment(session)
        self._sites: dict[str, tuple[SolverSite, Failure | None]] = {}
        if reason := solver.why_too_large():
            raise Refusal(reason)

    def objection(self, site: str) -> Failure | None:
        return self._site(site)[1] if self.session.has_data(site) else None

    def answer(self, request: SiteRequest) -> Answer:
        if stored := self._payment.pay(request).reply:
            return Answer(Reply.decode(stored), voids=self._payment.voids)
        if not self.session.has_data(request.site):
            raise Declined(Status.NO_DATA)
        work, objection = self._site(request.site)
        if objection:
            raise Declined(objection)
        raw = request.open_envelope().parts
        try:
            question = safetensors.numpy.load(bytes(raw))
        except (safetensors.SafetensorError, KeyError, TypeError):
            raise WireError("its question can't be read") from None
        if self.session.environment.has_operator:
            self._count_question(raw)
        contribution = Contribution([request.site], {"sums": _tensors(work.answer(question))})
        save = partial(self._store_reply, request) if self._payment.stores_replies else None
        return Answer(contribution, save=save, voids=self._payment.voids)

    def _site(self, name: str) -> tuple[SolverSite, Failure | None]:
        """Return the solver's work on a site's rows, and the site's reason to decline if it has one."""
        if name not in self._sites:
            session = self.session
            data = session.client_data.data
            indices = session.client_data.share(name).train
            inputs, targets = subset(data, indices).examples.tensors
            rows = SiteRows(inputs.numpy(), targets.numpy(), patients_of(data, indices))
            work = self._solver.at_site(rows, None if session.run.settings.pooled else self._guards(name))
            self._sites[name] = work, work.objection()
        return self._sites[name]

    def _guards(self, name: str) -> Guards:
        session = self.session
        own = session.client_data
        share = own.share(name)
        parts = ((own.data, share.validation), (own.data, share.test), own.own_test())
        held_out = sum(least_sizes.count(patients_of(data, indices)) for data, indices in parts)
        has_changed = differs_by_a_few(session.run, table_task(session.context.task))
        return Guards(session.policy, session.run.disclosure.least_in_sums, held_out, has_changed)

    def _count_question(self, raw: Bytes) -> None:
        """Refuse more different questions in a run than the solver needs, whichever rounds they claim to be for."""
        path = self.session.run.settings.state_path / "runs" / self.session.plan.run / "questions.txt"
        digest = hashlib.sha256(raw).hexdigest()
        with storage_errors():
            answered = path.read_text(encoding="ascii").split() if path.exists() else []
            if digest in answered:
                return
            if len(answered) >= self._solver.most_rounds:
                raise Refusal(
                    f"this site answers {self._solver.title} at most {self._solver.most_rounds} times in a run"
                )
            remember_sites(self.session.plan, self.session.run.settings)
            append_synced(path, digest + "\n")

    def _store_reply(self, request: SiteRequest, raw: bytes) -> None:
        self.session.store(request.site).save(request.instruction, SiteState(reply=raw))


def _tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
