"""Loading an experiment from a recipe, a file or a mapping: checking its settings, and filling in every default."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from umbel.attacks import Labels, attack_of
from umbel.common.config.catalog import MOVE_TO_A_FILE, import_from
from umbel.common.config.given import only_here, was_given
from umbel.common.config.overrides import anchor_paths, apply_overrides
from umbel.common.config.recipes import DEFAULT_RECIPE, recipe_path
from umbel.common.config.schema import Config, FaultsConfig, Plan, SharedConfig
from umbel.common.config.settings import Settings, parse, read_toml
from umbel.common.errors import UsageError
from umbel.common.platforms import require_supported_platform
from umbel.compatibility import Choices, check_experiment, check_server, check_solver
from umbel.defaults import (
    Surveyor,
    task_with_solver,
    with_conventions,
    with_dependent_defaults,
    with_preprocessing,
    with_solver_defaults,
)
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.privacy.units import privacy_of
from umbel.queries.interface import query_of
from umbel.strategies.aggregators import AGGREGATORS
from umbel.strategies.selection import selection_of
from umbel.tasks import TASKS, TableTask
from umbel.tasks.base import Data, Task, keys_from_data
from umbel.tasks.census import census, write_contact_sheet
from umbel.tasks.context import Loaded, build_task, load_split
from umbel.tasks.script import overridden_hooks
from umbel.tasks.splits.labels import DEFAULT_BINS, class_names, label_classes, look_continuous
from umbel.tasks.splits.on_demand import OnDemandSites, some_training_data
from umbel.tasks.splits.partition import Partition, natural_sites, partition, require_named_sites
from umbel.tasks.splits.roles import held_out_names
from umbel.tasks.tables.survey import simulated_survey

logger = logging.getLogger(__name__)

_MOST_CLASSES = 200  # in a site's mix

Source = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Experiment:
    """An experiment's name and settings, with a cache of the data that has been read for it."""

    name: str
    config: Config
    loaded: Loaded = field(default_factory=dict)

    def training_data(self) -> Data:
        """Return the pooled training data or, if the sites' data comes on demand, that of one site."""
        task = build_task(self.config)
        if not (data := some_training_data(task, self.config, self.loaded)):
            raise UsageError(
                f"The task found no training data in {task.path}. Check task.path. {task.layout_advice()}".strip(),
                code="no-training-data",
            )
        return data

    def for_simulation(self) -> "Experiment":
        """Return the experiment with the defaults that only a new simulation needs, such as a test set's share."""
        task = build_task(self.config)
        if (fitted := task.for_simulation()) is task:
            return self._with_bins()
        keys = self.config.task.model_copy(update=Settings.table(fitted))
        return Experiment(self.name, self.config.model_copy(update={"task": keys}))._with_bins()

    def _with_bins(self) -> "Experiment":
        """Return the experiment with a default `clients.bins`, if it splits data by class but has continuous labels."""
        clients = self.config.clients
        if clients.partition not in ("dirichlet", "classes") or clients.bins:
            return self
        labels = self.training_data().labels
        if labels is None or not look_continuous(labels):
            return self
        logger.info("The labels are continuous, so the partition cuts them into %d classes.", DEFAULT_BINS)
        binned = clients.model_copy(update={"bins": DEFAULT_BINS})
        return replace(self, config=self.config.model_copy(update={"clients": binned}))

    def mix(self) -> dict[str, dict[str, Any]]:
        """Return each simulated site's class distribution: its number of `examples`, and their counts in `classes`."""
        self.require_pooled_data("Showing the partition")
        classes = label_classes(self.training_data().labels, self.config.clients.bins)
        classes = None if classes is None or classes.max() >= _MOST_CLASSES else classes
        names = [] if classes is None else class_names(self.training_data().labels, classes)
        found = {}
        for site, share in self.partition.sites.items():
            counts = [] if classes is None else np.bincount(classes[share], minlength=len(names)).tolist()
            own = {name: count for name, count in zip(names, counts, strict=True) if count}
            found[site] = {"examples": len(share), "classes": own}
            if site in self.held_out:
                found[site]["held_out"] = self.held_out[site]
        return found

    def require_pooled_data(self, what: str) -> None:
        """Raise `UsageError` if the sites come on demand. `what` names the work that would need all their data."""
        if self.config.clients.on_demand:
            raise UsageError(
                f"{what} needs all the sites' data, and with clients.partition = 'on-demand' only the sampled sites' "
                "is loaded. Take a partition of pooled data, such as natural.",
                code="needs-pooled-data",
            )

    def simulated_sites(self) -> Mapping[str, int]:
        """Check that the training data suits the settings, and return the number of examples at each training site."""
        config = self.config
        data = self.training_data()
        training = config.clients.count - config.clients.held_out
        for key, value in config.speed:
            if isinstance(value, tuple) and len(value) != training:
                raise UsageError(
                    f"speed.{key} lists {len(value)} values for {training} sites. Give one each.", code="speeds-count"
                )
        if config.clients.on_demand:
            return OnDemandSites(build_task(config), config)
        if reason := privacy_of(config).why_unsuitable(data):
            raise UsageError(reason, code="no-providers")
        if config.evaluate.sites and not (config.clients.holdout or self._sites_have_tests()):
            problem = "evaluate.sites needs data that the sites don't train on. Set clients.holdout=0.2."
            raise UsageError(problem, code="nothing-held-out")
        if attack := attack_of(config.faults):
            attack.require_labels(Labels(data.labels))
        is_attack_named = config.faults.share or config.faults.kind != FaultsConfig().kind
        if is_attack_named and not round(config.faults.share * config.clients.taking_part):
            logger.warning(
                "No site is faulty: faults.share = %g of %d sites rounds to none.",
                config.faults.share,
                config.clients.taking_part,
                extra={"code": "no-faulty-site"},
            )
        require_named_sites(config.clients, self.partition.sites)
        if self.partition.unused:
            logger.warning(
                "The partition gives %d of %d examples to no site.",
                self.partition.unused,
                len(data),
                extra={"code": "unused-examples"},
            )
        return {name: len(share) for name, share in self.partition.sites.items() if name not in self.held_out}

    def show_data(self, sheet: Path) -> None:
        """Log each simulated site's examples per class and, for image data, save a grid of sample images to `sheet`."""
        if self.config.clients.on_demand:
            return
        task = build_task(self.config)
        data = self.training_data()
        for line in census(task, data, self.partition.sites, natural=self.config.clients.partition == "natural"):
            logger.info("%s", line)
        if write_contact_sheet(task, data, self.partition.sites, sheet):
            logger.info("Examples as the model sees them: %s", sheet)

    @cached_property
    def partition(self) -> Partition:
        self.require_pooled_data("A partition")
        config = self.config
        data = self.training_data()
        return partition(data, config.clients, seed=config.seed, validation=config.evaluate.validation)

    @cached_property
    def held_out(self) -> dict[str, str]:
        """The split, "val" or "test", of each site of the partition that never trains, by the site's name."""
        return held_out_names(list(self.partition.sites), self.config.clients, self.config.seed)

    def _sites_have_tests(self) -> bool:
        test = load_split(build_task(self.config), "test", self.loaded, seed=self.config.seed)
        return test is not None and test.sites is not None and self.config.clients.partition == "natural"


