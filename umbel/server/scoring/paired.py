"""The server's side of comparing two models on the sites' test patients."""

from pathlib import Path

from umbel.common.errors import RunError, UsageError
from umbel.common.failures import Failure
from umbel.common.model.layout import Weights
from umbel.common.round import Total
from umbel.metrics.differences import Differences, paired_differences
from umbel.queries.evaluate import Evaluate
from umbel.queries.paired import PairedScores, Rival
from umbel.queries.subgroups import of_level
from umbel.queries.threshold import with_threshold
from umbel.server.assessment import Absent, rejoin
from umbel.server.evaluator import CentralEvaluator
from umbel.server.folder import RunFolder
from umbel.server.resuming import stored_experiment
from umbel.server.scoring.subgroups import without_withheld
from umbel.server.scoring.threshold import restore_threshold
from umbel.server.sites.downlink import WholeModel, whole_model
from umbel.server.sites.roster import audience
from umbel.server.sites.scores import score_at_sites
from umbel.tasks.models import read_model
from umbel.tasks.scored import ScoredTask, decision_of
from umbel.transport.base import Transport


def differences_at_sites(
    run: RunFolder, evaluator: CentralEvaluator, transport: Transport, against: Path
) -> Differences:
    """Have the run's sites score its last model and another on the same test patients, and return the differences.

    `against` is the other run's folder, or a model file that fits this run's own settings.
    """
    checkpoint = run.trained_checkpoint()
    number = checkpoint["round"]
    task = evaluator.context.task
    other = RunFolder.open(against) if against.is_dir() else run
    second = CentralEvaluator(stored_experiment(other, {"evaluate.central": False, "evaluate.validation": 0}))
    for each in (evaluator, second):
        require_one_model(each)
    restore_threshold(run, task, number)
    if against.is_dir():
        restore_threshold(other, second.context.task, other.status().get("round"))
    picked = second.context.task.threshold_in_use() if isinstance(second.context.task, ScoredTask) else None
    weights = second.context.layout.rounded_weights(read_model(second.context, against, key="--against"))
    rival = Rival(other.plan(other.config()), whole_model(second.context.layout, weights), picked)

    absent = Absent()
    federation, members = rejoin(run, evaluator, checkpoint, transport, absent.note)
    members, unasked = federation.audience(members)
    owner = RunFolder(against if against.is_dir() else against.parent)
    if owner.status().get("sites") == "real":
        members, without_consent = audience(members, owner.sole_trainer())
        unasked |= without_consent
    model = WholeModel(federation.components, Weights(**checkpoint["weights"]), federation.roster.accepted)
    alone = score_at_sites(federation, Evaluate, number, model, members)
    left_out = {**absent, **unasked, **alone.missing}
    if not (like := alone.sums("test")):
        raise _no_differences(left_out, "No site sent the sums of its test examples.")

    total = Total()
    asked = [member for member in members if member.name in alone.covered("test")]
    outcome = federation.ask(PairedScores(number, with_threshold(task, model), rival, like), asked, into=total)
    if any(reply.failure is Failure.OTHER_TEST_PATIENTS for reply in outcome.replies.values()):
        raise other_examples_error()
    if not total.sites:
        raise _no_differences(left_out | outcome.missing, outcome.problem)
    pooled = tuple(without_withheld(of_level(total.tensors, place), like, total.tensors) for place in (0, 1))
    pair = pooled[0], pooled[1]
    spreads = Total()
    asked = [member for member in asked if member.name in total.sites]
    federation.ask(PairedScores(number, with_threshold(task, model), rival, like, pair), asked, into=spreads)

    found = paired_differences(pair, spreads.tensors if len(spreads.sites) == len(asked) else {})
    metrics = alone.pooled("test")
    withheld = alone.withheld("test")
    # A sum that only some sites have sent gives a metric of other patients than the rest.
    found.metrics = {name: each for name, each in found.metrics.items() if name not in withheld}
    found.withheld = [
        name for name in metrics if name not in found.metrics and (name in withheld or name not in metrics.causes)
    ]
    found.sites = sorted(total.sites)
    silent = {member.name: "it sent no sums" for member in members if member.name not in total.sites}
    found.left_out = silent | left_out | outcome.missing
    found.thresholds = decision_of(task, metrics), decision_of(second.context.task, metrics)
    return found


def require_one_model(evaluator: CentralEvaluator) -> None:
    """Raise an error for a run in which each site has a model of its own, and so no other site can be sent one."""
    if evaluator.context.algorithm.personalises or not evaluator.components.shares_model:
        raise UsageError(
            "Each site of this run has a model of its own, and this needs one model for all. Compare the runs' "
            "sites.csv, or train with an algorithm that doesn't personalise.",
            code="no-global-model",
        )


def other_examples_error() -> UsageError:
    return UsageError(
        "The two runs don't test on the same patients, so their difference can't be paired. Give both the same "
        "outcome, seed and test share and, if their columns differ, a column of ids as task.provider_column. Or score "
        "both on other data, with --set task.path=FILE.",
        code="other-test-patients",
    )


def _no_differences(left_out: dict[str, str], problem: str) -> RunError:
    reasons = "".join(f"\n{site}: {reason}" for site, reason in left_out.items())
    return RunError(f"The models can't be compared at the sites. {problem}{reasons}", code="no-scores")
