"""Refusing to put a run's weights into a model whose code no longer computes what was trained."""

import logging
import math
from contextlib import suppress

from umbel.api.arguments import Overrides
from umbel.common.errors import UmbelError, UsageError
from umbel.common.storage.state import State
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import stored_experiment
from umbel.server.scoring.threshold import restore_threshold
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext
from umbel.tasks.definition import model_definition
from umbel.tasks.models import read_model

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # relative; another device or number of threads rounds differently
_KEYS_OF_PLACE = ("import_path", "task.name", "train.device")  # where the code is and runs, and not which data it gets


def require_same_model(run: RunFolder, context: ModelContext, overrides: Overrides) -> None:
    """Raise `UsageError` if the user's task code was edited since `run` was trained, in a way that may change results.

    The checkpoint's digests tell whether the code has changed. If it has, the run's own test metrics are computed
    again, and the edit is accepted if they come out as the run logged them.
    """
    now = model_definition(context.task, context.model)
    checkpoint = None
    with suppress(UsageError, OSError):  # the model files are usable without a readable checkpoint
        checkpoint = run.checkpoint() if now else None
    if not checkpoint:
        return
    name = type(context.task).__name__
    before = checkpoint.get("definition", {})
    comparable = before.get("versions") == now["versions"]
    # Without comparable digests there is only the digest of the task's whole file, which even a comment changes.
    if before == now or (
        not comparable and checkpoint["code"].get(name) in (None, Components(context).own_code.get(name))
    ):
        return
    pairs = _logged_and_recomputed(run, checkpoint, overrides)
    differences = [
        f"{metric} was {logged:.4g} and is now {value:.4g}"
        for metric, (logged, value) in pairs.items()
        if not math.isclose(logged, value, rel_tol=_TOLERANCE, abs_tol=1e-6)
    ]
    if differences or (comparable and not pairs):
        evidence = differences[0] if differences else "no test metric of the run can be recomputed to check the edit"
        raise UsageError(
            f"The code of {name} or of its model has changed since {run.path} was trained, and {evidence}. Restore "
            "the code. If the edit is meant, give --accept-changed-code, or in Python accept_changed_code=True.",
            code="changed-code",
        )
    if not pairs:
        logger.warning(
            "The file of %s has changed since the run was trained, and the run has no test metric to check it by.",
            name,
            extra={"code": "unchecked-code"},
        )


def _logged_and_recomputed(run: RunFolder, checkpoint: State, overrides: Overrides) -> dict[str, tuple[float, float]]:
    """Return each central test metric of the last or else the best model, as the run logged it and as it is now.

    The result is empty if the run logged no such metric, or if its test data can't be read here.
    """
    lines = {line["round"]: line for line in run.metrics()}
    for path, number in ((run.model_path, checkpoint["round"]), (run.best_path, checkpoint["best"].get("round"))):
        line = lines.get(number, {})
        logged = {name: value for name, value in line.items() if name.startswith("test_") and value is not None}
        if logged and path.exists():
            changes = {key: value for key, value in (overrides or {}).items() if key in _KEYS_OF_PLACE}
            try:
                evaluator = CentralEvaluator(stored_experiment(run, changes))
            except (UmbelError, OSError):
                break
            restore_threshold(run, evaluator.context.task, number)
            scores = evaluator.score(read_model(evaluator.context, path, key="The run"))
            return {name: (value, scores[name]) for name, value in logged.items() if name in scores}
    return {}
