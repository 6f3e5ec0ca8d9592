"""A site's offer, `[task.offer]`: which of its table's columns studies may read, under what names and units."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tomli_w
from pydantic import Field

from umbel.common.config.settings import Settings
from umbel.data.tables.dialect import column_key, number_pattern
from umbel.data.tables.formats.files import read_raw
from umbel.data.tables.formats.raw import RawTable, Request
from umbel.data.tables.frames import Series, as_categories
from umbel.data.tables.values.meaning import Meaning
from umbel.data.tables.values.typed import typed_table

_MANY_VALUES = 15
_IDENTIFYING = re.compile(r"(^|_)(id|mrn|ssn|name|surname|patient|birth|dob|address|phone|email|zip|postcode)($|_)")


class Offered(Settings):
    """A table column that a site lets studies read, with how to convert it to the study's name, spellings and unit."""

    column: str | None = Field(None, min_length=1, description="The column's name in the file. Unset: the same.")
    values: dict[str, str] = Field({}, description="The study's spelling, or number, for each value that differs.")
    scale: float = Field(1.0, gt=0, description="The factor that gives the study's unit.")
    offset: float | None = Field(None, description="What is added after that factor, as for degrees Fahrenheit.")
    missing: tuple[str, ...] | None = Field(None, description="The file's own codes for an unknown value.")


def source_of(name: str, offered: Offered) -> str:
    """Return the name that the site's own table file has for the column that studies call `name`."""
    return offered.column or name


def renamed(table: RawTable, offer: Mapping[str, Offered]) -> RawTable:
    """Return the columns of an `offer` under the study's names, without the findings about any other column."""
    by_key = {column_key(column.name): column for column in table.columns}
    sources = {name: column_key(source_of(name, offered)) for name, offered in offer.items()}
    names = {source: name for name, source in sources.items()} | {"": ""}
    findings = [
        replace(each, column=names[column_key(each.column)])
        for each in table.findings
        if column_key(each.column) in names
    ]
    columns = [replace(by_key[source], name=name) for name, source in sources.items()]
    return replace(table, columns=columns, findings=findings)


def draft_offer(
    path: Path, section: str, provider_column: str | None, *, encoding: str | None = None, sheet: str | None = None
) -> str:
    """Draft a `[task.offer]` for site.toml that lists a table's columns, with likely identifiers commented out."""
    patient = [provider_column] if provider_column else []
    table = read_raw(path, Request(wanted=patient, encoding=encoding, sheet=sheet, skips_twins=True))
    cells, _ = typed_table(table, [Meaning(is_identifier=True)] * len(table.columns), ".")
    lines = [
        "List the columns that studies may read. This is a draft: delete each line that you don't offer.",
        f"[{section}.offer]",
    ]
    for name, column in cells.items():
        if column_key(name) in map(column_key, patient):
            continue
        entry = tomli_w.dumps({name: 0}).removesuffix("0\n") + "{}"
        lines.append(f"# {entry}  # it may identify a patient" if _may_identify(name, column) else entry)
    return "\n".join(lines)


def _may_identify(name: str, column: Series) -> bool:
    """Return whether a column may identify patients, by its name or by values like names, dates or record numbers."""
    if _IDENTIFYING.search(column_key(name)):
        return True
    texts = as_categories(column.dropna()).drop_duplicates()
    are_numbers = texts.str.fullmatch(number_pattern(".")) | texts.str.fullmatch(number_pattern(","))
    if 2 * are_numbers.sum() < len(texts):
        return len(texts) >= _MANY_VALUES or len(texts) == column.count()
    are_long_whole_numbers = texts.str.fullmatch(r"[0-9]{5,}").all()
    is_a_count_of_rows = len(texts) == len(column) and texts.str.fullmatch(r"[0-9]+").all()
    return len(texts) >= _MANY_VALUES and bool(are_long_whole_numbers or is_a_count_of_rows)
