"""The evaluations that `umbel evaluate` queues at a coordinator, whose results are kept apart from the run's own."""

from pathlib import Path

from pydantic import BaseModel

from umbel.common.storage.files import safe_name, unused_path, write_atomic
from umbel.metrics.differences import Differences
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.scoring.external import assess_external
from umbel.server.scoring.paired import differences_at_sites
from umbel.transport.base import Transport

_REQUEST = "checkpoint/evaluation.json"
_DIFFERENCES = "differences.json"


class EvaluationRequest(BaseModel):
    """What the job "evaluate" is to do: score the model at `external` sites, or else compare it `against` another.

    The results go into the folder `out`.
    """

    out: Path
    external: list[str] = []
    against: Path | None = None

    def write(self, run: RunFolder) -> None:
        write_atomic(run.path / _REQUEST, self.model_dump_json().encode())


def evaluation_folder(run: RunFolder, name: str) -> Path:
    """Return a new folder within the run's, for results that must neither replace the run's own nor pass for them."""
    return unused_path(run.path / "evaluations" / safe_name(name))


def answer_request(run: RunFolder, evaluator: CentralEvaluator, transport: Transport) -> None:
    """Do the evaluation that the run's folder asks for, and store its results."""
    request = EvaluationRequest.model_validate_json((run.path / _REQUEST).read_bytes())
    if request.against is None:
        out = RunFolder(request.out)
        assess_external(run, evaluator, transport, request.external, out).store(out)
    else:
        write_differences(request.out, differences_at_sites(run, evaluator, transport, request.against))


def write_differences(folder: Path, differences: Differences) -> None:
    write_atomic(folder / _DIFFERENCES, differences.model_dump_json(indent=2).encode() + b"\n")


def read_differences(folder: Path) -> Differences:
    return Differences.model_validate_json((folder / _DIFFERENCES).read_bytes())
