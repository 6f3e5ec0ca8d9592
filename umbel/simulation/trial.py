"""A trial of two training steps on a spare copy of a user's model, to find state that a federation would lose.

It runs before the first round. Only what a model's `state_dict` holds reaches the server, the other sites and a
checkpoint.
"""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from umbel.client.data import ClientData
from umbel.client.on_demand import open_client_data
from umbel.client.policy.rehearsal import with_algorithm_state
from umbel.common.config.schema import TrainConfig
from umbel.common.errors import Unsupported, UsageError
from umbel.common.model.attributes import changed_names, hidden_state, snapshot
from umbel.common.model.checks import RUN_ONCE
from umbel.common.model.layout import Slot, assign, find
from umbel.common.model.nested import to_device
from umbel.common.model.spectral import spectral_vectors
from umbel.common.seeding import seeded_globals
from umbel.experiment import Experiment, make_plan
from umbel.simulation.score_check import require_mean_scores
from umbel.tasks import TASKS, lora
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.on_demand import largest_site
from umbel.training.job import Job
from umbel.training.loop import Trainer

logger = logging.getLogger(__name__)

_STEPS = 2


def try_out(experiment: Experiment, server: ModelContext) -> None:
    """Train a copy of a user's model for two steps, and refuse or warn of behaviour that a federation can't follow.

    Any other exception in the trial is ignored here, since the first round will report it.
    """
    _require_held_out_examples(experiment, server)
    if TASKS.is_builtin(type(server.task)):
        return
    require_mean_scores(experiment, server)
    if _is_plain(server):
        return
    try:
        with seeded_globals(experiment.config.seed, "trial", device=server.device):
            _Trial(experiment, server.device).run()
    except Unsupported:
        raise
    except Exception:
        logger.debug("The trial before the first round failed.", exc_info=True)


def _require_held_out_examples(experiment: Experiment, context: ModelContext) -> None:
    """Raise `UsageError` if `evaluate.sites` is on but `clients.holdout` leaves no site with a test example."""
    config = experiment.config
    if not (config.evaluate.sites and config.clients.holdout):
        return
    client_data = ClientData(context, make_plan(config, "0" * 16), pooled=True)
    sites = config.clients.sites or experiment.partition.sites.keys() - experiment.held_out
    if not any(len(client_data.share(site).test) for site in sites):
        raise UsageError(
            "evaluate.sites has nothing to score: clients.holdout keeps whole providers (such as patients or users) "
            "out of training, and holds none out at any site, as when each site has only one. Raise clients.holdout, "
            "or drop it and give the task a test split that names the sites.",
            code="nothing-held-out",
        )


def _is_plain(context: ModelContext) -> bool:
    """Return whether a model is simple enough to skip the trial training that looks for state a run would lose.

    It is if it has only PyTorch's own layers, and no hooks, buffers, frozen weights or overridden task methods.
    """
    modules = list(context.model.modules())
    own = any(not type(each).__module__.startswith("torch.nn.modules.") for each in modules)
    hooked = any(each._forward_hooks or each._forward_pre_hooks for each in modules)
    buffered = any(True for _ in context.model.buffers())
    return not (own or hooked or buffered or context.overridden_hooks or context.layout.frozen)


