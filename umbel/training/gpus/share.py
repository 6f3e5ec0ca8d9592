"""One GPU's share of a call's forward and backward pass. Every process runs this same code, in step with the others."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.common.model.nested import leaves_of
from umbel.training.gpus.batchnorm import SharedStatistics, batch_norm
from umbel.training.gpus.calls import Call
from umbel.training.gpus.group import Group
from umbel.training.gpus.parcel import Key, Parcel


class Forward(NamedTuple):
    """Tells the helper processes to run their shares of a call, and to send back the outputs that hold examples."""

    number: int
    parcel: Parcel
    import_path: list[str]
    dimensions: Sequence[int | None]  # where each output has its examples
    seed: int
    with_gradients: bool
    autocast: torch.dtype | None
    frozen: Collection[Key]  # the tensors to keep for later calls
    awaited: Collection[int]  # the earlier calls that may still get a backward pass


class Backward(NamedTuple):
    """Tells the helper processes to receive the gradients of some outputs of a call, and to add their part."""

    number: int
    outputs: Sequence[int]


class Share:
    """Runs a call on this process's rows of the batch, and keeps what the backward pass needs.

    Args:
        group: The processes that share the batch.
        call: The call, with the whole batch.
        tensors: All the tensors of the call's module and arguments.
    """

    def __init__(self, group: Group, call: Call, tensors: Sequence[Tensor]) -> None:
        self._group = group
        self.sources = [tensor for tensor in tensors if tensor.requires_grad]
        part = call.with_rows(lambda tensor: tensor.tensor_split(group.size)[group.rank])
        with SharedStatistics(partial(batch_norm, group)):
            self.result = part.run()
        self.outputs = leaves_of(self.result)

    def backward(self, gradients: dict[int, Tensor]) -> list[Tensor | None]:
        """Return the gradient of each of `sources` over the whole batch, given those of some outputs of this share.

        A tensor that the outputs don't depend on gets None, as on one device, so that an optimiser leaves it alone.
        """
        outputs = [self.outputs[place] for place in gradients]
        own: list[Tensor | None] = [None] * len(self.sources)
        if outputs:
            own = list(torch.autograd.grad(outputs, self.sources, list(gradients.values()), allow_unused=True))
        for place, (source, gradient) in enumerate(zip(self.sources, own, strict=True)):
            total = self._group.total(torch.zeros_like(source) if gradient is None else gradient)
            if gradient is not None:
                own[place] = total
        return own
