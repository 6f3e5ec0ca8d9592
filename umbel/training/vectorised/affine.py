"""Recognising an algorithm whose local step is affine, so that a whole client batch can take that step at once.

FedProx, SCAFFOLD and FedDyn all step along a sum of multiples of the gradient, the weights, and vectors that stay fixed
for the round. To find those multiples, an algorithm's `local_step` is run on symbols in place of vectors, for every
site and step. That needs no data and no arithmetic, and it works for a user's algorithm as it does for a built-in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from umbel.algorithms import LocalStep
from umbel.algorithms.rounds import ExtraLoss
from umbel.common.errors import ReadOnly
from umbel.common.seeding import seeded_globals, watching_draws
from umbel.tasks.context import ModelContext
from umbel.training.job import Job

# A vector's source and its name there: ("state", "variate"), ("start", ""), or ("gradient", "3") for that of step 3.
Key = tuple[str, str]
Terms = dict[Key, float]

_START = ("start", "")
_FIXED = ("start", "state", "received")
_NOTHING = torch.empty(0)
_refusals: list[None] = []  # those of the current trace, which count even if the algorithm catches the exception


@dataclass(frozen=True)
class AffineStep:
    """The direction in which every job of a client batch steps. The default is FedAvg's: the gradient itself.

    Attributes:
        gradient: The multiple of the gradient.
        weights: The multiple of the job's present weights.
        start: The multiple of the weights that all the jobs start from.
        offsets: A fixed vector to add, in a row for each job, or None.
        memories: For each job, what the algorithm's steps leave in `step.memory`.
    """

    gradient: float = 1.0
    weights: float = 0.0
    start: float = 0.0
    offsets: Tensor | None = None
    memories: Sequence[Mapping[str, Any]] = field(default=())

    @property
    def is_plain(self) -> bool:
        """Whether the direction is only the gradient."""
        return (self.gradient, self.weights, self.start) == (1, 0, 0) and self.offsets is None


def affine_step(context: ModelContext, jobs: Sequence[Job], rates: Sequence[Sequence[float]]) -> AffineStep | None:
    """Return the direction of the algorithm's local steps, or None unless it is one affine function in all of them.

    `rates` has each job's learning rate in each of its steps.
    """
    if not context.algorithm.changes_steps:
        return AffineStep()
    traces = [_Trace(context, job) for job in jobs]
    _refusals.clear()
    try:
        with seeded_globals("affine", device=context.device), watching_draws(context.device) as drew:
            for trace, own in zip(traces, rates, strict=True):
                trace.run(own)
    except Exception:  # an error in the algorithm comes up again, with its site, in a real step
        return None
    direction = traces[0].directions[0]
    if _refusals or drew() or any(each != direction for trace in traces for each in trace.directions):
        return None
    fixed = {key: value for key, value in direction.items() if key[0] in _FIXED}
    shared_start = all(job.start.vector is jobs[0].start.vector for job in jobs)
    start = fixed.pop(_START, 0.0) if shared_start else 0.0
    offsets = _evaluated(fixed, jobs) if fixed else None
    rows = [None] * len(jobs) if offsets is None else list(offsets)
    memories = [_real(trace.memory, job, fixed, row) for trace, job, row in zip(traces, jobs, rows, strict=True)]
    return AffineStep(direction.get(("gradient", ""), 0), direction.get(("weights", ""), 0), start, offsets, memories)


def _evaluated(terms: Terms, jobs: Sequence[Job]) -> Tensor:
    """Return a sum of multiples of fixed vectors, with a row for each job's values of those vectors."""
    like = jobs[0].start.vector
    rows = like.new_empty(len(jobs), len(like))
    for row, job in zip(rows, jobs, strict=True):
        sources = {"start": {"": job.start.vector}, "state": job.state, "received": job.received}
        (first, multiple), *others = ((sources[source][name], value) for (source, name), value in terms.items())
        torch.mul(first, multiple, out=row)
        for vector, multiple in others:
            row.add_(vector, alpha=multiple)
    return rows


def _real(memory: Mapping[str, Any], job: Job, terms: Terms, offset: Tensor | None) -> dict[str, Any]:
    """Return a job's `step.memory` with a real vector for each symbol. `offset` is the job's value of `terms`."""
    vectors: dict[int, Tensor] = {}
    for value in memory.values():
        if not isinstance(value, _Symbol) or id(value) in vectors:
            continue
        if offset is not None and value.terms == terms:
            vectors[id(value)] = offset
            offset = None  # two symbols must not share memory, since `client_update` may change one in place
        else:
            vectors[id(value)] = _evaluated(value.terms, [job])[0]
    return {name: vectors.get(id(value), value) for name, value in memory.items()}


class _NotAffine(Exception):
    """Ends a trace at the first thing that isn't affine."""


def _refuse(*_: object, **__: object) -> NoReturn:
    _refusals.append(None)
    raise _NotAffine