class _Trial:
    """Trains a spare copy of the model on the largest site's data, and checks what the training has changed."""

    def __init__(self, experiment: Experiment, device: torch.device) -> None:
        self._loaded = experiment.loaded
        self._device = device
        plan = make_plan(experiment.config, "0" * 16)
        train = plan.train.model_copy(update={"gpus": 1})
        self._config = experiment.config.model_copy(update={"train": train})
        self._context = context = self._new_context()
        client_data = open_client_data(context, plan, pooled=True)
        site = largest_site(experiment.simulated_sites())
        job = client_data.job(site, 1, context.initial)
        job = replace(job, indices=max(client_data.training_groups(site), key=len, default=job.indices))
        self._job: Job = with_algorithm_state(context, replace(job, span=range(_STEPS)))
        if "fit" in context.overridden_hooks:
            self._job = replace(self._job, indices=job.indices[: _STEPS * train.batch_size])

    def run(self) -> None:
        context = self._context
        model = context.model
        layout = context.layout
        self._check_rate()
        names = set(model.state_dict())
        frozen = _values(model, layout.frozen)
        hidden = hidden_state(model)
        buffers = _values(model, layout.buffers)
        Trainer(context).train(self._job)
        if new := sorted(names ^ set(model.state_dict())):
            problem = f"Training adds or removes {new[0]}, so sites can't agree on the model. {RUN_ONCE}."
            raise Unsupported(problem, code="training-changes-layout")
        if changed := changed_names(frozen, _values(model, layout.frozen)):
            raise Unsupported(
                f"Training changes {changed[0]}, which needs no gradient and so never travels. Register it as a "
                "buffer, or list it in Task.site_only.",
                code="training-changes-frozen",
            )
        self._check_gradients()
        if not context.sends_buffers:
            self._check_buffers(changed_names(buffers, _values(model, layout.buffers)))
        if changed := changed_names(hidden, hidden_state(model)):
            self._check_hidden_state(changed)

    def _check_rate(self) -> None:
        context = self._context
        lr = self._config.train.lr
        if "build_optimizer" not in context.overridden_hooks or lr == TrainConfig().lr:
            return
        task = context.task
        one, other = (task.build_optimizer(context.model, rate).param_groups for rate in (lr, 2 * lr + 1e-6))
        if [group.get("lr") for group in one] == [group.get("lr") for group in other]:
            logger.warning("%s.build_optimizer ignores its lr, so train.lr does nothing.", type(task).__name__)

    def _check_gradients(self) -> None:
        context = self._context
        if "fit" in context.overridden_hooks or context.is_large:  # the gradients may have been cleared
            return
        trained = {name: each for name, each in context.model.named_parameters() if each.requires_grad}
        resting = {slot.name for slot in context.portion(self._job.round).left_out}
        idle = [name for name, each in trained.items() if each.grad is None and name not in resting]
        if adapters := [name.partition(".lora_")[0] for name in idle if lora.is_adapter(name)]:
            logger.warning(
                "The adapter of %s got no gradient in a trial. If the model reads that layer's weight and never calls "
                "it, name the layer in lora.train.",
                adapters[0],
            )
        kept = [name for name in context.kept_by_algorithm if name in trained]
        if kept and set(kept) <= set(idle) and not context.algorithm.has_phases:
            logger.warning("%s stays at the sites and got no gradient in a trial. Check Task.head.", kept[0])

    def _check_buffers(self, changed: Collection[str]) -> None:
        model = self._context.model
        derived = {id(vector) for each in spectral_vectors(model) for vector in (each.left, each.right)}
        tensors = model.state_dict(keep_vars=True)
        if stale := [name for name in changed if id(tensors[name]) not in derived]:
            logger.warning(
                "Training changes the buffer %s, and under privacy no buffer leaves a site. The global model keeps its "
                "first value, and each round starts from that.",
                stale[0],
            )

    def _check_hidden_state(self, changed: list[str]) -> None:
        """Refuse or warn if the `changed` attributes, which are outside the `state_dict`, affect the model's loss."""
        trained = self._context
        fresh = self._new_context()
        slots = [*trained.layout.shared, *trained.layout.buffers, *trained.layout.site_only]
        assign(fresh.model, slots, find(trained.model, slots))
        listed = ", ".join(changed[:3]) + (" and more" if len(changed) > 3 else "")
        remedy = "Keep it in a buffer, with register_buffer and persistent=True."
        if self._losses_differ(fresh, training=False):
            raise Unsupported(
                f"Training changes {listed}, which the model's outputs depend on and which is no tensor of its "
                f"state_dict, so the server's model would lack it. {remedy}",
                code="hidden-state",
            )
        if self._losses_differ(fresh, training=True):
            logger.warning(
                "Training depends on %s, which is no tensor of the model's state_dict, and so is not kept for each "
                "site or in a checkpoint. %s",
                listed,
                remedy,
            )

    @torch.no_grad()
    def _losses_differ(self, fresh: ModelContext, *, training: bool) -> bool:
        job = self._job
        indices = torch.from_numpy(job.indices[: max(2, self._config.train.batch_size)])
        losses = []
        for context in (self._context, fresh):
            with seeded_globals("compare", device=self._device):
                batch = to_device(context.task.batch(job.data.examples, indices, training=training), self._device)
                losses.append(context.losses(context.model.train(training), batch)["loss"])
        return not torch.allclose(losses[0], losses[1], rtol=1e-5, equal_nan=True)

    def _new_context(self) -> ModelContext:
        return ModelContext(self._config, self._device, loaded=self._loaded)


def _values(model: nn.Module, slots: list[Slot]) -> dict[str, Any]:
    return {slot.name: snapshot(tensor) for slot, tensor in zip(slots, find(model, slots), strict=True)}
