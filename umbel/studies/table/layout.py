"""The two layouts of a study's table, as cells of text that the terminal and each kind of file then draw."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from umbel.common.storage.metrics import EPSILONS
from umbel.common.storage.run_status import Record
from umbel.reports.troubles import UNSOUND
from umbel.studies.table.results import Entry, Results, metric_texts

_LAST = ("best", "runs", "failed", "notes")


class Cell(NamedTuple):
    """A cell's text, whether that is the best result and so is bold, and a remark that follows it in brackets."""

    text: str
    is_best: bool = False
    remark: str = ""


class Layout(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]


def columns_of(rows: Sequence[Record]) -> list[str]:
    """Return the column names of table.csv in order: the settings, the metrics, and then the counts and notes."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    metrics = [name for name in names if f"{name}_sd" in names or (name.endswith("_sd") and name[:-3] in names)]
    return [*(name for name in names if name not in (*metrics, *_LAST)), *metrics, *_LAST]


def footnotes(results: Results) -> list[str]:
    """Return the numbered notes, to which both layouts refer."""
    return [visible(f"({number}) {note}.") for note, number in _note_numbers(results).items()]


def detailed(results: Results) -> Layout:
    """Lay out a line for each row at each grid point, with its tuned values, its picked round and its costs."""
    entries = results.entries
    names = columns_of(results.rows)
    shown = [name for name in names[: -len(_LAST)] if not (name.endswith("_sd") and name[:-3] in names)] + ["runs"]
    columns = []
    for name in shown:
        if f"{name}_sd" in names:
            texts = zip(entries, metric_texts(entries, name), strict=True)
            columns.append([Cell(text, entry.cells["best"] and name == entry.metric) for entry, text in texts])
        else:
            columns.append([Cell(visible(entry.cells.get(name, ""))) for entry in entries])
    header = ["" if name == "row" else visible(name if "." in name else name.replace("_", " ")) for name in shown]
    if numbers := _note_numbers(results):
        header.append("note")
        marks = {note: f"unsound ({number})" if UNSOUND in note else f"({number})" for note, number in numbers.items()}
        columns.append([Cell(marks.get(entry.cells["notes"], "")) for entry in entries])
    return Layout(header, [list(line) for line in zip(*columns, strict=True)])


def as_in_a_paper(results: Results) -> Layout:
    """Lay out a row for each method and a column for each grid point. A cell remarks on whatever qualifies it."""
    numbers = _note_numbers(results)
    titles, places = _paper_columns(results.entries)
    texts = {metric: metric_texts(results.entries, metric) for metric in {each.metric for each in results.entries}}
    rows: dict[str, list[Cell]] = {}
    for at, (entry, place) in enumerate(zip(results.entries, places, strict=True)):
        cells = entry.cells
        remarks = []
        if cells["runs"] and cells["failed"]:
            remarks.append(f"{cells['runs']} of {cells['runs'] + cells['failed']} runs")
        remarks += [f"{name.replace('_', ' ')} {cells[name]:.3g}" for name in EPSILONS if cells.get(name) is not None]
        if UNSOUND in cells["notes"]:
            remarks.append("unsound")
        if cells["notes"]:
            remarks.append(f"note {numbers[cells['notes']]}")
        row = rows.setdefault(cells["row"], [Cell("")] * len(titles))
        row[place] = Cell(texts[entry.metric][at] or "no result", cells["best"], ", ".join(remarks))
    return Layout(["", *titles], [[Cell(visible(name)), *row] for name, row in rows.items()])


def paper_records(results: Results) -> list[Record]:
    """Return the paper's layout for a CSV file: each setting has a mean, a deviation, a mark for the best and notes."""
    titles, places = _paper_columns(results.entries)
    empty = dict.fromkeys(title + ending for title in titles for ending in ("", " sd", " best", " runs", " notes"))
    rows: dict[str, Record] = {}
    for entry, place in zip(results.entries, places, strict=True):
        cells = entry.cells
        title = titles[place]
        row = rows.setdefault(cells["row"], {"row": cells["row"], **empty})
        row |= {title: cells.get(entry.metric), f"{title} sd": cells.get(f"{entry.metric}_sd")}
        row |= {f"{title} {name}": cells[name] for name in ("best", "runs", "notes")}
    return list(rows.values())


def visible(value: Any) -> str:
    """Return a value as text, with Python's escapes in place of control characters, which no page or chart may hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def _paper_columns(entries: Sequence[Entry]) -> tuple[list[str], list[int]]:
    """Return the titles of the paper's columns, and each entry's place among them. Two metrics never share a column."""
    metrics = {each.setting: each.metric for each in reversed(entries) if each.metric}
    keys = [(each.setting, each.metric or metrics.get(each.setting, "")) for each in entries]
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    names_metric = len({each.metric for each in entries if each.metric}) > 1
    titles = []
    for setting, metric in places:
        words = [setting, metric.replace("_", " ") if names_metric or not setting else ""]
        titles.append(visible(": ".join(filter(None, words)) or "result"))
    return titles, [places[key] for key in keys]


def _note_numbers(results: Results) -> dict[str, int]:
    notes = dict.fromkeys(row["notes"] for row in results.rows if row["notes"])
    return {note: number for number, note in enumerate(notes, 1)}
