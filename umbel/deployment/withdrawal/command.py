"""`umbel withdraw`: it lists what a site contributed to and, once confirmed, revokes it and deletes its results."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from umbel.common.config.settings import suggest
from umbel.common.errors import UmbelError, UsageError
from umbel.common.storage.files import exclusive, is_held, remove_leftovers
from umbel.common.storage.run_status import Record, read_status
from umbel.common.storage.trail import read_trail, record
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.provisioning import provision
from umbel.deployment.records.site_keys import changing_keys
from umbel.deployment.stopping import stop_run
from umbel.deployment.withdrawal.documents import erase_beside_run, erase_from_comparison, erase_from_export
from umbel.deployment.withdrawal.runs import erase_from_run
from umbel.deployment.withdrawal.search import SECRET_SAMPLE, TRAINED_ALONE, Contributions, model_files, search
from umbel.deployment.withdrawal.site import WithdrawnSite, is_by_site, read_text, rewrite
from umbel.deployment.withdrawal.statistics import erase_from_page
from umbel.reports.cohort import read_cohort
from umbel.server.folder import RunFolder
from umbel.transport.flower.database import erase_messages


def withdraw(coordinator: CoordinatorFolder, name: str, folders: Sequence[Path], *, confirm: bool) -> Record:
    """Return what the site `name` has contributed to. `umbel.withdraw` describes the arguments and the result."""
    state = coordinator.state
    if state.exists() and state.stat().st_uid != os.geteuid():  # root's files would lock the service out of its runs
        raise UsageError(f"Run this command as the account that owns {state}.", code="wrong-account")
    site = WithdrawnSite(name)
    if not confirm:
        return _listing(name, _search_for_known(coordinator, site, folders))
    if state.is_dir() and is_held(state):
        raise UsageError(
            "`umbel serve` is running, and its database can't be erased under it. Stop it, run this command again, and "
            "start it again. Its runs go on from their last round.",
            code="still-serving",
        )
    _require_no_rehearsal(coordinator)
    with exclusive(state, "`umbel serve`"):
        found = _search_for_known(coordinator, site, folders)
        listing = _listing(name, found)
        record(state, "withdraw", name, runs=[*found.runs], searched=[folder.resolve() for folder in folders])
        done = _revoke(coordinator, name)
        failed = {**found.unreadable, **_erase(coordinator, site, found)}
        record(state, "end-withdrawal", name, failed=[*failed])
    problems = [{"path": str(path), "problem": problem} for path, problem in failed.items()]
    return listing | {"confirmed": True, "done": done, "failed": problems}


def _require_no_rehearsal(coordinator: CoordinatorFolder) -> None:
    """Raise `UsageError` if this folder was restored from the backup of a coordinator that is still in use.

    The restored records name that coordinator's own runs, exports and pages, so a trial here would delete from those.
    """
    trail = read_trail(coordinator.state).entries
    if not (restores := [place for place, entry in enumerate(trail) if entry["action"] == "restore"]):
        return
    starts = {entry["hash"]: entry["object"] for entry in trail[: restores[-1]] if entry["action"] == "start-service"}
    for path in sorted(map(Path, set(starts.values()))):
        if path.resolve() == coordinator.path.resolve() or not os.access(path / "coordinator.toml", os.R_OK):
            continue
        other = CoordinatorFolder(path)
        own = read_trail(other.state).entries
        is_origin = any(entry["hash"] in starts for entry in own)
        if is_origin and (is_held(other.state) or own[-1]["time"] > trail[restores[-1]]["time"]):
            raise UsageError(
                f"{coordinator.path} is a restored copy of {path}, which has been in use since, and this command "
                "would delete from that coordinator's own runs. Withdraw the site there. If this copy has replaced "
                f"it for good, stop it and rename {path}.",
                code="coordinator-is-a-copy",
            )


def _search_for_known(coordinator: CoordinatorFolder, site: WithdrawnSite, folders: Sequence[Path]) -> Contributions:
    """Search for a site's contributions, and raise `UsageError` if nothing shows that there ever was such a site."""
    known = {path.stem for path in coordinator.path.glob("sites/*.pub")}
    known |= {entry["object"] for entry in read_trail(coordinator.state).entries if entry["action"].endswith("-site")}
    found = search(coordinator, site, folders) if site.name else Contributions()
    if site.name not in known and all(how == SECRET_SAMPLE for how in found.runs.values()):
        raise UsageError(
            f"This coordinator knows no site {site.name!r}. {suggest(site.name, known) if known else ''} If it was "
            "revoked long ago, name the folder of its runs with --search.",
            code="unknown-site",
        )
    return found


