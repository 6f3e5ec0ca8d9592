"""The `ray` simulation engine: the sites are shared among Ray actors, each of which keeps one model in memory."""

import itertools
import logging
import os
import pickle
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from umbel.client.crashes import PackedCrash
from umbel.client.request import Request
from umbel.common.storage.files import write_atomic
from umbel.tasks.base import Data
from umbel.transport.pool import Answers, PooledTransport
from umbel.transport.ray_data import data_digest
from umbel.transport.ray_plan import Cluster, Resources, WorkerPlan, plan_workers
from umbel.transport.ray_pool import NOTICE_SECONDS, ActorPool
from umbel.transport.ray_worker import Placeholder, Worker
from umbel.transport.worker import WorkerConfig

logger = logging.getLogger(__name__)

_INLINE_BYTES = 100 << 10  # Ray sends an argument up to this size with the call, which is faster than by its store
_RELEASE_SECONDS = 5


class RayTransport(PooledTransport):
    """Delivers the server's messages to simulated sites that run in Ray actors. Ray must be initialised already.

    The sites are split into batches for the number of workers that the run first planned. The batches stay the same
    when workers are missing or lost, and after a resume, so the result does too.

    Args:
        costs: Each site's work in a round, in any unit.
        setup: The run's settings.
        data: The server's copy of the training data, against which each worker checks its own.
        model_bytes: The size of one uncompressed update.
        server_on_gpu: Whether this process keeps the server's model on its first GPU.

    Attributes:
        pool: The actors.
    """

    def __init__(
        self,
        costs: Mapping[str, int],
        setup: WorkerConfig,
        data: Data,
        *,
        model_bytes: int,
        server_on_gpu: bool = False,
    ) -> None:
        config = setup.config
        cluster = Cluster.now()
        record = setup.settings.state_path / "ray-workers"
        before = int(record.read_text()) if record.exists() else None
        plan = plan_workers(config, cluster, most=before or config.sites_at_once, server_on_gpu=server_on_gpu)
        count = config.simulation.workers or before or len(plan.gpus)
        write_atomic(record, str(count).encode())
        super().__init__(costs, workers=count, model_bytes=model_bytes)
        logger.info(
            "Ray workers: %d planned, as %s. To repeat this run bit for bit, set simulation.workers=%d.",
            len(plan.gpus),
            cluster.describe(),
            count,
            extra={"code": "workers-planned"},
        )
        self._stored: dict[bytes, Any] = {}  # Ray's reference for each large body that is in its object store
        with ExitStack() as stack:
            stack.callback(_await_release, cluster.free)
            if plan.server_gpus:
                stack.enter_context(_server_gpu_reserved(plan.server_gpus, cluster.server_node))
            self.pool = _empty_pool(setup, plan, data)
            stack.callback(self.pool.close)
            for _, shares in itertools.groupby(plan.gpus):  # in turn, so that unequal shares don't land on one GPU
                self.pool.add(list(shares))
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._stored.clear()
        self._cleanup.close()

    def _start(self, worker: int, requests: list[Request]) -> None:
        bodies = {body: index for index, body in enumerate(dict.fromkeys(request.body for request in requests))}
        headers = [(request._replace(body=b""), bodies[request.body]) for request in requests]
        self.pool.submit(worker, [headers, *map(self._as_argument, bodies)])

    def _await(self, workers: Iterable[int]) -> Iterator[Answers]:
        for worker, result in self.pool.results().items():
            if isinstance(result, PackedCrash):
                result.reraise()
            yield Answers(worker, *result)

    def _as_argument(self, body: bytes) -> Any:
        """Return a small body as it is, and a reference to a large one, which Ray then copies to each node once."""
        import ray

        if len(body) <= _INLINE_BYTES:
            return body
        if body not in self._stored:
            needed = {request.body for request in self.waiting.values()}
            self._stored = {each: reference for each, reference in self._stored.items() if each in needed}
            self._stored[body] = ray.put(body)
        return self._stored[body]


def _empty_pool(setup: WorkerConfig, plan: WorkerPlan, data: Data) -> ActorPool:
    """Return a pool that has no actor yet, and starts each with the run's settings and the plan's CPUs."""
    import ray

    config = setup.config
    settings = setup.settings
    has_gpus = any(plan.gpus)
    if settings.device is None and (has_gpus or config.train.device == "auto"):
        settings = settings.model_copy(update={"device": "auto" if has_gpus else "cpu"})  # each sees only its own GPUs
    home = None if config.simulation.address else str(Path.home())
    arguments = pickle.dumps(setup._replace(settings=settings)), data_digest(data), max(1, int(plan.cpus)), home
    actor = ray.remote(num_cpus=plan.cpus)(Worker)
    return ActorPool(
        lambda gpus, lease: actor.options(num_gpus=gpus).remote(*arguments, lease), plan.cpus, settings.state_path
    )


@contextmanager
def _server_gpu_reserved(share: float, node: str) -> Iterator[None]:
    """Hold a share of the server's GPU during the block, so that Ray gives it to no worker and to no other job.

    Ray can't be asked for a certain GPU, but on an idle node it hands out the first, which is the server's.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(node, soft=False)
    holder: Any = ray.remote(Placeholder).options(num_cpus=0, num_gpus=share, scheduling_strategy=here).remote()
    try:
        own = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        given = None
        with suppress(ray.exceptions.RayError):
            given = ray.get(holder.visible_gpus.remote(), timeout=NOTICE_SECONDS)
        if given != own:
            ray.kill(holder)
            logger.warning(
                "The server computes on GPU %s, which Ray did not reserve for it, so another job may be using it. "
                "CUDA_VISIBLE_DEVICES chooses the server's GPU.",
                own,
                extra={"code": "server-gpu-unreserved"},
            )
        yield
    finally:
        ray.kill(holder)


def _await_release(free_before: Resources) -> None:
    """Wait a moment for Ray to count the ended actors' resources as free, or the next run would plan fewer workers."""
    import ray

    end = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < end:
        free = ray.available_resources()
        if all(free.get(name, 0) >= free_before.get(name, 0) for name in ("CPU", "GPU")):
            return
        time.sleep(0.05)
