"""The program of a helper process, which computes one GPU's share of each call that the training process sends."""

import os
import pickle
import shutil
import sys
import threading
import traceback
from io import BufferedRWPair
from socket import socket

import torch
from torch import Tensor

from umbel.training.gpus.group import Group
from umbel.training.gpus.parcel import Key
from umbel.training.gpus.share import Backward, Forward, Share


class _Helper:
    """Follows the orders of the training process."""

    def __init__(self, stream: BufferedRWPair, folder: str) -> None:
        self._stream = stream
        self._held: dict[Key, Tensor] = {}
        self._shares: dict[int, Share] = {}
        rank, size, device, seconds, dtype = pickle.load(stream)
        torch.set_default_dtype(dtype)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._reply(None)
        self._group = Group(folder, rank, size, device, seconds)

    def serve(self) -> None:
        while True:
            match pickle.load(self._stream):
                case Forward() as order:
                    self._forward(order)
                case Backward() as order:
                    self._backward(order)
            self._group.confirm()

    def _forward(self, order: Forward) -> None:
        group = self._group
        self._held = {key: tensor for key, tensor in self._held.items() if key in order.frozen}
        self._shares = {number: share for number, share in self._shares.items() if number in order.awaited}
        sys.path[:] = order.import_path
        call, tensors = order.parcel.unpack(group, self._held, order.frozen)
        torch.manual_seed(order.seed + group.rank)
        autocast = torch.autocast(group.device.type, order.autocast, enabled=order.autocast is not None)
        with torch.set_grad_enabled(order.with_gradients), autocast:
            share = self._shares[order.number] = Share(group, call, tensors)
        self._reply([output.shape for output in share.outputs])
        for output, dimension in zip(share.outputs, order.dimensions, strict=True):
            if dimension is not None:
                group.send(output, 0)

    def _backward(self, order: Backward) -> None:
        share = self._shares.pop(order.number)
        outputs = {place: share.outputs[place] for place in order.outputs}
        share.backward({place: self._group.receive(output.shape, output, 0) for place, output in outputs.items()})

    def _reply(self, message: object) -> None:
        pickle.dump(message, self._stream)
        self._stream.flush()


def _end_with_parent(folder: str) -> None:
    """End this process, whatever it is doing, once the training process has ended and so closed the standard input."""
    os.read(0, 1)
    _end(folder)


def _end(folder: str) -> None:
    """End at once, since an orderly end could wait for the other processes. A killed parent leaves `folder` behind."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _main(descriptor: str, folder: str) -> None:
    threading.Thread(target=_end_with_parent, args=[folder], daemon=True).start()
    try:
        _Helper(socket(fileno=int(descriptor)).makefile("rwb"), folder).serve()
    except BaseException:
        traceback.print_exc()
    _end(folder)


if __name__ == "__main__":
    _main(*sys.argv[1:])
