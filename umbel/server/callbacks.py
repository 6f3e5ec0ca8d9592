"""What happens around a run's rounds: early stopping, the final evaluation, and what only real sites need."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from umbel.common.errors import RunError, StopEarly, UsageError
from umbel.common.round import Gathered, Member
from umbel.metrics.performance import read_performance
from umbel.privacy.restoration import Restoration
from umbel.queries.deliver import Deliver
from umbel.reports.card import model_card
from umbel.reports.for_sites import model_for_sites
from umbel.reports.scores.performance import write_performance
from umbel.server.assessment import final_results
from umbel.server.cohort import store_cohort
from umbel.server.ending import describe_guarantee
from umbel.server.folder import RunFolder
from umbel.server.scoring.local import central_performance
from umbel.server.scoring.threshold import pick_threshold, restore_threshold
from umbel.server.sites.roster import audience
from umbel.tasks.models import read_notes

if TYPE_CHECKING:
    from umbel.server.loop import Coordinator


class Callback:
    """Hooks that the `Coordinator` calls around a run's rounds. Each does nothing unless a subclass overrides it."""

    def before_rounds(self, run: "Coordinator", members: Sequence[Member]) -> None:
        """Called once the sites have joined, if the run has rounds left."""

    def before_round(self, run: "Coordinator") -> None:
        """Called before each round. Raise `StopEarly` to end the run as finished."""

    def round_metrics(self) -> dict[str, float]:
        """Return further metrics of the round that has just been played."""
        return {}

    def after_rounds(self, run: "Coordinator") -> None:
        """Called after the last round, unless the run has failed."""


class Patience(Callback):
    """Early stopping: ends the run once `evaluate.patience` rounds have passed since its best round."""

    def before_round(self, run: "Coordinator") -> None:
        evaluate = run.config.evaluate
        best = run.progress.best
        was_scored = evaluate.every and run.progress.round % evaluate.every == 0
        if evaluate.patience and best and was_scored and run.progress.round - best["round"] >= evaluate.patience:
            if "test_" in best["figure"] and not evaluate.best:
                problem = "evaluate.patience would stop on the test data, since this run has no validation scores."
                raise UsageError(problem, code="patience-on-test")
            raise StopEarly(f"{best['figure']} has not improved since round {best['round']}")


class FinalEvaluation(Callback):
    """Scores the final model with intervals, at the sites or else at the server, unless the folder has the results."""

    def after_rounds(self, run: "Coordinator") -> None:
        number = run.progress.round
        weights = run.progress.weights
        if not number:
            return
        if not restore_threshold(run.folder, run.evaluator.context.task, number):
            # The run has ended early, in a round that was not scored.
            picked = pick_threshold(run.evaluator, run.strategy, number, weights).get("threshold")
            run.folder.set_status(threshold={"round": number, "value": picked})
        if run.config.evaluate.sites and run.folder.site_results().get("round") != number:
            members = run.federation.gather_after_rounds(number)
            final_results(run.federation, run.strategy.learner, members, number, weights).store(run.folder)
        stored = read_performance(run.folder.path)
        if stored is None or stored.round != number:
            write_performance(run.folder.path, central_performance(run.evaluator, number, weights))


class DescribeCohort(Callback):
    """Stores the baseline table and the survival curves of a table's cohort, for the model card and the report."""

    def after_rounds(self, run: "Coordinator") -> None:
        store_cohort(run)


class ConsentToStart(Callback):
    """Stops a run from starting from a model that one real site trained alone, unless that site agrees to share it.

    Simulations are checked too, since a real run could later start from the simulation's model.
    """

    def before_rounds(self, run: "Coordinator", members: Sequence[Member]) -> None:
        start = run.config.start_from
        if start is None or run.progress.round:
            return
        earlier = RunFolder(start if start.is_dir() else start.parent)
        if earlier.status().get("sites") != "real":
            return
        owner = earlier.sole_trainer()
        if owner != run.config.strategy.only_site and (reasons := audience(members, owner)[1]):
            raise RunError(f"start_from is one site's own model, and {min(reasons.values())}.", code="no-consent")


class RealSites(Callback):
    """What a run over real sites adds: it obeys `umbel stop`, and delivers its last model to the sites."""

    def before_rounds(self, run: "Coordinator", members: Sequence[Member]) -> None:
        """Have a run from a backup stop at a site that is ahead of it. In any other run one site can't force that."""
        if Restoration.of(run.folder.status()):
            run.federation.roster.on_ahead = partial(_stop_behind, run.folder)

    def before_round(self, run: "Coordinator") -> None:
        if (reason := run.folder.take_stop()) is not None:
            raise StopEarly(reason)

    def after_rounds(self, run: "Coordinator") -> None:
        """Send the sites the last model. A model that one site has trained alone goes to that site only."""
        federation = run.federation
        if not (number := run.progress.round) or not federation.components.shares_model:
            return
        # The model card quotes the guarantee from run.json.
        run.folder.set_status(guarantee=describe_guarantee(run.config, federation.budget, run.sums))
        members = [
            each for each in federation.gather_after_rounds(number) if federation.sole_trainer in (None, each.name)
        ]
        task = run.evaluator.context.task
        card = partial(model_card, run.folder, run.config, task, number, notes=read_notes(run.folder.model_path))
        query = Deliver(number, model_for_sites(run.folder.model_path), lambda site: card(reader=site), task)
        federation.ask(query, members, into=Gathered())


def _stop_behind(folder: RunFolder, site: str) -> None:
    raise RunError(
        f"The run was restored from a backup, and {site} has since trained past it. This run's sites carry state from "
        "round to round, and can't go back that far. Restore a newer backup, or submit a new run with "
        f"--set start_from={folder.path} to begin from this one's model.",
        code="sites-ahead",
    )
