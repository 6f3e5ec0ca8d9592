"""Holding a server's plan against a site's own terms."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from umbel.client.refusal import NEWER, Refusal, require_known
from umbel.client.settings import Figure, Policy, RuntimeSettings
from umbel.client.strict import require_listed_plan
from umbel.common.codecs import CODECS
from umbel.common.config.catalog import Catalog, P
from umbel.common.config.schema import OpenSection, Plan
from umbel.common.errors import UsageError
from umbel.common.protocol.wire import STEPS, Reply
from umbel.compatibility import check_pipeline
from umbel.privacy.accounting import Release, epsilon, filter_epsilon
from umbel.privacy.ledger import Ledger
from umbel.tasks import TASKS, Task

_STRENGTH = {"none": 0, "client": 1, "provider": 2}
_KINDS: dict[str, Figure] = {STEPS: "examples", "cosine": "cosine"}  # every other figure counts as the loss


def admit(plan: Plan, settings: RuntimeSettings) -> None:
    """Refuse a plan that names code or files that the site hasn't allowed, is unsound, or breaks its policy."""
    allow = settings.allow
    if plan.task.name not in allow.tasks:
        raise Refusal(f"allow.tasks: this site doesn't run the task {plan.task.name!r}{_hint(TASKS, plan.task)}")
    for section, link in (("uplink", plan.uplink), ("downlink", plan.downlink)):
        if link.codec not in CODECS.builtin and link.codec not in allow.codecs:
            raise Refusal(f"allow.codecs: this site doesn't run the codec {link.codec!r}{_hint(CODECS, link)}")
        _known_stage(CODECS, link, section)
    kind = _known_stage(TASKS, plan.task, "task")
    if own := sorted(kind.own_keys() & set(plan.task.options)):
        raise Refusal(f"task.{own[0]} is set by the site's own file, never by the server")
    for key in sorted(settings.task.keys() - kind.own_keys()):
        if key not in kind.model_fields:
            raise Refusal(f"task.{key} is in the site's own file, and the task {plan.task.name!r} has no such key")
        if plan.task.options.get(key) != settings.task[key]:
            raise Refusal(f"task.{key}: the site's own file has another value than {plan.task.options.get(key)!r}")
    if loose := unfixed_keys(kind, plan.task.options, settings):
        raise Refusal(f"policy.unit: under provider-level privacy the site's own file must set {loose}")
    for key in sorted(kind.pretrained_keys):
        name = plan.task.options.get(key, kind.model_fields[key].default)
        if name is not None and name not in allow.pretrained:
            raise Refusal(f"allow.pretrained: this site doesn't load {name!r}")
    try:
        codecs = {section: CODECS.build(getattr(plan, section), section=section) for section in ("uplink", "downlink")}
        check_pipeline(plan, strategy=plan.strategy, continuous_inputs=kind.continuous_inputs, **codecs)
    except UsageError as error:
        raise Refusal(str(error)) from None
    if not settings.pooled:
        if plan.faults.share:
            raise Refusal("faults.share is for simulations, and this is a real site")
        if leak := kind.leak(plan.task.options):
            raise Refusal(f"this is only for simulations: {leak}")
    _check_privacy(plan, settings.policy)
    if settings.policy.holdout not in (None, plan.clients.holdout):
        raise Refusal(f"policy.holdout: this site needs clients.holdout = {settings.policy.holdout:g}")
    if settings.policy.strict:
        require_listed_plan(plan, settings.policy)


def unfixed_keys(kind: type[Task], options: Mapping[str, Any], settings: RuntimeSettings) -> str:
    """The keys with which a server could probe the data of a site that doesn't trust it, if there are any."""
    keys = kind.loading_keys(options) if settings.policy.strict else ()
    return ", ".join(f"task.{key}" for key in keys if key not in settings.task)


def undeclared_keys(task: Task, plan: Plan, settings: RuntimeSettings) -> list[str]:
    """Return the task keys that the server sets, if the task doesn't say which of them can make `load` fail."""
    declares = any("loading_keys" in vars(kind) for kind in type(task).__mro__ if kind is not Task)
    return [] if declares else [f"task.{key}" for key in plan.task.options if key not in settings.task]


def check_budget(plan: Plan, policy: Policy, ledger: Ledger, site: str, release: Release) -> None:
    """Refuse one more release if it would pass the run's budget or the site's total."""
    privacy = plan.privacy
    one_more = Counter([release])
    if policy.max_releases and ledger.spent().total() >= policy.max_releases:
        raise Refusal(f"policy.max_releases: this site has made its {policy.max_releases} releases")
    if privacy.epsilon is not None:
        in_run = ledger.spent(site, run=plan.run) + one_more
        if epsilon(in_run, delta=privacy.delta, accountant=privacy.accountant) > privacy.epsilon:
            raise Refusal(f"privacy.epsilon: another round would pass the run's budget of {privacy.epsilon:g}")
    if policy.epsilon is not None:
        total = filter_epsilon(ledger.spent() + one_more, delta=policy.delta)
        if not total <= policy.epsilon:
            raise Refusal(
                f"policy.epsilon: another round would bring the site's total to {total:.3g} of {policy.epsilon:g}"
            )


def trimmed(reply: Reply, policy: Policy) -> Reply:
    """A reply to an instruction to train, fresh or stored, with only what the policy lets out by now."""
    metrics = {name: value for name, value in reply.metrics.items() if policy.allows(_KINDS.get(name, "loss"))}
    return replace(reply, metrics=metrics, examples=reply.examples if policy.allows("examples") else 1)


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
    if _STRENGTH[privacy.unit] < _STRENGTH[policy.unit]:
        raise Refusal(f"policy.unit: this site needs {policy.unit}-level privacy, and the run has {privacy.unit!r}")
    if policy.unit != "none" and privacy.seeded:
        raise Refusal("policy.unit: this site refuses privacy.seeded, since seeded noise can be subtracted")
    least = policy.min_noise_multiplier
    if (privacy.noise_multiplier or 0) < least:
        raise Refusal(f"policy.min_noise_multiplier: the run has {privacy.noise_multiplier}, under {least:g}")
    if plan.weighting == "examples" and not policy.allows("examples"):
        raise Refusal("policy.figures: this site doesn't tell its number of examples; set strategy.weighting=uniform")
