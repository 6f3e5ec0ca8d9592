"""The model card that goes with every export, in Markdown."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version

from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Config, TaskConfig
from umbel.common.storage.metrics import SCORED_ON, USERS
from umbel.common.version import VERSION
from umbel.data.tables.checks.kinds import FINDING_KINDS
from umbel.metrics.performance import read_performance
from umbel.privacy.units import privacy_of
from umbel.reports.cohort import cohort_sections, read_cohort
from umbel.reports.for_sites import cohort_for_sites, fit_for_sites, hides_each_site
from umbel.reports.formats.rendering import template
from umbel.reports.formats.sections import Section, Table, declined_sentences
from umbel.reports.regression import coefficient_section, fit_section, why_no_ratios
from umbel.reports.scores.performance import metric_table, threshold_sentences, without_repeats
from umbel.reports.scores.site_results import as_seen_by, number, site_notes, site_table
from umbel.reports.scores.users import user_sections
from umbel.reports.single import shown_settings
from umbel.reports.study import cohort_counts, importance_section, outcome_of
from umbel.server.folder import RunFolder
from umbel.statistics.regression.fit import Term, fit_in
from umbel.tasks import TableTask, Task

_METHOD = ("algorithm", "strategy", "train", "lora", "uplink", "downlink", "privacy", "warm_start", "rounds", "seed")
_MAIN = ("clients.count", "algorithm.name", "train.optimizer", "train.lr", "train.batch_size", "rounds", "seed")
_OF_TRAINING = ("algorithm", "strategy", "train", "lora", "uplink", "downlink", "warm_start", "rounds")


def model_card(
    run: RunFolder,
    config: Config,
    task: Task,
    number_of_round: int | None,
    *,
    notes: Mapping[str, str],
    terms: Sequence[Term] = (),
    site: str | None = None,
    reader: str | None = None,
) -> str:
    """Return the Markdown model card of one of a run's models. The card holds only what the run has published.

    Args:
        run: The run that trained the model.
        config: That run's settings.
        task: That run's task.
        number_of_round: The round after which the model was saved, if that is known.
        notes: The metadata of that model's own file, which has any fit.
        terms: The coefficients of a linear model that has no fit.
        site: The site whose personal model this is, if it is not the global model.
        reader: The site that gets the card, which then shows that site's results and the totals, and no other site's.
    """
    status = run.status()
    settings = _settings(config, task)
    whose = f"The model of round {number_of_round}" if number_of_round else "A site's own model"
    whose = f"{site}'s own model" if site else whose
    trained = f" {_trained_at(run, config, number_of_round)}" if status else ""
    guarantee = list(status.get("guarantee") or ["None holds for a model that a site has trained on its own data."])
    if site:
        guarantee.append("This site's own model was trained without noise, and is outside that guarantee.")
    sections = [
        *_cohort(run, config, reader),
        *_model(run, config, notes, terms, reader),
        Section("Data", table=_setting_table(settings, ("task.", "clients."))),
        _preprocessing(task, config, is_real=status.get("sites") == "real"),
        *_accepted_findings(task),
        _method(task, settings, is_adapted=bool(site)),
        Section("Results", _decision(run, config, task, number_of_round)),
        *_results(run, config, None if site else number_of_round, reader),
        Section("Privacy guarantee", guarantee),
    ]
    return template("card.md").render(
        name=config.task.name,
        lead=f"{whose}, from the run {status.get('id', run.path.parent.name)}.{trained}",
        unsound=status.get("unsound", []),
        sections=sections,
        umbel_version=VERSION,
        version=version,
    )


def _cohort(run: RunFolder, config: Config, reader: str | None) -> list[Section]:
    """Return the sections on the run's patients. A real site gets only their counts."""
    cohort = read_cohort(run.path)
    if reader is not None:
        cohort = cohort_for_sites(cohort)
    if cohort is None:
        return []
    described = cohort_sections(cohort) if reader is None else []
    if not (counts := cohort_counts(cohort, outcome_of(config))):
        return described
    lead = ["All that the run has used, for training and for any testing."]
    return [Section("Cohort", lead, table=_table(["What", "Count"], counts)), *described]


def _model(
    run: RunFolder, config: Config, notes: Mapping[str, str], terms: Sequence[Term], reader: str | None
) -> Iterator[Section]:
    """Yield the sections on what a model of a table has learnt, or on why it has no ratios."""
    declined = {event.site: event.detail for event in run.events() if event.kind == "declined"}
    warnings = declined_sentences({site: why for site, why in declined.items() if reader in (None, site)})
    if fit := fit_in(notes):
        with_sizes = hides_each_site(fit.sites) if reader else bool(run.status())
        section = fit_section(fit_for_sites(fit) if reader else fit, outcome_of(config), with_sizes=with_sizes)
        yield replace(section, warnings=section.warnings or warnings)
        yield coefficient_section(fit.estimates.terms)
    elif reason := why_no_ratios(config, fit):
        yield Section("No ratios", [reason])
        if terms:
            yield coefficient_section(terms)
    elif importances := importance_section(notes):
        yield replace(importances, warnings=warnings)


def _method(task: Task, settings: Mapping[str, object], *, is_adapted: bool) -> Section:
    """Return the section on how the model was fitted. A solver has no algorithm, no optimiser and no rate."""
    if (solver := task.build_solver()) is None:
        return Section("Method", table=_setting_table(settings, _METHOD))
    lead = [f"The model comes from {solver.title}, on exact sums over each site's training rows."]
    if is_adapted:
        lead.append("The site has then gone on by itself, with gradient descent.")
    return Section("Method", lead, table=_setting_table(settings, tuple(set(_METHOD) - set(_OF_TRAINING))))


