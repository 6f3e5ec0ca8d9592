"""A study's table as CSV, Markdown and LaTeX, and the list of the runs behind it."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from umbel.common.storage.files import csv_text, write_atomic
from umbel.common.storage.run_status import Record
from umbel.reports.markdown import markdown_table, markdown_text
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
    """Return the settings' columns, then the figures', and then the counts and notes."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    figures = [name for name in names if f"{name}_sd" in names or (name.endswith("_sd") and name[:-3] in names)]
    return [*(name for name in names if name not in (*figures, *_LAST)), *figures, *_LAST]


def readable(rows: Sequence[Record]) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the header, the cells and the numbered notes of the table as people read it."""
    names = columns_of(rows)
    shown = [name for name in names[:-2] if not (name.endswith("_sd") and name[:-3] in names)]
    notes = list(dict.fromkeys(row["notes"] for row in rows if row["notes"]))
    columns = [
        _figures(rows, name) if f"{name}_sd" in names else [str(row.get(name, "")) for row in rows] for name in shown
    ]
    header = ["" if name == "row" else name if "." in name else name.replace("_", " ") for name in shown]
    if notes:
        header.append("note")
        columns.append([f"({notes.index(row['notes']) + 1})" if row["notes"] else "" for row in rows])
    cells = [list(line) for line in zip(*columns, strict=True)]
    return header, cells, [f"({number}) {note}." for number, note in enumerate(notes, 1)]


def write_tables(judged: Sequence[Judged], root: Path) -> None:
    rows = [each.cells for each in judged]
    names = columns_of(rows)
    header, cells, notes = readable(rows)
    runs = list(_runs(judged, root))
    files = {
        "table.csv": csv_text([names, *([row.get(name) for name in names] for row in rows)]),
        "table.md": "\n\n".join([markdown_table(header, cells), *map(markdown_text, notes)]) + "\n",
        "table.tex": _latex(header, cells, notes),
        "runs.csv": csv_text([list(runs[0]), *(run.values() for run in runs)]),
    }
    for name, text in files.items():
        write_atomic(root / name, text.encode(errors="replace"))


def _figures(rows: Sequence[Record], name: str) -> list[str]:
    """Return a column's means and deviations, with the decimals that give a usual deviation two digits."""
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
    for each in judged:
        for place, (candidate, outcomes) in enumerate(zip(each.line.candidates, each.outcomes, strict=True)):
            for outcome in outcomes:
                job = outcome.job
                origin = job.origin()
                yield {
                    "row": each.line.row,
                    "setting": label(each.line.point | candidate.setting),
                    "seed": job.changes["seed"],
                    "reported": place == each.picked and bool(outcome.values and each.cells["runs"]),
                    "round": outcome.values.get("round"),
                    "validation": outcome.validation,
                    "test": outcome.values.get(outcome.figure),
                    "folder": job.path.relative_to(root).as_posix(),
                    "id": job.run.status().get("id"),
                    "umbel": " ".join(origin.get("umbel_code", [])),
                    "code": label(origin.get("code", {})),
                    "data": label(origin.get("data", {})),
                    "notes": ". ".join(outcome.notes),
                }
