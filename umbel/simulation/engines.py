"""Choosing a simulation's engine (`local`, `fork`, `spawn` or `ray`) and training backend, and starting them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.utils.data import TensorDataset

from umbel.client.on_demand import open_client_data
from umbel.client.policy.rehearsal import with_algorithm_state
from umbel.client.settings import pooled_settings
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError, as_run_error
from umbel.common.model.devices import pick_device, usable_cards
from umbel.experiment import Experiment, is_named, make_plan, require_importable
from umbel.tasks.context import ModelContext
from umbel.tasks.splits.on_demand import OnDemandSites, largest_site, sizes_to_plan_by
from umbel.training.job import Job
from umbel.training.vectorised import Findings, Unsuited, probe
from umbel.transport.simulated import LocalTransport, SimulatedTransport
from umbel.transport.worker import BuildSummary, WorkerConfig
from umbel.transport.workers import BuiltDifferently, WorkerTransport, why_no_workers

logger = logging.getLogger(__name__)

_STEPS_TO_SPAWN = 200  # with fewer steps in a round, a run may end before a spawned worker has loaded PyTorch
# Work below both limits leaves PyTorch's threads idle, and is small enough to be in memory once for each core.
_SMALL_MODEL = 1 << 24  # parameters
_SMALL_BATCH = 1 << 20  # values


def uses_ray(config: Config) -> bool:
    if config.simulation.engine != "auto":
        return config.simulation.engine == "ray"
    spare_gpus = config.train.device in ("auto", "cuda") and usable_cards() >= 2 * config.train.gpus
    return spare_gpus or config.simulation.asks_for_workers


def choose_engine(experiment: Experiment, context: ModelContext, sites: Mapping[str, int]) -> str:
    """Return how a simulation runs its sites: "local" (in this process), "fork", "spawn" or "ray".

    The automatic choice uses sizes and no timings, so it is always the same on one machine.
    """
    config = experiment.config
    cores = torch.get_num_threads()
    if uses_ray(config):
        return "ray"
    if config.simulation.engine != "auto":
        return config.simulation.engine
    values = _values_in_an_example(experiment.training_data().examples) * config.train.batch_size
    small = values <= _SMALL_BATCH and sum(each.numel() for each in context.model.parameters()) <= _SMALL_MODEL
    fills_cores = config.round_kind.synchronous and 2 * config.clients.cohort > cores > 1
    if context.device.type != "cpu" or not (small and fills_cores):
        return "local"
    if _is_fork_safe(context) and not why_no_workers("fork"):
        return "fork"
    sizes = sizes_to_plan_by(sites).values()
    steps = config.clients.cohort * sum(map(config.train.steps_for, sizes)) / len(sizes)
    pays = steps >= _STEPS_TO_SPAWN and _memory_holds_copies(min(cores, config.clients.cohort))
    return "spawn" if pays and is_named(config) and not why_no_workers("spawn") else "local"


def _is_fork_safe(context: ModelContext) -> bool:
    return bool(vars(type(context.task)).get("fork_safe"))  # a subclass must say so again


def _memory_holds_copies(count: int) -> bool:
    """Return whether `count` copies of this process, with its loaded data, fit in half of the machine's memory."""
    return count * psutil.Process().memory_info().rss < psutil.virtual_memory().total / 2


def _values_in_an_example(examples: object) -> int:
    """Return how many numbers one example has, or 0 if that can't be told without reading one."""
    if isinstance(examples, TensorDataset):
        return sum(tensor[:1].numel() for tensor in examples.tensors)
    return getattr(examples, "values_in_an_example", 0)


@contextmanager
def engine_ready(config: Config) -> Iterator[None]:
    """Start Ray if the run uses it, and check that the engine and the device can work, before any file is written."""
    if uses_ray(config):
        from umbel.transport.ray_cluster import ray_session
        from umbel.transport.ray_plan import Cluster, plan_workers, require_unnumbered_gpu

        require_importable(config)
        require_unnumbered_gpu(config)
        with ray_session(config.simulation.address):
            plan_workers(config, Cluster.now(), most=1)
            yield
        return
    engine = config.simulation.engine
    if engine in ("fork", "spawn") and (reason := why_no_workers(engine)):
        problem = f"simulation.engine = {engine!r} can't run here: {reason}. Set it to ray or local."
        raise UsageError(problem, code="engine-unavailable")
    if engine == "spawn":
        require_importable(config)
    pick_device(config.train.device, gpus=config.train.gpus)
    yield


