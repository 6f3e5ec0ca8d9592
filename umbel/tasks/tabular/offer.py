"""A site's offer, `[task.offer]`: which of its table's columns studies may read, under what names and units."""

import re
from collections.abc import Mapping
from pathlib import Path

import tomli_w
from pydantic import Field

from umbel.common.config.settings import Settings
from umbel.common.errors import UsageError
from umbel.data.tables.dialect import column_key, number_pattern
from umbel.data.tables.frames import Frame, Series, as_categories, find_column, is_numeric, pandas, read_cells

_MANY_VALUES = 15
_IDENTIFYING = re.compile(r"(^|_)(id|mrn|ssn|name|surname|patient|birth|dob|address|phone|email|zip|postcode)($|_)")


class Offered(Settings):
    """A table column that a site lets studies read, with how to convert it to the study's name, spellings and unit."""

    column: str | None = Field(None, min_length=1, description="The column's name in the file. Unset: the same.")
    values: dict[str, str] = Field({}, description="The study's spelling for each of the file's that differs.")
    scale: float = Field(1.0, gt=0, description="The factor that gives the study's unit.")


def source_of(name: str, offered: Offered) -> str:
    """Return the name that the site's own table file has for the column that studies call `name`."""
    return offered.column or name


def renamed(cells: Frame, offer: Mapping[str, Offered]) -> Frame:
    """Return the columns that a site lets studies read, with the study's column names and category spellings."""
    columns = {}
    for name, offered in offer.items():
        column = find_column(cells, source_of(name, offered))
        columns[name] = as_categories(column).replace(offered.values) if offered.values else column
    return pandas().DataFrame(columns, index=cells.index)


def scaled(path: Path, frame: Frame, offer: Mapping[str, Offered]) -> Frame:
    """Convert a table's numbers to the study's units, by multiplying each offered column by its `scale`."""
    for name, offered in offer.items():
        if offered.scale != 1:
            if not is_numeric(frame[name]):
                raise UsageError(
                    f"{path}: task.offer gives {name!r} a scale, and that column is not read as numbers.",
                    code="scale-without-numbers",
                )
            frame[name] = frame[name] * offered.scale
    return frame


def draft_offer(path: Path, section: str, provider_column: str | None) -> str:
    """Draft a `[task.offer]` for site.toml that lists a table's columns, with likely identifiers commented out."""
    patient = [provider_column] if provider_column else []
    cells, _ = read_cells(path, wanted=patient, only=None)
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
