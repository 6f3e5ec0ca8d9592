"""The wrapper through which Umbel calls an algorithm, so that a user's mistake gets an error that names the method."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from umbel.algorithms.base import Algorithm, Part, Phase
from umbel.algorithms.declarations import check_declarations, overrides
from umbel.algorithms.rounds import ClientRound, ServerRound, Tensors
from umbel.common.errors import RunError, UsageError, WireError
from umbel.common.seeding import seeded_globals
from umbel.common.wire.binary import Reader, all_finite, to_bytes


class CheckedAlgorithm:
    """Calls an algorithm's methods with the global generators seeded, and checks what each method returns.

    The boolean attributes say what the algorithm needs of a run. They follow from the methods that it overrides.

    Attributes:
        personalises: Whether each site has a model of its own, or a part of one.
        broadcasts: Whether the server sends anything of the algorithm's beside the weights.
        reads_updates: Whether the server takes anything from single updates, past the aggregator and its noise.
        needs_rounds: Whether the algorithm works round by round, and so does more than change the local step.
    """

    def __init__(self, algorithm: Algorithm, seed: int) -> None:
        self.algorithm = algorithm
        self._seed = seed
        self._mutable_fields = {name: repr(value) for name, value in algorithm if isinstance(value, dict | list | set)}
        self.name = type(algorithm).__name__
        check_declarations(algorithm)
        self.changes_steps = overrides(algorithm, "local_step")
        self.has_phases = overrides(algorithm, "phases")
        self.keeps_client_state = overrides(algorithm, "client_init") or algorithm.coupled_state
        self.updates_client = overrides(algorithm, "client_update")
        self.updates_server = overrides(algorithm, "server_update")
        self.keeps_personal_model = overrides(algorithm, "personal_step")
        self.picks_start = overrides(algorithm, "client_start")
        self.picks_scored_model = overrides(algorithm, "scored_weights")
        self.personalises = self.keeps_personal_model or self.picks_scored_model or overrides(algorithm, "site_only")
        self.broadcasts = bool(algorithm.downlink) or algorithm.coupled_state
        self.reads_updates = bool(algorithm.uplink) or overrides(algorithm, "server_receive") or algorithm.coupled_state
        self.acts_at_server = self.broadcasts or self.reads_updates or self.updates_server
        per_round = (self.keeps_client_state, self.updates_client, self.has_phases, self.keeps_personal_model)
        self.needs_rounds = self.acts_at_server or self.picks_start or self.picks_scored_model or any(per_round)

    def server_init(self, server: ServerRound) -> Tensors:
        return self._copied(self._tensors("server_init", self._call("server_init", server), server.weights))

    def client_init(self, client: ClientRound) -> Tensors:
        state = self._call("client_init", client, lent=client.received.values())
        return self._copied(self._tensors("client_init", state, client.weights))

    def client_start(self, state: Tensors, client: ClientRound) -> Tensor:
        return self._vector("client_start", state, client)

    def scored_weights(self, state: Tensors, client: ClientRound) -> Tensor:
        return self._vector("scored_weights", state, client)

    def broadcast(self, state: Tensors, server: ServerRound) -> bytes:
        parts = self._call("broadcast", server, dict(state), lent=state.values())
        return self._packed("broadcast", "downlink", parts, server.weights)

    def client_update(self, state: Tensors, delta: Tensor, client: ClientRound) -> tuple[Tensors, bytes]:
        if not self.updates_client:
            return state, b""
        result = self._call("client_update", client, dict(state), delta, lent=[delta, *client.received.values()])
        following, parts = self._pair("client_update", result, "(state, parts)")
        following = self._tensors("client_update", following, delta)
        if following and not self.keeps_client_state:
            raise UsageError(
                f"{self.name}.client_update returns state, which a site keeps only with a client_init.",
                code="state-without-init",
            )
        return following, self._packed("client_update", "uplink", parts, delta)

    def server_receive(self, delta: Tensor, parts: Tensors, server: ServerRound) -> Tensors:
        terms = self._tensors("server_receive", self._call("server_receive", server, delta, parts, lent=[delta]), delta)
        if not all(map(all_finite, terms.values())):
            raise WireError(f"what {self.name} makes of it is not finite")
        return terms

    def server_update(
        self, state: Tensors, delta: Tensor, means: Tensors, server: ServerRound
    ) -> tuple[Tensors, Tensor]:
        result = self._call("server_update", server, dict(state), delta, means)
        following, direction = self._pair("server_update", result, "(state, direction)")
        if not (isinstance(direction, Tensor) and direction.shape == server.weights.shape):
            raise UsageError(
                f"{self.name}.server_update must return (state, direction), with a vector like the weights.",
                code="not-a-vector",
            )
        following = self._copied(self._tensors("server_update", following, delta))
        if not all(map(all_finite, [direction, *following.values()])):
            raise RunError(
                f"{self.name}.server_update gave numbers that are not finite. If it is sound, lower train.lr.",
                code="not-finite",
            )
        return following, direction

    def phases(self) -> list[Phase]:
        phases = list(self.algorithm.phases())
        if not phases or not all(_is_valid(phase) for phase in phases):
            raise UsageError(
                f"{self.name}.phases must return a list of umbel.Phase, each of at least one epoch.", code="bad-phases"
            )
        return phases

    def read_parts(self, direction: str, reader: Reader, like: Tensor) -> Tensors:
        """Parse the algorithm's extra tensors for `direction`, "uplink" or "downlink", from untrusted bytes.

        `like` is a vector of the weights, which gives the parts their type, their device and their default shape.
        """
        parts = {}
        for name, part in getattr(self.algorithm, direction).items():
            shape = _shape(part, like)
            parts[name] = reader.tensor(shape.numel(), like.dtype).to(like.device).view(shape)
            if not all_finite(parts[name]):
                raise WireError(f"its part {name!r} is not finite")
        return parts

    @contextmanager
    def unchanged(self, method: str, *tensors: Tensor) -> Iterator[None]:
        """Raise after the block if `method` has changed the algorithm's fields, or one of the `tensors`, in place.

        Other sites and later rounds use the same objects, so such a change would corrupt their results.
        """
        versions = [tensor._version for tensor in tensors]
        yield
        if versions != [tensor._version for tensor in tensors]:
            raise UsageError(
                f"{self.name}.{method} changed a read-only tensor in place, as `+=` or `add_` would. Make a new one.",
                code="changed-in-place",
            )
        for field, value in self._mutable_fields.items():
            if repr(getattr(self.algorithm, field)) != value:
                raise UsageError(
                    f"{self.name}.{method} changed self.{field}, which a resume loses. Return it as state.",
                    code="state-on-self",
                )

    def _call(self, method: str, at: ClientRound | ServerRound, *arguments: Any, lent: Iterable[Tensor] = ()) -> Any:
        """Call the algorithm's `method` with seeded randomness. Raise if it alters the weights or `lent` tensors."""
        function = getattr(self.algorithm, method)
        if not overrides(self.algorithm, method):
            return function(*arguments, at)
        with (
            seeded_globals(self._seed, at.round, at.site, method, device=at.weights.device),
            self.unchanged(method, at.weights, *lent),
        ):
            return function(*arguments, at)

    def _vector(self, method: str, state: Tensors, client: ClientRound) -> Tensor:
        """Call `client_start` or `scored_weights`, and check that the result is a vector like the weights."""
        vector = self._call(method, client, dict(state), lent=[*state.values(), *client.received.values()])
        if not (isinstance(vector, Tensor) and vector.shape == client.weights.shape):
            raise UsageError(f"{self.name}.{method} must return a vector like the weights.", code="not-a-vector")
        return vector.detach().to(client.weights)

    def _pair(self, method: str, result: Any, form: str) -> tuple[Any, Any]:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError(f"{self.name}.{method} must return {form}.", code="not-a-pair")
        return result

    def _tensors(self, method: str, values: Any, like: Tensor) -> Tensors:
        """Return the dict that `method` gave as tensors on the device of `like`. Plain numbers become tensors."""
        if not isinstance(values, Mapping) or not all(
            isinstance(name, str) and isinstance(value, Tensor | int | float) for name, value in values.items()
        ):
            raise UsageError(
                f"{self.name}.{method} must give a dict from names to tensors or numbers.", code="not-named-tensors"
            )
        return {
            name: value.detach().to(like.device) if isinstance(value, Tensor) else like.new_tensor(value)
            for name, value in values.items()
        }

    def _copied(self, state: Tensors) -> Tensors:
        """Copy an algorithm's state, which may alias the weights, so that a later method can change it in place."""
        return {name: value.clone() for name, value in state.items()}

    def _packed(self, method: str, direction: str, values: Any, like: Tensor) -> bytes:
        """Serialise the extra tensors that the algorithm's `method` wants to send, after checking names and shapes."""
        parts = self._tensors(method, values, like)
        declared = {name: list(_shape(part, like)) for name, part in getattr(self.algorithm, direction).items()}
        given = {name: list(part.shape) for name, part in parts.items()}
        if given != declared:
            raise UsageError(
                f"{self.name}.{method} gave the parts {given}, and `{direction}` declares {declared}.",
                code="wrong-parts",
            )
        return b"".join(to_bytes(parts[name].to(like.dtype)) for name in declared)


def _shape(part: Part, like: Tensor) -> torch.Size:
    return like.shape if part.shape is None else torch.Size(part.shape)


def _is_valid(phase: Any) -> bool:
    known = isinstance(phase, Phase) and phase.trains in ("all", "shared", "site_only")
    return known and (phase.epochs is None or phase.epochs >= 1)
