"""Checking a server's plan against a site's own policy, before the site reads any data."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from umbel.algorithms import ALGORITHMS
from umbel.attacks import ATTACKS
from umbel.client.policy.data_terms import require_data_terms
from umbel.client.policy.refusal import NEWER, Refusal, require_known
from umbel.client.policy.site_sets import require_hidden_peers
from umbel.client.policy.strict import require_listed_plan
from umbel.client.records.plans import StoredPlans
from umbel.client.settings import RuntimeSettings
from umbel.common.codecs import CODECS
from umbel.common.config.catalog import Catalog, P
from umbel.common.config.schema import OpenSection, Plan, QueryConfig, SharedConfig
from umbel.common.errors import UsageError
from umbel.common.wire.frames import SUM_STEPS, Action, printable
from umbel.compatibility import Choices, check_sites, check_solver
from umbel.compatibility.cross_device import simulation_keys
from umbel.privacy.admission import why_too_exposed
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.queries.interface import QUERIES
from umbel.statistics.solver import Solver
from umbel.tasks import TASKS, Task
from umbel.tasks.base import keys_to_fix, unvouched_keys
from umbel.tasks.context import build_task
from umbel.tasks.script import overridden_hooks

S = TypeVar("S", bound=RuntimeSettings)
_OF_EXTERNAL_PLAN = (
    *(Action.JOIN, Action.REJOIN, Action.EVALUATE, Action.ASSESS, Action.SCORE_SUMS, Action.SCORE_SPREADS),
    *(Action.SUBGROUP_SIZES, Action.SUBGROUP_SCORES, *SUM_STEPS),
)


def settings_for(plan: SharedConfig, settings: S) -> S:
    """Return the site's settings for the data set that the run names. A simulation has only its own data."""
    name = plan.site_data
    if name is None and settings.data and not settings.task:
        raise Refusal("site_data: this site's data sets have names, and the run gives none")
    if name is None or (settings.pooled and not settings.data):
        return settings
    if name not in settings.data:
        raise Refusal(printable(f"site_data: this site offers no data set named {name!r}"))
    return settings.with_data(name)


