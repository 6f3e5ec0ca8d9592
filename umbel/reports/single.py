"""The report of a single run, report.html."""

import base64
from collections import Counter, defaultdict
from html import escape
from pathlib import Path
from urllib.parse import unquote

import tomli_w
from rich.filesize import decimal

from umbel.common.config.schema import Config
from umbel.common.storage.metrics import OF_PLUGINS, SCORED_ON, chose_alone
from umbel.common.storage.run_status import Record
from umbel.reports import charts
from umbel.reports.page import cards, folded, table, tag, write_page
from umbel.reports.site_results import site_section
from umbel.reports.troubles import unsound_notes
from umbel.server.folder import RunFolder

_LONGEST_LIST = 50
_FEW_SITES = 30


def write_report(run: RunFolder, config: Config, status: Record, path: Path | None = None) -> None:
    """Write a run's HTML report to `path`, by default report.html in its folder. `status` is as in run.json."""
    rounds = run.metrics()
    events = [event for event in run.events() if event.kind not in ("joined", "waiting")]
    state = f"{status.get('state', 'not started').capitalize()} at round {len(rounds)} of {config.rounds}."
    problems = table(["Round", "What", "Site", "Why"], events)
    parts = [
        tag("p", f"The {config.task.name} task at {config.clients.count} sites. {state} {status.get('message', '')}"),
        *(f"<p>{tag('strong', f'This run is {note}.')}</p>" for note in unsound_notes(run.status())),
        tag("p", f"Faulty sites: {', '.join(run.status().get('faulty', ['none']))}.") if config.faults.share else "",
        cards(_headlines(run, rounds, status)),
        charts.curves({"": [run]}, quality_of(rounds, status)),
        site_section(run.site_results()),
        tag("h2", "Privacy") if "guarantee" in status else "",
        *(tag("p", paragraph) for paragraph in status.get("guarantee", [])),
        _mix(run.mix()),
        _adaptation(run.adaptation()),
        _overlays(run.path / "overlays"),
        _sites(run, Counter(event.site for event in events if event.kind == "set aside")),
        folded(f"Problems at sites ({len(events)})", problems, is_open=len(events) < 10) if events else "",
        folded("Settings", tag("pre", tomli_w.dumps(shown_settings(config)))),
    ]
    write_page(path or run.path / "report.html", run.path.name, parts)


def quality_of(rounds: list[Record], status: Record) -> str:
    """Return the name of the metric to judge a run by, or "" if it has none."""
    scored = (name for line in reversed(rounds) for name in line if name.startswith(SCORED_ON))
    return status.get("best", {}).get("figure") or next(scored, "")


def shown_settings(config: Config) -> Record:
    """Return the settings to show, without long lists such as a vocabulary, which may come from the sites' data."""
    settings = config.table() | {"algorithm": config.algorithm.table()}
    for key, value in settings["task"].items():
        if (isinstance(value, list) and len(value) > _LONGEST_LIST) or key in ("words", "statistics"):
            settings["task"][key] = f"({len(value)} entries)"
    return settings


def _headlines(run: RunFolder, rounds: list[Record], status: Record) -> list[tuple[str, str]]:
    """Return the (name, value) pairs for the top of the report: scores, epsilon, traffic, best round and time."""
    if not rounds:
        return []
    scores = next((line for line in reversed(rounds) if quality_of(rounds, status) in line), {})
    shown = {name: value for name, value in scores.items() if name.startswith(SCORED_ON) and value is not None}
    others = {name: value for name, value in rounds[-1].items() if name.startswith((*OF_PLUGINS, "epsilon"))}
    shown = dict(list(shown.items())[:8]) | {name: value for name, value in others.items() if value is not None}
    headlines = [(name, f"{value:.4g}") for name, value in shown.items()]
    if "bytes_up" in rounds[0]:
        headlines += [(way, decimal(sum(line[f"bytes_{way}"] for line in rounds))) for way in ("up", "down")]
    if best := status.get("best"):
        headlines.append((f"best round, by {best['figure']}", str(best["round"])))
    if (clock := rounds[-1]["clock"]) is not None:
        headlines.append(("virtual time" if run.on_virtual_clock() else "time", f"{clock:,.1f} s"))
    return headlines


def _mix(sites: Record) -> str:
    """Return the section on the sizes and classes of the sites' data."""
    if len(sites) < 2:
        return ""
    sizes = sorted(own["examples"] for own in sites.values())
    lead = f"From {sizes[0]:,} to {sizes[-1]:,} examples at a site, with a median of {sizes[len(sizes) // 2]:,}."
    if len(sites) > _FEW_SITES:
        lead += f" The chart has the first {_FEW_SITES} sites, and partition.json has all."
    return tag("h2", "The sites' data") + tag("p", lead) + charts.class_mix(sites)


def _sites(run: RunFolder, rejected: Counter[str]) -> str:
    """Return the section on each site's part in the run. `rejected` counts its updates that were set aside."""
    used: dict[str, list[dict[str, str]]] = defaultdict(list)
    for row in run.participation():
        used[row["site"]].append(row)
    rows = [
        (
            site,
            len(own := used.get(site, [])),
            rejected[site],
            sum(int(row["local_steps"]) for row in own) if all(row["local_steps"] for row in own) else "not told",
            f"{sum(int(row['staleness']) for row in own) / len(own):.1f}" if own else "",
        )
        for site in sorted({*used, *rejected}, key=lambda site: (-rejected[site], len(site), site))
    ]
    inner = table(["Site", "Updates used", "Set aside", "Local steps", "Mean staleness"], rows)
    return tag("h2", "Sites") + folded(f"{len(rows)} took part", inner, is_open=len(rows) <= _FEW_SITES) if rows else ""


def _adaptation(summary: Record) -> str:
    """Return the report's HTML on whether each site does better federated or alone, or "" before `umbel adapt`."""
    if not (methods := list(summary.get("means", ()))):
        return ""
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
    parts = [
        tag("h2", "Was joining worth it?"),
        tag("p", f"Mean {summary['figure']} on each site's held-out data, with the model of round {summary['round']}."),
        cards(
            [
                *(
                    (method, f"{summary['means'][method]:.3f}")
                    for method in ("alone", "global", "chosen")
                    if method in methods
                ),
                *shares,
            ]
        ),
        charts.gains([own["scores"] for own in sites.values() if "scores" in own], summary["figure"]),
        folded("Each site", table(["Site", *methods, "Its choice"], rows)),
    ]
    return "".join(parts)


def _overlays(folder: Path) -> str:
    """Return the section with the task's images of test cases, embedded in the page."""
    figures = [
        f'<figure><img alt="{escape(name := unquote(path.stem))}" '
        f'src="data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}">{tag("figcaption", name)}</figure>'
        for path in sorted(folder.glob("*.png"))
    ]
    lead = tag("h2", "Test cases") + tag("p", "Each image bare, with the truth, and with the prediction.")
    return lead + "".join(figures) if figures else ""
