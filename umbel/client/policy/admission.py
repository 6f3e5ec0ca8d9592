"""Holding a server's plan against a site's own terms."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from umbel.algorithms import ALGORITHMS
from umbel.client.policy.data_terms import require_data_terms
from umbel.client.policy.identity import check_secure_aggregation, claimed_honest
from umbel.client.policy.refusal import NEWER, Refusal, require_known
from umbel.client.policy.strict import require_listed_plan
from umbel.client.records.plans import StoredPlans
from umbel.client.settings import Policy, RuntimeSettings
from umbel.common.codecs import CODECS
from umbel.common.config.catalog import Catalog, P
from umbel.common.config.schema import OpenSection, Plan, SharedConfig
from umbel.common.errors import UsageError
from umbel.common.wire.frames import STEPS, Reply, printable
from umbel.compatibility import Choices, check_sites
from umbel.privacy.accounting import epsilon, filter_epsilon
from umbel.privacy.adaptive import CLIP
from umbel.privacy.base import Privacy
from umbel.privacy.ledger import Cost, Ledger
from umbel.privacy.units import privacy_of
from umbel.tasks import TASKS, Task
from umbel.tasks.base import keys_to_fix, unvouched_keys
from umbel.tasks.script import overridden_hooks

S = TypeVar("S", bound=RuntimeSettings)
_KINDS: dict[str, Literal["examples", "cosine"]] = {STEPS: "examples", "cosine": "cosine"}  # all else is the loss


@dataclass(frozen=True)
class Disclosure:
    """What may leave a site beside its update: only what both its policy and the run's kind of privacy list."""

    policy: Policy
    privacy: Privacy

    def allows(self, fact: Literal["examples", "loss", "cosine"]) -> bool:
        return fact in self.privacy.leaves_site and self.policy.allows(fact)

    @property
    def masked(self) -> bool:
        """Whether counts and training metrics leave only within a secure sum."""
        return self.privacy.config.secure_aggregation.enabled

    def metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return those of training that may leave."""
        noised = {CLIP} & self.privacy.leaves_site  # it is part of a release that the site has paid for
        return {
            name: value for name, value in metrics.items() if name in noised or self.allows(_KINDS.get(name, "loss"))
        }

    def count(self, examples: int) -> int:
        """Return a count of examples as the server may know it."""
        return examples if self.allows("examples") and not self.masked else 1

    def trimmed(self, reply: Reply) -> Reply:
        """Return a stored reply to an instruction to train, with only what may leave by now."""
        return replace(reply, metrics=self.metrics(reply.metrics), examples=self.count(reply.examples))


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
    allow = settings.allow
    if plan.task.name not in allow.tasks:
        raise Refusal(f"allow.tasks: this site doesn't run the task {plan.task.name!r}{_hint(TASKS, plan.task)}")
    for section, link in (("uplink", plan.uplink), ("downlink", plan.downlink)):
        if link.codec not in CODECS.builtin and link.codec not in allow.codecs:
            raise Refusal(f"allow.codecs: this site doesn't run the codec {link.codec!r}{_hint(CODECS, link)}")
        _known_stage(CODECS, link, section)
    if settings.pooled and plan.clients.has_own_partition and plan.clients.partition not in allow.partitions:
        raise Refusal(f"allow.partitions: this site doesn't run the partition {plan.clients.partition!r}")
    name = plan.algorithm.name
    if name not in ALGORITHMS.builtin and name not in allow.algorithms:
        raise Refusal(
            f"allow.algorithms: this site doesn't run the algorithm {name!r}{_hint(ALGORITHMS, plan.algorithm)}"
        )
    _known_stage(ALGORITHMS, plan.algorithm, "algorithm")
    kind = _known_stage(TASKS, plan.task, "task")
    if own := sorted(kind.own_keys() & set(plan.task.options)):
        raise Refusal(f"task.{own[0]} is set by the site's own file, never by the server")
    for key in sorted(settings.task.keys() - kind.own_keys()):
        if key not in kind.model_fields:
            raise Refusal(f"task.{key} is in the site's own file, and the task {plan.task.name!r} has no such key")
        if plan.task.options.get(key) != settings.task[key]:
            raise Refusal(f"task.{key}: the site's own file has another value than {plan.task.options.get(key)!r}")
    if loose := unfixed_keys(kind, plan.task.options, settings):
        raise Refusal(f"policy.unit: under {settings.policy.unit}-level privacy the site's own file must set {loose}")
    for key in sorted(kind.pretrained_keys):
        model = plan.task.options.get(key, kind.model_fields[key].default)
        if model is not None and model not in allow.pretrained:
            raise Refusal(f"allow.pretrained: this site doesn't load {model!r}")
    try:
        check_sites(Choices.of(plan), continuous_inputs=kind.continuous_inputs, overridden_hooks=overridden_hooks(kind))
    except UsageError as error:
        raise Refusal(str(error)) from None
    if not settings.pooled:
        if plan.faults.share:
            raise Refusal("faults.share is for simulations, and this is a real site")
        if leak := kind.leak(plan.task.options):
            raise Refusal(f"this is only for simulations: {leak}")
    check_secure_aggregation(plan, settings.policy)
    _check_privacy(plan, settings.policy)
    if settings.policy.holdout not in (None, plan.clients.holdout):
        raise Refusal(f"policy.holdout: this site needs clients.holdout = {settings.policy.holdout:g}")
    if settings.policy.strict:
        require_listed_plan(plan, settings.policy)
    require_data_terms(plan, settings)


def unfixed_keys(kind: type[Task], options: Mapping[str, Any], settings: RuntimeSettings) -> str:
    """Return the keys with which a server could probe the data of a site that doesn't trust it, if there are any."""
    policy = settings.policy
    keys = keys_to_fix(kind, options, timed=bool(policy.reply_seconds)) if policy.strict else ()
    return ", ".join(f"task.{key}" for key in keys if key not in settings.task)


