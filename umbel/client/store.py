"""A site's state between rounds, on its own disk."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from umbel.common.protocol.wire import Instruction
from umbel.common.storage.files import PRIVATE, safe_name
from umbel.common.storage.state import State, load_state, save_state

STATE_FORMAT = 2
_FORMAT_1 = ("residual", "reference", "site_only", "trainer", "reply", "release_id", "key")


@dataclass
class SiteState:
    """What a site holds after answering one instruction."""

    residual: Tensor | None = None
    reference: Tensor | None = None  # the global parameters, on which the next downlink patches build
    site_only: list[Tensor] = field(default_factory=list)
    trainer: State = field(default_factory=dict)
    reply: bytes | None = None
    release_id: str = ""  # what the ledger knows the reply by
    key: bytes = b""  # of the sample and the noise, only until the reply is made
    noised: Tensor | None = None  # a release that was made and could not be encoded


class SiteStore:
    """Keeps a state under the token of each instruction, until the server shows which one it built on.

    Each instruction names the site's last update that the server used. Starting from that state means that an update
    which was late, rejected or lost in a crash leaves no trace, and so no residual is dropped or sent twice.
    """

    def __init__(self, root: Path, run: str, site: str, device: torch.device, *, spare: bool = False) -> None:
        """`spare` keeps one more state, for a server whose last checkpoint may be two instructions back."""
        self.folder = root / "runs" / run / safe_name(site)
        self._device = device
        self._spare = spare

    def load(self, token: bytes) -> SiteState | None:
        path = next(self.folder.glob(f"*-{token.hex()}.safetensors"), None)
        if path is None:
            return None
        state = SiteState(**load_state(path, version=STATE_FORMAT))
        tensors: State = {
            name: value.to(self._device) for name, value in vars(state).items() if isinstance(value, Tensor)
        }
        return replace(state, **tensors)

    def save(self, instruction: Instruction, state: SiteState) -> None:
        """Store `state`, and drop the others but the one that it was built on."""
        number = f"{instruction.round:010}"
        path = self.folder / f"{number}-{instruction.token.hex()}.safetensors"
        fields = {name: value for name, value in vars(state).items() if name in _FORMAT_1 or value is not None}
        version = 1 if len(fields) == len(_FORMAT_1) else STATE_FORMAT  # the oldest that can hold it
        save_state(path, fields, version=version, mode=PRIVATE if state.key else 0o666)
        others = {other for other in self.folder.iterdir() if instruction.accepted.hex() not in other.name} - {path}
        earlier = sorted(other for other in others if other.suffix == path.suffix and other.name < number)
        for other in others - set(earlier[-1:] if self._spare else []):
            other.unlink()