def load_experiment(
    source: Source = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    task_keys: Mapping[str, Any] | None = None,
    survey: Surveyor = simulated_survey,
) -> Experiment:
    """Read an experiment, check its settings and fill in their defaults.

    `task_keys` are a site's local `[task]` settings, such as its data path, and override the experiment's.
    """
    require_supported_platform()
    experiment = read_experiment(source, overrides, task_keys)
    return resolve(replace(experiment, config=with_conventions(experiment.config)), survey, new=task_keys is None)


def read_experiment(
    source: Source, overrides: Mapping[str, Any] | None, task_keys: Mapping[str, Any] | None = None
) -> Experiment:
    """Parse an experiment from a recipe, a TOML file or a mapping, and apply the overrides. `resolve` completes it.

    Relative paths in a file start at that file's folder, and all others at the working directory.
    """
    base = Path.cwd()
    if isinstance(source, Mapping):
        name = "experiment"
        table = dict(source)
    else:
        path = Path(source or recipe_path(DEFAULT_RECIPE))
        if source and (path.is_file() or path.suffix or len(path.parts) > 1):
            base = path.resolve().parent
        elif source:
            path = recipe_path(str(source))
        name = path.stem
        table = read_toml(path)
    table = anchor_paths(apply_overrides(anchor_paths(table, base), overrides or {}), Path.cwd())
    config = parse(Config, table)
    if config.import_path is None and any(":" in name for name in stage_names(config)):
        config = config.model_copy(update={"import_path": base})
    import_from(config.import_path)
    changes = {"site_keys": _site_keys_set(config), "task": config.task.model_copy(update=task_keys)}
    return Experiment(name, config.model_copy(update=changes))


