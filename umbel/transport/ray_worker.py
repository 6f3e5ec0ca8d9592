"""The code that runs inside a Ray actor.

PyTorch is imported only when the first requests come. An actor therefore answers as soon as Ray has placed it, and the
server can tell a worker that has no room from one that is slow to load.
"""

import os
import pickle
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from umbel.client.crashes import PackedCrash, SiteCrash

if TYPE_CHECKING:
    from umbel.client.request import Request
    from umbel.client.runtime import ClientRuntime
    from umbel.transport.probe import MeanProbe

LEASE_SECONDS = 0.5  # how often a worker looks whether its lease is still there


class Placeholder:
    """A Ray actor that does no work, and so can hold a share of a GPU for a process that is not Ray's."""

    def visible_gpus(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")


class Worker(Placeholder):
    """A Ray actor that runs simulated sites. Their states are on the disk, so any other worker can redo its work.

    Args:
        setup: The pickled `WorkerConfig`.
        data_digest: The digest of the server's training data, which this node's must match.
        threads: The number of threads that PyTorch computes on.
        home: The user's home folder, if Ray was started with a private one. The task may need the caches there.
        lease: A file beside the sites' states, which the server removes when it gives this worker up. A node that is
            cut off from Ray may still reach the disk, where its late writes would replace newer states. So the worker
            ends as soon as it can't read the file.
    """

    def __init__(self, setup: bytes, data_digest: bytes, threads: int, home: str | None, lease: Path) -> None:
        import ray

        if home:
            os.environ["HOME"] = home
        self._setup = setup
        self._data_digest = data_digest
        self._threads = threads
        self._node: str = ray.util.get_node_ip_address()
        self._lease = lease
        self._watcher = threading.Thread(target=self._end_with_lease, daemon=True)

    def sign_lease(self) -> str:
        """Write the node's address into the lease, to show that both ends share the folder, and return the address."""
        with suppress(OSError), self._lease.open("r+") as file:  # the server finds the lease empty, and reports that
            file.write(self._node)
            if not self._watcher.is_alive():
                self._watcher.start()
        return self._node

    def answer(self, requests: Sequence[tuple["Request", int]], *bodies: bytes) -> tuple[list[Any], Any] | PackedCrash:
        """Return the sites' replies and the probe's sums. Each request comes with the index of its body in `bodies`."""
        try:
            runtime, probe = self._sites
            replies = list(
                runtime.answer_together([request._replace(body=bodies[index]) for request, index in requests])
            )
        except SiteCrash as crash:
            return PackedCrash.of(crash)
        return replies, probe.drain()

    @cached_property
    def _sites(self) -> tuple["ClientRuntime", "MeanProbe"]:
        import torch

        from umbel.transport.probe import MeanProbe
        from umbel.transport.ray_data import load_same_data

        torch.set_num_threads(self._threads)
        setup = pickle.loads(self._setup)
        try:
            loaded = load_same_data(setup.config, self._data_digest)
        except Exception as error:
            raise SiteCrash.of(f"The Ray node {self._node}", error) from error
        probe = MeanProbe()
        return setup.runtime(probe, loaded), probe

    def _end_with_lease(self) -> None:
        with suppress(OSError):
            while True:
                self._lease.read_bytes()  # NFS may answer `exists` from a cache, but not an open
                time.sleep(LEASE_SECONDS)
        os._exit(1)
