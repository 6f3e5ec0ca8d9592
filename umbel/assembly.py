"""Builds the objects that carry out a run, at a site and at the server, from the run's settings.

Only this module picks who charges the privacy budget, how an update is processed, and whether aggregation is secure.
The code that it assembles never asks which kind of privacy the run has.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from umbel.client.environment import Environment
from umbel.client.masking import Masks, NoMasks
from umbel.client.on_demand import open_client_data
from umbel.client.payment import LedgerPayment, NoPayment
from umbel.client.policy.rehearsal import require_worst_case_fits
from umbel.client.policy.timing import Stopwatch
from umbel.client.records.run_record import RunRecord
from umbel.client.request import AdmittedRun, SiteRequest
from umbel.client.session import SiteLearner, SiteSession
from umbel.client.settings import RuntimeSettings
from umbel.common.config.plans import read_plan
from umbel.common.config.schema import Config, Plan
from umbel.common.model.devices import pick_device
from umbel.common.model.layout import Weights
from umbel.common.round import Query, Stage
from umbel.common.wire.frames import Action
from umbel.privacy.budget import Budget
from umbel.privacy.disclosure import Disclosure
from umbel.privacy.secure_sum.log import SumLog
from umbel.privacy.secure_sum.scales import GaussianScale, NoiseScale, PeakScale, Scale
from umbel.privacy.units.distributed import DistributedPrivacy
from umbel.queries import (
    adapt,
    cohort,
    deliver,
    evaluate,
    findings,
    join,
    loss,
    paired,
    statistics,
    subgroups,
    sum_steps,
)
from umbel.queries.own import OwnQuery, OwnQueryAtSite
from umbel.queries.quafl import ExchangeModels, QuaflSite
from umbel.queries.solve import Solve, SolverAtSite
from umbel.queries.train import Train, stages
from umbel.queries.train.batch import Batch
from umbel.queries.train.site import SiteTraining
from umbel.queries.train.summands import UpdateSummands
from umbel.server.sites.asker import Asker
from umbel.server.sites.federation import Federation, quorum_of
from umbel.server.sites.on_demand import OnDemandRoster
from umbel.server.sites.recorder import RoundRecorder
from umbel.server.sites.roster import Membership, Roster
from umbel.server.sites.secure_asker import SecureAsker
from umbel.strategies.learners.base import ServerLearner
from umbel.strategies.learners.collusion import Collusion
from umbel.strategies.learners.masked import MaskedTraining, SumTurn
from umbel.strategies.learners.own_query import OwnQueryLearner
from umbel.strategies.learners.solving import SolverLearner
from umbel.strategies.learners.training import Training
from umbel.strategies.learners.update_sums import Tap
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext, build_task
from umbel.transport.base import Transport

_QUERIES: Sequence[type[Query]] = (
    join.Poll,
    join.Join,
    join.Notice,
    statistics.Describe,
    statistics.TableTotals,
    cohort.CohortOutline,
    cohort.CohortCuts,
    cohort.CohortSums,
    findings.CheckTable,
    findings.CompareTable,
    loss.TrainingLoss,
    evaluate.Evaluate,
    evaluate.Assess,
    evaluate.ScoreSums,
    evaluate.ScoreSpreads,
    subgroups.SubgroupSizes,
    subgroups.SubgroupScores,
    paired.PairedScores,
    adapt.Adapt,
    deliver.Deliver,
    sum_steps.ShareRoundKeys,
    sum_steps.Agree,
    sum_steps.Unmask,
)
QUERY_OF_ACTION = {query.action: query for query in _QUERIES} | {Action.REJOIN: join.Join}


# At a site.


def query_for(request: SiteRequest) -> type[Query]:
    """Return the `Query` class that handles a server's request at a site. For training, the run's settings pick it."""
    if request.instruction.action is not Action.TRAIN:
        return QUERY_OF_ACTION[request.instruction.action]
    plan = request.admitted().plan
    if plan.query:
        return OwnQuery
    if request.admitted().has_solver:
        return Solve
    return ExchangeModels if plan.round_kind.exchanges_models else Train


def admitted_run(plan: Plan, settings: RuntimeSettings) -> AdmittedRun:
    """Bundle the settings of a run that a site has agreed to with its disclosure rules and secure-aggregation masks."""
    masks = Masks(plan, settings) if plan.secure_aggregation.enabled else NoMasks()
    has_solver = build_task(plan, settings.task).build_solver() is not None
    return AdmittedRun(plan, settings, Disclosure(settings.policy, plan), masks, has_solver)


def open_session(run: AdmittedRun, environment: Environment, loading: Stopwatch) -> SiteSession:
    """Build a site's model, data and learner for a run. The stopwatch `loading` times the reading of the data."""
    plan, settings, *_ = run
    record = RunRecord.open(settings, plan)
    device = pick_device(settings.device or plan.train.device, gpus=plan.train.gpus)
    context = ModelContext(_at_own_rank(plan, settings), device, task_keys=settings.task, loaded=environment.loaded)
    components = Components(context)
    summands = _update_summands(components, plan)

    def before_clipping(update: Tensor) -> Tensor:
        if not summands or not context.privacy.shares_noise:
            return update
        return summands[0].round_map(1, context.initial, summands[0].first_shared).project(update)

    require_worst_case_fits(context, settings.policy, before_clipping)
    with loading.running():
        data = open_client_data(
            context, plan, pooled=settings.pooled, secret=record.secret, saved=settings.partition_path
        )
    session = SiteSession(run, components, data, environment)
    session.learner = _site_learner(session, summands)
    context.rest()
    return session


