"""The table of a model's metrics on held-out users, for the terminal, the report and the model card."""

import re
from collections.abc import Mapping, Sequence

from umbel.common.config.schema import Config
from umbel.common.storage.metrics import USERS
from umbel.common.storage.run_status import Record
from umbel.reports.formats.sections import Section

_SPLITS = {"val": "validation", "test": "test"}


def user_sections(config: Config, rounds: Sequence[Record], best: Mapping[str, object] = {}) -> list[Section]:
    """Return a section on the held-out users in the last of the `rounds` that scored them, and one on the best round.

    `best` is as in run.json. The result is empty for a run without such users.
    """
    scored = [line for line in rounds if any(name.startswith(USERS) for name in line)]
    sections = [_section(config, line, f"Held-out users after round {line['round']}") for line in scored[-1:]]
    for line in scored[:-1]:
        if line["round"] == best.get("round"):
            sections.append(_section(config, line, f"Held-out users after round {line['round']}, the best round"))
    return sections


def _section(config: Config, line: Record, title: str) -> Section:
    percentiles = config.evaluate.percentiles or ()
    rows = []
    cohorts = []
    for split, word in _SPLITS.items():
        prefix = f"{USERS}{split}_"
        own = {name.removeprefix(prefix): value for name, value in line.items() if name.startswith(prefix)}
        if not own:
            continue
        cohorts.append(f"{own.pop('users'):,.0f} {word} users")
        for metric in dict.fromkeys(re.sub(r"^(weighted_mean|mean|p\d+)_", "", name) for name in own):
            overall = metric if metric in own else f"weighted_mean_{metric}"
            names = [overall, f"mean_{metric}", *(f"p{share}_{metric}" for share in percentiles)]
            cells = ["" if own.get(name) is None else f"{own[name]:.4g}" for name in names]
            if overall != metric:
                cells[0] += "*"
            rows.append([word, metric, *cells])
    header = ["Users", "Metric", "Over examples", "Mean over users", *(f"{share}%" for share in percentiles)]
    notes = ["The percentages are percentiles over the users."] if percentiles else []
    if any(row[2].endswith("*") for row in rows):
        notes.append("* This metric can't be pooled, so it is the mean of the users' values, weighted by their sizes.")
    lead = [f"The global model was scored on {' and '.join(cohorts)}, which never train."]
    return Section(title, lead, table=(header, rows), notes=notes)
