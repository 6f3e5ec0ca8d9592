"""Running a user's `umbel.Query` as a round: sending the question, and working out and checking a site's answer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from umbel.client.payment import NoPayment
from umbel.client.records.store import SiteState
from umbel.client.request import SiteRequest
from umbel.client.session import SiteLearner, SiteSession
from umbel.client.site_work import personal_state
from umbel.common.config.hidden_state import AttributeGuard
from umbel.common.errors import UsageError, WireError
from umbel.common.model.layout import find
from umbel.common.model.nested import to_device
from umbel.common.plugin_values import named_tensors
from umbel.common.round import Answer, AnswerPart, Contribution, Declined, Member, Query, Question, Summands, enclosure
from umbel.common.seeding import seeded_globals
from umbel.common.wire.binary import Reader, all_finite
from umbel.common.wire.frames import Action, Reply, Status
from umbel.common.wire.tensors import DTYPES, read_tensors
from umbel.queries import interface
from umbel.tasks.base import Data
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.subset import subset
from umbel.training.job import Diverged
from umbel.training.loop import Trainer

# Umbel adds this tensor to each answer, for the round's `train_loss`. It holds [loss * examples, examples].
TRAINING = "/training"


def declared_parts(query: interface.Query, context: ModelContext) -> dict[str, Tensor]:
    """Return the tensors that a user's query declares for an answer, after checking them."""
    source = f"What {type(query).__name__}.parts returns"
    with seeded_globals(context.config.seed, "parts"):
        parts = named_tensors(query.parts(context.model), source, torch.device("cpu"))
    if not parts or TRAINING in parts or not all(each.dtype in DTYPES.values() for each in parts.values()):
        raise UsageError(f"{source} must be at least one tensor, each of {', '.join(DTYPES)}.", code="bad-parts")
    return parts


class OwnQuery(Query):
    """Sends a user's question to the sites, and reads their answers.

    Args:
        number: The round.
        model: Gives the question that carries the global model to a site. Without a global model its body is empty.
        asked: What the user's `ask` returned.
        declared: The tensors of an answer, as `declared_parts` gives them.
    """

    action = Action.TRAIN
    parts: ClassVar[Mapping[str, AnswerPart]] = {
        "training": AnswerPart(("loss", "examples"), adds=True, optional=True),
        "answer": AnswerPart(("parts",), adds=True),
    }
    summed = "cohort"
    failure_event = "set aside"

    def __init__(
        self,
        number: int,
        model: Callable[[Member], Question],
        asked: Mapping[str, Tensor],
        declared: Mapping[str, Tensor],
    ) -> None:
        self.round = number
        self._model = model
        self._declared = declared
        self._enclose = enclosure(
            safetensors.torch.save({name: each.cpu().contiguous() for name, each in asked.items()})
        )

    def question(self, site: Member) -> Question:
        return self._enclose(self._model(site))

    def summands(self) -> Summands:
        return {TRAINING: torch.zeros(2, dtype=torch.float64), **self._declared}

    @classmethod
    def answer(cls, request: SiteRequest) -> Answer:
        return request.session().learner.answer(request)

    def read(self, site: Member, reply: Reply) -> Contribution:
        raw = super().read(site, reply).parts
        reader = Reader(raw["answer"])
        tensors = read_tensors(reader, self._declared)
        reader.finish()
        if raw["training"]:
            tensors[TRAINING] = Reader(raw["training"]).tensor(2, torch.float64)
        if not all(map(all_finite, tensors.values())):
            raise WireError("it is not finite")
        return Contribution([site.name], {"answer": tensors})