def _decision(run: RunFolder, config: Config, task: Task, number_of_round: int | None) -> list[str]:
    positive = [f"The positive class is {name}."] if (name := task.positive_class_name()) else []
    return positive + threshold_sentences(run, config, task, number_of_round)


def _trained_at(run: RunFolder, config: Config, number_of_round: int | None) -> str:
    """Return a sentence that says how many sites have sent updates that are in the model."""
    kind = run.status().get("sites", "simulated")
    if not privacy_of(config).publishes("sample"):
        return f"It was trained at a secret sample of {config.clients.taking_part} {kind} site(s)."
    last = number_of_round or math.inf
    sites = [site for site, first in run.first_rounds().items() if first <= last]
    return f"It was trained at {len(sites)} {kind} site(s)."


def _settings(config: Config, task: Task) -> dict[str, object]:
    """Return the settings that a model card lists: the main ones and those not at their defaults, but no file paths."""
    defaults = dotted(Config(task=TaskConfig(name="")).table())
    unused = ("task.statistics", "task.accepted_findings", *(() if getattr(task, "public", True) else ("task.ranges",)))
    if config.task.name == "tabular" and config.task.options.get("model") != "mlp":
        unused += ("task.hidden",)
    shown = dotted(shown_settings(config))
    for key in task.pretrained_keys:  # a folder takes the place of the name, which may be only the task's default
        if folder := getattr(task, f"{key}_path", None):
            shown[f"task.{key}"] = f"the model in a folder named {folder.name}"
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list) else value
        for key, value in shown.items()
        if key in _MAIN or (value not in (defaults.get(key), []) and not key.startswith(unused))
        if not is_path_key(key.rpartition(".")[2])
    }


def _preprocessing(task: Task, config: Config, *, is_real: bool) -> Section:
    """Return the model card's section on how a table's columns become the model's inputs."""
    if not isinstance(task, TableTask):
        return Section("Preprocessing", ["The task's own, with the settings above."])
    scaling = "minus {0.mean:.6g}, divided by {0.scale:.6g}" if task.standardises_numbers else "in its own units"
    missing = "cell gives zeros" if task.standardises_numbers else "category gives zeros, and a missing number NaN"
    rows = [
        (
            each.name,
            scaling.format(each) if each.categories is None else f"one input for each of: {', '.join(each.categories)}",
        )
        for each in task.preprocessing.encodings
    ]
    which = "rows" if is_real and config.clients.split == "folds" else "training rows"
    source = "public ranges" if task.public else f"the statistics of all the sites' {which}"
    lead = [f"It comes from {source}. A missing {missing}."]
    return Section("Preprocessing", lead, table=_table(["Column", "Inputs"], rows))


def _accepted_findings(task: Task) -> list[Section]:
    """Return the model card's section on the findings that the user has judged harmless, if there are any."""
    if not isinstance(accepted := getattr(task, "accept", None), tuple) or not accepted:
        return []
    lead = "These would stop a run, and the study has accepted them as harmless."
    if not isinstance(task, TableTask):
        return [Section("Accepted findings", [lead], table=_table(["Finding"], [(code,) for code in accepted]))]
    met = task.accepted_findings or ()
    codes = {key.partition(":")[0] for key in met}
    entries = (key.partition(":") for key in dict.fromkeys([*met, *(key for key in accepted if key not in codes)]))
    rows = [
        (code, column or "any", FINDING_KINDS[code].meaning if code in FINDING_KINDS else "")
        for code, _, column in entries
    ]
    return [Section("Accepted findings", [lead], table=_table(["Finding", "Column", "It"], rows))]


def _results(run: RunFolder, config: Config, number_of_round: int | None, reader: str | None) -> list[Section]:
    """Return the model card's results: the metrics of the round in which the model was saved."""
    line = next((line for line in run.metrics() if line["round"] == number_of_round), {})
    results = run.site_results()
    by_site = bool(results) and results["round"] == number_of_round
    shown = [name for name in line if name.startswith(SCORED_ON) and not (by_site and name.startswith("site_"))]
    shown = [name for name in shown if not name.startswith(USERS)]
    parts = [replace(each, title="") for each in user_sections(config, [line])]
    performance = read_performance(run.path)
    if performance and performance.round == number_of_round:
        shown = list(without_repeats({name: line[name] for name in shown}, run, performance.round))
        parts.append(Section("", [f"On all {performance.n:,} test examples:"], table=metric_table(performance)))
    if shown:
        rows = [(name, number(line[name]) or "undefined") for name in shown]
        parts.append(Section("", table=_table(["Metric", "Value"], rows)))
    if by_site:
        if reader is not None:
            results = as_seen_by(results, reader)
        lead = ["On each site's own test examples, with 95% intervals:"]
        parts.append(Section("", lead, table=site_table(results), notes=site_notes(results)))
    return parts or [Section("", ["This model was not scored in the run."])]


def _setting_table(settings: Mapping[str, object], prefixes: tuple[str, ...]) -> Table:
    return _table(["Setting", "Value"], (pair for pair in settings.items() if pair[0].startswith(prefixes)))


def _table(header: list[str], rows: Iterable[Sequence[object]]) -> Table:
    return header, [list(map(str, row)) for row in rows]
