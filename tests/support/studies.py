"""Small studies, for the tests of their tables."""

import json
from pathlib import Path
from unittest.mock import patch

import umbel
from tests.support.runs import blobs, lines
from umbel.studies.file import read_study
from umbel.studies.plan import plan_lines


def quick_study(changes=None, only=(), **keys):
    """Run a study of one round into study/, without its charts, which take longer than its runs."""
    with patch("umbel.studies.table.page._chart", return_value=None):
        file = {"experiment": blobs({"rounds": 1, **(changes or {})}), **keys}
        return umbel.study(file, out="study", rows=only, workers=1)


def planned(changes=None, **keys):
    """Return the lines of a study's table, without running it."""
    return plan_lines(*read_study({"experiment": blobs(changes), **keys}), Path("study").resolve(), {}, ())


def forge(folder, **metrics):
    """Put these metrics into the last round of a run of study/."""
    path = Path("study", folder, "metrics.jsonl")
    *earlier, last = lines(path)
    path.write_text("".join(json.dumps(line) + "\n" for line in [*earlier, last | metrics]))
