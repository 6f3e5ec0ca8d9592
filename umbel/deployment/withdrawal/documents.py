"""Deleting a site's results from what lies outside the runs' folders: comparisons and exports."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

from umbel.common.storage.files import csv_text, write_atomic
from umbel.common.storage.run_status import CARD_NAME, read_json
from umbel.deployment.withdrawal.site import NOTE, WithdrawnSite, read_text, rewrite
from umbel.reports.formats.markdown import markdown_text
from umbel.reports.scores.baselines import baseline_table, write_baselines
from umbel.reports.scores.validation import write_validation

COMPARISON_NAMES = ("comparison.json", "leave-one-out.json", "cross-validation.json")
# The rows of a table of the sites' scores from which one missing site's scores follow.
_SUMMARY_ROWS = ("mean, weighted by n", "mean, unweighted", "worst site")


def erase_beside_run(folder: Path, site: WithdrawnSite) -> None:
    """Delete the site from the files that `umbel compare` keeps beside each of its runs."""
    if (log := folder.with_name(f"{folder.name}.log")).is_file():
        rewrite(log, site.without_lines(read_text(log)))
    if not (origin := read_json(path := folder.with_name(f"{folder.name}.origin.json"))):
        return
    if origin.get("error"):
        origin["error"] = site.without_message(origin["error"])
    if stored := origin.get("difference"):
        kept = site.without_differences(stored["found"])
        origin["difference"] = stored | {"found": kept} if kept else {}
    rewrite(path, json.dumps(origin, indent=2) + "\n")


def erase_from_comparison(path: Path, site: WithdrawnSite) -> None:
    """Delete the site's scores from the JSON file of `umbel compare`, and rebuild the table and the page from it."""
    found = read_json(path)
    if "tests" in found:
        if site.name in found["tests"] and found["design"] == "leave-one-out":
            found["tests"][site.name] = {"failed": NOTE}
            found.pop("mean", None)
        for own in found["tests"].values():
            if "notes" in own:
                own["notes"] = [note for note in own["notes"] if not site.is_named_in(note)]
            if "failed" in own:
                own["failed"] = site.without_message(own["failed"])
        write_validation(found, path.parent)
    else:
        found["alone"].pop(site.name, None)
        for own in [found["federated"], *found["alone"].values()]:
            kept = site.without_scores(dict(own))
            own.clear()
            own.update(kept)
            if "difference" in own and (differences := site.without_differences(own.pop("difference"))):
                own["difference"] = differences
            own.update({key: site.without_message(own[key]) for key in ("failed", "no_difference") if key in own})
        header, rows = baseline_table(found)
        write_atomic(path.with_suffix(".csv"), csv_text([header, *rows]).encode())
        write_baselines(found, path.with_suffix(".html"))
    rewrite(path, json.dumps(found, indent=2))


def erase_from_export(folder: Path, site: WithdrawnSite, *, by_site: bool) -> None:
    """Delete the site's scores from an export's model card. `by_site` says that its Table 1 has a column for each site.

    The card is edited and not written again, since it may describe settings that only the export had.
    """
    for card in (folder / CARD_NAME, folder / "adapter" / "README.md"):
        if card.exists():
            rewrite(card, _card_without(read_text(card), site, by_site))
    if not by_site:
        return
    for name in ("baseline.csv", "survival.csv"):
        if (path := folder / name).exists():
            rows = list(csv.reader(io.StringIO(read_text(path))))
            if (kept := _table_without(rows, site.name)) != rows:
                if name == "survival.csv":
                    (folder / "survival.svg").unlink(missing_ok=True)
                csv.writer(text := io.StringIO(), lineterminator="\n").writerows(kept)  # its cells are defused already
                rewrite(path, text.getvalue())


def _card_without(card: str, site: WithdrawnSite, by_site: bool) -> str:
    name = markdown_text(site.name)
    is_about_site = re.compile(rf"^(The site )?{re.escape(name)} | is undefined at {re.escape(name)},")
    blocks = []
    for block in card.removesuffix("\n").split("\n\n"):
        if block.startswith("| "):
            rows = [line.removeprefix("| ").removesuffix(" |").split(" | ") for line in block.split("\n")]
            if by_site or rows[0][0] == "Site":
                block = "\n".join(f"| {' | '.join(row)} |" for row in _table_without(rows, name))
        elif is_about_site.search(block):
            continue
        elif block.startswith("Withheld"):
            block = site.unnamed(block)
        blocks.append(block)
    return "\n\n".join(blocks) + "\n"


def _table_without(rows: Sequence[list[str]], name: str) -> list[list[str]]:
    """Return a table without the row or the column of the site `name`, and without those that are computed from it."""
    header, *body = rows
    if any(row[:1] == [name] for row in body):  # a heading that equals the name is then something else, such as a time
        return [header, *(row for row in body if row and row[0] not in (name, *_SUMMARY_ROWS))]
    dropped = {place for place, cell in enumerate(header) if place and name in header[1:] and cell in (name, "SMD")}
    return [[cell for place, cell in enumerate(row) if place not in dropped] for row in (header, *body)]