def undeclared_keys(task: Task, settings: RuntimeSettings) -> list[str]:
    """Return the task keys that a server can set, of which nobody has said whether they can make `load` fail."""
    return [f"task.{key}" for key in unvouched_keys(type(task)) if key not in settings.task]


def own_cost(plan: Plan, policy: Policy) -> Cost:
    """Return what one of the run's releases costs this site. Only a fixed reply time keeps its sample secret."""
    cost = privacy_of(plan).mechanism.cost(claimed_honest(plan, policy))
    return cost._replace(secret_sample=policy.reply_seconds is not None)


def check_budget(plan: Plan, policy: Policy, ledger: Ledger, site: str, cost: Cost) -> None:
    """Refuse one more release if it would pass the run's budget or the site's total."""
    privacy = plan.privacy
    if policy.max_releases and ledger.spent().total() >= policy.max_releases:
        raise Refusal(f"policy.max_releases: this site has made its {policy.max_releases} releases")
    if privacy.epsilon is not None:
        in_run = ledger.spent(site, run=plan.run) + Counter([cost.release])
        if epsilon(in_run, delta=privacy.delta, accountant=privacy.accountant) > privacy.epsilon:
            raise Refusal(f"privacy.epsilon: another round would pass the run's budget of {privacy.epsilon:g}")
    if policy.epsilon is not None:
        unit = policy.counted_unit()
        total = filter_epsilon(ledger.enforced(unit) + Counter([cost.enforced(unit)]), delta=policy.delta)
        if not total <= policy.epsilon:
            raise Refusal(
                f"policy.epsilon: another round would bring the site's total to {total:.3g} of {policy.epsilon:g}"
            )


def _known_stage(catalog: Catalog[P], config: OpenSection, section: str) -> type[P]:
    """Return the class that the plan names, or refuse a name, a key or a value that this site doesn't know."""
    if not catalog.knows(config):
        raise Refusal(f"this site doesn't know the {section} {catalog.name_in(config)!r}, so {NEWER}, or its package")
    kind = catalog.find(config, section=section)
    remedy = (
        NEWER if kind in catalog.builtin.values() else f"it needs a newer copy of {kind.__name__}, or a newer Umbel"
    )
    require_known(kind, config.options, section=section, remedy=remedy)
    return kind


def _hint(catalog: Catalog[P], config: OpenSection) -> str:
    return "" if catalog.knows(config) else f"; it doesn't know that name, so {NEWER}, or its package"


def _check_privacy(plan: Plan, policy: Policy) -> None:
    privacy = plan.privacy
    kind = privacy_of(plan)
    if policy.least_unit not in kind.satisfies:
        raise Refusal(f"policy.unit: this site needs {policy.unit}-level privacy, and the run has {privacy.unit!r}")
    if policy.demands_privacy and privacy.seeded:
        raise Refusal("policy.unit: this site refuses privacy.seeded, since seeded noise can be subtracted")
    if policy.epsilon and not (kind.noise_at_site and own_cost(plan, policy).bounds(policy.least_unit)):
        raise Refusal("policy.epsilon: this site needs privacy.unit = 'client' with privacy.noise = 'distributed'")
    least = policy.min_noise_multiplier
    if (privacy.noise_multiplier or 0) < least:
        raise Refusal(f"policy.min_noise_multiplier: the run has {privacy.noise_multiplier}, under {least:g}")
    if kind.shares_noise and (sure := own_cost(plan, policy).enforced(kind.unit).noise_multiplier) < least:
        raise Refusal(f"policy.min_noise_multiplier: this site can be sure of only {sure:.4g}, under {least:g}")
    if plan.weighting == "examples" and kind.shares_noise:
        raise Refusal("a count of examples would enter the sum without noise; set strategy.weighting=uniform")
    if plan.weighting == "examples" and not policy.allows("examples"):
        raise Refusal("policy.figures: this site doesn't tell its number of examples; set strategy.weighting=uniform")
