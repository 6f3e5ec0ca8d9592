"""Calls to an algorithm, which may be a user's: what it declares, and checks of all that it returns."""

import difflib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from umbel.algorithms.base import Algorithm, Part, Phase
from umbel.algorithms.rounds import ClientRound, ServerRound, Tensors
from umbel.common.errors import UsageError, WireError
from umbel.common.protocol.binary import Reader, all_finite, to_bytes


class CheckedAlgorithm:
    """An algorithm, with what follows from the methods that it writes."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self.name = type(algorithm).__name__
        self._check_declarations()
        self.changes_steps = self._writes("local_step")
        self.has_phases = self._writes("phases")
        self.keeps_client_state = self._writes("client_init") or algorithm.coupled_state
        self.updates_client = self._writes("client_update")
        self.updates_server = self._writes("server_update")
        self.keeps_personal_model = self._writes("personal_step")
        self.personalises = self.keeps_personal_model or self._writes("site_only")
        self.broadcasts = bool(algorithm.downlink) or algorithm.coupled_state
        # Whether it takes anything from single updates, past the aggregator and any noise at the server.
        self.reads_updates = bool(algorithm.uplink) or self._writes("server_receive") or algorithm.coupled_state
        self.acts_at_server = self.broadcasts or self.reads_updates or self.updates_server
        per_round = (self.keeps_client_state, self.updates_client, self.has_phases, self.keeps_personal_model)
        self.needs_rounds = self.acts_at_server or any(per_round)

    def server_init(self, server: ServerRound) -> Tensors:
        with self.unchanged("server_init", server.weights):
            return self._own(self._tensors("server_init", self.algorithm.server_init(server), server.weights))

    def client_init(self, client: ClientRound) -> Tensors:
        with self.unchanged("client_init", client.weights, *client.received.values()):
            return self._own(self._tensors("client_init", self.algorithm.client_init(client), client.weights))

    def broadcast(self, state: Tensors, server: ServerRound) -> bytes:
        with self.unchanged("broadcast", server.weights, *state.values()):
            parts = self.algorithm.broadcast(dict(state), server)
        return self._packed("broadcast", "downlink", parts, server.weights)

    def client_update(self, state: Tensors, delta: Tensor, client: ClientRound) -> tuple[Tensors, bytes]:
        with self.unchanged("client_update", client.weights, *client.received.values()):
            result = self.algorithm.client_update(dict(state), delta, client)
        following, parts = self._pair("client_update", result, "(state, parts)")
        following = self._tensors("client_update", following, delta)
        if following and not self.keeps_client_state:
            raise UsageError(f"{self.name}.client_update returns state, which a site keeps only with a client_init.")
        return following, self._packed("client_update", "uplink", parts, delta)

    def server_receive(self, delta: Tensor, parts: Tensors, server: ServerRound) -> Tensors:
        with self.unchanged("server_receive", delta, server.weights):
            terms = self._tensors("server_receive", self.algorithm.server_receive(delta, parts, server), delta)
        if not all(map(all_finite, terms.values())):
            raise WireError(f"what {self.name} makes of it is not finite")
        return terms

    def server_update(
        self, state: Tensors, delta: Tensor, means: Tensors, server: ServerRound
    ) -> tuple[Tensors, Tensor]:
        with self.unchanged("server_update", server.weights):
            result = self.algorithm.server_update(dict(state), delta, means, server)
        following, direction = self._pair("server_update", result, "(state, direction)")
        if not (isinstance(direction, Tensor) and direction.shape == server.weights.shape):
            raise UsageError(
                f"{self.name}.server_update must return (state, direction), with a vector like the weights."
            )
        return self._own(self._tensors("server_update", following, delta)), direction

    def phases(self) -> list[Phase]:
        phases = list(self.algorithm.phases())
        if not phases or not all(_is_valid(phase) for phase in phases):
            raise UsageError(f"{self.name}.phases must return a list of umbel.Phase, each of at least one epoch.")
        return phases

    def read_parts(self, direction: str, reader: Reader, like: Tensor) -> Tensors:
        """Take the parts of `direction` from an untrusted message. `like` is a vector of the weights."""
        parts = {}
        for name, part in getattr(self.algorithm, direction).items():
            shape = _shape(part, like)
            parts[name] = reader.tensor(shape.numel(), like.dtype).to(like.device).view(shape)
            if not all_finite(parts[name]):
                raise WireError(f"its part {name!r} is not finite")
        return parts

    @contextmanager
    def unchanged(self, method: str, *tensors: Tensor) -> Iterator[None]:
        """Refuse a change in place to tensors that other sites, providers or rounds use too."""
        versions = [tensor._version for tensor in tensors]
        yield
        if versions != [tensor._version for tensor in tensors]:
            raise UsageError(
                f"{self.name}.{method} changed a tensor that it was only lent, as `+=` or `add_` would. Make a new one."
            )

    def _writes(self, method: str) -> bool:
        return getattr(type(self.algorithm), method) is not getattr(Algorithm, method)

    def _check_declarations(self) -> None:
        if private := list(self.algorithm.__private_attributes__):
            raise UsageError(
                f"{self.name}.{private[0]} would be shared by a process's sites, and lost on a resume. "
                "Return it as state from server_init or client_init."
            )
        methods = [name for name, value in vars(Algorithm).items() if inspect.isfunction(value) and name[0] != "_"]
        for name, value in vars(type(self.algorithm)).items():
            near = difflib.get_close_matches(name, methods, n=1, cutoff=0.85) if inspect.isfunction(value) else []
            if near and name[0] != "_" and not self._writes(near[0]):
                raise UsageError(f"Umbel would never call {self.name}.{name}. Did you mean {near[0]}?")
        for direction, method in (("downlink", "broadcast"), ("uplink", "client_update")):
            parts = getattr(self.algorithm, direction)
            if not (isinstance(parts, Mapping) and all(isinstance(part, Part) for part in parts.values())):
                raise UsageError(f'{self.name}.{direction} must name its parts, as in {{"momentum": umbel.Part()}}.')
            if parts and not self._writes(method):
                raise UsageError(f"{self.name} declares {direction} parts, and has no {method} to return them.")
        if self._writes("broadcast") and not self.algorithm.downlink:
            raise UsageError(f'{self.name}.broadcast needs its parts declared, as in downlink = {{"c": umbel.Part()}}.')

    def _pair(self, method: str, result: Any, form: str) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError(f"{self.name}.{method} must return {form}.")
        return result

    def _tensors(self, method: str, values: Any, like: Tensor) -> Tensors:
        """Return `values` as tensors on the weights' device. A plain number becomes one."""
        if not isinstance(values, Mapping) or not all(
            isinstance(name, str) and isinstance(value, Tensor | int | float) for name, value in values.items()
        ):
            raise UsageError(f"{self.name}.{method} must give a dict from names to tensors or numbers.")
        return {
            name: value.detach().to(like.device) if isinstance(value, Tensor) else like.new_tensor(value)
            for name, value in values.items()
        }

    def _own(self, state: Tensors) -> Tensors:
        """Copy state, which may be the weights themselves, so that a later method is free to change it in place."""
        return {name: value.clone() for name, value in state.items()}

    def _packed(self, method: str, direction: str, values: Any, like: Tensor) -> bytes:
        parts = self._tensors(method, values, like)
        declared = {name: list(_shape(part, like)) for name, part in getattr(self.algorithm, direction).items()}
        given = {name: list(part.shape) for name, part in parts.items()}
        if given != declared:
            raise UsageError(f"{self.name}.{method} gave the parts {given}, and `{direction}` declares {declared}.")
        return b"".join(to_bytes(parts[name].to(like.dtype)) for name in declared)


def _shape(part: Part, like: Tensor) -> torch.Size:
    return like.shape if part.shape is None else torch.Size(part.shape)


def _is_valid(phase: Any) -> bool:
    known = isinstance(phase, Phase) and phase.trains in ("all", "shared", "site_only")
    return known and (phase.epochs is None or phase.epochs >= 1)
