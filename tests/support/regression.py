"""Random clinical tables, and ways to fit them exactly and to compare the fit with another library's."""

from pathlib import Path

import numpy as np
import pandas as pd

from umbel.common.config.overrides import apply_overrides
from umbel.data.tables.preprocessing import Encoding
from umbel.experiment import read_experiment
from umbel.metrics import patients_of
from umbel.statistics.regression.fit import fit_in
from umbel.statistics.solver import Coverage, SiteRows
from umbel.tasks.context import build_task
from umbel.tasks.models import read_notes

from .tables import write_table

FEATURES = ["age", "dose", "smoker", "stage"]


def random_table(seed, count=None):
    """Return a table with an outcome of each kind, whose size, sites, units and effects all depend on the seed."""
    generator = np.random.default_rng(seed)
    count = count or int(generator.integers(300, 600))
    sites = list("abcde")[: generator.integers(3, 6)]
    frame = pd.DataFrame({"site": generator.choice(sites, count)})
    frame["age"] = generator.normal(60, 12, count).round(1)
    frame["dose"] = generator.lognormal(0, 0.6, count) * 10.0 ** generator.integers(-3, 4)
    frame["smoker"] = (generator.random(count) < 0.3).astype(int)
    frame["stage"] = generator.choice(["I", "II", "III"], count, p=[0.5, 0.3, 0.2])
    standard = np.column_stack(
        [(frame.age - 60) / 12, frame.dose / frame.dose.mean(), frame.smoker, frame.stage == "III"]
    )
    risk = standard @ generator.uniform(0.3, 0.7, 4) - 1 + 0.1 * frame.site.map(sites.index).to_numpy()
    frame["years"] = generator.uniform(0.5, 3, count).round(2)
    return frame.assign(
        died=(risk + generator.logistic(size=count) > 0).astype(int),
        level=(40 + 5 * risk + generator.normal(0, 4, count)).round(3),
        visits=generator.poisson(frame.years * np.exp(risk / 2)),
        time=generator.exponential(np.exp(-risk)),
    )


def exact_study(frame, changes):
    task = {"name": "tabular", "target": "died", "site_column": "site", "features": FEATURES, "test_share": 0}
    table = {"task": task | {"path": write_table("study.csv", frame)}, "simulation": {"engine": "local"}}
    return apply_overrides(table, changes)


def solved(frame, changes):
    """Return the fit of the task's solver over the table's sites, with no run around it and no checks of the table."""
    config = read_experiment(exact_study(frame, changes | {"task.solver": "newton"}), None).config
    read = build_task(config).rows().examples
    statistics = [
        Encoding(name=name, mean=column.mean(), scale=column.std())
        if column.dtype.kind == "f"
        else Encoding(name=name, categories=sorted(column.dropna().unique()))
        for name, column in read.items()
    ]
    task = build_task(config, {"statistics": statistics})
    data = task.load("train")
    rows = SiteRows(*(each.numpy() for each in data.examples.tensors), patients_of(data, np.arange(len(data))))
    solver = task.build_solver()
    sites = [solver.at_site(rows.take(data.sites == name), None) for name in np.unique(data.sites)]
    server = solver.at_server()
    while not server.is_done:
        answers = [site.answer(server.question()) for site in sites]
        server.advance({name: sum(answer[name] for answer in answers) for name in answers[0]})
    return fit_in(server.notes(Coverage([], {})))


def fit_of(run):
    return fit_in(read_notes(Path(run) / "model.safetensors"))


def terms_of(estimates):
    """Return the estimated terms as a frame, under the names that a formula gives them."""
    terms = {
        f"C({each.column})[T.{each.category}]" if each.category else each.column: each.model_dump()
        for each in estimates.terms
        if not each.is_reference
    }
    return pd.DataFrame(terms).T.rename({"(intercept)": "Intercept"})


def assert_same_fit(estimates, coefficients, errors, tolerance=1e-6):
    found = terms_of(estimates).loc[coefficients.index]
    np.testing.assert_allclose(found.standard_error.astype(float), errors, rtol=tolerance)
    np.testing.assert_allclose((found.coefficient.astype(float) - coefficients) / errors, 0, atol=10 * tolerance)
