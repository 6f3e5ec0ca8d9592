"""Loading an experiment from a recipe, a file or a mapping: checking its settings, and filling in every default."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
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
from umbel.common.config.schema import CONVENTIONS, Config, FaultsConfig, Plan, SharedConfig
from umbel.common.config.settings import MAX_TOML_BYTES, Settings, parse, read_toml
from umbel.common.errors import UsageError
from umbel.common.findings import settle
from umbel.compatibility import Choices, check_experiment, check_server, check_solver
from umbel.compatibility.solvers import asks_for_training
from umbel.data.tables.preprocessing import Encoding
from umbel.privacy.secure_sum.mode import sum_mode
from umbel.privacy.units import privacy_of
from umbel.queries.interface import query_of
from umbel.statistics.solver import Solver
from umbel.strategies.aggregators import AGGREGATORS
from umbel.strategies.selection import selection_of
from umbel.tasks import TASKS, TableTask
from umbel.tasks.base import Data, Task, keys_from_data
from umbel.tasks.census import census, write_contact_sheet
from umbel.tasks.context import Loaded, build_task, load_split
from umbel.tasks.labels import DEFAULT_BINS, class_names, label_classes, look_continuous
from umbel.tasks.partition import Partition, natural_sites, partition, require_named_sites
from umbel.tasks.script import overridden_hooks
from umbel.tasks.survey import Survey, simulated_survey

logger = logging.getLogger(__name__)

_MOST_CLASSES = 200  # in a site's mix
_MOST_STATISTICS_BYTES = MAX_TOML_BYTES * 3 // 4  # which leaves room in config.toml for the other settings
_BYTES_FOR_A_LINE = 12  # that TOML takes beyond JSON, to indent it

Source = str | os.PathLike[str] | Mapping[str, Any] | None
Surveyor = Callable[[Config, Task, bool], Survey]  # gets the sites' statistics; the flag asks for training rows only


@dataclass(frozen=True)
class Experiment:
    """An experiment's name and settings, with a cache of the data that has been read for it."""

    name: str
    config: Config
    loaded: Loaded = field(default_factory=dict)

    def training_data(self) -> Data:
        task = build_task(self.config)
        if not (data := load_split(task, "train", self.loaded, seed=self.config.seed)):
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
        classes = label_classes(self.training_data().labels, self.config.clients.bins)
        classes = None if classes is None or classes.max() >= _MOST_CLASSES else classes
        names = [] if classes is None else class_names(self.training_data().labels, classes)
        found = {}
        for site, share in self.partition.sites.items():
            counts = [] if classes is None else np.bincount(classes[share], minlength=len(names)).tolist()
            own = {name: count for name, count in zip(names, counts, strict=True) if count}
            found[site] = {"examples": len(share), "classes": own}
        return found

    def simulated_sites(self) -> dict[str, int]:
        """Check that the training data suits the settings, and return each simulated site's number of examples."""
        config = self.config
        data = self.training_data()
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
        for key, value in config.speed:
            if isinstance(value, tuple) and len(value) != config.clients.count:
                raise UsageError(
                    f"speed.{key} lists {len(value)} values for {config.clients.count} sites. Give one each.",
                    code="speeds-count",
                )
        if self.partition.unused:
            logger.warning(
                "The partition gives %d of %d examples to no site.",
                self.partition.unused,
                len(data),
                extra={"code": "unused-examples"},
            )
        return {name: len(share) for name, share in self.partition.sites.items()}

    def show_data(self, sheet: Path) -> None:
        """Log each simulated site's examples per class and, for image data, save a grid of sample images to `sheet`."""
        task = build_task(self.config)
        data = self.training_data()
        for line in census(task, data, self.partition.sites, natural=self.config.clients.partition == "natural"):
            logger.info("%s", line)
        if write_contact_sheet(task, data, self.partition.sites, sheet):
            logger.info("Examples as the model sees them: %s", sheet)

    @cached_property
    def partition(self) -> Partition:
        config = self.config
        data = self.training_data()
        return partition(data, config.clients, seed=config.seed, validation=config.evaluate.validation)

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
    experiment = read_experiment(source, overrides, task_keys)
    return resolve(replace(experiment, config=_with_conventions(experiment.config)), survey, new=task_keys is None)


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
    if solver := task.build_solver():
        check_solver(config, solver.title)
        config = _with_solver_defaults(config, task, solver)
    config = _with_dependent_defaults(config)
    choices = Choices.of(config)
    aggregator = AGGREGATORS.build(config.strategy, section="strategy")
    hooks = overridden_hooks(type(task))
    check_experiment(config, choices, aggregator, continuous_inputs=task.continuous_inputs, overridden_hooks=hooks)
    table = config.table()
    if isinstance(task, TableTask):
        task = _with_preprocessing(config, task, survey, new=new)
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
            table["clients"]["per_round"] = min(config.clients.per_round, count)
    table["from_data"] = choices.privacy.note_from_data(from_data)
    config = parse(Config, table)
    check_server(config, choices, aggregator)  # again, now that a natural partition's sites have been counted
    config = sum_mode(config).resolved(config)
    return Experiment(experiment.name, privacy_of(config).calibrated(config), experiment.loaded)


def task_with_solver(config: Config) -> Task:
    """Build an experiment's task, with its default solver unless the experiment asks for gradient descent."""
    task = build_task(config)
    return task if asks_for_training(config) else task.with_default_solver()


