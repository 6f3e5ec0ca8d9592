"""The adapted model and its scores, which stay at the site."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from umbel.client.settings import RuntimeSettings
from umbel.common.config.schema import CONFIG_FORMAT, Plan
from umbel.common.storage.files import safe_name, write_atomic
from umbel.common.storage.migrations.frames import upgrade_instruction
from umbel.common.wire.binary import Bytes, Reader, sized
from umbel.common.wire.frames import Instruction
from umbel.compatibility import Choices

REQUEST_NAME = "request"


class Adapted:
    """The folder of a site's adapted model and scores. `umbel predict`, `export` and `evaluate` read it as a run."""

    def __init__(self, state: Path, run: str, site: str) -> None:
        self.folder = state / "adapted" / run / safe_name(site)
        self._scores_path = self.folder / "scores.json"

    def put_off(self, instruction: Instruction, body: bytes) -> None:
        """Store the server's fine-tuning request until the site's operator runs it, replacing any earlier one."""
        write_atomic(self.folder / REQUEST_NAME, sized(instruction.encode()) + body)

    @staticmethod
    def waiting(state: Path, site: str) -> list[Path]:
        """Return the files of the server's requests to fine-tune a model that the site's operator has yet to run."""
        return sorted(state.glob(f"adapted/*/{safe_name(site)}/{REQUEST_NAME}"))

    @staticmethod
    def read_request(path: Path) -> tuple[Instruction, bytes]:
        reader = Reader(path.read_bytes())
        return Instruction.decode(upgrade_instruction(bytes(reader.sized()))), bytes(reader.take(len(reader)))

    def result(self, key: bytes) -> dict[str, Any] | None:
        """Return the stored scores and chosen method of the fine-tuning request whose digest is `key`, or else None."""
        stored = json.loads(self._scores_path.read_bytes()) if self._scores_path.exists() else {}
        return stored if stored.get("request") == key.hex() else None

    def save(
        self, key: bytes, result: Mapping[str, Any], model: list[Bytes], plan: Plan, settings: RuntimeSettings
    ) -> None:
        self._scores_path.unlink(missing_ok=True)
        write_model_folder(self.folder, model, plan, settings)
        write_atomic(self._scores_path, json.dumps({"format": 1, "request": key.hex(), **result}, indent=2).encode())


def own_model_folder(state: Path, run: str, site: str) -> Path:
    """Return the folder in which a site keeps the personal model that a run has given it."""
    return state / "personal" / run / safe_name(site)


def write_model_folder(folder: Path, model: list[Bytes], plan: Plan, settings: RuntimeSettings) -> None:
    """Write a site's own model with the settings that rebuild it."""
    sections = ["seed", "conventions", "task", "lora", "privacy"]
    if Choices.of(plan).algorithm.personalises:  # it may decide which tensors are the site's
        sections.append("algorithm")
    table = {name: value for name, value in plan.table().items() if name in sections}
    own = settings.table()
    table |= {"format": CONFIG_FORMAT, "task": table["task"] | own["task"]}
    table["clients"] = plan.clients.model_dump(mode="json", include={"seed", "split", "folds_path"}, exclude_none=True)
    if "import_path" in own:
        table["import_path"] = own["import_path"]
    table["lora"].pop("ranks", None)  # they say how the sites trained, and the model has one rank
    # The section is kept only because privacy can replace BatchNorm layers. These keys would need other sections.
    for key in ("epsilon", "noise", "separation", "participations"):
        table["privacy"].pop(key, None)
    table["train"] = plan.train.model_dump(include={"steps"}, exclude_none=True)  # which example-level privacy needs
    write_atomic(folder / "config.toml", tomli_w.dumps(table).encode())
    write_atomic(folder / "model.safetensors", model)