def admit(plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse a plan that names code or files that the site hasn't allowed, is unsound, or breaks its policy."""
    if (closed := settings.policy.why_closed) and not StoredPlans(settings.state_path).holds_run(plan):
        raise Refusal(closed)
    _require_allowed_code(plan, settings)
    allow = settings.allow
    kind = _known_class(TASKS, plan.task, "task")
    if own := sorted(kind.own_keys() & set(plan.task.options)):
        raise Refusal(f"task.{own[0]} is set by the site's own file, never by the server")
    for key in sorted(settings.task.keys() - kind.own_keys()):
        if key not in kind.model_fields:
            raise Refusal(f"task.{key} is in the site's own file, and the task {plan.task.name!r} has no such key")
        if plan.task.options.get(key) != settings.task[key]:
            raise Refusal(f"task.{key}: the site's own file has another value than {plan.task.options.get(key)!r}")
    if loose := unfixed_keys(kind, plan.task.options, settings):
        raise Refusal(f"policy.unit: under {settings.policy.unit}-level privacy the site's own file must set {loose}")
    for model in kind.pretrained_models(plan.task.options):
        if model not in allow.pretrained:
            raise Refusal(f"allow.pretrained: this site doesn't load {model!r}")
    try:
        check_sites(
            Choices.of(plan),
            continuous_inputs=kind.continuous_inputs,
            overridden_hooks=overridden_hooks(kind),
            allow_unsound=settings.pooled and allow.unsound,
        )
    except UsageError as error:
        raise Refusal(str(error), code="unsound-plan") from None
    if not settings.pooled and (leak := kind.leak(plan.task.options)):
        raise Refusal(f"this is only for simulations: {leak}")
    if reason := why_too_exposed(plan, settings.policy):
        raise Refusal(reason)
    if settings.lora_rank and settings.lora_rank < (plan.lora.rank or 0) and not plan.lora.ranks:
        raise Refusal(
            f"lora_rank: this site trains at most rank {settings.lora_rank}; lower lora.rank or set lora.ranks"
        )
    if settings.policy.holdout not in (None, plan.clients.holdout):
        raise Refusal(f"policy.holdout: this site needs clients.holdout = {settings.policy.holdout:g}")
    if settings.policy.strict:
        require_listed_plan(plan, settings.policy)
    require_data_terms(plan, settings)
    if not plan.external and (solver := build_task(plan, settings.task).build_solver()):
        _require_allowed_solver(solver, plan, settings)


def _require_allowed_solver(solver: Solver, plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse an exact fit whose sums the site's policy doesn't let leave, or that the plan's settings rule out."""
    try:
        check_solver(plan, solver.title)
    except UsageError as error:
        raise Refusal(str(error), code="unsound-plan") from None
    if not plan.round_kind.synchronous:
        raise Refusal(f"strategy.name: {solver.title} needs synchronous rounds")
    if not settings.policy.allows("statistics"):
        raise Refusal(f"policy.figures: {solver.title} sends statistics, which this site doesn't tell")
    masked = sum_mode(plan).hides_each_site
    if not settings.pooled and (reason := solver.why_refused(settings.policy, masked=masked)):
        raise Refusal(reason)
    require_hidden_peers(plan, settings)


def require_allowed_action(plan: Plan, action: Action) -> None:
    """Refuse to do anything but score a model under a plan that the operator has approved for that alone."""
    if plan.external and action not in _OF_EXTERNAL_PLAN:
        raise Refusal(f"this study only scores a model, and takes no {action.name} instruction", code="only-scores")


def _require_allowed_code(plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse a plan that names code which the site's `[allow]` doesn't list. Nothing is imported before that check."""
    allow = settings.allow
    _require_allowed(TASKS, plan.task, "task", allow.tasks)
    for section, link in (("uplink", plan.uplink), ("downlink", plan.downlink)):
        _require_allowed(CODECS, link, "codec", [*CODECS.builtin, *allow.codecs])
        _known_class(CODECS, link, section)
    if settings.pooled and plan.clients.has_own_partition and plan.clients.partition not in allow.partitions:
        raise Refusal(f"allow.partitions: this site doesn't run the partition {plan.clients.partition!r}")
    if not settings.pooled and (keys := simulation_keys(plan)):
        raise Refusal(f"{keys[0]} is set for a simulation, and this is a real site", code="only-in-simulations")
    if plan.faults.share and not settings.pooled:
        raise Refusal("faults.share is for simulations, and this is a real site")
    if plan.faults.share and plan.faults.kind not in (*ATTACKS.builtin, *allow.attacks):
        raise Refusal(f"allow.attacks: this site doesn't run the attack {plan.faults.kind!r}")
    _require_allowed(ALGORITHMS, plan.algorithm, "algorithm", [*ALGORITHMS.builtin, *allow.algorithms])
    _known_class(ALGORITHMS, plan.algorithm, "algorithm")
    if plan.query:
        _require_allowed_query(plan.query, settings)


def _require_allowed_query(query: QueryConfig, settings: RuntimeSettings) -> None:
    """Refuse a user's query that the site doesn't list, or whose answer would disclose more than its policy lets."""
    policy = settings.policy
    if query.name not in settings.allow.queries:
        raise Refusal(f"allow.queries: this site doesn't run the query {query.name!r}")
    if policy.demands_privacy:
        raise Refusal("policy.unit: this site demands noise, and the answer to a user's query is not noised or charged")
    for fact in sorted(_known_class(QUERIES, query, "query").discloses):
        if not policy.allows(fact):
            raise Refusal(f"policy.figures: the query {query.name!r} discloses {fact}, which this site doesn't tell")


def unfixed_keys(kind: type[Task], options: Mapping[str, Any], settings: RuntimeSettings) -> str:
    """Return the task settings, joined by commas, that a site with a strict privacy policy must set and hasn't.

    A server could otherwise vary them, and learn about the data from whether it loads or how long that takes.
    """
    policy = settings.policy
    keys = keys_to_fix(kind, options, timed=bool(policy.reply_seconds)) if policy.strict else ()
    return ", ".join(f"task.{key}" for key in keys if key not in settings.task)


def undeclared_keys(task: Task, settings: RuntimeSettings) -> list[str]:
    """Return the task settings that the server may choose, and of which the task doesn't say if they affect loading.

    A server might vary them, and learn about the site's data from whether it loads.
    """
    return [f"task.{key}" for key in unvouched_keys(type(task)) if key not in settings.task]


def _known_class(catalog: Catalog[P], config: OpenSection, section: str) -> type[P]:
    """Return the class that the plan names, or refuse a name, a key or a value that this site doesn't know."""
    if not catalog.knows(config):
        raise Refusal(f"this site doesn't know the {section} {catalog.name_in(config)!r}, so {NEWER}, or its package")
    kind = catalog.find(config, section=section)
    remedy = NEWER if catalog.is_builtin(kind) else f"it needs a newer copy of {kind.__name__}, or a newer Umbel"
    require_known(kind, config.options, section=section, remedy=remedy)
    return kind


def _require_allowed(catalog: Catalog[P], config: OpenSection, noun: str, allowed: Sequence[str]) -> None:
    """Refuse the task, codec or algorithm that `config` names, unless it is among the `allowed` names."""
    if (name := catalog.name_in(config)) not in allowed:
        hint = "" if catalog.knows(config) else f"; it doesn't know that name, so {NEWER}, or its package"
        raise Refusal(f"allow.{noun}s: this site doesn't run the {noun} {name!r}{hint}")
