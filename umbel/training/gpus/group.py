"""Moving tensors between the processes that share a batch: by NCCL between GPUs, and by gloo on the CPU."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed

# The libraries take these settings only from the environment. They listen on the loopback interface alone.
_GLOO = {"GLOO_SOCKET_IFNAME": "lo"}
_NCCL = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_RAS_ENABLE": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # a timeout aborts the group, where it would otherwise end the process
}


class GroupBroken(Exception):
    """Another process of the group has ended, or didn't take its part in time."""


class Group:
    """One process's connection to the others. The process that trains has rank 0.

    It is not PyTorch's default process group, whose existence would change how a user's libraries behave.

    Args:
        folder: An empty private folder, through which the processes find each other.
        rank: This process's number.
        size: The number of processes.
        device: This process's device.
        seconds: How long to wait for the others.
    """

    def __init__(self, folder: str, rank: int, size: int, device: torch.device, seconds: float) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        on_gpu = device.type == "cuda"
        os.environ.update(_NCCL if on_gpu else _GLOO)
        library = cast(Any, distributed)  # what it has depends on how PyTorch was built
        meeting = library.FileStore(f"{folder}/store", size)
        meeting.set_timeout(timedelta(seconds=seconds))
        kind = library.ProcessGroupNCCL if on_gpu else library.ProcessGroupGloo
        self._backend = kind(meeting, rank, size, timeout=timedelta(seconds=seconds))

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Return rank 0's tensor. The other ranks pass a tensor of its shape and dtype to be filled."""
        return self._exchange("broadcast", tensor, 0)

    def send(self, tensor: Tensor, rank: int) -> None:
        self._exchange("send", tensor, rank, 0)

    def receive(self, shape: Sequence[int], like: Tensor, rank: int) -> Tensor:
        """Return what `rank` sends, which has this shape, and the dtype and device of `like`."""
        return self._exchange("recv", like.new_empty(shape), rank, 0)

    def total(self, tensor: Tensor) -> Tensor:
        """Return the sum of all the processes' tensors."""
        result = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
        self._wait("allreduce", [result])
        return result.to(tensor.device)

    def confirm(self) -> None:
        """Raise `GroupBroken` unless every process has come this far.

        NCCL only queues its work, and what it had queued when it was aborted leaves wrong numbers without an error.
        """
        if int(self.total(torch.ones(1))) != self.size:
            raise GroupBroken("the group was aborted")

    def abort(self) -> None:
        """Stop waiting for the other processes, from any thread."""
        self._backend.abort()

    def _exchange(self, method: str, tensor: Tensor, *arguments: int) -> Tensor:
        moved = tensor.detach().to(self.device).contiguous()
        if moved.numel():
            raw = moved.as_strided([moved.numel()], [1]).view(torch.uint8)  # the libraries lack some dtypes
            self._wait(method, raw if method == "broadcast" else [raw], *arguments)
        return moved.to(tensor.device)

    def _wait(self, method: str, *arguments: Any) -> None:
        try:
            getattr(self._backend, method)(*arguments).wait()
        except RuntimeError as error:
            raise GroupBroken(str(error)) from error