@contextmanager
def open_transport(
    experiment: Experiment, context: ModelContext, sites: Mapping[str, int], state: Path, *, rounds: bool = True
) -> Iterator[SimulatedTransport]:
    """Start the processes that play the sites, and yield the transport to them.

    Args:
        experiment: The run's settings and data.
        context: The server's copy of the model.
        sites: Each site's number of examples.
        state: The folder for the sites' states.
        rounds: Whether the sites will train in rounds, for which the vectorised backend is tried first.
    """
    config = experiment.config
    if not rounds:
        experiment.require_pooled_data("Adapting or scoring a model at every site")
    levels = {name: logging.getLogger(name).level for name in ("", "umbel")}
    batching = choose_backend(config, context, sites) if rounds else None
    setup = WorkerConfig(config, pooled_settings(config, state), batching, levels)
    with ExitStack() as stack:
        yield _open_engine(experiment, context, sites, setup, stack)


def _open_engine(
    experiment: Experiment, context: ModelContext, sites: Mapping[str, int], setup: WorkerConfig, stack: ExitStack
) -> SimulatedTransport:
    config = experiment.config
    size = context.shared_bytes
    costs = sites
    if not isinstance(sites, OnDemandSites):
        costs = {site: context.privacy.round_cost(examples) for site, examples in sites.items()}
    count = config.simulation.workers or min(torch.get_num_threads(), config.sites_at_once)
    match choose_engine(experiment, context, sites):
        case "ray":
            from umbel.transport.ray_actors import RayTransport

            on_gpu = context.device.type == "cuda"
            on_ray = RayTransport(costs, setup, experiment.training_data(), model_bytes=size, server_on_gpu=on_gpu)
            return stack.enter_context(closing(on_ray))
        case "fork":
            shared = experiment.loaded if _is_fork_safe(context) else {}
            return stack.enter_context(closing(WorkerTransport(costs, setup, shared, workers=count, model_bytes=size)))
        case "spawn":
            transport = WorkerTransport(costs, setup, None, workers=count, model_bytes=size)
            stack.callback(transport.close)
            try:
                with as_run_error():
                    here = BuildSummary.of(context)
                transport.require_same_build(here)
                return transport
            except BuiltDifferently:
                if config.simulation.engine != "auto":
                    raise
                message = "A new process doesn't build the task as this one has, so the sites train in this one."
                logger.warning(message, extra={"code": "built-differently"})
                transport.close()
    return stack.enter_context(closing(LocalTransport(sites, setup, experiment.loaded)))


@dataclass
class _Probes:
    """Tests on tiny jobs whether several sites, providers (such as patients) or examples can train as one batch."""

    context: ModelContext
    example: Callable[[], Job]

    def of_sites(self, count: int) -> Findings:
        return probe(self.context, self.example, jobs_at_once=count)

    def of_providers(self, count: int) -> Findings:
        return probe(self.context, self.example, jobs_at_once=count, within_site=True)

    def of_examples(self, count: int) -> Findings:
        return probe(self.context, self.example, jobs_at_once=count, within_site=True, for_gradients=True)


def choose_backend(config: Config, context: ModelContext, sites: Mapping[str, int]) -> Findings | None:
    """Return the settings for vectorised training of several sites or examples at once, or None if the run can't."""
    if context.task.build_solver():  # no site trains
        return None
    try:
        findings = context.privacy.choose_batching(_Probes(context, lambda: _largest_job(config, context, sites)))
    except Unsuited as reason:
        logger.info("Training backend: the plain loop, since %s.", reason)
        return None
    logger.info("Training backend: vectorised.")
    return findings


def _largest_job(config: Config, context: ModelContext, sites: Mapping[str, int]) -> Job:
    client_data = open_client_data(context, make_plan(config, "0" * 16), pooled=True)
    return with_algorithm_state(context, client_data.job(largest_site(sites), 1, context.initial))
