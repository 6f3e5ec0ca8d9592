"""The report of a single run, report.html."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import tomli_w
from rich.filesize import decimal

from umbel.common.config.schema import Config
from umbel.common.storage.metrics import EPSILONS, OF_PLUGINS, SCORED_ON, chose_alone, is_user_detail
from umbel.common.storage.run_status import Record
from umbel.metrics.performance import read_performance
from umbel.privacy.units import privacy_of
from umbel.reports import charts
from umbel.reports.cohort import cohort_sections, read_cohort
from umbel.reports.formats.page import write_template
from umbel.reports.formats.sections import Section, Table, declined_sentences
from umbel.reports.regression import coefficient_section, fit_section, read_fit, why_no_ratios
from umbel.reports.scores.site_results import site_sections
from umbel.reports.scores.users import user_sections
from umbel.reports.study import cohort_counts, importance_section, is_solved, outcome_of, performance_sections
from umbel.reports.troubles import unsound_notes
from umbel.server.folder import RunFolder
from umbel.statistics.cohort.models import Cohort
from umbel.statistics.regression.fit import Fit
from umbel.tasks.models import read_notes

_LONGEST_LIST = 50


def write_report(run: RunFolder, config: Config, status: Record, path: Path | None = None) -> None:
    """Write a run's HTML report to `path`, by default report.html in its folder. `status` is as in run.json."""
    rounds = run.metrics()
    events = [event for event in run.events() if event.kind not in ("joined", "waiting")]
    cohort = read_cohort(run.path)
    fit = read_fit(run.model_path) if is_solved(config) else None
    is_table = bool(cohort or fit) or config.task.name == "tabular"
    sections, details = site_sections(run.site_results(), main_only=is_table)
    sections = [*user_sections(config, rounds, status.get("best", {})), *sections]
    if fit:
        details.append(coefficient_section(fit.estimates.terms, fit.ratio))
    mix = run.mix()
    write_template(
        path or run.path / "report.html",
        "run.html",
        title=run.path.name,
        lead=_lead(config, status, len(rounds)),
        unsound=unsound_notes(run.status()),
        faulty=run.status().get("faulty", ["none"]) if config.faults.share else [],
        is_table=is_table,
        counts=cohort_counts(cohort, outcome_of(config)) if cohort else [],
        sections=[*_study(run, config, cohort, fit), *sections] if is_table else sections,
        details=details,
        guarantee=status.get("guarantee", []),
        adaptation=_adaptation(run.adaptation()),
        headlines=_headlines(run, config, status, with_scores=not (is_table and read_performance(run.path))),
        curves=charts.curves({"": [run]}, quality_of(rounds, status)),
        sizes=sorted(own["examples"] for own in mix.values()),
        class_mix=charts.class_mix(mix) if len(mix) > 1 else "",
        few_sites=charts.SITES,
        overlays={unquote(each.stem): each.read_bytes() for each in sorted(run.path.glob("overlays/*.png"))},
        participation=_participation(run, config, Counter(each.site for each in events if each.kind == "set aside")),
        events=events,
        settings=tomli_w.dumps(shown_settings(config)),
    )


def quality_of(rounds: list[Record], status: Record) -> str:
    """Return the name of the metric to judge a run by, or "" if it has none."""
    scored = (name for line in reversed(rounds) for name in line if name.startswith(SCORED_ON))
    return status.get("best", {}).get("figure") or next(scored, "")


def shown_settings(config: Config) -> Record:
    """Return the settings to show, without long lists such as a vocabulary, which may come from the sites' data."""
    settings = config.table() | {"algorithm": config.algorithm.table(), "privacy": privacy_of(config).shown_table()}
    for key, value in settings["task"].items():
        if (isinstance(value, list) and len(value) > _LONGEST_LIST) or key in ("words", "statistics"):
            settings["task"][key] = f"({len(value)} entries)"
    return settings


def _lead(config: Config, status: Record, rounds: int) -> str:
    """Return the first lines of the report: the task, its sites, and how the run has ended."""
    state = status.get("state", "not started").capitalize()
    when = f"after {rounds} rounds" if is_solved(config) else f"at round {rounds} of {config.rounds}"
    sites = f"{config.clients.count} {'site' if config.clients.count == 1 else 'sites'}"
    if config.clients.held_out:
        sites += f", of which {config.clients.held_out} are held out"
    kind = {"real": ".", "simulated": ", in a simulation."}.get(status.get("sites", "simulated"), ".")
    return f"The {config.task.name} task at {sites}{kind} {state} {when}. {status.get('message', '')}"