def _at_own_rank(plan: Plan, settings: RuntimeSettings) -> Plan:
    """Return the plan by which a site builds its model, whose adapters are no larger than the site's own rank."""
    if not (plan.lora.ranks and settings.lora_rank):
        return plan
    return plan.model_copy(update={"lora": plan.lora.at_rank(min(settings.lora_rank, plan.lora.rank or 0))})


def _site_learner(session: SiteSession, summands: Sequence[UpdateSummands]) -> SiteLearner:
    if query := session.components.query:
        return OwnQueryAtSite(session, query)
    if solver := session.components.solver:
        return SolverAtSite(session, solver)
    if session.plan.round_kind.exchanges_models:
        return QuaflSite(session)
    privacy = session.context.privacy
    payment = LedgerPayment(session) if privacy.noise_at_site else NoPayment(session)
    # Batch sites only in synchronous rounds without provider-level or example-level privacy.
    in_batches = session.plan.round_kind.synchronous and not privacy.hides_part_of_site
    return SiteTraining(session, payment, _stages(session, summands, in_batches), summands, in_batches=in_batches)


def _stages(session: SiteSession, summands: Sequence[UpdateSummands], in_batches: bool) -> list[Stage[Batch]]:
    """Return the ordered steps, such as compression, that sites' updates go through after training and any noise."""
    if session.context.privacy.shares_noise:
        return []  # the update is the sum's integers already, and alone it isn't private, so nothing may build on it
    components = session.components
    listed: list[Stage[Batch]] = [stages.report_training, stages.clip]
    if components.attack and components.attack.spoils:
        listed.append(stages.play_attack)
    if session.plan.lora.alternate or session.plan.lora.ranks:
        listed.append(stages.keep_portion)
    listed += [stages.add_residual, stages.quantise if summands else stages.encode]
    if components.uplink.codec.lossy:
        listed.append(stages.keep_residual)
        if in_batches:
            listed.append(stages.probe_compression)
    listed.append(stages.update_algorithm)
    listed.append(stages.receive_under_masks if summands else stages.receive_for_partial_sum)
    return listed


def _update_summands(components: Components, plan: Plan) -> list[UpdateSummands]:
    """Return how updates are packed into a secure sum in each of the rounds' turns, or [] if the run has none."""
    if not plan.secure_aggregation.enabled or components.query or components.solver:
        return []
    rotated = components.uplink.codec.lossy or components.context.privacy.shares_noise
    weighted = plan.weighting == "examples"
    turns = range(len(components.context.turns))
    return [UpdateSummands(components, weighted=weighted, rotated=rotated, turn=turn) for turn in turns]


# At the server.


def open_asker(
    config: Config,
    transport: Transport,
    recorder: RoundRecorder,
    membership: Membership,
    *,
    run: str,
    sums: SumLog,
    quorum: int = 0,
) -> Asker:
    """Return the object that sends queries to a run's sites and sums the answers, by secure aggregation if it is on."""
    if config.secure_aggregation.enabled:
        return SecureAsker(config, transport, recorder, membership, run=run, log=sums, quorum=quorum)
    return Asker(config, transport, recorder, membership)


def open_federation(
    config: Config,
    plan: bytes,
    components: Components,
    first: Weights,
    transport: Transport,
    recorder: RoundRecorder,
    *,
    sums: SumLog,
    budget: Budget,
) -> Federation:
    """Build the `Federation`, the server's handle on a run's sites. `plan` is the encoded settings that they get."""
    settings = read_plan(plan)
    kind = OnDemandRoster if config.clients.on_demand else Roster
    roster = kind(config, plan, components, transport, recorder)
    quorum = quorum_of(config, components)
    asker = open_asker(config, transport, recorder, roster, run=settings.run, sums=sums, quorum=quorum)
    return Federation(
        config,
        settings,
        components,
        first,
        transport=transport,
        roster=roster,
        asker=asker,
        recorder=recorder,
        budget=budget,
    )


def server_learner(federation: Federation, observers: Sequence[Tap] = ()) -> ServerLearner:
    """Return the server's learner for a run: training, plain or under secure aggregation, a solver, or a user's query.

    `observers` are a simulation's hooks that see each site's update.
    """
    components = federation.components
    if components.query:
        return OwnQueryLearner(federation, components.query)
    if components.solver:
        return SolverLearner(federation, components.solver)
    summands = _update_summands(components, federation.plan)
    if not summands:
        taps = list(observers)
        if components.attack and components.attack.colludes:
            taps.insert(0, Collusion(components.attack, federation.roster.faulty, federation.config.seed))
        return Training(federation, taps)
    privacy = components.context.privacy
    if isinstance(privacy, DistributedPrivacy):
        turns = [SumTurn(each, NoiseScale(privacy.format(each.size)), each.first_shared) for each in summands]
        return MaskedTraining(federation, turns, privacy.divisor)
    turns = [SumTurn(each, _scale(federation.config, components), each.first_shared) for each in summands]
    return MaskedTraining(federation, turns, 1)


def _scale(config: Config, components: Components) -> Scale:
    """Return the rule that sets the quantisation step for secure aggregation, in a run without distributed noise."""
    bits = config.secure_aggregation.bits
    if not components.uplink.codec.lossy:
        return PeakScale(bits or 32)
    return GaussianScale(
        bits or 6 + math.ceil(math.log2(config.clients.cohort) / 2),
        weighted=config.strategy.weighting == "examples",
        tolerant=not components.context.algorithm.algorithm.coupled_state,  # the sites' states know nothing of a wrap
    )