def before_statistics(config: Config) -> Config:
    """Return the resolved config without column statistics, which is what real sites are sent when asked for those.

    The training runs' config differs from it only in the statistics, so a site's operator approves both at once.
    """
    if "count" not in config.clients.model_fields_set:
        raise UsageError(
            "The coordinator must know how many sites to wait for. Set clients.count.", code="no-site-count"
        )
    return resolve(Experiment("", _with_conventions(config)), None, new=True).config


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


def _with_conventions(config: Config) -> Config:
    """Give a new run the newest conventions. A stored run never comes here, and one without the key has the first."""
    return config.model_copy(update={"conventions": config.conventions or CONVENTIONS})


def _with_dependent_defaults(config: Config) -> Config:
    """Fill in the keys that the user has left unset and whose default depends on the algorithm, query or privacy."""
    algorithm = Choices.of(config).algorithm
    query = query_of(config)
    defaults = privacy_of(config).defaults()
    if config.lora.ranks:
        defaults |= {"strategy.aggregate": "lora-svd", "uplink.error_feedback": False}
    if algorithm.algorithm.coupled_state:
        defaults["uplink.error_feedback"] = False
    if (algorithm.personalises or (query and query.own_models)) and config.clients.holdout:
        defaults["evaluate.sites"] = True
    return _with_defaults(config, defaults)


def _with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Return the config with each of these dotted keys set, unless the user has set it."""
    for dotted_key, value in defaults.items():
        name, key = dotted_key.split(".")
        section = getattr(config, name)
        if key not in section.model_fields_set or getattr(section, key) is None:
            config = config.model_copy(update={name: section.model_copy(update={key: value})})
    return config


def _with_solver_defaults(config: Config, task: Task, solver: Solver) -> Config:
    """Fill in the defaults of a run whose model a solver fits. Such a run ends by itself.

    `rounds` limits the solver only in an experiment that names the solver, since it is otherwise meant for training.
    """
    if "rounds" not in config.model_fields_set or "solver" not in config.task.options:
        if "rounds" in config.model_fields_set and config.rounds != solver.most_rounds:
            logger.info("%s ends by itself, so `rounds` is not used.", solver.title)
        config = config.model_copy(update={"rounds": solver.most_rounds})
    defaults = dict(task.solver_defaults())
    chosen = config.clients.model_fields_set
    # A count of sites alone deals the rows out at random, which would take the hospitals' place as the fit's strata.
    deals_rows = "count" in chosen and not solver.depends_on_sites
    if "partition" in chosen or deals_rows or (sum_mode(config).hides_each_site and "clients.count" in defaults):
        defaults = {key: value for key, value in defaults.items() if not key.startswith("clients.")}
    config = _with_defaults(config, defaults)
    has_own_tests = config.clients.partition == "natural" or task.path is None
    return _with_defaults(config, {"evaluate.sites": has_own_tests and task.keeps_test_rows()})


def _trained_instead(experiment: Experiment, task: Task, reason: str, new: bool) -> Experiment:
    """Resolve an experiment for gradient descent, since it is too large for the solver that it would get by default."""
    config = experiment.config
    if solver := build_task(config).build_solver():  # the experiment has asked for the solver
        raise UsageError(f"{reason} {solver.if_too_large}", code="too-large")
    logger.info("%s So the model is trained by gradient descent, and gets no ratios.", reason)
    keys = config.task.model_copy(update=Settings.table(task) | {"solver": "sgd"})
    return resolve(replace(experiment, config=config.model_copy(update={"task": keys})), None, new=new)


def _with_preprocessing(config: Config, task: TableTask, survey: Surveyor | None, *, new: bool) -> TableTask:
    """Return a tabular task with the column statistics for its preprocessing, which `survey` gets from the sites.

    If the privacy settings forbid releasing the sites' statistics, the task is set to use public values instead. A
    `new` run stops here for the table's findings, and a stored one never does.
    """
    is_private = not privacy_of(config).lets_leave("statistics")
    changes: dict[str, Any] = {}
    if is_private:
        if task.public is False or task.statistics:
            problem = "The sites' statistics have no noise. Drop task.statistics, and set task.public=true."
            raise UsageError(problem, code="statistics-under-privacy")
        changes["public"] = True
    if new:
        changes["accept"] = task.accept or ()
    task = task.model_copy(update=changes)
    if survey is None or not (new or task.needs_statistics):
        return task
    found = survey(config, task, True)
    accepted = sorted({each.key for each in settle(found.findings, task.accept or ())})
    # Which findings a table raises depends on its rows, without noise, so a private run doesn't record them.
    changes["accepted_findings"] = tuple(accepted) if accepted and not is_private else None
    if task.needs_statistics:
        declared = task.declared()
        statistics = tuple(Encoding.of(each, declared.categories_of(each)) for each in found.overall)
        _require_room_for(statistics)
        changes["statistics"] = statistics
    return task.model_copy(update=changes)


def _require_room_for(statistics: Sequence[Encoding]) -> None:
    """Raise `UsageError` if the statistics would give a config.toml, or a plan, that is too large to be read."""
    size = sum(len(each.model_dump_json().encode()) + _BYTES_FOR_A_LINE * (each.width + 2) for each in statistics)
    if size > _MOST_STATISTICS_BYTES:
        raise UsageError(
            f"The names of the table's columns and categories take {size >> 20} MiB, and the most is "
            f"{_MOST_STATISTICS_BYTES >> 20}. Shorten them, or choose some columns in task.features.",
            code="too-many-columns",
        )
