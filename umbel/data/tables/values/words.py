"""The words that mean the same in every table: marks for a missing value, and booleans."""

import re
from collections.abc import Collection

from umbel.data.tables.frames import WHOLE_NUMBER

# A row's hash skips these, so a change to this list would move rows between folds.
PLAIN_MISSING = frozenset(("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", ".", "-", "--", "\u2013", "\u2014"))
_SPREADSHEET_ERRORS = (
    "#div/0! #value! #ref! #name? #num! #null! #nv #wert! #bezug! #zahl! #valeur! #nom? #nombre! #n/d #n/b #valore!"
)
MISSING = PLAIN_MISSING | {"\\n", *_SPREADSHEET_ERRORS.split()}  # in lower case. Databases write \N.

TRUE = "True"
FALSE = "False"
# Excel writes a boolean into a CSV file in the language of its menus.
_TRUE_WORDS = "true wahr vrai verdadero verdadeiro vero waar sant sann sandt tosi prawda pravda igaz истина"
_FALSE_WORDS = "false falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis ложь"
BOOLEANS = dict.fromkeys(_TRUE_WORDS.split(), TRUE) | dict.fromkeys(_FALSE_WORDS.split(), FALSE)

_DASHES = ("-", "--", "\u2013", "\u2014")
_POSITIVE = re.compile(r"\(?[1-4]?\++\)?|\+/?-|\u00b1|pos(itive?|itif|itivo)?\.?", re.IGNORECASE)
_REGIONS = frozenset({"EU", "APAC", "EMEA", "LATAM"})
_NO_EVENT = re.compile(
    r"unchecked|nein|nee|nej|nei|ne|none|controls?|healthy|normal|surviv(ed|ors?)|(no|not|non|kein|keine)([ _-].*)?"
    r"|(un|non)(complicated|infected|affected|diseased|fatal)|.*[ _-]free",
    re.IGNORECASE,
)
_EVENT = re.compile(
    r"(died|dead|death|deceased|expired)( .*)?|fatal|no[nt][ _-]?surviv(ed|ors?)|did not survive"
    r"|(ver|ge)storben|d[eé]c[eé]d[eé]e?|fallecid[oa]|overleden|relapsed?|recurrence|recurred|(re)?admi(tted|ssion)",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(WHOLE_NUMBER)


def label_of(text: str) -> str:
    """Return a cell as a category's label, in which a whole number has no decimals."""
    return _WHOLE_NUMBER.sub(r"\1", text)


def comparable(text: str) -> str:
    """Return the form in which two spellings of one boolean, or of one number, are equal."""
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if re.fullmatch(r"-?[0-9]+[.,][0-9]+", text):
        return text.replace(",", ".").rstrip("0").removesuffix(".")
    return text


def values_by_company(labels: Collection[str]) -> list[str]:
    """Return the usual marks for a missing value that are real values beside these other `labels` of their column.

    A dash beside "+" is a negative result, "NA" beside "EU" is North America, and "Na" beside "K" is sodium.
    """
    values = list(_DASHES) if any(map(_POSITIVE.fullmatch, labels)) else []
    if _REGIONS.intersection(labels):
        values.append("NA")
    if "K" in labels:
        values.append("Na")
    return values


def event_last(classes: Collection[str]) -> list[str]:
    """Return an outcome's classes in their order, except that of two an event comes last, and a "no" first."""
    if len(classes) != 2:
        return list(classes)
    return sorted(classes, key=lambda label: (bool(_EVENT.fullmatch(label)), not _NO_EVENT.fullmatch(label)))


def boolean_labels(labels: Collection[str]) -> dict[str, str]:
    """Return `TRUE` or `FALSE` for each of a column's labels that is a boolean.

    A word such as "falsch" has other uses, so it counts only beside its opposite or where the column has nothing else.
    """
    found = {label: BOOLEANS[label.lower()] for label in labels if label.lower() in BOOLEANS}
    if len(found) == len(labels) or len(set(found.values())) == 2:
        return found
    return {label: truth for label, truth in found.items() if label.lower() == truth.lower()}
