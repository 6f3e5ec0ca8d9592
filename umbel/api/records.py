"""Stopping a real run, reading an audit trail, and withdrawing a site. Each function imports only what it needs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from umbel.api.arguments import PathLike
from umbel.common.errors import UsageError


def stop(run: PathLike, *, coordinator: PathLike) -> None:
    """Stop a queued or running job on the real sites, as Ctrl-C does in the terminal that submitted it.

    The run keeps its finished rounds, and `submit(resume=...)` takes it further.

    Args:
        run: The run's folder, as `status` lists it.
        coordinator: The coordinator's folder, as `provision` wrote it.
    """
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.stopping import require_stoppable, stop_run

    folder = CoordinatorFolder(Path(coordinator))
    require_stoppable(folder, Path(run).resolve())
    stop_run(folder, Path(run).resolve(), by="umbel stop")


def audit(folder: PathLike, *, sent: bool = False, run: str | None = None, expect: str | None = None) -> dict[str, Any]:
    """Read the audit trail of a coordinator or a site and check its chain, or read what a site has sent.

    The result has the trail's `entries`, oldest first, the hash of the last one as `head`, and `intact`, which is False
    if there are `problems`. `torn` has the numbers of the lines that can't be read, as a crash leaves them. With `sent`
    the result has only `sent`: a record of each reply, with its statistics and scores under `values`.

    Args:
        folder: The coordinator's folder, or the site's folder or its site.toml.
        sent: Return the site's replies in place of its trail.
        run: With `sent`, return only the replies in the run with this id.
        expect: A `head` that was noted earlier. The trail is intact only if it still holds that line.
    """
    from umbel.common.storage.trail import read_trail

    if (run is not None and not sent) or (expect is not None and sent):
        raise UsageError("--run goes with --sent, and --expect without it.", code="bad-arguments")
    state, is_site = _state_of(Path(folder))
    if sent:
        from umbel.client.records.audit import Audit

        if not is_site:
            raise UsageError("--sent is for a site's folder, and this is a coordinator's.", code="bad-arguments")
        return {"sent": list(Audit(state, None).replies(run))}
    entries, problems, torn = read_trail(state)
    if expect is not None and all(entry["hash"] != expect for entry in entries):
        problems.append(f"No line has the hash {expect!r}, so the trail has been cut short, rewritten or replaced.")
    head = entries[-1]["hash"] if entries else ""
    return {"entries": entries, "head": head, "intact": not problems, "problems": problems, "torn": torn}


def withdraw(
    site: str, *, coordinator: PathLike, search: Sequence[PathLike] = (), confirm: bool = False
) -> dict[str, Any]:
    """List the runs and models that a site has contributed to. With `confirm`, revoke it and delete its results.

    The result lists the `runs` that the site took part in, the `derived_runs` that started from their models, the
    `exports`, and the `documents` such as comparisons. `missing` has the recorded paths that no longer exist,
    `delete_by_hand` what Umbel leaves to you, and `failed` what could not be read or changed. Check that it is empty.

    Args:
        site: The site's name.
        coordinator: The coordinator's folder. With `confirm`, its `serve` must be stopped.
        search: Folders to search, beside the runs that the coordinator has a record of.
        confirm: Revoke the site, and delete its results. That can't be undone.
    """
    from umbel.deployment.coordinator import CoordinatorFolder
    from umbel.deployment.withdrawal import command

    folders = [Path(search)] if isinstance(search, str | os.PathLike) else [Path(each) for each in search]
    return command.withdraw(CoordinatorFolder(Path(coordinator)), site, folders, confirm=confirm)


def _state_of(path: Path) -> tuple[Path, bool]:
    """Return the state folder of a coordinator or a site, and whether it is a site's.

    Only `state_path` is read, so that a mistake elsewhere in the settings doesn't hide the trail that records it.
    """
    from umbel.common.config.overrides import anchor_paths
    from umbel.common.config.settings import read_toml

    files = [path / "coordinator.toml", path / "site.toml"] if path.is_dir() else [path]
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise UsageError(
            f"{path} has neither coordinator.toml nor site.toml. Name a coordinator's or a site's folder.",
            code="no-settings-file",
        )
    setting = {"state_path": str(read_toml(file).get("state_path", "state"))}
    state = Path(anchor_paths(setting, file.resolve().parent)["state_path"])
    if state.exists() and not os.access(state, os.X_OK):
        raise UsageError(f"Run this command as the account that owns {state}.", code="wrong-account")
    return state, file.name != "coordinator.toml"
