"""A study's tables as CSV, Markdown and LaTeX, and the list of the runs behind them."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from umbel.common.storage.files import csv_text, write_atomic
from umbel.common.storage.run_status import Record
from umbel.reports.formats.markdown import markdown_text
from umbel.studies.file import label
from umbel.studies.table.layout import (
    Cell,
    Layout,
    as_in_a_paper,
    columns_of,
    detailed,
    footnotes,
    paper_records,
    visible,
)
from umbel.studies.table.lines import Judged
from umbel.studies.table.results import Results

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


def write_tables(results: Results, root: Path) -> None:
    """Write both layouts of a study's table into its folder, as paper.* and table.*, and its runs as runs.csv."""
    write_records(root / "table.csv", results.rows, columns_of(results.rows))
    write_records(root / "paper.csv", paper_records(results))
    write_records(root / "runs.csv", list(_runs(results.judged, root)))
    notes = [visible(" ".join(results.caption)), *footnotes(results)]
    for name, layout in (("table", detailed(results)), ("paper", as_in_a_paper(results))):
        write_atomic(root / f"{name}.md", _markdown(layout, notes).encode())
        write_atomic(root / f"{name}.tex", _latex(layout, notes).encode())


def write_records(path: Path, rows: Sequence[Record], columns: Sequence[str] = ()) -> None:
    """Write dicts as a CSV file. Without `columns`, every key becomes a column, in the order of first appearance."""
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *(map(row.get, columns) for row in rows)]
    text = csv_text([visible(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    write_atomic(path, text.encode(errors="replace"))


def _markdown(layout: Layout, notes: Sequence[str]) -> str:
    rows = [[_drawn(cell, markdown_text, "**{}**") for cell in row] for row in layout.rows]
    lines = [map(markdown_text, layout.header), ["---"] * len(layout.header), *rows]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([table, *map(markdown_text, notes)]) + "\n"


def _latex(layout: Layout, notes: Sequence[str]) -> str:
    header = " & ".join(map(_escaped, layout.header))
    rows = [" & ".join(_drawn(cell, _escaped, r"\textbf{{{}}}") for cell in row) for row in layout.rows]
    lines = [r"% It needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'r' * (len(layout.header) - 1)}}}"]
    lines += [r"\toprule", rf"{header} \\", r"\midrule", *(rf"{row} \\" for row in rows), r"\bottomrule"]
    lines += [r"\end{tabular}", *(rf"\par{{\footnotesize {_escaped(note)}}}" for note in notes)]
    return "\n".join(lines) + "\n"


def _drawn(cell: Cell, escape: Callable[[str], str], bold: str) -> str:
    """Return a cell in a markup language, given its function that escapes text and its pattern for bold text."""
    text = bold.format(escape(cell.text)) if cell.is_best else escape(cell.text)
    return f"{text} ({escape(cell.remark)})" if cell.remark else text


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(each, each) for each in text)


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
                    "reported": any(outcome is run for run in each.counting),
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
