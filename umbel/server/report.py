"""report.html: one self-contained page for a run."""

import io
from collections.abc import Sequence
from html import escape

import tomli_w

from umbel.common.config import Config
from umbel.common.files import write_atomic
from umbel.server.folder import Record, RunFolder

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1d2733 }
td, th { text-align: left; padding: .15rem 1.5rem .15rem 0; vertical-align: top }
svg { max-width: 100%; height: auto } pre { background: #f3f5f7; padding: 1rem; overflow: auto }
"""
_SHOWN_ROWS = 200
_PREFIXES = ("train_", "val_", "test_", "site_val_", "site_test_")


def write_report(run: RunFolder, config: Config, status: Record) -> None:
    """Only the public logs go in, so that the page can be shared."""
    rounds = run.metrics()
    events = [event for event in run.events() if event.kind != "joined"]
    totals = {
        name: sum(line[name] for line in rounds) for name in ("bytes_up", "bytes_down") if rounds and name in rounds[0]
    }
    last = {
        name: value for name, value in (rounds[-1] if rounds else {}).items() if name.startswith((*_PREFIXES, "eps"))
    }
    parts = [
        f"<h1>{escape(run.path.name)}</h1>",
        f"<p>{escape(status['state'].capitalize())} at round {status['round']} of {config.rounds}.</p>",
        _table(
            [
                (name, f"{value:,}" if name in totals else f"{value:.4g}")
                for name, value in (last | totals).items()
                if value is not None
            ]
        ),
        _curves(rounds, "clock" if config.timed else "round"),
        _participation(run.participation()),
        "<h2>Privacy</h2>",
        *(f"<p>{escape(paragraph)}</p>" for paragraph in status["guarantee"]),
        f"<h2>Problems at sites ({len(events)})</h2>{_table(events[:_SHOWN_ROWS])}" if events else "",
        f"<h2>Settings</h2><pre>{escape(tomli_w.dumps(config.table()))}</pre>",
    ]
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(run.path.name)}</title>'
    write_atomic(run.path / "report.html", "\n".join([head, f"<style>{_STYLE}</style>", *parts, "</html>\n"]).encode())


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"


def _participation(rows: list[dict[str, str]]) -> str:
    sites: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        sites.setdefault(row["site"], []).append(row)
    lines = [
        (
            site,
            len(own),
            sum(int(row["local_steps"]) for row in own) if own[0]["local_steps"] else "private",
            f"{sum(int(row['staleness']) for row in own) / len(own):.1f}",
        )
        for site, own in sorted(sites.items(), key=lambda item: -len(item[1]))
    ]
    table = _table([("Site", "Updates used", "Local steps", "Mean staleness"), *lines[:_SHOWN_ROWS]])
    return f"<details><summary>Who took part ({len(sites)} sites)</summary>{table}</details>" if sites else ""


def _curves(rounds: list[Record], against: str) -> str:
    panels: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for line in rounds for name in line):
        prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), "")
        if prefix or name == "epsilon":
            panels.setdefault(name.removeprefix(prefix), []).append(name)
    if not panels:
        return ""
    from matplotlib.figure import Figure

    shown = list(panels.items())[:4]
    figure = Figure(figsize=(4.2 * len(shown), 3))
    figure.subplots_adjust(left=0.13 / len(shown), right=0.99, bottom=0.16, top=0.9, wspace=0.2)
    for axes, (title, names) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for name in names:
            points = [(line[against], line[name]) for line in rounds if line.get(name) is not None]
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 40 else "", label=name.replace("$", ""))
        axes.set(title=title.replace("$", ""), xlabel=against)
        axes.legend(frameon=False)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
