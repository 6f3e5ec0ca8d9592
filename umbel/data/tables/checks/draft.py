"""Drafting the keys that declare a study's columns, from their statistics and findings, for the user to confirm."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from umbel.common.findings import Finding, settling_keys, toml_lines
from umbel.common.wire.frames import printable
from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import Column
from umbel.data.tables.values.words import event_last

_ABOUT_LABELS = ("other-spelling", "other-coding", "unseen-category", "unknown-event-code", "unknown-class")
_MOST_COLUMNS = 500  # nobody confirms a longer list


def draft_keys(columns: Sequence[Column], findings: Sequence[Finding], current: Mapping[str, Any]) -> str:
    """Return lines for the experiment's `[task]` section that declare the `columns` and settle what keys can settle.

    `current` has the task's keys as they are. The draft keeps what they declare, so that it can replace them.
    """
    stopping = [each for each in findings if each.stops and not each.is_accepted(current.get("accept", ()))]
    keys = settling_keys(stopping)
    ignored = list(dict.fromkeys([*current.get("ignore", ()), *keys.get("ignore", ())]))
    missing = dict(current.get("missing", {}))
    for name, codes in keys.get("missing", {}).items():
        spelt = next((each for each in missing if column_key(each) == column_key(name)), name)
        missing[spelt] = [*missing.get(spelt, ()), *codes]
    categories = dict(current.get("categories", {}))
    ranges = dict(current.get("ranges", {}))
    # Listing both spellings of a category would settle its finding, and leave the fault in the table.
    doubtful = [each.column for each in stopping if each.code in _ABOUT_LABELS or each.setting == "missing"]
    outcomes = [current.get(key) or "" for key in ("event", "time", "exposure")]
    if current.get("classes") or current.get("kind") == "classification":
        target = [each for each in columns if column_key(each.name) == column_key(current.get("target", ""))]
        # The statistics have a class such as "0" as a number, so that they can show its mean.
        outcomes += [each.name for each in target if each.kind == "number" or current.get("classes")]
    skipped = set(map(column_key, [*ignored, *categories, *ranges, *doubtful, *outcomes]))
    for column in columns[:_MOST_COLUMNS]:
        if column_key(column.name) in skipped:
            continue
        if column.kind == "category" and column.categories:
            is_target = column_key(column.name) == column_key(current.get("target") or "")
            categories[column.name] = event_last(column.categories) if is_target else list(column.categories)
        elif column.kind == "number" and column.std and not column.hides_moments:
            ranges[column.name] = _usual_range(column, column.std)
    drafted = {"ignore": ignored, "missing": missing, "categories": categories, "ranges": ranges}
    lines = ["# A draft to confirm. Put it right under [task], in place of the keys of these names."]
    lines += toml_lines({key: value for key, value in drafted.items() if value})
    lines.append("# A column's first category is the reference level, and of two classes the second is positive.")
    lines.append("# Add the values that are possible at all, as in: limits.age = [18, 110]")
    if any(doubtful):
        lines.append("# A column with a finding has no range or categories yet. Settle it, and draft again for those.")
    for each in [each for each in stopping if not settling_keys([each])][:_MOST_COLUMNS]:
        lines.append(f"# Not settled by these keys: {printable(each.key)}")
        lines += [f"# {line}" for line in each.lines]
    return "\n".join(lines) + "\n"


def _usual_range(column: Column, deviation: float) -> list[float]:
    """Return round numbers around the bulk of a column, and not its extremes, which are single patients' values."""
    low, high = column.mean - 2 * deviation, column.mean + 2 * deviation
    if column.cells.total:
        least, most = column.cells.quantiles([0.01, 0.99])
        low, high = (least, most) if least < most else (low, high)
    step = 10.0 ** math.floor(math.log10((high - low) / 2))
    return [float(f"{step * end:.12g}") for end in (math.floor(low / step), math.ceil(high / step))]
