"""The commands `stop`, `audit` and `withdraw`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import umbel
from umbel.cli.display import escaped, out, show_cells, show_table
from umbel.cli.options import Json

app = typer.Typer()

Coordinator = Annotated[Path, typer.Option(metavar="DIR", help="The coordinator's folder.")]
HERE = Path()


@app.command()
def stop(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder, as `umbel status` lists it.")],
    coordinator: Coordinator = HERE,
) -> None:
    """Stop a queued or running job on the real sites. The run keeps its finished rounds."""
    umbel.stop(run, coordinator=coordinator)
    out.print(f"Stopped {run}. `umbel submit --resume` goes on from its last finished round.")


@app.command()
def audit(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="A coordinator's or a site's folder.")] = HERE,
    sent: Annotated[bool, typer.Option("--sent", help="Show the statistics and scores that left the site.")] = False,
    run: Annotated[str | None, typer.Option(metavar="ID", help="With --sent: only this run.")] = None,
    expect: Annotated[str | None, typer.Option(metavar="HASH", help="A last hash that was noted earlier.")] = None,
    as_json: Json = False,
) -> None:
    """Show and verify the audit trail: which account did what, and when. A broken trail exits with 1."""
    found = umbel.audit(folder, sent=sent, run=run, expect=expect)
    if as_json:
        print(json.dumps(found))
    elif sent:
        _show_sent(found["sent"])
    else:
        _show_trail(found)
    if found.get("problems"):
        raise umbel.RunError(f"The audit trail is broken. {' '.join(found['problems'])}", code="trail-broken")


@app.command()
def withdraw(
    site: Annotated[str, typer.Argument(metavar="SITE", help="The site's name.")],
    coordinator: Coordinator = HERE,
    search: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Also search this folder.")] = None,
    confirm: Annotated[bool, typer.Option("--confirm", help="Revoke the site, and delete its results.")] = False,
    as_json: Json = False,
) -> None:
    """List the runs and models that a site has contributed to. With --confirm, delete its results."""
    found = umbel.withdraw(site, coordinator=coordinator, search=search or [], confirm=confirm)
    if as_json:
        print(json.dumps(found))
    else:
        _show_withdrawal(found)
    if found["failed"]:
        problems = "".join(f"\n{each['path']}: {each['problem']}" for each in found["failed"])
        raise umbel.RunError(
            f"These may still hold results of {site}. Mend them, and run this command again.{problems}",
            code="withdrawal-incomplete",
        )


def _show_trail(found: Mapping[str, Any]) -> None:
    if not found["entries"]:
        out.print("The audit trail has no lines.")
        return
    rows = []
    for entry in found["entries"]:
        details = dict(entry["details"])
        account = entry["account"]
        if details.pop("noticed", False):
            account = f"unknown (noticed by {account})"
        elif behind := entry.get("claimed_sudo_user"):
            account = f"{account} (sudo, claimed: {behind})"
        facts = "  ".join(f"{name}={_text(value)}" for name, value in details.items())
        rows.append([entry["time"].removesuffix("+00:00"), account, entry["action"], f"{entry['object']}  {facts}"])
    show_cells(["time (UTC)", "account", "action", "object"], rows)
    for number in found["torn"]:
        out.print(f"Line {number} can't be read, as when a crash cuts a line short.", style="yellow")
    if found["intact"]:
        out.print(f"The chain of {len(rows)} line(s) is intact. Its last hash is {found['head']}")


def _show_sent(replies: list[dict[str, Any]]) -> None:
    for reply in replies:
        when = reply["time"].removesuffix("+00:00")
        occasion = f"run {reply['run']}, round {reply['round']}" if reply["run"] else "outside any run"
        heading = f"{when}  {occasion}: {reply['action']}, {reply['bytes']:,} bytes"
        if reply["status"] != "ok":
            heading += f", {reply['status']}: {reply['reason']}"
        if reply["noised"]:
            heading += ", with noise"
        if reply["before_masking"]:
            heading += ", masked. These are the site's values before masking"
        out.print(escaped(heading), style="bold")
        values = reply["values"]
        if values is None:
            out.print(escaped(f"  The values were not kept. It had: {', '.join(reply['figures']) or 'no metrics'}."))
            values = {}
        rows = {"examples": reply["examples"]} if reply["examples"] else {}
        rows |= values.get("metrics", {})
        for group in ("parts", "legend"):
            for name, value in values.get(group, {}).items():
                rows[name if group == "parts" else f"legend.{name}"] = value
        for name, value in rows.items():
            print(escaped(f"  {name} = {_text(value)}"))  # the console is slow on long lines
    if not replies:
        out.print("Nothing has left this site.")


def _show_withdrawal(found: Mapping[str, Any]) -> None:
    site = found["site"]
    for title, key in (("runs that it took part in", "runs"), ("runs that started from those models", "derived_runs")):
        show_table(title, [row | {"models": ", ".join(row["models"])} for row in found[key]])
    show_table("exports", found["exports"])
    show_table("comparisons and statistics", [{"file": path} for path in found["documents"]])
    if found["missing"]:
        show_table(
            "moved or deleted, so name any new place with --search", [{"was": each} for each in found["missing"]]
        )
    if found["delete_by_hand"]:
        show_table("to delete by hand", found["delete_by_hand"])
    for line in found["done"]:
        out.print(line)
    if not found["confirmed"]:
        out.print(
            f"Nothing has been changed. To revoke {site} and delete its results, with any model that it trained alone, "
            "stop `umbel serve` and add --confirm."
        )
    elif not found["failed"]:
        out.print(
            f"The results of {site} are deleted from these places and from the SuperLink. Models and totals of several "
            "sites still hold its contribution, and so do backups. Start `umbel serve` again."
        )


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