def _study(run: RunFolder, config: Config, cohort: Cohort | None, fit: Fit | None) -> Iterator[Section]:
    """Yield the sections of a study of a table: Table 1, the model, survival, and how well the model predicts."""
    described = cohort_sections(cohort) if cohort else []
    yield from described[:1]
    if fit:
        section = fit_section(fit, outcome_of(config))
        if cohort and cohort.rows and cohort.rows > fit.estimates.rows and config.task.options.get("test_share"):
            section = replace(section, notes=[*section.notes, "For a fit on all the rows, set task.test_share = 0."])
        yield section
    elif not run.model_path.exists():
        return
    elif reason := why_no_ratios(config, fit):
        yield Section("No ratios", warnings=[reason])
    elif is_solved(config) and (importances := importance_section(read_notes(run.model_path))):
        declined = {event.site: event.detail for event in run.events() if event.kind == "declined"}
        yield replace(importances, warnings=declined_sentences(declined))
    yield from described[1:2]  # the plot has the numbers at risk
    if performance := read_performance(run.path):
        yield from performance_sections(performance)
    elif config.task.options.get("test_share") == 0:
        yield Section("How well the model predicts", ["No patient was kept for testing, since task.test_share is 0."])


def _headlines(run: RunFolder, config: Config, status: Record, *, with_scores: bool) -> list[tuple[str, str]]:
    """Return the (name, value) pairs above the run's curves: scores, epsilon, traffic, best round and time."""
    if not (rounds := run.metrics()):
        return []
    scores = next((line for line in reversed(rounds) if quality_of(rounds, status) in line), {})
    shown = {name: value for name, value in scores.items() if name.startswith(SCORED_ON) and value is not None}
    shown = {name: value for name, value in shown.items() if not is_user_detail(name)}
    others = {name: value for name, value in rounds[-1].items() if name.startswith((*OF_PLUGINS, *EPSILONS))}
    shown = dict(list(shown.items())[: 8 if with_scores else 0]) | {
        name: value for name, value in others.items() if value is not None
    }
    headlines = [(name.replace("_", " "), f"{value:.4g}") for name, value in shown.items()]
    if "bytes_up" in rounds[0]:
        headlines += [(way, decimal(sum(line[f"bytes_{way}"] for line in rounds))) for way in ("up", "down")]
    if (best := status.get("best")) and not is_solved(config):
        headlines.append((f"best round, by {best['figure'].replace('_', ' ')}", str(best["round"])))
    if (clock := rounds[-1]["clock"]) is not None:
        headlines.append(("virtual time" if run.on_virtual_clock() else "time", f"{clock:,.1f} s"))
    return headlines


def _participation(run: RunFolder, config: Config, rejected: Counter[str]) -> Table:
    """Return the table of each site's part in the run. `rejected` counts its updates that were set aside."""
    used: dict[str, list[dict[str, str]]] = defaultdict(list)
    for row in run.participation():
        used[row["site"]].append(row)
    rows = []
    for site in sorted({*used, *rejected}, key=lambda site: (-rejected[site], len(site), site)):
        own = used.get(site, [])
        steps = sum(int(row["local_steps"]) for row in own) if all(row["local_steps"] for row in own) else "not told"
        staleness = f"{sum(int(row['staleness']) for row in own) / len(own):.1f}" if own else ""
        rows.append([site, str(len(own)), str(rejected[site]), str(steps), staleness])
    if is_solved(config):
        return ["Site", "Answers used", "Set aside"], [row[:3] for row in rows]
    return ["Site", "Updates used", "Set aside", "Local steps", "Mean staleness"], rows


def _adaptation(summary: Record) -> Record:
    """Return what the report shows of whether each site does better federated or alone, or {} before `umbel adapt`."""
    if not (methods := list(summary.get("means", ()))):
        return {}
    sites = summary["sites"]
    before = summary["better_alone_before"]
    after = summary["better_alone_after"]
    shares = [
        (f"better off alone, {when}", f"{share:.0%}")
        for when, share in (("before", before), ("after", after))
        if share is not None
    ]
    shares.append(("sites chose their own model", str(chose_alone(summary))))
    rows = [
        [
            site,
            *(f"{own['scores'][m]:.3f}" if m in own.get("scores", ()) else "" for m in methods),
            own.get("chosen") or own["note"],
        ]
        for site, own in sites.items()
    ]
    means = [(name, f"{summary['means'][name]:.3f}") for name in ("alone", "global", "chosen") if name in methods]
    return {
        "figure": summary["figure"],
        "round": summary["round"],
        "tiles": [*means, *shares],
        "chart": charts.gains([own["scores"] for own in sites.values() if "scores" in own], summary["figure"]),
        "table": (["Site", *methods, "Its choice"], rows),
    }
