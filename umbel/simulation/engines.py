"""Choosing and opening the Grid that a config asks for."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import torch
from torch.utils.data import TensorDataset

from umbel.client.settings import pooled_settings
from umbel.common.config.schema import Config
from umbel.common.errors import UsageError, as_run_error
from umbel.common.model.devices import pick_device, usable_cards
from umbel.experiment import Experiment, is_named, require_importable
from umbel.simulation.backend import choose_backend
from umbel.simulation.timed import TimedGrid
from umbel.tasks.context import ModelContext
from umbel.transport.flower.internals import server_identity
from umbel.transport.local import LocalGrid
from umbel.transport.ray_actors import RayGrid, plan_workers
from umbel.transport.ray_cluster import ray_session
from umbel.transport.simulated import SimulatedGrid
from umbel.transport.worker import Brief, Built
from umbel.transport.workers import BuiltOtherwise, WorkerGrid, why_no_workers

logger = logging.getLogger(__name__)

_STEPS_TO_SPAWN = 200  # in a round. With fewer, a run may be over before a new program has loaded PyTorch.
# Work below both limits leaves PyTorch's threads idle, and is small enough to be in memory once for each core.
_SMALL_MODEL = 1 << 24  # parameters
_SMALL_BATCH = 1 << 20  # values


def uses_ray(config: Config) -> bool:
    if config.simulation.engine != "auto":
        return config.simulation.engine == "ray"
    spare_cards = config.train.device in ("auto", "cuda") and usable_cards() >= 2 * config.train.gpus
    return spare_cards or config.simulation.asks_for_workers


def choose_engine(experiment: Experiment, context: ModelContext, sites: Mapping[str, int]) -> str:
    """Return the engine's name. It times nothing, so one machine always gives one answer and the same bits."""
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
    steps = config.clients.cohort * sum(map(config.train.steps_for, sites.values())) / len(sites)
    pays = steps >= _STEPS_TO_SPAWN and _memory_holds_copies(min(cores, config.clients.cohort))
    return "spawn" if pays and is_named(config) and not why_no_workers("spawn") else "local"


def _is_fork_safe(context: ModelContext) -> bool:
    return bool(vars(type(context.task)).get("fork_safe"))  # a subclass must say so again


def _memory_holds_copies(count: int) -> bool:
    """Return whether that many more processes like this one, which has loaded the data, take under half the memory."""
    return count * psutil.Process().memory_info().rss < psutil.virtual_memory().total / 2


def _values_in_an_example(examples: object) -> int:
    """Return the size of an example as far as it shows without reading one."""
    if isinstance(examples, TensorDataset):
        return sum(tensor[:1].numel() for tensor in examples.tensors)
    return getattr(examples, "values_in_an_example", 0)


@contextmanager
def engine_ready(config: Config) -> Iterator[None]:
    """Start what the engine needs and check that the run fits it, before anything is written."""
    if uses_ray(config):
        require_importable(config)
        with ray_session(config.simulation.address):
            import ray

            plan_workers(config, ray.cluster_resources())
            yield
        return
    engine = config.simulation.engine
    if engine in ("fork", "spawn") and (reason := why_no_workers(engine)):
        raise UsageError(f"simulation.engine = {engine!r} can't run here: {reason}. Set it to ray or local.")
    if engine == "spawn":
        require_importable(config)
    pick_device(config.train.device, gpus=config.train.gpus)
    yield


@contextmanager
def open_grid(
    experiment: Experiment, context: ModelContext, sites: Mapping[str, int], state: Path, *, rounds: bool = True
) -> Iterator[SimulatedGrid]:
    """Open the Grid of a run's `rounds`, or one for other work, which has no virtual clock."""
    config = experiment.config
    levels = {name: logging.getLogger(name).level for name in ("", "umbel")}
    stacking = choose_backend(config, context, sites) if rounds else None
    brief = Brief(config, pooled_settings(config, state), stacking, levels)
    with server_identity(), ExitStack() as stack:
        grid = _open_engine(experiment, context, sites, brief, stack)
        yield TimedGrid(grid, config, sites) if rounds and config.timed else grid


def _open_engine(
    experiment: Experiment, context: ModelContext, sites: Mapping[str, int], brief: Brief, stack: ExitStack
) -> SimulatedGrid:
    config = experiment.config
    size = context.shared_bytes
    fixed = (
        config.train.steps and not context.privacy.hides_part_of_site
    )  # a site's work then doesn't grow with its data
    costs = dict.fromkeys(sites, 1) if fixed else sites
    count = config.simulation.workers or min(torch.get_num_threads(), config.sites_at_once)
    match choose_engine(experiment, context, sites):
        case "ray":
            return stack.enter_context(closing(RayGrid(costs, brief, model_bytes=size)))
        case "fork":
            shared = experiment.loaded if _is_fork_safe(context) else {}
            return stack.enter_context(closing(WorkerGrid(costs, brief, shared, workers=count, model_bytes=size)))
        case "spawn":
            grid = stack.enter_context(closing(WorkerGrid(costs, brief, None, workers=count, model_bytes=size)))
            try:
                with as_run_error():
                    here = Built.of(context)
                grid.require_same_build(here)
                return grid
            except BuiltOtherwise:
                if config.simulation.engine != "auto":
                    raise
                logger.warning("A new process doesn't build the task as this one has, so the sites train in this one.")
                grid.close()
    return LocalGrid(sites, brief, experiment.loaded)
