"""Finding the runs, models and documents that a site has contributed to."""

import filecmp
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from umbel.common.config.overrides import dotted, is_path_key
from umbel.common.errors import UmbelError, UsageError
from umbel.common.storage.run_status import CARD_NAME, VERSIONS_NAME, read_json
from umbel.common.storage.trail import read_trail
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.records.statistics_pages import StatisticsPage, kept_pages
from umbel.deployment.withdrawal.documents import COMPARISON_NAMES
from umbel.deployment.withdrawal.run_logs import logged_rows
from umbel.deployment.withdrawal.site import WithdrawnSite, read_text
from umbel.deployment.withdrawal.statistics import has_results
from umbel.server.folder import SECRET, RunFolder
from umbel.transport.flower.database import run_folders

# How a site has contributed to a run.
TRAINED = "trained it"
TRAINED_ALONE = "trained it alone"
SECRET_SAMPLE = "may have trained it"
ANSWERED = "answered, and did not train"
_CARD_LEAD = re.compile(r", from the run (\w+)\.")
_STATISTICS_TITLE = "<title>Statistics</title>"


class Export(NamedTuple):
    """A folder that `umbel export` wrote, and the run that its model comes from."""

    folder: Path
    run: Path


@dataclass
class Contributions:
    """All that a site has contributed to, as far as the coordinator's records and the searched folders show.

    Attributes:
        runs: The real runs that the site took part in, each with how it did.
        derived: The runs that started from a model with the site's contribution, each with that model's path.
        exports: The exports of all those runs' models, and those whose card has the site's scores.
        comparisons: The JSON files of `umbel compare` that are made from those real runs.
        pages: The results of `umbel stats` with the site's statistics, each with the places where its page lies.
        missing: The recorded folders and pages that are no longer where they were.
        unreadable: The runs that can't be examined, each with the reason.
        unrecorded_pages: The pages of `umbel stats` that name the site, and whose results the coordinator lacks.
    """

    runs: dict[Path, str] = field(default_factory=dict)
    derived: dict[Path, Path] = field(default_factory=dict)
    exports: list[Export] = field(default_factory=list)
    comparisons: list[Path] = field(default_factory=list)
    pages: list[tuple[StatisticsPage, list[Path]]] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)
    unrecorded_pages: list[Path] = field(default_factory=list)


def search(coordinator: CoordinatorFolder, site: WithdrawnSite, folders: Sequence[Path]) -> Contributions:
    """Examine the runs that the coordinator has a record of, and all that lies under these `folders`."""
    found = Contributions()
    restored = coordinator.path / "runs"  # the trail has their old paths if the restored folder has been moved since
    run_paths, export_paths, page_paths = _walk([*folders, restored] if restored.is_dir() else folders)
    recorded = _recorded_runs(coordinator)
    found.missing = [path for path in recorded if not (path / "config.toml").is_file()]
    sources: dict[Path, list[Path]] = {}
    ids: dict[Path, str] = {}
    for path in sorted({*recorded, *run_paths}.difference(found.missing)):
        try:
            run = RunFolder(path)
            ids[path] = run.status().get("id", "")
            if how := _contribution(run, site):
                found.runs[path] = how
            export_paths += run.exports()
            sources[path] = _sources(run)
        except (UmbelError, OSError) as error:
            found.unreadable[path] = str(error)
    cards = {path: _run_of_card(path) for path in export_paths if (path / CARD_NAME).is_file()}
    _follow_models(found, sources, ids, cards)
    for root in dict.fromkeys(parent for path in found.runs for parent in path.parents[:2]):
        found.comparisons += [root / name for name in COMPARISON_NAMES if _is_comparison(root / name)]
    _find_pages(found, coordinator, site, page_paths)
    return found


def _recorded_runs(coordinator: CoordinatorFolder) -> list[Path]:
    """Return the run folders that the trail, the queue or the SuperLink names, less those of short-lived jobs."""
    actions = ("submit", "start-run", "outside-run")
    trail = read_trail(coordinator.state).entries
    paths = [Path(entry["object"]) for entry in trail if entry["action"] in actions]
    paths += [Path(run) for entry in trail if entry["action"] == "restore" for run in entry["details"]["runs"].values()]
    paths += [entry.folder for entry in coordinator.queue.entries()]
    for database in coordinator.state.glob("*.db"):
        paths += run_folders(database)
    resolved = {path.resolve() for path in paths if path.is_absolute()}
    return sorted(path for path in resolved if path.parent != coordinator.state.resolve())


