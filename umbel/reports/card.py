"""The model card that goes with every export, in Markdown."""

import math
from collections.abc import Sequence
from importlib.metadata import version

from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.config.schema import Config, TaskConfig
from umbel.common.storage.metrics import SCORED_ON
from umbel.data.tables.checks.kinds import KINDS
from umbel.privacy.units import privacy_of
from umbel.reports.markdown import markdown_table, markdown_text
from umbel.reports.performance import threshold_sentences
from umbel.reports.single import shown_settings
from umbel.reports.site_results import as_seen_by, number, site_notes, site_table
from umbel.server.folder import RunFolder
from umbel.tasks import TableTask, Task

_METHOD = ("algorithm", "strategy", "train", "lora", "uplink", "downlink", "privacy", "warm_start", "rounds", "seed")
_MAIN = ("clients.count", "algorithm.name", "train.optimizer", "train.lr", "train.batch_size", "rounds", "seed")
_MOST_ROWS = 200


def model_card(
    run: RunFolder,
    config: Config,
    task: Task,
    number_of_round: int | None,
    *,
    site: str | None = None,
    reader: str | None = None,
) -> str:
    """Return the Markdown model card of one of a run's models. The card holds only what the run has published.

    Args:
        run: The run that trained the model.
        config: That run's settings.
        task: That run's task.
        number_of_round: The round after which the model was saved, if that is known.
        site: The site whose personal model this is, if it is not the global model.
        reader: The site that gets the card, which then shows that site's results and the totals, and no other site's.
    """
    status = run.status()
    settings = _settings(config, task)
    whose = f"The model of round {number_of_round}" if number_of_round else "A site's own model"
    whose = f"{site}'s own model" if site else whose
    trained = f" {_trained_at(run, config, number_of_round)}" if status else ""
    positive = task.positive_class_name()
    parts = [
        f"# Model card: {markdown_text(config.task.name)}",
        markdown_text(f"{whose}, from the run {status.get('id', run.path.parent.name)}.{trained}"),
        *(markdown_text(f"This run is unsound: {reason}") for reason in status.get("unsound", [])),
        "## Data",
        _table(["Setting", "Value"], [pair for pair in settings.items() if pair[0].startswith(("task.", "clients."))]),
        "## Preprocessing",
        _preprocessing(task, config, is_real=status.get("sites") == "real"),
        *_accepted_findings(task),
        "## Method",
        _table(["Setting", "Value"], [pair for pair in settings.items() if pair[0].startswith(_METHOD)]),
        "## Results",
        markdown_text(f"The positive class is {positive}.") if positive else "",
        *map(markdown_text, threshold_sentences(run, config, task, number_of_round)),
        *_results(run, None if site else number_of_round, reader),
        "## Privacy guarantee",
        *map(
            markdown_text,
            status.get("guarantee") or ["None holds for a model that a site has trained on its own data."],
        ),
        "This site's own model was trained without noise, and is outside that guarantee." if site else "",
        "## Versions",
        f"Written by Umbel {version('umbel')}, with PyTorch {version('torch')} and Flower {version('flwr')}.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _trained_at(run: RunFolder, config: Config, number_of_round: int | None) -> str:
    """Return a sentence that says how many sites have sent updates that are in the model."""
    kind = run.status().get("sites", "simulated")
    if not privacy_of(config).publishes("sample"):
        return f"It was trained at a secret sample of {config.clients.count} {kind} site(s)."
    last = number_of_round or math.inf
    sites = {row["site"] for row in run.participation() if int(row["round"]) <= last}
    return f"It was trained at {len(sites)} {kind} site(s)."


def _settings(config: Config, task: Task) -> dict[str, object]:
    """Return the settings that a model card lists: the main ones and those not at their defaults, but no file paths."""
    defaults = dotted(Config(task=TaskConfig(name="")).table())
    unused = ("task.statistics", "task.accepted_findings", *(() if getattr(task, "public", True) else ("task.ranges",)))
    return {
        key: ", ".join(map(str, value)) if isinstance(value, list) else value
        for key, value in dotted(shown_settings(config)).items()
        if key in _MAIN or (value not in (defaults.get(key), []) and not key.startswith(unused))
        if not is_path_key(key.rpartition(".")[2])
    }


def _preprocessing(task: Task, config: Config, *, is_real: bool) -> str:
    """Return the text of the model card's section on how a table's columns become the model's inputs."""
    if not isinstance(task, TableTask):
        return "The task's own, with the settings above."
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
    return f"It comes from {source}. A missing {missing}.\n\n{_table(['Column', 'Inputs'], rows)}"


def _accepted_findings(task: Task) -> list[str]:
    """Return the model card's section on the findings that the user has judged harmless, if there are any."""
    if not (isinstance(task, TableTask) and task.accept):
        return []
    met = task.accepted_findings or ()
    codes = {key.partition(":")[0] for key in met}
    entries = (key.partition(":") for key in dict.fromkeys([*met, *(key for key in task.accept if key not in codes)]))
    rows = [(code, column or "any", KINDS[code].meaning if code in KINDS else "") for code, _, column in entries]
    lead = "These would stop a run, and the study has accepted them as harmless."
    return ["## Accepted findings", lead, _table(["Finding", "Column", "It"], rows)]


def _results(run: RunFolder, number_of_round: int | None, reader: str | None) -> list[str]:
    """Return the Markdown of the model card's results: the metrics of the round in which the model was saved."""
    line = next((line for line in run.metrics() if line["round"] == number_of_round), {})
    results = run.site_results()
    by_site = bool(results) and results["round"] == number_of_round
    shown = [name for name in line if name.startswith(SCORED_ON) and not (by_site and name.startswith("site_"))]
    parts = []
    if shown:
        parts.append(_table(["Metric", "Value"], [(name, number(line[name]) or "undefined") for name in shown]))
    if by_site:
        if reader is not None:
            results = as_seen_by(results, reader)
        parts += ["On each site's own test examples, with 95% intervals:", _table(*site_table(results))]
        parts += map(markdown_text, site_notes(results)[:_MOST_ROWS])
    return parts or ["This model was not scored in the run."]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    more = f"\n\nThe first {len(rows) - _MOST_ROWS} rows are left out." if len(rows) > _MOST_ROWS else ""
    return markdown_table(header, rows[-_MOST_ROWS:]) + more
