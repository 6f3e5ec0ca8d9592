"""Taking a site out of a run's logs and checkpoint, in such a way that the run can still be resumed."""

import json
import shutil
from pathlib import Path

from umbel.common.storage.files import csv_rows, csv_text
from umbel.common.storage.metrics import SCORED_AT_SITES
from umbel.common.storage.state import State, load_state, save_state
from umbel.deployment.withdrawal.site import WithdrawnSite, read_text, rewrite
from umbel.server.folder import CHECKPOINT_FORMAT, RunFolder
from umbel.server.logs import read_lines
from umbel.tasks.models import read_notes

# The beginnings of the metrics that describe a round's updates. In a round with one update they are that site's own.
_OF_UPDATES = ("train_", "cosine", "local_steps", "staleness", "algorithm_", "query_")


def logged_rows(run: RunFolder, name: str, *, secret: bool) -> list[dict[str, str]]:
    """Return the whole rows of traffic.csv or participation.csv. A crash may have cut the last one short."""
    text = read_text(path) if (path := run.log_path(name, secret)).exists() else ""
    return csv_rows(text[: text.rfind("\n") + 1])


def erase_from_logs(run: RunFolder, site: WithdrawnSite, *, scored_alone: bool) -> None:
    """Delete the site's rows from the run's logs, and its entries from the checkpoint.

    The checkpoint holds the logs' sizes, so it is written last. If this is cut short, calling it again completes it.
    `scored_alone` says that the run's scores at the sites are this site's alone.
    """
    path = run.checkpoint_path
    checkpoint = load_state(path, version=CHECKPOINT_FORMAT) if path.exists() else None
    last = checkpoint["round"] if checkpoint else None
    for secret in (False, True):
        _erase_metrics(run, site, last, secret=secret, scored_alone=scored_alone)
        for name, columns in (("traffic.csv", ("sender", "receiver")), ("participation.csv", ("site",))):
            if rows := logged_rows(run, name, secret=secret):
                kept = [row for row in rows if site.name not in map(row.get, columns) and _is_in(row["round"], last)]
                rewrite(run.log_path(name, secret), csv_text([rows[0].keys(), *(row.values() for row in kept)]))
        _erase_events(run, site, secret=secret)
    _erase_accepted(run.checkpoint_path.with_name("accepted.jsonl"), site)
    if checkpoint is None:
        return
    _erase_strategy_state(checkpoint["strategy"], site)
    if scored_alone and checkpoint["best"].get("figure", "").startswith(SCORED_AT_SITES):
        checkpoint["best"] = {}
    for name in checkpoint["logs"]:
        if not name.startswith("checkpoint/") and (run.path / name).exists():
            checkpoint["logs"][name] = (run.path / name).stat().st_size
    save_state(path, checkpoint, version=int(read_notes(path)["format"]))  # an older format stays as it is


def _is_in(number: str | int, last: int | None) -> bool:
    """Return whether a round is in the checkpoint. A resume would cut a later one off, by sizes that change here."""
    return last is None or int(number) <= last


def _erase_metrics(run: RunFolder, site: WithdrawnSite, last: int | None, *, secret: bool, scored_alone: bool) -> None:
    """Delete the metrics of metrics.jsonl that come from this site and no other."""
    if not (path := run.log_path("metrics.jsonl", secret)).exists():
        return
    trainers: dict[int, set[str]] = {}
    for row in logged_rows(run, "participation.csv", secret=secret):
        trainers.setdefault(int(row["round"]), set()).add(row["site"])
    before = [line for line in read_lines(path) if _is_in(line["round"], last)]
    lines = []
    for line in before:
        own: tuple[str, ...] = _OF_UPDATES if trainers.get(line["round"]) == {site.name} else ()
        if scored_alone:
            own += SCORED_AT_SITES
        lines.append({name: value for name, value in line.items() if not name.startswith(own)})
    if lines != before and not secret and (run.path / "tensorboard").exists():
        shutil.rmtree(run.path / "tensorboard")  # it is a copy of the public metrics
    rewrite(path, "".join(json.dumps(line) + "\n" for line in lines))


def _erase_events(run: RunFolder, site: WithdrawnSite, *, secret: bool) -> None:
    """Delete the site's own events. An event of the whole run, such as who joined, only loses the site's name."""
    if not (path := run.log_path("events.jsonl", secret)).exists():
        return
    events = [
        event if event.site else event._replace(detail=site.unnamed(event.detail))
        for event in run.events(secret=secret)
        if event.site != site.name
    ]
    rewrite(path, "".join(json.dumps(event._asdict()) + "\n" for event in events))


def _erase_accepted(path: Path, site: WithdrawnSite) -> None:
    """Delete the ids of the site's used updates. Each line keeps its length, so the checkpoint's offset stays valid."""
    if not path.exists():
        return
    lines = []
    for line in read_text(path).split("\n")[:-1]:
        others = {name: last for name, last in json.loads(line).items() if name != site.name}
        lines.append(json.dumps(others).ljust(len(line)) + "\n")
    rewrite(path, "".join(lines))


def _erase_strategy_state(state: State, site: WithdrawnSite) -> None:
    """Delete what QuAFL, FedBuff and a solver keep for each site."""
    state.get("paces", {}).pop(site.name, None)
    if "calls" in state:
        state["calls"] = [call for call in state["calls"] if call["site"] != site.name]
    if coverage := state.get("coverage"):
        coverage["declined"] = site.without_reason(coverage["declined"])
