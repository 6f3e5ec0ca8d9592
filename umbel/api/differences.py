"""Comparing two stored models on the same test patients, with paired intervals."""

from pathlib import Path

import numpy as np

from umbel.api.arguments import Overrides, PathLike
from umbel.api.models import load_trained, whole_test_data
from umbel.api.site_evaluation import changed_paths, simulated_sites, submit_evaluation
from umbel.common.errors import UsageError
from umbel.metrics.differences import Differences
from umbel.server.folder import RunFolder
from umbel.server.scoring.local import LocalScorer, local_differences
from umbel.server.scoring.paired import differences_at_sites, other_examples_error
from umbel.server.scoring.requests import EvaluationRequest, evaluation_folder, read_differences
from umbel.tasks.evaluation import are_same_examples
from umbel.tasks.models import load_model
from umbel.tasks.scored import ScoredTask


def model_differences(
    run: RunFolder,
    against: PathLike,
    *,
    overrides: Overrides = None,
    sites: bool = False,
    coordinator: PathLike | None = None,
    accept_changed_code: bool = False,
) -> Differences:
    """Return each metric of the run's last model less that of another model, with a paired 95% interval.

    Args:
        run: The run whose model is the first.
        against: The other run's folder, or a model file that fits this run's settings. Another run may have other
            inputs or another architecture, and must have the same test patients.
        overrides: Settings to change in both runs. With other data in `task.path`, all of that data is scored.
        sites: Compare the models on the simulated sites' test examples, and not on the server's.
        coordinator: The coordinator's folder, to compare them at the real sites.
        accept_changed_code: As in `umbel.evaluate`.
    """
    other = Path(against).resolve()
    if not other.exists():
        raise UsageError(f"--against: {against} doesn't exist.", code="no-such-file")
    other_data = "task.path" in changed_paths(run, overrides)
    if coordinator is not None:
        if overrides:
            raise UsageError("Real sites score the models with the runs' settings. Drop --set.", code="bad-arguments")
        out = evaluation_folder(run, f"against-{other.stem}")
        submit_evaluation(run, coordinator, EvaluationRequest(out=out, against=other))
        return read_differences(out)
    if sites and not other_data:
        with simulated_sites(run, overrides, accept_changed_code) as (evaluator, transport):
            found = differences_at_sites(run, evaluator, transport, other)
    else:
        first = _scorer(run.path, None, overrides, accept_changed_code)
        folder, model = (other, None) if other.is_dir() else (run.path, other)
        second = _scorer(folder, model, overrides, accept_changed_code)
        its, others = np.arange(len(first.data)), np.arange(len(second.data))
        # All of other data is scored, so there its rows needn't have the same ids, which follow a model's columns.
        if not are_same_examples(first.data, its, second.data, others, by_name=not other_data):
            raise other_examples_error()
        found = local_differences(first, second)
    if not found.metrics:
        raise UsageError(
            "The task gives no metric that is computed from sums, so none can be paired. See docs/metrics.md.",
            code="no-paired-metrics",
        )
    return found


def _scorer(folder: Path, model: Path | None, overrides: Overrides, accept_changed_code: bool) -> LocalScorer:
    """Load a run's test data and its last model, or the weights in the file `model`."""
    evaluator = load_trained(folder, overrides, False, None, accept_changed_code)
    context = evaluator.context
    clients = evaluator.config.clients
    is_own_data = not changed_paths(RunFolder(folder), overrides)
    if (clients.on_demand or (clients.held_out and is_own_data)) and not context.load("test"):
        problem = "--against compares on the task's test split, not on held-out users, and this task has none."
        raise UsageError(f"{problem} Have `load` return one.", code="no-test-data")
    if model is not None:
        load_model(context, model, key="--against")
        if isinstance(context.task, ScoredTask):
            context.task.use_picked_threshold(None)  # which was picked for the run's own model
    return LocalScorer(context, whole_test_data(context), evaluator.config.evaluate.batch_size)
