"""Deciding how many Ray workers a simulation starts, and how many CPUs and GPUs each one asks for."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from umbel.common.config.schema import Config
from umbel.common.errors import UsageError

Resources = Mapping[str, float]  # amounts by Ray's names, such as "CPU" and "GPU"

_CPUS_BESIDE_A_GPU = 4  # the most CPUs that a worker with a GPU takes unasked, to prepare its batches of examples


class Cluster(NamedTuple):
    """The resources of a Ray cluster.

    Attributes:
        nodes: All that each live node has, by the node's id.
        free: What no job is using, summed over the nodes.
        server_node: The id of the node on which the server's process runs.
    """

    nodes: Mapping[str, Resources]
    free: Resources
    server_node: str = ""

    @classmethod
    def now(cls) -> Self:
        """Ask the Ray session that is open. The free resources can be a moment out of date."""
        import ray

        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        return cls(nodes, ray.available_resources(), ray.get_runtime_context().get_node_id())

    def total(self, name: str) -> float:
        return sum(node.get(name, 0) for node in self.nodes.values())

    def capacity(self, cpus: float, gpus: float) -> int:
        """Return how many workers with these CPUs and GPUs the nodes would hold if they were idle."""
        return sum(_fit_both(node, cpus, gpus) for node in self.nodes.values())

    def room(self, cpus: float, gpus: float) -> int:
        """Return how many such workers fit now. That is too many if other jobs have left only scraps on each node."""
        return min(self.capacity(cpus, gpus), _fit_both(self.free, cpus, gpus))

    def beside_server(self, gpus: float) -> Self:
        """Return what is left once the server has this share of a GPU on its node."""

        def less(have: Resources) -> Resources:
            return {**have, "GPU": max(0, have.get("GPU", 0) - gpus)}

        nodes = {**self.nodes, self.server_node: less(self.nodes[self.server_node])}
        return self._replace(nodes=nodes, free=less(self.free))

    def describe(self) -> str:
        cpus, gpus = (f"{self.free.get(name, 0):g} of {self.total(name):g} {name}s" for name in ("CPU", "GPU"))
        return f"{cpus} and {gpus} are free on {len(self.nodes)} node(s)"


class WorkerPlan(NamedTuple):
    """What a simulation asks of Ray.

    Attributes:
        cpus: Each worker's CPUs.
        gpus: Each worker's GPUs, in the order in which the workers must be placed.
        server_gpus: The share of its GPU that is reserved for the server before any worker is placed, or 0.
    """

    cpus: float
    gpus: Sequence[float]
    server_gpus: float = 0


def require_unnumbered_gpu(config: Config) -> None:
    """Refuse a `train.device` such as "cuda:3", since Ray itself chooses the GPU of each worker."""
    if number := config.train.device.partition(":")[2]:
        raise UsageError(
            f"train.device = {config.train.device!r} names a GPU, but Ray chooses the GPUs of its workers. Set "
            f"train.device=cuda, and CUDA_VISIBLE_DEVICES={number} in the environment in which Ray starts.",
            code="numbered-gpu-with-ray",
        )


def plan_workers(config: Config, cluster: Cluster, *, most: int, server_on_gpu: bool = False) -> WorkerPlan:
    """Plan `simulation.workers` workers, or else as many as the free resources hold, from one up to `most`.

    A server that computes on one of the cluster's GPUs keeps a model there, as a worker does. So it takes a worker's
    place where workers share GPUs, or where a GPU is left over. Otherwise it shares its GPU with one worker.
    """
    cpus, gpus = _shares(config, cluster)
    asked = config.simulation.workers
    capacity = cluster.capacity(cpus, gpus)
    if capacity < (asked or 1):
        raise UsageError(
            f"Ray's nodes have {cluster.total('CPU'):g} CPUs and {cluster.total('GPU'):g} GPUs, which hold {capacity} "
            f"worker(s) with {cpus:g} and {gpus:g} each, and not {asked or 1}. Lower simulation.workers, "
            "simulation.cpus_per_worker or gpus_per_worker.",
            code="too-few-resources",
        )
    count = asked or max(1, min(cluster.room(cpus, gpus), most))
    server_gpus: float = 0
    if gpus and server_on_gpu and cluster.nodes[cluster.server_node].get("GPU"):
        room = cluster.beside_server(min(gpus, 1)).room(cpus, gpus)
        if not asked and gpus <= 0.5:
            count = max(1, min(count, room))
        if count <= room:
            server_gpus = min(gpus, 1)
    plan = WorkerPlan(cpus, [gpus] * count, server_gpus)
    is_idle = all(cluster.free.get(name, 0) >= cluster.total(name) for name in ("CPU", "GPU"))
    return _widened(plan, cluster) if gpus and is_idle else plan  # between other jobs, wider shares may fit nowhere


def spread(workers: int, gpus: int) -> list[float]:
    """Return the fraction of a GPU that each worker asks Ray for, with the workers of the fullest GPUs first.

    Ray fills one GPU before it uses the next, so the fractions are widened until the workers spread over all `gpus`.
    """
    least, fuller = divmod(workers, gpus)
    on_each_gpu = [least + 1] * fuller + [least] * (gpus - fuller)
    return [math.floor(1e4 / number) / 1e4 for number in on_each_gpu for _ in range(number)]


def _widened(plan: WorkerPlan, cluster: Cluster) -> WorkerPlan:
    """Return the plan with workers that use all of an idle cluster's GPUs, and some of the CPUs that are left over."""
    share = plan.gpus[0]
    if plan.cpus == 1:
        spare = min(node["CPU"] // fit for node in cluster.nodes.values() if (fit := _fit_both(node, 1, share)))
        plan = plan._replace(cpus=min(spare, _CPUS_BESIDE_A_GPU))
    if share >= 1:
        return plan
    if not plan.server_gpus:
        return plan._replace(gpus=spread(len(plan.gpus), int(cluster.total("GPU"))))
    server_gpus, *gpus = spread(len(plan.gpus) + 1, int(cluster.total("GPU")))
    return plan._replace(gpus=gpus, server_gpus=server_gpus)


def _shares(config: Config, cluster: Cluster) -> tuple[float, float]:
    """Return the CPUs and the GPUs that one worker needs."""
    train = config.train
    cpus = config.simulation.cpus_per_worker
    gpus = config.simulation.gpus_per_worker
    if gpus is None:
        wants_gpus = train.device != "cpu" and (cluster.total("GPU") or train.device != "auto" or train.gpus > 1)
        gpus = train.gpus if wants_gpus else 0
    if any(share > 1 and share % 1 for share in (cpus, gpus)):
        raise UsageError(
            "Ray takes only whole shares above 1. Round simulation.cpus_per_worker and gpus_per_worker.",
            code="fractional-share",
        )
    return cpus, gpus


def _fit_both(have: Resources, cpus: float, gpus: float) -> int:
    """Return how many workers with these CPUs and GPUs fit into `have`."""
    return min(_fit(have.get(name, 0), share) for name, share in (("CPU", cpus), ("GPU", gpus)) if share)


def _fit(have: float, share: float) -> int:
    if share >= 1:
        return int(have // share)
    return int(have) * int(1 / share + 1e-9) + int(have % 1 / share + 1e-9)  # no share spans two GPUs
