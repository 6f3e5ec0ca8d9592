"""A study's whole table: its lines side by side, with the best of each setting and the sentences that explain it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from umbel.common.storage.run_status import Record
from umbel.studies.file import Published, StudyFile, TableSettings, label
from umbel.studies.held_out import tested_examples
from umbel.studies.jobs import first_difference
from umbel.studies.plan import Line
from umbel.studies.table.digits import rounded
from umbel.studies.table.lines import Judged, judge


@dataclass(frozen=True)
class Entry:
    """One line of the table, of the study's own or of a paper.

    Attributes:
        cells: The line of table.csv.
        setting: Its grid point, in words.
        metric: The name of its cell with the reported metric, or "" if it has no result.
    """

    cells: Record
    setting: str
    metric: str


@dataclass(frozen=True)
class Results:
    """The lines of a study's table, the runs behind the study's own lines, and the table's caption."""

    entries: list[Entry]
    judged: list[Judged]
    caption: list[str]

    @property
    def rows(self) -> list[Record]:
        """The lines of table.csv."""
        return [each.cells for each in self.entries]


def tabulate(lines: Sequence[Line], study: StudyFile) -> Results:
    """Read the runs of a study's lines, and compare the lines at each grid point."""
    judged = [judge(line, study.report) for line in lines]
    _note_identical_runs(judged)
    entries = [Entry(each.cells, label(each.line.point), each.metric) for each in judged]
    if study.published:
        entries += _published_entries(study.published, judged)
    rivals = defaultdict(list)
    for each in judged:
        if each.counting:
            rivals[label(each.line.point)].append(each)
    rankings = {setting: _ranked(_comparable(own)) for setting, own in rivals.items()}
    for setting, ranking in rankings.items():
        _mark_best(ranking, [each for each in entries if each.setting == setting])
    return Results(entries, judged, [*_method(judged, study.report), *_on_the_best(judged, rankings)])


def metric_texts(entries: Sequence[Entry], name: str) -> list[str]:
    """Return each entry's `mean ± deviation` in the column `name`.

    The reported metric is rounded for each setting apart, since settings may differ in scale.
    """
    is_reported = any(entry.metric == name for entry in entries)
    places = defaultdict(list)
    for place, entry in enumerate(entries):
        places[entry.setting if is_reported else ""].append(place)
    texts = [""] * len(entries)
    for own in places.values():
        column = [(entries[place].cells.get(name), entries[place].cells.get(f"{name}_sd")) for place in own]
        for place, text in zip(own, rounded(column, counts="round" in name), strict=True):
            texts[place] = text
    return texts


def _note_identical_runs(judged: Sequence[Judged]) -> None:
    """Note each line whose scores equal those of its row at another grid point, or those of another row at its own."""
    seen: dict[tuple[str, str, str], Line] = {}
    for each in judged:
        line = each.line
        if not each.counting:
            continue
        scores = repr([[(own.get("train_loss"), own["test"]) for own in run.curve] for run in each.counting])
        twin = seen.setdefault(("row", line.row, scores), line)
        if twin is not line and not line.candidates[each.picked].unread & line.point.keys():
            each.add_note(f"its scores equal those with {label(twin.point)}, so that key has no effect on them here")
        twin = seen.setdefault(("point", label(line.point), scores), line)
        if twin is not line and not each.counting[0].job.was_solved:  # a federated exact fit should equal a pooled one
            each.add_note(f"its scores equal those of the row {twin.row} in every round")


def _published_entries(published: Published, judged: Sequence[Judged]) -> Iterator[Entry]:
    """Yield a paper's results, in the column of the study's own metric. They belong to no one point of a grid."""
    column = next((each.metric for each in judged if each.metric), f"test_{judged[0].goal.reported}")
    settings = {label(each.line.point) for each in judged}
    setting = settings.pop() if len(settings) == 1 else "published"
    note = f"published, and not run here: {published.source.rstrip('.')}"
    for name, value in published.rows.items():
        mean, deviation = value if isinstance(value, tuple) else (value, None)
        cells = {"row": f"{name} (published)", column: mean, f"{column}_sd": deviation}
        yield Entry(cells | {"best": False, "runs": 0, "failed": 0, "notes": note}, setting, column)


