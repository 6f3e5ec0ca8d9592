"""Choosing and opening the Grid that a config asks for."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from umbel.client.settings import pooled_settings
from umbel.common.config.schema import Config, SimulationConfig
from umbel.common.errors import UsageError
from umbel.common.model.devices import pick_device
from umbel.experiment import Experiment, require_importable
from umbel.simulation.flower_internals import server_identity
from umbel.simulation.forked import ForkGrid, why_no_fork
from umbel.simulation.grid import SimulatedGrid
from umbel.simulation.local import LocalGrid
from umbel.simulation.ray_cluster import ray_session
from umbel.simulation.ray_grid import RayGrid, plan_workers
from umbel.simulation.timed import TimedGrid
from umbel.tasks.context import ModelContext

# Work below both limits leaves PyTorch's threads idle, and is small enough to be in memory once for each core.
_SMALL_MODEL = 1 << 24  # parameters
_SMALL_BATCH = 1 << 20  # values


def uses_ray(config: Config) -> bool:
    if config.simulation.engine != "auto":
        return config.simulation.engine == "ray"
    spare_cards = config.train.device in ("auto", "cuda") and torch.cuda.device_count() >= 2 * config.train.gpus
    return spare_cards or config.simulation != SimulationConfig()


def choose_engine(experiment: Experiment, context: ModelContext) -> str:
    """Return the engine's name. It times nothing, so one machine always gives one answer and the same bits."""
    config = experiment.config
    cores = torch.get_num_threads()
    if uses_ray(config):
        return "ray"
    if config.simulation.engine != "auto":
        return config.simulation.engine
    if why_no_fork() or not vars(type(context.task)).get("fork_safe"):  # a subclass must say so again
        return "local"
    values = _values_in_an_example(experiment.training_data().examples) * config.train.batch_size
    small = values <= _SMALL_BATCH and sum(each.numel() for each in context.model.parameters()) <= _SMALL_MODEL
    fills_cores = config.round_kind.synchronous and 2 * config.clients.cohort > cores > 1
    return "fork" if small and fills_cores else "local"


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
    if config.simulation.engine == "fork" and (reason := why_no_fork()):
        raise UsageError(f"simulation.engine = 'fork' can't run here: {reason}. Set it to ray or local.")
    pick_device(config.train.device, gpus=config.train.gpus)
    yield


@contextmanager
def open_grid(
    experiment: Experiment, context: ModelContext, sites: Mapping[str, int], state: Path, *, timed: bool = True
) -> Iterator[SimulatedGrid]:
    config = experiment.config
    size = context.initial.vector.nbytes
    settings = pooled_settings(config, state)
    fixed = config.train.steps and not context.privacy.needs_providers  # a site's work then doesn't grow with its data
    costs = dict.fromkeys(sites, 1) if fixed else sites
    grid: SimulatedGrid
    with server_identity(), ExitStack() as stack:
        match choose_engine(experiment, context):
            case "ray":
                grid = stack.enter_context(closing(RayGrid(costs, settings, config, model_bytes=size)))
            case "fork":
                count = config.simulation.workers or min(torch.get_num_threads(), config.sites_at_once)
                forked = ForkGrid(costs, settings, experiment.loaded, workers=count, model_bytes=size)
                grid = stack.enter_context(closing(forked))
            case _:
                grid = LocalGrid(sites, settings, experiment.loaded)
        yield TimedGrid(grid, config, sites) if timed and config.timed else grid
