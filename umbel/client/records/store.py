"""A site's state between rounds, on its own disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from umbel.common.errors import UmbelError, UsageError
from umbel.common.model.layout import Weights
from umbel.common.model.nested import to_device
from umbel.common.storage.files import PRIVATE, append_synced, safe_name
from umbel.common.storage.migrations.frames import upgrade_reply
from umbel.common.storage.state import State, load_state, save_state
from umbel.common.wire.frames import Instruction

STATE_FORMAT = 4


class StorageError(UmbelError):
    """A site's own state can't be read or written."""


class Ahead(UmbelError):
    """Raised when the server asks for a state that the site has moved past, as after a restore of an older backup."""

    def __init__(self) -> None:
        super().__init__(
            "The coordinator has gone back to an earlier round of this run, whose state this site has since replaced.",
            code="site-ahead",
        )


@dataclass
class SiteState:
    """All that a site stores after answering one instruction to train, and builds on in its next round."""

    residual: Tensor | None = None
    reference: Tensor | None = None  # the global parameters, on which the next downlink patches build
    site_only: list[Tensor] = field(default_factory=list)
    trainer: State = field(default_factory=dict)
    reply: bytes | None = None
    release_id: str = ""  # the id of the reply's charge in the privacy ledger
    key: bytes = b""  # seeds the sample and the noise; kept only until the reply is made
    noised: Tensor | None = None  # a noised update that could not be encoded, which a retry must reuse
    algorithm: dict[str, Tensor] | None = None
    epoch: int | None = None  # the round in which the algorithm's state last started afresh
    personal: State | None = None  # the personal model, with its own optimiser
    codec: dict[str, Tensor] | None = None
    privacy: dict[str, Tensor] | None = None  # an adaptive clip
    attack: dict[str, Tensor] | None = None  # what a simulated faulty site remembers
    query: dict[str, Tensor] | None = None  # the state of a user's query
    lost: bool = False  # whether this stands in for a state that the site should have had; it is never saved

    def own_model(self, weights: Weights) -> tuple[Weights, list[Tensor]]:
        """Return the site's personal weights, or else the global `weights`, with the tensors it never sends."""
        if self.personal is None:
            return weights, self.site_only
        return Weights(self.personal["vector"], self.personal["buffers"]), self.personal["site_only"]


class SiteStore:
    """Stores a site's state after each instruction, under the instruction's token, so that the site can roll back.

    Each instruction names the site's last update that the server used. Starting from that state means that an update
    which was late, rejected or lost in a crash leaves no trace, and so no residual is dropped or sent twice.
    With `spare` the store keeps one more state, for a server whose last checkpoint may be two instructions back.

    With `notes_replaced` the store lists the tokens of the states that it deletes. That tells a server which has gone
    back in time, for which no state is right, from a state that was lost, which the run can do without.
    """

    def __init__(
        self,
        root: Path,
        run: str,
        site: str,
        device: torch.device,
        *,
        spare: bool = False,
        notes_replaced: bool = False,
    ) -> None:
        self.folder = root / "runs" / run / safe_name(site)
        self._device = device
        self._spare = spare
        self._replaced = self.folder.with_suffix(".replaced") if notes_replaced else None

    def has_replaced(self, token: bytes) -> bool:
        """Return whether the site once had a state under this token, and has deleted it in favour of later ones."""
        with storage_errors():
            if self._replaced is None or not self._replaced.exists() or self.holds(token):
                return False
            return token.hex() in self._replaced.read_text(encoding="ascii", errors="replace")

    def holds(self, token: bytes) -> bool:
        return self._path_of(token) is not None

    def load(self, token: bytes) -> SiteState | None:
        with storage_errors():
            path = self._path_of(token)
            if path is None:
                return None
            fields = load_state(path, version=STATE_FORMAT)
        if fields.get("reply"):
            fields["reply"] = upgrade_reply(fields["reply"])
        trainer = fields.pop("trainer")  # an optimiser puts its own state where that belongs
        return SiteState(trainer=trainer, **to_device(fields, self._device))

    def save(self, instruction: Instruction, state: SiteState) -> None:
        """Store the site's state after this instruction, and delete the states that it no longer needs.

        It keeps the state of its last update that the server used and, with `spare`, one earlier state.
        """
        number = f"{instruction.round:010}"
        path = self.folder / f"{number}-{instruction.token.hex()}.safetensors"
        fields = {name: value for name, value in vars(state).items() if value is not None and name != "lost"}
        with storage_errors():
            save_state(path, fields, version=STATE_FORMAT, mode=PRIVATE)
            others = {other for other in self.folder.iterdir() if instruction.accepted.hex() not in other.name} - {path}
            earlier = sorted(other for other in others if other.suffix == path.suffix and other.name < number)
            for other in others - set(earlier[-1:] if self._spare else []):
                if self._replaced:
                    append_synced(self._replaced, f"{other.stem}\n")
                other.unlink()

    def _path_of(self, token: bytes) -> Path | None:
        return next(self.folder.glob(f"*-{token.hex()}.safetensors"), None)


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn a failure to read or write the site's state into `StorageError`, which has its own code in a reply."""
    try:
        yield
    except (OSError, UsageError) as error:
        raise StorageError(str(error)) from error