class OwnQueryAtSite(SiteLearner):
    """Answers a user's query at a site: loads the site's model and state, calls `answer` and checks the result."""

    def __init__(self, session: SiteSession, own: interface.Query) -> None:
        super().__init__(session)
        self._own = own
        self._name = type(own).__name__
        self._declared = declared_parts(own, session.context)
        self._payment = NoPayment(session)
        self._guard = AttributeGuard(own, "Keep it as tensors in site.state, or in the state that finish returns.")

    def answer(self, request: SiteRequest) -> Answer:
        if stored := self._payment.pay(request).reply:
            return Answer(Reply.decode(stored), voids=self._payment.voids)
        session = self.session
        if not session.has_data(request.site):
            raise Declined(Status.NO_DATA)
        context = session.context
        number = request.instruction.round
        try:
            question = safetensors.torch.load(request.open_envelope().parts)
        except safetensors.SafetensorError:
            raise WireError("its question can't be read") from None
        base = self.last_state(request)
        weights = session.receiver.weights(request.body, request.digest, None, version=number - 1)
        session.trainer.load(*base.own_model(weights))
        context.model.eval()
        site = _Site(session, request.site, number, base)
        with seeded_globals(session.plan.seed, number, request.site, "answer", device=context.device):
            tensors = self._checked(self._own.answer(to_device(question, context.device), site))
        state = SiteState(query=named_tensors(site.state, f"{self._name}'s site.state", context.device))
        state.site_only = site.site_only()
        state.trainer = site.carried
        if self._own.own_models:
            state.personal = personal_state(context.layout.read(context.model), state.site_only, {})
        parts = {"training": {TRAINING: site.training}, "answer": tensors}
        save = partial(self._save, request, state)
        return Answer(Contribution([request.site], parts), save=save, voids=self._payment.voids)

    def _checked(self, answer: Any) -> dict[str, Tensor]:
        """Return the user's answer in the declared order and types, or raise if it isn't what was declared."""
        self._guard.check()
        tensors = named_tensors(answer, f"What {self._name}.answer returns", torch.device("cpu"))
        given, declared = ({name: list(each[name].shape) for name in each} for each in (tensors, self._declared))
        if given != declared:
            raise UsageError(f"{self._name}.answer gave {given}, and parts declares {declared}.", code="wrong-parts")
        typed = {name: tensors[name].to(like.dtype) for name, like in self._declared.items()}
        for name, tensor in typed.items():
            if not all_finite(tensors[name]) or not all_finite(tensor):
                raise Diverged(f"answer's part {name!r}")
            if not tensor.is_floating_point() and not torch.equal(tensor.double(), tensors[name].double()):
                problem = f"{self._name}.answer gave fractions for {name!r}, which parts declares as integers."
                raise UsageError(problem, code="wrong-parts")
        return typed

    def _save(self, request: SiteRequest, state: SiteState, raw: bytes) -> None:
        """Store the site's state after it answers a user's query, and at a real site write out any personal model.

        The site builds on this state only if the server goes on to use the reply `raw`.
        """
        state.reply = raw if self._payment.stores_replies else None
        self.session.store(request.site).save(request.instruction, state)
        if state.personal and self.session.environment.has_operator:
            self.session.write_own_model(request.site, *state.own_model(self.session.context.initial))


class _Site(interface.QuerySite):
    """The `QuerySite` that a user's `answer` is given for the site `name` in round `number`.

    Attributes:
        carried: The optimiser's state, where `train.keep_optimizer` carries it across rounds.
        training: The loss of the last call of `train` times the site's number of examples, and that number.
    """

    def __init__(self, session: SiteSession, name: str, number: int, base: SiteState) -> None:
        self._session = session
        self._context = session.context
        self._indices = session.client_data.share(name).train
        self._trainings = 0
        self.name = name
        self.round = number
        self.task = session.context.task
        self.model = session.context.model
        self.state = dict(base.query or {})
        self.min_cell_size = session.policy.min_cell_size
        self.carried = base.trainer
        self.training = torch.zeros(2, dtype=torch.float64)

    @cached_property
    def data(self) -> Data:
        return subset(self._session.client_data.data, self._indices)

    def batches(self) -> Iterator[Any]:
        examples = self._session.client_data.data.examples
        for indices in torch.from_numpy(self._indices).split(self._session.plan.evaluation_batch_size):
            yield to_device(self.task.batch(examples, indices, training=False), self._context.device)

    def train(self, extra: Callable[[nn.Module, Any], Tensor] | None = None) -> dict[str, float]:
        context = self._context
        trainer = self._session.trainer
        if extra is not None:
            if "fit" in context.overridden_hooks:
                raise UsageError(
                    "site.train can't add to the loss of a task that has its own fit.", code="extra-in-fit"
                )
            added = extra
            trainer = Trainer(
                context, objective=lambda model, batch: context.losses(model, batch)["loss"] + added(model, batch)
            )
        job = self._session.client_data.job(self.name, self.round, context.layout.read(self.model))
        if self._trainings:  # a second training in one round gets batches of its own
            job = replace(job, owner=(self.name, "query", self._trainings))
        self._trainings += 1
        trained = trainer.train(replace(job, site_only=self.site_only(), carried=self.carried or None))
        self.carried = trained.carried
        if "loss" in trained.metrics:
            self.training = len(self._indices) * torch.tensor([trained.metrics["loss"], 1], dtype=torch.float64)
        self.model.eval()
        return trained.metrics

    def site_only(self) -> list[Tensor]:
        """Return copies of the model's tensors that never leave the site, as they stand."""
        return [each.detach().clone() for each in find(self.model, self._context.layout.site_only)]