def resolve(experiment: Experiment, survey: Surveyor | None = simulated_survey, *, new: bool = False) -> Experiment:
    """Check an experiment's settings, and return it with all defaults written out, so no later release changes them.

    `survey` fetches the column statistics of tabular data, and None skips that. Only a `new` run may get settings that
    change how its data files are read, such as a pixel range.
    """
    config = experiment.config
    import_from(config.import_path)
    task = task_with_solver(config)
    if isinstance(task, TableTask) or task.build_solver():
        experiment.require_pooled_data("A table's preprocessing or an exact fit")
    if solver := task.build_solver():
        check_solver(config, solver.title)
        config = with_solver_defaults(config, task, solver)
    config = with_dependent_defaults(config)
    choices = Choices.of(config)
    aggregator = AGGREGATORS.build(config.strategy, section="strategy")
    hooks = overridden_hooks(type(task))
    check_experiment(config, choices, aggregator, continuous_inputs=task.continuous_inputs, overridden_hooks=hooks)
    table = config.table()
    if isinstance(task, TableTask):
        task = with_preprocessing(config, task, survey, new=new)
    if isinstance(task, TableTask) and task.needs_statistics:
        resolved: Task = task
    else:
        resolved = (task.for_new_run() if new else task).resolved()
        if (solver := resolved.build_solver()) and (reason := solver.why_too_large()):
            return _trained_instead(experiment, resolved, reason, new)
    table["task"] |= Settings.table(resolved)  # a plug-in may have a `table` of its own
    from_data = [*config.from_data, *keys_from_data(task, resolved)]
    table["strategy"] |= Settings.table(aggregator)
    table["algorithm"] = config.algorithm.table() | Settings.table(choices.algorithm.algorithm)
    unweighted = config.round_kind.exchanges_models or config.query
    table["strategy"].setdefault("weighting", "uniform" if unweighted else "examples")
    table["clients"]["selection_options"] = Settings.table(selection_of(config))
    for section, plugin in (("faults", choices.attack), ("query", query_of(config))):
        if plugin is not None:
            table[section] |= Settings.table(plugin)
    for section, codec in (("uplink", choices.uplink), ("downlink", choices.downlink)):
        table[section] |= {**Settings.table(codec), "error_feedback": codec.feeds_back(getattr(config, section))}
    table["privacy"] = choices.privacy.table()
    if config.clients.partition == "natural" and "count" not in config.clients.model_fields_set:
        choices.privacy.note_from_data(["clients.count"])  # which refuses before the data is read, if at all
        data = Experiment("", config.model_copy(update={"task": type(config.task)(**table["task"])}), experiment.loaded)
        table["clients"]["count"] = count = len(natural_sites(data.for_simulation().training_data()))
        from_data.append("clients.count")
        if config.clients.per_round:
            table["clients"]["per_round"] = min(config.clients.per_round, max(1, count - config.clients.held_out))
    table["from_data"] = choices.privacy.note_from_data(from_data)
    config = parse(Config, table)
    check_server(config, choices, aggregator)  # again, now that a natural partition's sites have been counted
    config = sum_mode(config).resolved(config)
    return Experiment(experiment.name, privacy_of(config).calibrated(config), experiment.loaded)