def _comparable(lines: Sequence[Judged]) -> list[Judged]:
    """Return the largest group of complete lines with one metric on the same examples, and note why others differ."""
    groups: dict[str, tuple[Record, list[Judged]]] = {}
    for each in lines:
        if each.is_complete:
            tests = [tested_examples(run.job.run.config(), each.metric) for run in each.counting]
            measured = tests[0] | {"seed": sorted({own["seed"] for own in tests if "seed" in own})}
            groups.setdefault(repr((each.metric, sorted(measured.items()))), (measured, []))[1].append(each)
    if not groups:
        return []
    usual, largest = max(groups.values(), key=lambda group: len(group[1]))
    first = largest[0]
    for measured, own in groups.values():
        if own is largest:
            continue
        for each in own:
            if each.metric != first.metric:
                reason = f"it has {each.metric}, and {first.line.row} has {first.metric}"
                if (each.metric.startswith("site_") != first.metric.startswith("site_")) and each.line.at_sites:
                    reason += ". Put evaluate.sites = true into [set]"
            else:
                key = first_difference(usual, measured)
                reason = f"its {key} differs from that of {first.line.row}, so it may be tested on other examples"
            each.add_note(f"it is not ranked, since {reason}")
    return largest


def _ranked(lines: Sequence[Judged]) -> list[Judged]:
    """Return comparable lines with the best first, or none if there is only one, or no better end to their metric."""
    signs = {each.goal.reported_sign for each in lines}
    if len(lines) < 2 or signs not in ({1}, {-1}):
        return []
    return sorted(lines, key=lambda each: -each.goal.reported_sign * each.cells[each.metric])


def _mark_best(ranking: Sequence[Judged], entries: Sequence[Entry]) -> None:
    """Mark the best line of a setting, and every line whose mean is the same in the digits that the table shows."""
    if ranking:
        texts = metric_texts(entries, ranking[0].metric)
        shown = {entry.cells["row"]: text.partition(" ")[0] for entry, text in zip(entries, texts, strict=True)}
        for each in ranking:
            each.cells["best"] = shown[each.line.row] == shown[ranking[0].line.row]


def _method(judged: Sequence[Judged], table: TableSettings) -> Iterator[str]:
    """Yield the sentences of the caption that say what the table's numbers are."""
    goal = judged[0].goal
    metrics = " or ".join(dict.fromkeys(each.goal.reported.replace("_", " ") for each in judged))
    when = "its best round on validation data" if table.round == "best" else "its last round"
    counts = {each.line.row: len(each.line.candidates[0].jobs) for each in judged}
    most = max(counts.values())
    over = f"as the mean ± the standard deviation over {most} seeds" if most > 1 else "with one seed"
    yield f"The table has each run's test {metrics} in {when}, {over}."
    if fewer := [f"{row} has {count}" for row, count in counts.items() if count < most]:
        yield f"Some rows have fewer seeds: {', '.join(fewer)}."
    if any(each.metric.startswith("site_") for each in judged):
        yield "The test examples are the sites' own, which they hold out of training."
    if any(each.metric.startswith("user_") for each in judged):
        yield "A user test metric is measured with the global model, on whole sites that never train."
    if any(any(each.folds) for each in judged):
        yield f"Settings are picked by {table.folds}-fold cross-validation in the training rows."
    if goal.picking != goal.reported:
        yield f"Rounds and settings are picked by the {_end(goal.picking_sign)} {goal.picking.replace('_', ' ')}."


def _on_the_best(judged: Sequence[Judged], rankings: dict[str, list[Judged]]) -> Iterator[str]:
    """Yield the sentences of the caption that say what bold means, and where more seeds could change it."""
    rankings = {setting: ranking for setting, ranking in rankings.items() if ranking}
    if not rankings:
        if not judged[0].goal.reported_sign:
            yield 'No row is marked as best. Set table.best to "highest" or "lowest" to say which end is better.'
        return
    ends = " or ".join(dict.fromkeys(_end(ranking[0].goal.reported_sign) for ranking in rankings.values()))
    yield f"The best result is the {ends} mean, among the study's own rows that have all their runs."
    close = [setting for setting, ranking in rankings.items() if _is_within_noise(*ranking[:2])]
    if close:
        where = f" with {'; '.join(close)}" if len(close) < len(rankings) else ""
        if len(close) == len(rankings) > 1:
            where = " in every column"
        yield f"Its lead{where} is under two standard errors, so more seeds could change the order."


def _is_within_noise(first: Judged, second: Judged) -> bool:
    """Return whether two lines' means differ by less than twice the standard error that their seeds give."""
    variance = sum((each.cells[f"{each.metric}_sd"] or 0) ** 2 / len(each.counting) for each in (first, second))
    return abs(first.cells[first.metric] - second.cells[second.metric]) < 2 * math.sqrt(variance)


def _end(sign: int) -> str:
    return "highest" if sign > 0 else "lowest"
