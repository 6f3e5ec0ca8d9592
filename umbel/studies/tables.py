"""A study's table as CSV, Markdown and LaTeX, and the list of the runs behind it."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from umbel.common.storage.files import csv_text, write_atomic
from umbel.common.storage.run_status import Record
from umbel.reports.markdown import markdown_table, markdown_text
from umbel.reports.troubles import UNSOUND
from umbel.studies.file import label
from umbel.studies.results import Judged

_LATEX = {each: f"\\{each}" for each in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}
_LAST = ("runs", "failed", "notes")
_MOST_DIGITS = 4


def columns_of(rows: Sequence[Record]) -> list[str]:
    """Return the table's column names in order: the settings, the metrics, and then the counts and notes."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    metrics = [name for name in names if f"{name}_sd" in names or (name.endswith("_sd") and name[:-3] in names)]
    return [*(name for name in names if name not in (*metrics, *_LAST)), *metrics, *_LAST]


def readable(rows: Sequence[Record]) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the header, the cells and the numbered notes of a study's table, with means as `mean ± deviation`."""
    names = columns_of(rows)
    shown = [name for name in names[:-2] if not (name.endswith("_sd") and name[:-3] in names)]
    notes = list(dict.fromkeys(row["notes"] for row in rows if row["notes"]))
    columns = [
        _mean_cells(rows, name) if f"{name}_sd" in names else [str(row.get(name, "")) for row in rows] for name in shown
    ]
    header = ["" if name == "row" else name if "." in name else name.replace("_", " ") for name in shown]
    if notes:
        header.append("note")
        marks = {note: f"({number})" for number, note in enumerate(notes, 1)}
        marks |= {note: f"unsound {mark}" for note, mark in marks.items() if UNSOUND in note}
        columns.append([marks.get(row["notes"], "") for row in rows])
    cells = [list(line) for line in zip(*columns, strict=True)]
    return header, cells, [f"({number}) {note}." for number, note in enumerate(notes, 1)]


def write_tables(rows: Sequence[Record], judged: Sequence[Judged], root: Path) -> None:
    """Write these rows as table.csv, table.md and table.tex into the study's folder, and their runs as runs.csv."""
    header, cells, notes = readable(rows)
    write_records(root / "table.csv", rows, columns_of(rows))
    write_records(root / "runs.csv", list(_runs(judged, root)))
    markdown = "\n\n".join([markdown_table(header, cells), *map(markdown_text, notes)]) + "\n"
    write_atomic(root / "table.md", markdown.encode(errors="replace"))
    write_atomic(root / "table.tex", _latex(header, cells, notes).encode(errors="replace"))


def write_records(path: Path, rows: Sequence[Record], columns: Sequence[str] = ()) -> None:
    """Write dicts as a CSV file. Without `columns`, every key becomes a column, in the order of first appearance."""
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    write_atomic(path, csv_text([columns, *(map(row.get, columns) for row in rows)]).encode(errors="replace"))


def _mean_cells(rows: Sequence[Record], name: str) -> list[str]:
    """Format a column as `mean ± deviation`, with enough decimals to give the median deviation two digits."""
    pairs = [(row.get(name), row.get(f"{name}_sd")) for row in rows]
    means = [abs(mean) for mean, _ in pairs if mean] or [1]
    deviations = [deviation for _, deviation in pairs if deviation]
    decimals = _MOST_DIGITS - 1 - _magnitude(statistics.median(means))
    decimals = min(decimals, 1 - _magnitude(statistics.median(deviations))) if deviations else decimals - 1
    decimals = 0 if all(each % 1 == 0 for each in means) and "round" in name else max(0, decimals)
    return [
        "" if mean is None else f"{mean:.{decimals}f}" + ("" if deviation is None else f" ± {deviation:.{decimals}f}")
        for mean, deviation in pairs
    ]


def _magnitude(value: float) -> int:
    return math.floor(math.log10(value))


def _latex(header: Sequence[str], cells: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    def line(row: Sequence[str]) -> str:
        return " & ".join(map(_escaped, row)) + r" \\"

    lines = [r"% It needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule"]
    lines += [line(header), r"\midrule", *map(line, cells), r"\bottomrule", r"\end{tabular}"]
    lines += [rf"\par{{\footnotesize {_escaped(note)}}}" for note in notes]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(each, each if each.isprintable() else " ") for each in text)


def _runs(judged: Sequence[Judged], root: Path) -> Iterator[Record]:
    """Yield a row of runs.csv for every run, whether or not the table reports the run."""
    for each in judged:
        for place, candidate in enumerate(each.line.candidates):
            for outcome in [*each.folds[place], *each.outcomes[place]]:
                job = outcome.job
                origin = job.origin()
                yield {
                    "row": each.line.row,
                    "setting": label(each.line.point | candidate.setting),
                    "seed": job.changes["seed"],
                    "reported": place == each.picked and bool(outcome.metric in outcome.values and each.cells["runs"]),
                    "round": outcome.values.get("round"),
                    "validation": outcome.validation,
                    "test": outcome.values.get(outcome.metric),
                    "folder": job.path.relative_to(root).as_posix(),
                    "id": job.run.status().get("id"),
                    "umbel": " ".join(origin.get("umbel_code", [])),
                    "code": label(origin.get("code", {})),
                    "data": label(origin.get("data", {})),
                    "notes": ". ".join(outcome.notes),
                }
