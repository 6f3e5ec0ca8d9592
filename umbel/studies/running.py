"""Getting the runs of a study done: one after another here, side by side in processes, or on Ray."""

import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from umbel.api.result import OnRound
from umbel.common.config.schema import SimulationConfig
from umbel.common.model.devices import usable_cards
from umbel.deployment.processes import Children, Process, last_lines
from umbel.experiment import is_named, require_importable
from umbel.studies import worker
from umbel.studies.fingerprints import DataDigests
from umbel.studies.jobs import Job
from umbel.transport.ray_cluster import ray_session

logger = logging.getLogger(__name__)


def usual_workers(jobs: Sequence[Job]) -> int:
    """Return one for each GPU or else for each core, or just 1 if the runs can't leave this process."""
    if not all(is_named(job.asked) and job.asked.simulation == SimulationConfig() for job in jobs):
        return 1
    return max(1, min(len(jobs), len(_cards(jobs)) or torch.get_num_threads()))


def run_jobs(
    jobs: Sequence[Job],
    root: Path,
    data: DataDigests,
    *,
    workers: int = 1,
    ray: str | None = None,
    on_round: OnRound | None = None,
    on_done: Callable[[Job], None] = lambda job: None,
) -> None:
    """Carry out the jobs that aren't done. One that fails leaves the others to go on."""
    due = [job for job in jobs if not job.is_done()]
    if len(due) < len(jobs):
        logger.info("%d of %d run(s) were finished before.", len(jobs) - len(due), len(jobs))
    for job in due:
        if ray or workers > 1:
            require_importable(job.asked)
        job.record_start(data)
    if ray and due:
        ended = _on_ray(due, None if ray == "local" else ray)
    else:
        ended = _in_processes(due, workers) if workers > 1 else _here(due, on_round)
    for number, job in enumerate(ended, len(jobs) - len(due) + 1):
        name = f"{number}/{len(jobs)}  {job.path.relative_to(root)}"
        if job.is_done():
            logger.info("%s", name)
            on_done(job)
        else:
            logger.warning("%s: %s", name, job.notes()[0])


def _here(jobs: Sequence[Job], on_round: OnRound | None) -> Iterator[Job]:
    for job in jobs:
        job.carry_out(on_round)
        yield job


def _in_processes(jobs: Sequence[Job], workers: int) -> Iterator[Job]:
    cards = _cards(jobs)
    threads = max(1, torch.get_num_threads() // workers)
    waiting = list(reversed(jobs))
    running: dict[int, tuple[Job, Process]] = {}
    with tempfile.TemporaryDirectory() as orders, Children() as children:
        while waiting or running:
            for slot in sorted(set(range(workers)) - running.keys())[: len(waiting)]:
                job = waiting.pop()
                (order := Path(orders, str(slot))).write_text(_order(job), encoding="utf-8")
                environment = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(Path(worker.__file__).parents[2])}
                environment |= {"CUDA_VISIBLE_DEVICES": cards[slot % len(cards)]} if cards else {}
                command = [sys.executable, "-P", "-m", worker.__name__, order]
                running[slot] = job, children.start(command, log=job.beside("log"), environment=environment)
            time.sleep(0.1)
            for slot, (job, process) in list(running.items()):
                if process.poll() is not None:
                    children.stop(process)
                    if process.returncode:
                        ending = last_lines(job.beside("log"), 1)
                        job.note(error=f"its process ended with status {process.returncode}. {ending}")
                    del running[slot]
                    yield job


def _on_ray(jobs: Sequence[Job], address: str | None) -> Iterator[Job]:
    with ray_session(address):
        import ray

        has_cards = bool(ray.cluster_resources().get("GPU"))
        remote = ray.remote(num_cpus=1, max_retries=0, max_calls=1)(worker.carry_out)
        running = {}
        for job in jobs:
            cards = job.asked.train.gpus * (has_cards and job.asked.train.device != "cpu")
            running[remote.options(num_gpus=cards).remote(_order(job))] = job
        while running:
            (done,), _ = ray.wait(list(running))
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                running[done].note(error=f"its worker ended: {str(error).strip().splitlines()[-1]}")
            yield running.pop(done)


def _cards(jobs: Sequence[Job]) -> list[str]:
    """Return a value of CUDA_VISIBLE_DEVICES for each share of the GPUs that a run can have to itself."""
    if not jobs or any(job.asked.train.device not in ("auto", "cuda") for job in jobs):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = (visible.split(",") if visible else list(map(str, range(usable_cards()))))[: usable_cards()]
    each = max(job.asked.train.gpus for job in jobs)
    return [",".join(cards[first : first + each]) for first in range(0, len(cards) - each + 1, each)]


def _order(job: Job) -> str:
    place = {"path": job.path, "folder": Path.cwd(), "home": Path.home(), "search": sys.path}
    return json.dumps({"source": job.source, "changes": job.changes, **place}, default=os.fspath)