def _listing(name: str, found: Contributions) -> Record:
    own = [path for path, how in found.runs.items() if how == TRAINED_ALONE]
    by_hand = dict.fromkeys(found.unrecorded_pages, "it is a page of `umbel stats` that Umbel can't write again")
    by_hand |= {each.folder: "the site trained its model alone" for each in found.exports if each.run in own}
    return {
        "site": name,
        "confirmed": False,
        "runs": [_run(path) | {"contribution": how} for path, how in found.runs.items()],
        "derived_runs": [_run(path) | {"started_from": str(source)} for path, source in found.derived.items()],
        "exports": [{"folder": str(each.folder), "run": str(each.run)} for each in found.exports],
        "documents": [str(path) for path in [*found.comparisons, *(each for _, own in found.pages for each in own)]],
        "missing": [str(path) for path in found.missing],
        "delete_by_hand": [{"path": str(path), "reason": reason} for path, reason in by_hand.items()],
        "done": [],
        "failed": [{"path": str(path), "problem": problem} for path, problem in found.unreadable.items()],
    }


def _run(path: Path) -> Record:
    models = [model.relative_to(path).as_posix() for model in model_files(path)]
    return {"folder": str(path), "id": read_status(path).get("id", ""), "models": models}


def _revoke(coordinator: CoordinatorFolder, name: str) -> list[str]:
    """Revoke the site if it is still admitted, and return a line about each thing done."""
    keys = [path for path in coordinator.path.glob("sites/*.pub") if path.stem == name]
    if not keys:
        return [f"{name} was revoked already."]
    root = coordinator.path.parent
    if coordinator.path.name == "coordinator" and (root / "federation.toml").exists():
        return provision(root, revoke=[name])  # which also takes the site out of the roster
    with changing_keys(coordinator):
        keys[0].unlink()
    return [f"Revoked {name}. Where the federation was provisioned, also run `umbel provision DIR --revoke {name}`."]


def _erase(coordinator: CoordinatorFolder, site: WithdrawnSite, found: Contributions) -> dict[Path, str]:
    """Delete the site's results, and return the places where that failed. One failure doesn't hold up the others."""
    steps: list[tuple[Path, Callable[[], None]]] = []
    for entry in coordinator.queue.entries():
        if found.runs.get(entry.folder) == TRAINED_ALONE:  # the service would start it again from nothing
            steps.append((entry.folder, partial(stop_run, coordinator, entry.folder, by="umbel withdraw")))
    for export in found.exports:
        steps.append((export.folder, partial(_erase_from_export, export.folder, export.run, site)))
    for path, how in found.runs.items():
        steps.append((path, partial(erase_from_run, RunFolder(path), site, is_own=how == TRAINED_ALONE)))
        steps.append((path, partial(erase_beside_run, path, site)))
    steps += [(path, partial(erase_from_comparison, path, site)) for path in found.comparisons]
    for page, copies in found.pages:
        steps.append((page.path, partial(erase_from_page, coordinator.state, page, copies, site)))
    steps.append((coordinator.state, partial(_erase_from_state, coordinator.state, site)))
    failed = {}
    for path, step in steps:
        try:
            step()
        except (UmbelError, OSError) as error:
            failed[path] = str(error)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            failed[path] = f"It holds a file that is damaged, or that Umbel didn't write ({error!r})."
    return failed


def _erase_from_export(folder: Path, run: Path, site: WithdrawnSite) -> None:
    cohort = read_cohort(run)
    erase_from_export(folder, site, by_site=bool(cohort and site.name in cohort.sites and is_by_site(cohort)))


def _erase_from_state(state: Path, site: WithdrawnSite) -> None:
    """Delete the SuperLink's messages, the site's lines in its logs, and the folders that killed commands have left."""
    for job in ("survey", "cohort", "poll"):
        for folder in state.glob(f"{job}-*"):
            shutil.rmtree(folder)
    remove_leftovers(state)
    for log in state.glob("superlink.log*"):
        rewrite(log, site.without_lines(read_text(log)))
    for name in ("superlink.db", "insecure.db"):
        erase_messages(state / name, site.without_lines)