def _walk(folders: Sequence[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the runs, the exports and the pages under these folders. A site's own state folder is passed over."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"--search: {error.filename} can't be listed ({error.strerror}).", code="unsearchable")

    runs, exports, pages = list[Path](), list[Path](), list[Path]()
    for folder in folders:
        for parent, children, names in os.walk(folder.resolve(), onerror=refuse):
            path = Path(parent)
            if "sent.jsonl" in names:
                children.clear()
            elif "config.toml" in names and "run.json" in names:
                runs.append(path)
            elif CARD_NAME in names and "config.toml" not in names:  # with one, it is the model that a site was sent
                exports.append(path)
            pages += [path / name for name in names if name.endswith((".html", ".htm"))]
    return runs, exports, pages


def _contribution(run: RunFolder, site: WithdrawnSite) -> str:
    """Return how the site has contributed to a run, or "" if it hasn't. A simulated site of its name is another."""
    status = run.status()
    if status.get("sites") != "real":
        return ""
    config = run.config()
    if (run.path / SECRET).exists():  # the answer must not depend on whether the secret sample held the site
        return SECRET_SAMPLE if site.name in (config.clients.sites or [site.name]) else _scored(run, site)
    if run.sole_trainer() == site.name:
        return TRAINED_ALONE
    if site.name in run.trainers():
        return TRAINED
    names = {*status.get("withdrawn", ()), *read_json(run.path / VERSIONS_NAME)}
    names |= {row["receiver"] for row in logged_rows(run, "traffic.csv", secret=False)}
    names |= {event.site for event in run.events()}
    return ANSWERED if site.name in names else _scored(run, site)


def _scored(run: RunFolder, site: WithdrawnSite) -> str:
    files = [run.path / "sites.json", run.path / "adaptation.json", *run.path.glob("evaluations/*/*.json")]
    for results in map(read_json, files):
        if site.name in (*results.get("sites", ()), *results.get("left_out", ())):
            return ANSWERED
    return ""


def _sources(run: RunFolder) -> list[Path]:
    """Return the paths that a run's settings name, among which are `start_from` and any pretrained model."""
    settings = dotted(run.config().table())
    return [Path(value).resolve() for key, value in settings.items() if value and is_path_key(key.rpartition(".")[2])]


def _run_of_card(export: Path) -> str:
    match = _CARD_LEAD.search(read_text(export / CARD_NAME))
    return match[1] if match else ""


def _follow_models(
    found: Contributions, sources: dict[Path, list[Path]], ids: dict[Path, str], cards: dict[Path, str]
) -> None:
    """Add the exports of the site's runs, the runs that started from any of those, their exports, and so on."""
    trained = [path for path, how in found.runs.items() if how != ANSWERED]
    while True:
        by_id = {ids[path]: path for path in [*found.runs, *found.derived] if ids[path]}
        found.exports = [Export(folder, by_id[run]) for folder, run in sorted(cards.items()) if run in by_id]
        holders = [*trained, *found.derived]
        holders += [export.folder for export in found.exports if export.run in holders]
        new = {
            path: source
            for path in sources.keys() - set(holders)
            for source in sources[path]
            if _is_model_of(source, holders)
        }
        if not new:
            return
        found.derived |= dict(sorted(new.items()))


def _is_model_of(source: Path, holders: Sequence[Path]) -> bool:
    """Return whether a path lies in one of these runs or exports, or is a copy of one of their models."""
    if any(source.is_relative_to(holder) for holder in holders):
        return True
    file = source / "model.safetensors" if source.is_dir() else source
    if not (file.suffix == ".safetensors" and file.is_file()):
        return False
    return any(filecmp.cmp(file, model, shallow=False) for holder in holders for model in model_files(holder))


def model_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("snapshots/*.safetensors")])


def _is_comparison(path: Path) -> bool:
    """Return whether `umbel compare` wrote this file. It may be a user's own file of the same name."""
    try:
        keys = read_json(path).keys()
    except (UsageError, OSError):
        return False
    return keys >= {"federated", "alone"} or keys >= {"design", "tests"}


def _find_pages(
    found: Contributions, coordinator: CoordinatorFolder, site: WithdrawnSite, paths: Iterable[Path]
) -> None:
    candidates = [path for path in paths if path.is_file() and _STATISTICS_TITLE in read_text(path)]
    pages = list(kept_pages(coordinator.state))
    for page in pages:
        if has_results(page, site):
            copies = [path for path in dict.fromkeys([page.path, *candidates]) if page.is_at(path)]
            found.pages.append((page, copies))
            if not copies and not page.path.exists():
                found.missing.append(page.path)
    candidates += [page.path for page, _ in found.pages if page.path.is_file()]  # it may have been edited
    for path in dict.fromkeys(candidates):
        if not any(page.is_at(path) for page in pages) and site.is_named_in(read_text(path)):
            found.unrecorded_pages.append(path)
