"""Running one call of the model on all the GPUs, so that to the loss and to autograd it looks like an ordinary call."""

import hashlib
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from umbel.common.model.nested import with_leaves
from umbel.common.seeding import derive_seed, torch_generators
from umbel.training.gpus.calls import Call
from umbel.training.gpus.parcel import key_of, pack
from umbel.training.gpus.processes import Helpers, import_path
from umbel.training.gpus.share import Backward, Forward, Share

_numbers = itertools.count()
_awaited: weakref.WeakValueDictionary[int, Share] = weakref.WeakValueDictionary()


def spread(helpers: Helpers, call: Call, dimensions: Sequence[int | None], frozen: Sequence[Tensor]) -> Any:
    """Return the result of a call, of which each GPU has computed some rows.

    Args:
        helpers: The processes of the other GPUs.
        call: The call, with the whole batch.
        dimensions: The dimension that holds the examples in each output, or None for an output that has none.
        frozen: The tensors that never change, and so are sent only once.
    """
    passes = _Passes(helpers, call, dimensions)
    joined = passes.forward(frozen)
    # The empty tensor ensures a backward pass, and so its refusal, where no plain weight or argument needs a gradient.
    outputs = _Joined.apply(passes, joined, torch.empty(0, requires_grad=True), *passes.originals)
    return with_leaves(passes.share.result, outputs)


class _Passes:
    """The training process's side of one call's forward and backward pass."""

    def __init__(self, helpers: Helpers, call: Call, dimensions: Sequence[int | None]) -> None:
        self._helpers = helpers
        self._given = call.tensors
        self._call = call.detached()
        self._dimensions = dimensions
        self._number = next(_numbers)

    def forward(self, frozen: Sequence[Tensor]) -> list[Tensor]:
        """Run every GPU's share, and return the whole batch's outputs, which are not yet known to autograd."""
        helpers = self._helpers
        device = helpers.device
        parcel, tensors = pack(self._call, device)
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        kept = {key_of(tensor) for tensor in frozen}
        order = Forward(
            number=self._number,
            parcel=parcel,
            import_path=import_path(),
            dimensions=self._dimensions,
            seed=_seed(device),
            with_gradients=torch.is_grad_enabled(),
            autocast=autocast,
            frozen=kept,
            awaited=set(_awaited),
        )
        with helpers.working() as group:
            helpers.tell(order)
            helpers.held = {key: tensor for key, tensor in helpers.held.items() if key in kept}
            for tensor in tensors:
                if key_of(tensor) not in helpers.held:
                    group.broadcast(tensor)
            helpers.held |= {key_of(tensor): tensor for tensor in tensors if key_of(tensor) in kept}
            self.share = _awaited[self._number] = Share(group, self._call, tensors)
            self._shapes = [[output.shape for output in self.share.outputs], *helpers.hear()]
            joined = []
            for place, (own, dimension) in enumerate(zip(self.share.outputs, self._dimensions, strict=True)):
                ranks = range(1, group.size) if dimension is not None else ()
                others = [group.receive(self._shapes[rank][place], own, rank) for rank in ranks]
                joined.append(
                    own.detach().clone() if dimension is None else torch.cat([own.detach(), *others], dimension)
                )
        given = dict(zip(map(id, self._call.tensors), self._given, strict=True))
        # A module may hold a weight that it computed in an earlier pass, as a pruned one does. It is left out.
        self.originals = [given.get(id(source), source) for source in self.share.sources if source.is_leaf]
        return joined

    def backward(self, gradients: dict[int, Tensor]) -> list[Tensor | None]:
        """Return the gradients of `originals`, given those of some of the whole batch's outputs."""
        if torch.is_grad_enabled() or not _awaited.pop(self._number, None):
            reason = "is differentiated twice by the loss, as for a gradient penalty"
            raise self._call.refusal(reason, code="differentiated-twice")
        split = {place: dimension for place in gradients if (dimension := self._dimensions[place]) is not None}
        with self._helpers.working() as group:
            self._helpers.tell(Backward(self._number, list(split)))
            for place, dimension in split.items():
                lengths = [shapes[place][dimension] for shapes in self._shapes]
                gradients[place], *others = gradients[place].split(lengths, dimension)
                for rank, part in enumerate(others, 1):
                    group.send(part, rank)
            totals = self.share.backward(gradients)
        pairs = list(zip(self.share.sources, totals, strict=True))
        if any(total is not None and (not source.is_leaf or source._backward_hooks) for source, total in pairs):
            reason = "has a weight with a gradient hook, or one that is computed outside its forward pass"
            raise self._call.refusal(reason, code="gradient-not-plain")
        del self.share, self.originals, self._given  # the loss's graph may keep this object for a long time
        return [total for source, total in pairs if source.is_leaf]


class _Joined(torch.autograd.Function):
    """Ties the whole batch's outputs to the weights and arguments that they came from."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, joined: list[Tensor], *originals: Tensor) -> tuple[Tensor, ...]:
        ctx.passes = passes
        ctx.set_materialize_grads(False)
        pairs = zip(joined, passes.share.outputs, strict=True)
        ctx.mark_non_differentiable(*(whole for whole, own in pairs if not own.requires_grad))
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        return None, None, None, *ctx.passes.backward(given)


def _seed(device: torch.device) -> int:
    """Return the helpers' seed, which follows from the state of this process's generators and draws nothing from them.

    So a pass that is repeated from the same state has the same dropout masks on every GPU as it had before.
    """
    states = b"".join(generator.get_state().numpy().tobytes() for generator in torch_generators(device))
    return derive_seed(hashlib.sha256(states).hexdigest())
