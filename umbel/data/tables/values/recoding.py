"""Replacing a column's codes: by their value labels, by the study's spellings, or by nothing if they are missing."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from umbel.common.findings import Finding
from umbel.data.folders import some
from umbel.data.tables.formats.raw import Mask, RawColumn, as_mask, texts_of
from umbel.data.tables.frames import arrow
from umbel.data.tables.values.meaning import Meaning
from umbel.data.tables.values.words import BOOLEANS, comparable, label_of

_PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
UNKNOWN_LABEL = re.compile(
    r"missing|unknown|refused|declined|no (answer|data|response)|don.?t know|n\.?/?a\.?$|not (applicable|available|"
    r"known|done|measured|recorded|assessed|stated|reported|answered|asked)|unbekannt|fehlend|keine angabe|"
    r"nicht (erhoben|bekannt|gemessen)|inconnu|manquant|desconocido|onbekend",
    re.IGNORECASE,
)


def recoded(column: RawColumn, meaning: Meaning, where: str, findings: list[Finding]) -> RawColumn:
    """Return a column with its value labels and the site's spellings applied, and with its missing codes emptied."""
    if column.declared_missing is not None:
        column = _emptied(column, column.declared_missing & ~_is_named(column, [*meaning.listed, *meaning.respelt]))
    if meaning.own_missing:
        column = _emptied(column, _is_named(column, meaning.own_missing))
    if meaning.missing and not meaning.is_converted:
        column = _emptied(
            column, _is_named(column, meaning.missing) & ~_is_named(column, [*meaning.listed, *meaning.respelt])
        )
    if column.labels and not meaning.is_identifier:
        column = _labelled(column, meaning, where, findings)
    if meaning.respelt:
        column = _respelt(column, meaning.respelt)
    if meaning.missing and (meaning.respelt or meaning.is_converted):
        # A number in another unit is compared once it is converted.
        codes = [each for each in meaning.missing if not (meaning.is_converted and number_in(each) is not None)]
        column = _emptied(column, _is_named(column, codes) & ~_is_named(column, meaning.listed))
    return column


def number_in(text: str) -> float | None:
    """Return the number that a value in a settings file is, or None if it is a word."""
    return float(text) if _PLAIN_NUMBER.fullmatch(text) else None


def relabelled(column: RawColumn, label: Callable[[str], str | None]) -> RawColumn:
    """Return a column of texts in which `label` has replaced each distinct cell. None empties a cell."""
    encoded = column.as_texts().dictionary_encode()
    return RawColumn(column.name, texts_of(list(map(label, encoded.dictionary.to_pylist()))).take(encoded.indices))


def distinct_cells(column: RawColumn, chosen: Mask | None = None) -> list[str]:
    """Return the different cells of a column, or of its `chosen` rows, in the order of their first rows."""
    texts = column.as_texts()
    return (texts if chosen is None else texts.filter(chosen)).drop_null().unique().to_pylist()


def _is_named(column: RawColumn, names: Collection[str]) -> Mask:
    """Return which cells are among `names`: by their text in any case, by their number, or by their value label."""
    lowered = {name.strip().lower() for name in names}
    lowered |= {code.lower() for code, label in column.labels.items() if label.lower() in lowered}
    lowered |= {word for word, truth in BOOLEANS.items() if truth in map(comparable, names)}
    numbers = [number for name in lowered if (number := number_in(name)) is not None]
    if column.texts is None:
        assert column.numbers is not None
        return np.isin(column.numbers, [*numbers, *np.array(numbers, np.float32).tolist()])
    compute = arrow().compute
    named = as_mask(compute.is_in(compute.utf8_lower(column.texts), texts_of(list(lowered))))
    if numbers:
        # As `comparable` does, except that "1.000" may be a thousand.
        plain = compute.replace_substring_regex(column.texts, r"^(-?[0-9]+)[.,](0{1,2}|0{4,})$", r"\1")
        plain = compute.replace_substring_regex(plain, r"^(-?[0-9]+)[.,]([0-9]?[1-9])0?$", r"\1.\2")
        named = named | as_mask(compute.is_in(plain, texts_of([comparable(name) for name in lowered])))
    return named


def _emptied(column: RawColumn, cells: Mask) -> RawColumn:
    return replace(
        column,
        texts=None if column.texts is None else arrow().compute.if_else(cells, None, column.texts),
        numbers=None if column.numbers is None else np.where(cells, np.nan, column.numbers),
    )


def _labelled(column: RawColumn, meaning: Meaning, where: str, findings: list[Finding]) -> RawColumn:
    """Return a column's value labels in place of its codes if it is a category, and otherwise its numbers."""
    codes = distinct_cells(column)
    unknown = [code for code in codes if UNKNOWN_LABEL.match(column.labels.get(code, ""))]
    named = {*meaning.listed, *meaning.respelt}
    known = {code: label for code, label in column.labels.items() if not UNKNOWN_LABEL.match(label)}
    if named & set(column.labels.values()):
        takes_labels = True
    elif named & {*codes, *column.labels} or meaning.is_number:
        takes_labels = False
    elif meaning.is_outcome and set(known) == {"0", "1"}:
        # Sorted labels would make "survived" the positive class, and no label says which one is the event.
        takes_labels = [known["0"].lower(), known["1"].lower()] in (["no", "yes"], ["false", "true"])
        if not takes_labels:
            found = f"{column.name!r} is read by its codes, so 1 stands for {known['1']!r} and 0 for {known['0']!r}."
            findings.append(Finding(code="outcome-by-codes", where=where, column=column.name, found=found))
    else:
        takes_labels = 2 * sum(code in known for code in codes) > len(codes) - len(unknown)
    if takes_labels:
        return relabelled(column, lambda code: column.labels.get(code, code))
    if unknown := [code for code in unknown if code not in named and not meaning.is_text]:
        shown = some([f"{code} ({column.labels[code]})" for code in unknown])
        found = f"By its value labels, {column.name!r} is missing where it is {shown}."
        findings.append(Finding(code="labelled-as-missing", where=where, column=column.name, found=found))
        return _emptied(column, _is_named(column, unknown))
    return column


def _respelt(column: RawColumn, spellings: Mapping[str, str]) -> RawColumn:
    """Replace the values that a site's offer lists. A new value that is a number has a point, whatever the file has.

    The value "" stands for an empty cell.
    """
    by_form = {comparable(old): new for old, new in spellings.items()}
    encoded = column.as_texts().dictionary_encode(null_encoding="encode")
    old = encoded.dictionary.to_pylist()
    new = [spellings.get(label_of(each or ""), by_form.get(comparable(each or ""))) for each in old]
    places = encoded.indices.to_numpy()
    is_changed = np.array([each is not None for each in new], bool)[places]
    given = np.array([number_in(each or "") for each in new], np.float64)[places]
    texts = texts_of([before if after is None else after or None for before, after in zip(old, new, strict=True)])
    kept = np.nan if column.numbers is None else column.numbers
    return RawColumn(column.name, texts.take(places), np.where(is_changed, given, kept))
