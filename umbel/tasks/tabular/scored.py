"""The part of the tabular task that finds the subgroups in a table, and exports the decision threshold."""

import json
from pathlib import Path

import numpy as np
from torch import nn

from umbel.common.errors import UsageError
from umbel.common.storage.files import write_atomic
from umbel.data.tables.dialect import column_key
from umbel.data.tables.frames import find_column
from umbel.data.tables.preprocessing import Encoding
from umbel.tasks.base import Split
from umbel.tasks.scored import ScoredTask
from umbel.tasks.splits.partition import Indices
from umbel.tasks.tabular.study import TableStudy

_MOST_LEVELS = 20  # each has a histogram of its own in one secure sum


class ScoredTable(TableStudy, ScoredTask):
    """A study of a table, with a decision threshold and with subgroups by its categorical columns."""

    def grouping_columns(self) -> list[str]:
        return list(dict.fromkeys([*super().grouping_columns(), *(self.subgroups or ())]))

    @property
    def has_events(self) -> bool:
        return self.kind == "survival" or bool(self.positive_class_name())

    def subgroup_levels(self) -> dict[str, tuple[str | None, ...]]:
        encodings = map(self._subgroup_encoding, self.subgroups or ())
        return {each.name: (*(each.categories or ()), None) for each in encodings}

    def subgroup_codes(self, split: Split, column: str) -> Indices:
        encoding = self._subgroup_encoding(column)
        cells = find_column(self.rows_of(split).frame, column)
        assert cells is not None  # the reader demands each of the `grouping_columns`
        codes = encoding.codes(cells)
        return np.where(codes < 0, encoding.width, codes)

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        if decision := self.decision():
            path = folder / "preprocessing.json"
            table = json.loads(path.read_bytes()) | {"threshold": decision.model_dump()}
            write_atomic(path, json.dumps(table, indent=2, ensure_ascii=False).encode())

    def _subgroup_encoding(self, name: str) -> Encoding:
        encoding = self.column_encodings.get(column_key(name))
        if column_key(name) in map(column_key, self.outcome_columns()):
            problem = "is the outcome. Take it out"
        elif column_key(name) == column_key(self.site_column or ""):
            problem = "names the site. Take it out, and set evaluate.sites=true for each site's results"
        elif encoding is None:
            problem = "has no shared categories. Name another column or, with task.public, add it to task.categories"
        elif encoding.categories is None:
            problem = "holds numbers. If they are codes, list it in task.categorical, or else add a column of bands"
        elif encoding.width > _MOST_LEVELS:
            problem = f"has {encoding.width} values, and {_MOST_LEVELS} is the most. Add a column that joins some"
        else:
            return encoding
        raise UsageError(f"task.subgroups: {name!r} {problem}.", code="bad-subgroup")
