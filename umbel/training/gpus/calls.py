"""The calls that a task's loss makes to its model, and a way to answer them in the model's place."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from umbel.common.errors import Unsupported
from umbel.common.model.nested import leaves_of, with_leaves


@dataclass(frozen=True)
class Call:
    """One call of the model, or of one of its modules.

    Attributes:
        name: The module's name in the model, which is "" for the model itself.
        module: The module that is called.
        arguments: The positional and the keyword arguments.
        per_example: The positions, among the arguments' tensors, of those that have a row for each example.
    """

    name: str
    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    per_example: Collection[int] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return leaves_of(self.arguments)

    @property
    def kind(self) -> Hashable:
        """What the calls that take one path through the module have in common, whatever their batches."""
        positional, keywords = self.arguments
        flags = [each if isinstance(each, bool | str | None) else ... for each in (*positional, *keywords.values())]
        modes = self.module.training, torch.is_grad_enabled()
        return self.name, *modes, *keywords, *flags, *(tensor.ndim for tensor in self.tensors)

    @property
    def rows(self) -> int:
        """The number of examples, or 0 if the tensors that should have a row for each differ in length."""
        lengths = {len(tensor) for place, tensor in enumerate(self.tensors) if place in self.per_example}
        return lengths.pop() if len(lengths) == 1 else 0

    def run(self) -> Any:
        positional, keywords = self.arguments
        return self.module.forward(*positional, **keywords)

    def detached(self) -> Self:
        """Return this call with arguments at which a backward pass ends."""
        tensors = (tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self.tensors)
        return replace(self, arguments=with_leaves(self.arguments, tensors))

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> Self:
        """Return this call with `choose` applied to each tensor that has a row for each example."""
        tensors = (choose(tensor) if place in self.per_example else tensor for place, tensor in enumerate(self.tensors))
        return replace(self, arguments=with_leaves(self.arguments, tensors))

    def refusal(self, reason: str, *, code: str, remedy: str = "") -> Unsupported:
        """Return the error that says why this call can't be split. `reason` follows the module's name in a sentence."""
        subject = f"The model's module {self.name}" if self.name else "The model"
        remedy = f"{remedy}, or set train.gpus=1" if remedy else "Set train.gpus=1"
        return Unsupported(f"train.gpus can't give the result of one GPU. {subject} {reason}. {remedy}.", code=code)


@contextmanager
def intercepted(modules: Mapping[str, nn.Module], answer: Callable[[Call], Any]) -> Iterator[None]:
    """Have `answer` stand in for these named modules' forward passes. It finds the modules as they were before."""
    names = {id(module): name for name, module in modules.items()}
    own = {name: vars(module)["forward"] for name, module in modules.items() if "forward" in vars(module)}

    def forward(module: nn.Module, /, *positional: Any, **keywords: Any) -> Any:
        if id(module) not in names:  # the loss has made a copy of the model
            return type(module).forward(module, *positional, **keywords)
        remove()
        try:
            return answer(Call(names[id(module)], module, (positional, keywords)))
        finally:
            install()

    def install() -> None:
        for module in modules.values():
            vars(module)["forward"] = MethodType(forward, module)

    def remove() -> None:
        for module in modules.values():
            del vars(module)["forward"]
        for name, method in own.items():
            vars(modules[name])["forward"] = method

    install()
    try:
        yield
    finally:
        remove()
