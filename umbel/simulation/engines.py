"""Choosing and opening the Grid that a config asks for."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from umbel.client.settings import pooled_host
from umbel.common.config import Config, SimulationConfig
from umbel.common.devices import pick_device
from umbel.experiment import Experiment
from umbel.simulation.flower_internals import server_identity
from umbel.simulation.grid import SimulatedGrid
from umbel.simulation.local import LocalGrid
from umbel.simulation.ray_cluster import ray_session
from umbel.simulation.ray_grid import RayGrid, plan_workers
from umbel.simulation.timed import TimedGrid


def choose_engine(config: Config) -> str:
    if config.simulation.engine != "auto":
        return config.simulation.engine
    spare_cards = config.train.device in ("auto", "cuda") and torch.cuda.device_count() >= 2 * config.train.gpus
    return "ray" if spare_cards or config.simulation != SimulationConfig() else "local"


@contextmanager
def engine_ready(config: Config) -> Iterator[None]:
    """Start what the engine needs and check that the run fits it, before anything is written."""
    if choose_engine(config) == "local":
        pick_device(config.train.device, gpus=config.train.gpus)
        yield
        return
    with ray_session(config.simulation.address):
        import ray

        plan_workers(config, ray.cluster_resources())
        yield


@contextmanager
def open_grid(
    experiment: Experiment, sites: Mapping[str, int], state: Path, *, model_bytes: int, timed: bool = True
) -> Iterator[SimulatedGrid]:
    config = experiment.config
    settings = pooled_host(config, state)
    with server_identity(), ExitStack() as stack:
        if choose_engine(config) == "local":
            grid: SimulatedGrid = LocalGrid(sites, settings, experiment.loaded)
        else:
            grid = stack.enter_context(closing(RayGrid(sites, settings, config, model_bytes=model_bytes)))
        yield TimedGrid(grid, config, sites) if timed and config.timed else grid
