"""Computing a task's loss with the model's work shared among the GPUs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from umbel.common.errors import Unsupported
from umbel.common.model.attributes import attributes_restored
from umbel.common.model.layout import find
from umbel.tasks.context import ModelContext
from umbel.training.gpus.agreement import require_agreement
from umbel.training.gpus.calls import Call, intercepted
from umbel.training.gpus.independence import example_dimensions
from umbel.training.gpus.processes import Helpers
from umbel.training.gpus.spread import spread


class _Route(NamedTuple):
    """How to split one kind of call, and how to join its outputs."""

    per_example: list[int]
    dimensions: list[int | None]


class SplitOverGpus:
    """Computes a batch's losses as `losses` does, with the calls of the model that `check` has passed on `gpus` GPUs.

    Any other call runs whole on the first GPU, as does one with fewer examples than there are GPUs.

    Attributes:
        checked: Whether `check` has passed.
    """

    def __init__(self, context: ModelContext, losses: Callable[[Any], dict[str, Tensor]], gpus: int) -> None:
        self._context = context
        self._losses = losses
        self._gpus = gpus
        self._frozen = find(context.model, context.layout.frozen)
        self._helpers = Helpers.shared(context.device, gpus)
        self._routes: dict[Hashable, _Route] = {}
        self._names: set[str] = set()

    @property
    def checked(self) -> bool:
        return bool(self._routes)

    def __call__(self, batch: Any) -> dict[str, Tensor]:
        with intercepted({name: self._context.model.get_submodule(name) for name in self._names}, self._answer):
            return self._losses(batch)

    def check(self, batch_of: Callable[[int], Any]) -> None:
        """Find out how the loss calls the model, and raise `Unsupported` if a split would change the result.

        This runs the model, so the caller has to restore its buffers and the global generators.

        Args:
            batch_of: Returns a training batch with the given number of examples. A tensor has a row for each example
                if its length follows that number, so one that is as long as a batch by chance is never cut.
        """
        model = self._context.model
        modules = {name: module for name, module in model.named_modules() if any(True for _ in module.parameters())}
        fewer = self._gpus
        lengths: dict[Hashable, list[int]] = {}
        routes: dict[Hashable, _Route] = {}
        names = set()

        def measure(call: Call) -> Any:
            lengths.setdefault(call.kind, _lengths(call))
            return call.run()

        def examine(call: Call) -> Any:
            pairs = enumerate(zip(lengths.pop(call.kind, ()), _lengths(call), strict=False))
            per_example = [place for place, (less, more) in pairs if less and less * (fewer + 1) == more * fewer]
            call = replace(call, per_example=per_example)
            if call.rows:
                routes[call.kind] = _Route(per_example, example_dimensions(call))
                names.add(call.name)
                require_agreement(call, self._spread, self._context.device)
            return call.run()

        for answer, size in ((measure, fewer), (examine, fewer + 1)):
            with attributes_restored(model), intercepted(modules, answer):
                self._losses(batch_of(size))
        if not routes:
            raise Unsupported(
                "train.gpus finds nothing to split, since the loss gives the model no tensor whose first dimension "
                "follows train.batch_size. Give it such tensors, or set train.gpus=1.",
                code="nothing-to-split",
            )
        self._routes = routes
        self._names = names

    def close(self) -> None:
        """End the helper processes. A later batch would start new ones."""
        self._helpers.close()

    def _answer(self, call: Call) -> Any:
        if route := self._routes.get(call.kind):
            call = replace(call, per_example=route.per_example)
            if call.rows >= self._gpus:
                return self._spread(call, route.dimensions)
        return call.run()

    def _spread(self, call: Call, dimensions: Sequence[int | None]) -> Any:
        return spread(self._helpers, call, dimensions, self._frozen)


def _lengths(call: Call) -> list[int]:
    return [len(tensor) if tensor.ndim else 0 for tensor in call.tensors]
