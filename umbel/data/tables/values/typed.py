"""Turning a file's raw columns into a data frame of numbers and categories."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.common.errors import UsageError
from umbel.common.findings import Finding
from umbel.data.tables.checks.missing_codes import labelled_missing_classes
from umbel.data.tables.decoding import can_spell, is_garbled, western_finding
from umbel.data.tables.formats.layout import footer_finding
from umbel.data.tables.formats.raw import RawColumn, RawTable, Texts, for_each_cell
from umbel.data.tables.frames import Frame, arrow, pandas
from umbel.data.tables.values import numbers, words
from umbel.data.tables.values.ids import ids_on_first_rows, rounded_ids
from umbel.data.tables.values.meaning import Meaning
from umbel.data.tables.values.mixtures import holds_numbers, text_among_numbers
from umbel.data.tables.values.numbers import Classified
from umbel.data.tables.values.recoding import distinct_cells, number_in, recoded, relabelled

Numbers = NDArray[np.float64]
_LARGEST = 1e30
_LEAST_SUMMED = 20  # fewer small counts than this can add up to the last row's by chance


def typed_table(table: RawTable, meanings: Sequence[Meaning], decimal: str | None) -> tuple[Frame, list[Finding]]:
    """Return a table's columns as float64 numbers or as labels, indexed by their rows in the file, with the findings.

    `meanings` has what is declared about each of the table's columns. Text among numbers becomes NaN, with a finding
    that stops the run.
    """
    findings = [*table.findings, *_encoding_findings(table, meanings)]
    where = str(table.path)
    columns = [
        recoded(column, meaning, where, findings) for column, meaning in zip(table.columns, meanings, strict=True)
    ]
    for raw, column, meaning in zip(table.columns, columns, meanings, strict=True):
        if raw.labels and meaning.is_outcome and meaning.is_text and not meaning.listed:
            findings += labelled_missing_classes(raw, column)
    typed: dict[str, Any] = dict.fromkeys(column.name for column in columns)
    measured = []
    for cells, meaning in zip(Classified.each_of(columns), meanings, strict=True):
        name = cells.column.name
        if not (meaning.is_text or meaning.is_identifier):
            bare, unit = numbers.without_unit(numbers.with_leading_minus(cells), is_number=meaning.is_number)
            if (meaning.is_number and bare.where(numbers.NUMBER).any()) or holds_numbers(bare):
                measured.append((bare, meaning))
                if unit:
                    found = f"{name!r} is read as {'fractions of 1' if unit == '%' else f'numbers, in {unit}'}."
                    findings.append(Finding(code="unit-in-cells", where=where, column=name, found=found))
                continue
        if meaning.is_converted:
            raise UsageError(
                f"{where}: task.offer gives {name!r} a scale or an offset, and that column is not read as numbers.",
                code="scale-without-numbers",
            )
        typed[name] = _labels(cells.column, meaning)
        if meaning.is_identifier:
            findings += [*rounded_ids(cells, table), *ids_on_first_rows(cells, table)]
    mark = decimal or numbers.decimal_mark(table.path, (cells for cells, _ in measured), table.separator)
    texts = [cells.column.texts for cells, _ in measured if cells.column.texts is not None]
    parsed = for_each_cell(lambda each: numbers.parsed(each, mark), texts)
    for cells, meaning in measured:
        values = _stored_or_parsed(cells.column, None if cells.column.texts is None else next(parsed))
        findings += _number_findings(cells, values, meaning, table)
        typed[cells.column.name] = _in_study_units(values, meaning)
        _require_trainable(typed[cells.column.name], cells.column.name, table)
    frame = frame_of(typed, table.rows)
    if _ends_in_sums([typed[cells.column.name] for cells, _ in measured]):
        findings.append(footer_finding(table.path, [table.rows[-1]]))
        frame = frame.iloc[:-1]
    return frame, findings


def frame_of(columns: dict[str, Numbers | Texts], rows: NDArray[np.int64]) -> Frame:
    as_texts = pandas().arrays.ArrowStringArray
    arrays = {name: each if isinstance(each, np.ndarray) else as_texts(each) for name, each in columns.items()}
    return pandas().DataFrame(arrays, index=rows)


def _labels(column: RawColumn, meaning: Meaning) -> Texts:
    """Return a column of categories, in which the marks for a missing value are null and booleans have one spelling."""
    present = [words.label_of(cell) for cell in distinct_cells(column)]
    values = {*meaning.listed, *meaning.respelt.values()} - {""}
    if not (meaning.is_identifier or meaning.is_settled):
        values.update(words.values_by_company({*present, *values}))
    present = [label for label in present if label in values or label.lower() not in words.MISSING]
    spellings = {label: label for label in present}
    if not meaning.is_identifier:
        spellings |= words.boolean_labels(present)
    if meaning.listed:
        exact = dict.fromkeys(meaning.listed)
        listed = {words.comparable(each): each for each in reversed(exact)}
        for label in present:
            spellings[label] = label if label in exact else listed.get(words.comparable(label), spellings[label])
    return relabelled(column, lambda cell: spellings.get(words.label_of(cell))).texts


def _stored_or_parsed(column: RawColumn, parsed: Numbers | None) -> Numbers:
    if column.numbers is None:
        assert parsed is not None
        return parsed
    return column.numbers if parsed is None else np.where(np.isnan(column.numbers), parsed, column.numbers)


def _number_findings(cells: Classified, values: Numbers, meaning: Meaning, table: RawTable) -> list[Finding]:
    name = cells.column.name
    if (strange := cells.where(numbers.PRESENT) & np.isnan(values)).any():
        return [text_among_numbers(cells, strange, str(table.path), table.rows)]
    if meaning.is_number or not (padded := cells.where(numbers.PADDED)).any():
        return []
    finding = Finding(
        code="leading-zeros",
        where=f"{table.path}, row {table.rows[padded][0]}",
        column=name,
        found=f"{name!r} has numbers with leading zeros, such as {cells.first(padded)!r}, as codes and ids have.",
        remedy="List the column in task.categorical or in task.ignore.",
        stops=True,
    )
    return [finding]


def _in_study_units(values: Numbers, meaning: Meaning) -> Numbers:
    """Convert numbers to the study's unit, and take out the study's missing codes."""
    codes = [code for each in meaning.missing if each not in meaning.listed and (code := number_in(each)) is not None]
    if meaning.is_converted:
        # A file in another unit may use the study's 999 as well, but there 99 can also be an ordinary value.
        others = values[~np.isin(values, codes) & ~np.isnan(values)]
        beyond = [code for code in codes if not (len(others) and others.min() < code < others.max())]
        values = np.where(np.isin(values, beyond), np.nan, values) * meaning.scale + meaning.offset
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def _require_trainable(values: Numbers, name: str, table: RawTable) -> None:
    if (huge := np.abs(values) > _LARGEST).any():
        raise UsageError(
            f"{table.path}, row {table.rows[huge][0]}: {name!r} is {values[huge][0]:g}, which is too large to train "
            "on. If that marks a missing value, list it in task.missing.",
            code="too-large",
        )


def _ends_in_sums(columns: Iterable[Numbers]) -> bool:
    """Return whether the last row is a row of totals without a label: most of its numbers are their columns' sums."""
    filled = summed = terms = 0
    for values in columns:
        if len(values) > 2 and not np.isnan(last := values[-1]):
            filled += 1
            above = values[:-1]
            if abs(np.nansum(above) - last) <= 1e-9 * last and last > np.nanmax(above, initial=0):
                summed += 1
                terms += int((above > 0).sum())
    return 2 * summed > filled and terms >= _LEAST_SUMMED


def _encoding_findings(table: RawTable, meanings: Sequence[Meaning]) -> list[Finding]:
    """Show the accented words of a file that was taken to be cp1252.

    A wrong guess among Latin alphabets only misspells labels. The run stops if the study names a value that cp1252
    can't spell, which would never match, or if the words are garbled, as where rows in UTF-8 spell a label otherwise.
    """
    if not table.is_western:
        return []
    cells = itertools.chain.from_iterable([each.name, *_accented_cells(each)] for each in table.columns)
    if not (texts := [text for text in cells if not text.isascii()]):
        return []
    is_foreign = not can_spell("cp1252", (word for meaning in meanings for word in meaning.words))
    return [western_finding(table.path, texts, stops=is_foreign or any(map(is_garbled, texts)))]


def _accented_cells(column: RawColumn) -> list[str]:
    compute = arrow().compute
    texts = column.as_texts()
    return texts.filter(compute.invert(compute.string_is_ascii(texts))).unique().to_pylist()
