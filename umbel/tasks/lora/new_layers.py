"""Finding the layers that a pretrained model didn't have, such as a new head. Frozen, they would stay random."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from umbel.common.model.nested import leaves_of
from umbel.tasks.lora.targets import ADAPTABLE, adapted_by_default


class RandomWeights(TorchDispatchMode):
    """A context in which a model is built, and which notes the tensors that still hold random numbers at its end.

    It follows the numbers themselves, so it needs to know nothing of the library that loads the pretrained weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self._random: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        overwrites = operation is torch.ops.aten.copy_.default and _fills_storage(args[0])
        sources = leaves_of(list(args[1:] if overwrites else args))
        if torch.Tag.nondeterministic_seeded in operation.tags or any(map(self._is_random, sources)):
            self._random.update(filter(None, map(_storage_of, leaves_of(result))))
        elif overwrites:
            self._random.discard(_storage_of(result))
        return result

    def new_layers(self, model: nn.Module) -> list[str]:
        """Return the names of the model's new layers, and of new parameters that sit directly in a larger module.

        A model with no pretrained weights has none, since all its layers are alike. What the task froze stays frozen.
        """
        if not any(map(self._is_pretrained, model.modules())):
            return []
        names = []
        for name, module in model.named_modules():
            own = dict(module.named_parameters(name, recurse=False))
            random = [key for key, parameter in own.items() if parameter.requires_grad and self._is_random(parameter)]
            is_layer = isinstance(module, nn.MultiheadAttention) or not any(True for _ in module.children())
            names += [name] if random and is_layer else random
        return names

    def _is_pretrained(self, module: nn.Module) -> bool:
        weight = getattr(module, "weight", None)
        if not (isinstance(weight, Tensor) and (isinstance(module, ADAPTABLE) or adapted_by_default(module))):
            return False
        return weight.numel() > 0 and not self._is_random(weight) and bool(weight.min() < weight.max())

    def _is_random(self, tensor: Tensor) -> bool:
        return _storage_of(tensor) in self._random


def _storage_of(tensor: Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()
