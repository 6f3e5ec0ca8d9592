"""The `ray` simulation engine: the sites are shared among Ray actors, each of which keeps one model in memory."""

import math
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from umbel.client.crashes import PackedCrash, SiteCrash
from umbel.client.environment import Simulation
from umbel.client.request import Request
from umbel.client.runtime import ClientRuntime
from umbel.client.settings import RuntimeSettings
from umbel.common.config.catalog import import_from
from umbel.common.config.schema import Config
from umbel.common.errors import RunError, UsageError
from umbel.common.partial_sum import SiteReply
from umbel.common.storage.files import write_atomic
from umbel.training.vectorised import Findings
from umbel.transport.pool import Answers, PooledTransport
from umbel.transport.probe import MeanProbe
from umbel.transport.worker import WorkerConfig

_RESTARTS = 3


class Worker:
    """A Ray actor that runs simulated sites. Their states are on the disk, so Ray can restart the actor at any time."""

    def __init__(
        self, settings: str, batching: Findings | None, import_path: str | None, threads: int, home: str | None
    ) -> None:
        if home:  # Ray was started with a private HOME, and the task may need the user's caches
            os.environ["HOME"] = home
        torch.set_num_threads(threads)
        import_from(Path(import_path) if import_path else None)
        self._probe = MeanProbe()
        own = RuntimeSettings.model_validate_json(settings)
        self._runtime = ClientRuntime(own, Simulation(own, self._probe, {}, batching))

    def visible_gpus(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def sees(self, path: str) -> bool:
        return Path(path).exists()

    def answer(self, requests: list[tuple[str, bytes, bytes, int]]) -> tuple[list[SiteReply], bytes] | PackedCrash:
        try:
            return list(self._runtime.answer_together(Request(*request) for request in requests)), self._probe.drain()
        except SiteCrash as crash:
            return PackedCrash.of(crash)


class RayTransport(PooledTransport):
    """Delivers the server's messages to simulated sites that run in Ray actors. Ray must be initialised already."""

    def __init__(self, costs: Mapping[str, int], setup: WorkerConfig, *, model_bytes: int) -> None:
        import ray

        config = setup.config
        settings = setup.settings
        count, cpus, gpus = plan_workers(config, ray.cluster_resources())
        super().__init__(costs, workers=count, model_bytes=model_bytes)
        if settings.device is None and (gpus or config.train.device == "auto"):
            settings = settings.model_copy(update={"device": "auto" if gpus else "cpu"})  # each sees only its own GPUs
        actor = ray.remote(num_cpus=cpus, max_restarts=_RESTARTS, max_task_retries=_RESTARTS)(Worker)
        import_path = config.import_path and str(config.import_path)
        home = None if config.simulation.address else str(Path.home())
        arguments = settings.model_dump_json(), setup.batching, import_path, max(1, int(cpus)), home
        self.workers: list[Any] = []
        for share, number in spread(count, gpus, int(ray.cluster_resources().get("GPU", 0))).items():
            self.workers += [actor.options(num_gpus=share).remote(*arguments) for _ in range(number)]
            # Wait until these workers are placed, so that workers with different shares don't land on one GPU.
            _get([worker.visible_gpus.remote() for worker in self.workers])
        self._calls: dict[Any, int] = {}  # the worker's number for each pending Ray object reference
        self._require_shared_folder(settings.state_path)

    def close(self) -> None:
        import ray

        for worker in self.workers:
            ray.kill(worker)

    def _start(self, worker: int, requests: list[Request]) -> None:
        self._calls[self.workers[worker].answer.remote(list(map(tuple, requests)))] = worker

    def _await(self, workers: Iterable[int]) -> list[Answers]:
        import ray

        ready, _ = ray.wait(list(self._calls))
        answers = []
        for reference in ready:
            if isinstance(result := _get(reference), PackedCrash):
                result.reraise()
            answers.append(Answers(self._calls.pop(reference), *result))
        return answers

    def _require_shared_folder(self, folder: Path) -> None:
        marker = folder / f".seen-{secrets.token_hex(8)}"
        write_atomic(marker, b"")
        try:
            if not all(_get([worker.sees.remote(str(marker)) for worker in self.workers])):
                problem = f"Not every Ray node sees {folder}. Put --out on a file system that they all mount."
                raise UsageError(problem, code="folder-not-shared")
        finally:
            marker.unlink()


def plan_workers(config: Config, resources: dict[str, float]) -> tuple[int, float, float]:
    """Return how many Ray workers to start, and each one's CPUs and GPUs, given the cluster's `resources`."""
    simulation = config.simulation
    cpus = simulation.cpus_per_worker
    gpus = simulation.gpus_per_worker
    have_cpus = resources.get("CPU", 0)
    have_gpus = resources.get("GPU", 0)
    if gpus is None:
        wants_gpus = config.train.device != "cpu" and (
            have_gpus or config.train.device != "auto" or config.train.gpus > 1
        )
        gpus = config.train.gpus if wants_gpus else 0
    if any(share > 1 and share % 1 for share in (cpus, gpus)):
        raise UsageError(
            "Ray takes only whole shares above 1. Round simulation.cpus_per_worker and gpus_per_worker.",
            code="fractional-share",
        )
    fit = min(_fit(have_cpus, cpus), _fit(have_gpus, gpus) if gpus else math.inf)
    if fit < (simulation.workers or 1):
        raise UsageError(
            f"Ray has {have_cpus:g} CPUs and {have_gpus:g} GPUs, too few for {simulation.workers or 1} worker(s) with "
            f"{cpus:g} and {gpus:g} each. Lower simulation.workers, simulation.cpus_per_worker or gpus_per_worker.",
            code="too-few-resources",
        )
    return simulation.workers or int(min(fit, config.sites_at_once)), cpus, gpus


def spread(workers: int, share: float, gpus: int) -> dict[float, int]:
    """Return the fractions of a GPU to ask Ray for, each with its number of workers.

    Ray fills one GPU before it uses the next, so the fractions are widened until the workers spread over all `gpus`.
    """
    if not 0 < share < 1:
        return {share: workers}
    least, fuller = divmod(workers, gpus)
    on_a_gpu = {least: gpus - fuller, least + 1: fuller}
    return {math.floor(1e4 / each) / 1e4: each * number for each, number in on_a_gpu.items() if each * number}


def _fit(have: float, share: float) -> int:
    return int(have // share) if share >= 1 else int(have) * int(1 / share + 1e-9)  # no share spans two GPUs


def _get(references: Any) -> Any:
    import ray

    try:
        return ray.get(references)
    except ray.exceptions.RayError as error:
        raise RunError(f"A Ray worker failed and could not be replaced: {error}", code="workers-died") from None
