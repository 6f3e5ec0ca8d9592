"""`umbel site --check`: the data, the policy and the connection, before any run depends on them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from umbel.client.pipeline import Pipeline
from umbel.client.policy import Refusal, admit, unfixed_keys
from umbel.client.settings import SiteSettings, read_site_file
from umbel.common.catalog import import_from
from umbel.common.config import Config, TaskConfig
from umbel.common.devices import pick_device
from umbel.common.errors import UsageError
from umbel.common.overrides import is_path_key
from umbel.common.privacy.accounting import filter_epsilon
from umbel.common.privacy.ledger import Ledger
from umbel.deployment.certificates import read_node_key
from umbel.deployment.flower_node import try_connection
from umbel.deployment.resident import checked_connection
from umbel.experiment import Source, load_experiment, make_plan
from umbel.tasks import TASKS
from umbel.tasks.base import Data
from umbel.tasks.blueprint import load_split


def check_site(path: Path, *, experiment: Source = None, insecure: bool = False) -> Iterator[tuple[str, str]]:
    """Yield what was found, subject by subject. The first problem raises `UsageError`."""
    settings = read_site_file(path)
    import_from(settings.import_path)
    yield "device", str(pick_device(settings.device or "auto"))
    if experiment is None:
        data = _load_alone(settings)
    else:
        paths = {key: value for key, value in settings.task.items() if is_path_key(key)}
        data = _load_for(settings, load_experiment(experiment, task_keys=paths).config)
        yield "experiment", "this site would take part"
    if not data:
        raise UsageError(f"task.path: there is no training data in {settings.task.get('path')}.")
    for kind in (TASKS.find(TaskConfig(name=name), section="allow") for name in settings.allow.tasks):
        found = kind.recognise(Path(settings.task["path"])) if "path" in settings.task else {}
        if loose := unfixed_keys(kind, {**found, **settings.task}, settings):
            raise UsageError(
                f"policy.unit = 'provider' needs {loose} in site.toml. Agree on them with the coordinator."
            )
    providers = 0 if data.providers is None else len(np.unique(np.asarray(data.providers)))
    if settings.policy.unit == "provider" and not providers:
        raise UsageError(
            "policy.unit = 'provider' needs a provider for each record, and the data has none. Set task.providers."
        )
    if settings.policy.unit == "provider" and data.lacks_provider:
        raise UsageError(f"{data.lacks_provider}: it names no provider, and policy.unit = 'provider' needs one.")
    yield "data", f"{len(data)} training examples" + (f" from {providers} providers" if providers else "")
    policy, spent = settings.policy, Ledger(settings.ledger_path(settings.name)).spent()
    total = f"epsilon {filter_epsilon(spent, delta=policy.delta):.3g}" + (
        f" of {policy.epsilon:g}" if policy.epsilon else ""
    )
    yield "policy", f"unit {policy.unit}; the ledger holds {spent.total()} releases, {total}"
    connection = checked_connection(settings, insecure=insecure)
    key = read_node_key(connection.key_path) if connection.key_path else None
    yield "connection", try_connection(connection.address, connection.ca_path, key)


def _load_alone(settings: SiteSettings) -> Data | None:
    """With no experiment to go by, read the data as the first allowed task would."""
    if not settings.allow.tasks:
        raise UsageError("allow.tasks is empty, so this site would refuse every run.")
    kinds = [TASKS.find(TaskConfig(name=name), section="allow") for name in settings.allow.tasks]
    found = kinds[0].recognise(Path(settings.task["path"])) if "path" in settings.task else {}
    if "pretrained" in kinds[0].pretrained_keys:
        if not settings.allow.pretrained:
            raise UsageError("allow.pretrained is empty, and this site's task needs a pretrained model. List one.")
        found["pretrained"] = settings.allow.pretrained[0]
    task = TASKS.build(TaskConfig(name=settings.allow.tasks[0], **{**found, **settings.task}), section="task")
    return load_split(task.resolved(), "train", {}, seed=0)


def _load_for(settings: SiteSettings, config: Config) -> Data:
    plan = make_plan(config, "0" * 16)
    try:
        admit(plan, settings)
        return Pipeline(plan, settings).holdings.data
    except Refusal as error:
        raise UsageError(f"This site would refuse the experiment: {error}.") from None
