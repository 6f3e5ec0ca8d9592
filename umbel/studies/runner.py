"""The runner of studies, sweeps and comparisons. Runs go one after another, side by side in processes, or on Ray."""

import json
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from umbel.api.result import OnRound
from umbel.common.config.schema import SimulationConfig
from umbel.common.errors import UmbelError, UsageError, as_run_error
from umbel.common.model.devices import usable_cards
from umbel.common.storage.files import exclusive
from umbel.deployment.processes import Children, Process, last_lines
from umbel.experiment import is_named, load_experiment, require_importable
from umbel.studies import worker
from umbel.studies.fingerprints import DataDigests
from umbel.studies.jobs import Job, set_outdated_aside
from umbel.transport.ray_cluster import ray_session
from umbel.transport.ray_plan import require_unnumbered_gpu

logger = logging.getLogger(__name__)


@contextmanager
def open_runner(root: Path, on_round: OnRound | None) -> Iterator["Runner"]:
    """Lock the output folder of a study, a sweep or a comparison, and yield the runner that makes its runs.

    If a mistake in the settings shows before any run has begun, the folders that this call created are removed.
    """
    if (root / "config.toml").exists() or root.is_file():
        raise UsageError(f"{root} is a run or a file. Choose another --out.", code="out-is-taken")
    created = [folder for folder in (root, *root.parents) if not folder.exists()]
    with exclusive(root, "Another study"):
        try:
            yield Runner(root, on_round)
        except KeyboardInterrupt:
            logger.warning("To go on with all the runs in %s, give the same command again.", root)
            raise
        except UsageError:
            if created and not any(root.rglob("config.toml")):
                shutil.rmtree(root)
                for parent in created[1:]:
                    with suppress(OSError):  # another process may have put something there
                        parent.rmdir()
            raise


class Runner:
    """Makes the runs of one output folder: keeps finished runs, resumes unfinished ones and remakes outdated ones."""

    def __init__(self, root: Path, on_round: OnRound | None) -> None:
        self._root = root
        self._on_round = on_round
        self._data = DataDigests(root)

    def run(
        self,
        jobs: Sequence[Job],
        *,
        workers: int | None = 1,
        ray: str | None = None,
        on_done: Callable[[Job], None] = lambda job: None,
    ) -> None:
        """Check every job, and then carry out the jobs that have no finished and up-to-date run.

        Args:
            jobs: The runs to make. A failure that a job tolerates goes into its record, and the other jobs go on.
            workers: The number of runs side by side. None takes one for each GPU or core, and 1 uses this process.
            ray: The address of a Ray cluster to run the jobs on, or "local" to start one.
            on_done: Called with each job that this call finishes.
        """
        self._check(jobs)
        set_outdated_aside(jobs, self._root, self._data)
        due = [job for job in jobs if not job.is_done()]
        if len(due) < len(jobs):
            logger.info("%d of %d run(s) were finished before.", len(jobs) - len(due), len(jobs))
        workers = workers or _default_workers(due)
        for job in due:
            if ray or workers > 1:
                require_importable(job.asked)
            job.record_start(self._data)
        if ray and due:
            ended = _on_ray(due, None if ray == "local" else ray)
        else:
            ended = _in_processes(due, workers) if workers > 1 else self._in_this_process(due)
        for number, job in enumerate(ended, len(jobs) - len(due) + 1):
            name = f"{number}/{len(jobs)}  {job.path.relative_to(self._root)}"
            if job.is_done():
                logger.info("%s", name)
                on_done(job)
            else:
                logger.warning("%s: %s", name, job.notes()[0])

    def _check(self, jobs: Sequence[Job]) -> None:
        """Refuse a mistake in any job's settings or folder now, rather than hours into the runs."""
        # The seeds of one setting share a parent folder, and need only one check. A job that doesn't tolerate
        # mistakes reports them itself.
        settings = {job.path.parent: job for job in jobs if UmbelError in job.tolerated}
        for folder, job in settings.items():
            try:
                with as_run_error():
                    load_experiment(job.source, job.changes)
            except UsageError as error:
                where = f"With {folder.relative_to(self._root)}: " if len(settings) > 1 else ""
                raise UsageError(f"{where}{error}", code=error.code) from None
        for job in jobs:
            job.require_usable_folder()

    def _in_this_process(self, jobs: Sequence[Job]) -> Iterator[Job]:
        for job in jobs:
            job.carry_out(self._on_round)
            yield job


def _default_workers(jobs: Sequence[Job]) -> int:
    """Return one worker for each GPU or else for each core, or just 1 if the runs can't leave this process."""
    if not all(is_named(job.asked) and job.asked.simulation == SimulationConfig() for job in jobs):
        return 1
    return max(1, min(len(jobs), len(_gpu_groups(jobs)) or torch.get_num_threads()))


def _in_processes(jobs: Sequence[Job], workers: int) -> Iterator[Job]:
    """Run each job in a process of its own, `workers` at a time, and yield each job as it ends."""
    gpus = _gpu_groups(jobs)
    threads = max(1, torch.get_num_threads() // workers)
    waiting = list(reversed(jobs))
    running: dict[int, tuple[Job, Process]] = {}
    with tempfile.TemporaryDirectory() as scratch, Children() as children:
        while waiting or running:
            for slot in sorted(set(range(workers)) - running.keys())[: len(waiting)]:
                job = waiting.pop()
                (job_file := Path(scratch, str(slot))).write_text(_job_json(job), encoding="utf-8")
                environment = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(Path(worker.__file__).parents[2])}
                environment |= {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                command = [sys.executable, "-P", "-m", worker.__name__, job_file]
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
    """Run each job as a Ray task, and yield each job as it ends. With no `address`, Ray is started here."""
    for job in jobs:
        require_unnumbered_gpu(job.asked)
    with ray_session(address):
        import ray

        has_gpus = bool(ray.cluster_resources().get("GPU"))
        remote = ray.remote(num_cpus=1, max_retries=0, max_calls=1)(worker.carry_out)
        running = {}
        for job in jobs:
            gpus = job.asked.train.gpus if has_gpus and job.asked.train.device != "cpu" else 0
            running[remote.options(num_gpus=gpus).remote(_job_json(job))] = job
        while running:
            (done,), _ = ray.wait(list(running))
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                running[done].note(error=f"its worker ended: {str(error).strip().splitlines()[-1]}")
            yield running.pop(done)


def _gpu_groups(jobs: Sequence[Job]) -> list[str]:
    """Split the GPUs into groups that one run can have to itself, each as a value of CUDA_VISIBLE_DEVICES."""
    if not jobs or any(job.asked.train.device not in ("auto", "cuda") for job in jobs):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = (visible.split(",") if visible else list(map(str, range(usable_cards()))))[: usable_cards()]
    each = max(job.asked.train.gpus for job in jobs)
    return [",".join(gpus[first : first + each]) for first in range(0, len(gpus) - each + 1, each)]


def _job_json(job: Job) -> str:
    """Serialise a training run as JSON for another process, with this one's working folder, home and import path."""
    place = {"path": job.path, "folder": Path.cwd(), "home": Path.home(), "search": sys.path}
    return json.dumps({"source": job.source, "changes": job.changes, **place}, default=os.fspath)
