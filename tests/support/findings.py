"""The findings of a generated table, without a file or a run."""

import numpy as np
import pandas as pd

from umbel.data.tables.checks.declared import Declared
from umbel.data.tables.checks.grid import Grid
from umbel.data.tables.checks.labels import label_findings
from umbel.data.tables.checks.rows import row_findings
from umbel.data.tables.checks.units import unit_findings
from umbel.data.tables.dialect import column_key
from umbel.data.tables.summary import merged, summarise_briefly
from umbel.tasks.tables.checks import by_column, distinct


def cohort(count=360, seed=0, sites="abc"):
    generator = np.random.default_rng(seed)
    age = generator.normal(60, 11, count).round().clip(18, 90)
    smoker = generator.choice(["no", "yes"], count, p=[0.75, 0.25])
    odds = np.exp(-0.7 + 0.05 * (age - 60) + 1.4 * (smoker == "yes"))
    died = (generator.random(count) < odds / (1 + odds)).astype(int)
    creatinine = generator.lognormal(0, 0.3, count).round(2)
    columns = {"site": np.resize(list(sites), count), "age": age, "smoker": smoker, "creatinine": creatinine}
    return pd.DataFrame(columns | {"died": died})


def findings_of(frame, *, is_number=False):
    """The table has the columns `site` and `died`, and all others are inputs."""
    rows = frame.reset_index(drop=True).groupby("site").indices
    frame = frame.drop(columns="site")
    declared = Declared(numbers=["died"]) if is_number else Declared(classes=["died"])
    inputs = set(map(column_key, frame.columns)) - {"died"}
    sites = {site: summarise_briefly(frame.iloc[own]) for site, own in rows.items()}
    overall = merged(sites.values())
    totals = {column_key(each.name): each.profile for each in overall}
    units = by_column({site: list(unit_findings(own, totals)) for site, own in sites.items()})
    own = row_findings(Grid.of(frame), declared, inputs, rows, is_real=False)
    return distinct([*own, *units, *label_findings(overall, sites, declared)])


def keys_of(frame, **options):
    return {each.key for each in findings_of(frame, **options)}