def before_statistics(config: Config) -> Config:
    """Return the resolved config without column statistics, which is what real sites are sent when asked for those.

    The training runs' config differs from it only in the statistics, so a site's operator approves both at once.
    """
    if "count" not in config.clients.model_fields_set:
        raise UsageError(
            "The coordinator must know how many sites to wait for. Set clients.count.", code="no-site-count"
        )
    return resolve(Experiment("", with_conventions(config)), None, new=True).config


def make_plan(config: Config, run: str) -> Plan:
    """Return the plan: the part of a run's settings that is sent to the sites.

    It omits `rounds` unless the learning-rate schedule needs it, so that extending a run doesn't change its plan.
    """
    table = config.model_dump(mode="json", include=set(SharedConfig.model_fields))
    kind = TASKS.find(config.task, section="task")
    own = kind.own_keys()
    table["task"] = {key: value for key, value in table["task"].items() if key not in own}
    if config.train.schedule in ("cosine", "polynomial") or "build_scheduler" in overridden_hooks(kind):
        table["train"]["schedule_rounds"] = config.train.schedule_rounds or config.rounds
    if config.round_kind.exchanges_models:  # averaging leaves a site only s / (s + 1) of its progress
        table["train"]["lr"] = min(1e6, config.train.lr * (config.clients.cohort + 1) / config.clients.cohort)
    for key in ("path", "folds_path", "selection", "selection_options"):
        del table["clients"][key]
    return Plan(
        **table,
        run=run,
        strategy=config.strategy.name,
        weighting=config.strategy.weighting or "examples",
        validation=config.evaluate.validation,
        evaluation_batch_size=config.evaluate.batch_size,
    )


def require_importable(config: Config) -> None:
    """Raise `UsageError` if a worker process could not import one of the config's plug-ins, such as its task."""
    for name in stage_names(config):
        if only_here(name):
            raise UsageError(f"Other processes can't import {name}. {MOVE_TO_A_FILE}", code="not-importable")


def is_named(config: Config) -> bool:
    """Return whether worker processes can import all the config's plug-ins by name, and none was passed as a class."""
    return not any(was_given(name) or only_here(name) for name in stage_names(config))


def stage_names(config: Config) -> tuple[str, ...]:
    """Return the names of the config's plug-ins (task, algorithm, codecs, ...), any of which may be a user's code."""
    return (
        config.task.name,
        config.algorithm.name,
        config.uplink.codec,
        config.downlink.codec,
        config.strategy.aggregate,
        config.clients.partition,
        config.clients.selection,
        config.faults.kind,
        *(section.name for section in (config.query, *config.simulation.observers) if section),
    )


def _site_keys_set(config: Config) -> tuple[str, ...]:
    """Return the non-path `[task]` keys that the experiment sets although each real site reads them from site.toml."""
    kind = TASKS.find(config.task, section="task")
    keys = (kind.own_keys() - kind.machine_keys) & config.task.options.keys() & kind.model_fields.keys()
    changed = (key for key in keys if config.task.options[key] != kind.model_fields[key].default)
    return tuple(sorted(key for key in changed if not kind.holds_path(key)))


def _trained_instead(experiment: Experiment, task: Task, reason: str, new: bool) -> Experiment:
    """Resolve an experiment for gradient descent, since it is too large for the solver that it would get by default."""
    config = experiment.config
    if solver := build_task(config).build_solver():  # the experiment has asked for the solver
        raise UsageError(f"{reason} {solver.if_too_large}", code="too-large")
    logger.info("%s So the model is trained by gradient descent, and gets no ratios.", reason)
    keys = config.task.model_copy(update=Settings.table(task) | {"solver": "sgd"})
    return resolve(replace(experiment, config=config.model_copy(update={"task": keys})), None, new=new)