class _Symbol(Tensor):
    """Stands for a sum of multiples of vectors. It can be added, subtracted and scaled, and nothing else.

    Attributes:
        terms: The multiple of each vector.
        writable: Whether the algorithm may change the vector in place.
    """

    terms: Terms
    writable: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = _OPERATIONS.get(getattr(func, "__name__", ""), _refuse)
        return operation(*args, **(kwargs or {})) if set(kwargs or ()) <= {"alpha"} else _refuse()


def _symbol(terms: Terms, *, writable: bool = True) -> _Symbol:
    symbol = Tensor._make_subclass(_Symbol, _NOTHING)
    symbol.terms = terms
    symbol.writable = writable
    return symbol


def _add(one: object, other: object, *, alpha: object = 1) -> _Symbol:
    if not (isinstance(one, _Symbol) and isinstance(other, _Symbol) and isinstance(alpha, int | float)):
        _refuse()
    terms = dict(one.terms)
    for key, value in other.terms.items():
        terms[key] = terms.get(key, 0) + alpha * value
    return _symbol(terms)


def _multiply(one: object, other: object) -> _Symbol:
    symbol, number = (one, other) if isinstance(one, _Symbol) else (other, one)
    if not (isinstance(symbol, _Symbol) and isinstance(number, int | float)):
        _refuse()
    return _symbol({key: number * value for key, value in symbol.terms.items()})


def _in_place(operation: Callable[..., _Symbol]) -> Callable[..., _Symbol]:
    def changed(symbol: _Symbol, *arguments: Any, **options: Any) -> _Symbol:
        if not symbol.writable:
            _refuse()
        symbol.terms = operation(symbol, *arguments, **options).terms
        return symbol

    return changed


_OPERATIONS: dict[str, Callable[..., _Symbol]] = {
    "add": _add,
    "sub": lambda one, other, *, alpha=1: _add(one, other, alpha=-alpha),
    "mul": _multiply,
    "div": lambda one, other: _multiply(one, 1 / other if isinstance(other, int | float) and other else None),
    "neg": lambda one: _multiply(one, -1),
    "clone": lambda one: _multiply(one, 1),
}
_OPERATIONS |= {f"{name}_": _in_place(operation) for name, operation in _OPERATIONS.items()}
# Python's operators go straight to these functions, which is several times as fast as through torch's dispatch.
for _operator, _name in {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "rmul": "mul",
    "truediv": "div",
    "neg": "neg",
}.items():
    setattr(_Symbol, f"__{_operator}__", _OPERATIONS[_name])


class _Trace(LocalStep):
    """The `LocalStep` that hands an algorithm symbols, and records the direction of each of one job's steps."""

    __slots__ = ("_context", "_has_gradient", "directions")

    def __init__(self, context: ModelContext, job: Job) -> None:
        def symbols(source: str, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
            vector = job.start.vector
            return ReadOnly(
                {
                    name: _symbol({(source if _is_like(each, vector) else "other", name): 1}, writable=False)
                    for name, each in tensors.items()
                },
                "A step can't change this.",
            )

        self._context = context
        self.site = str(job.owner[0])
        self.round = job.round
        self.start = _symbol({_START: 1}, writable=False)
        self.state = symbols("state", job.state)
        self.received = symbols("received", job.received)
        self.memory = dict(job.memory)
        self.named = _refuse
        self.directions: list[Terms] = []

    def run(self, rates: Sequence[float]) -> None:
        """Trace a step at each of these learning rates. Raise `_NotAffine` unless each applies one direction."""
        algorithm = self._context.algorithm
        with algorithm.unchanged("local_step"):
            for number, lr in enumerate(rates):
                self.number = number
                self.lr = lr
                self._has_gradient = False
                returned = algorithm.algorithm.local_step(self)  # type: ignore[func-returns-value]
                if returned is not None or len(self.directions) != number + 1:
                    _refuse()
        for value in self.memory.values():
            fixed = isinstance(value, _Symbol) and all(source in _FIXED for source, _ in value.terms)
            if not (fixed or isinstance(value, int | float | str | None)):
                _refuse()

    @property
    def weights(self) -> Tensor:
        return _symbol({("weights", str(len(self.directions))): 1}, writable=False)

    @weights.setter
    def weights(self, vector: Tensor) -> None:
        _refuse()

    def gradient(self, at: Tensor | None = None, *, raw: bool = False, extra: ExtraLoss | None = None) -> Tensor:
        unusual = at is not None or extra or (raw and self._context.config.train.clip_grad_norm)
        if unusual or self._has_gradient or len(self.directions) != self.number:
            _refuse()
        self._has_gradient = True
        return _symbol({("gradient", str(self.number)): 1})

    def apply(self, gradient: Tensor) -> None:
        if not (self._has_gradient and isinstance(gradient, _Symbol)):
            _refuse()
        direction = {}
        for (source, name), value in gradient.terms.items():
            if source in _FIXED:
                direction[source, name] = value
            elif source != "other" and name == str(self.number):
                direction[source, ""] = value
            else:  # an earlier step's gradient or weights, or a tensor that is no vector like the weights
                _refuse()
        self.directions.append(direction)


def _is_like(tensor: Tensor, vector: Tensor) -> bool:
    return tensor.shape == vector.shape and tensor.dtype == vector.dtype
