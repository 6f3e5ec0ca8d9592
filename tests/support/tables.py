"""Generated studies, as data frames and as files."""

import numpy as np
import pandas as pd

import umbel
from umbel.common.config.overrides import apply_overrides


def study(count=240, seed=0):
    generator = np.random.default_rng(seed)
    age = generator.integers(30, 80, count)
    marker = generator.normal(5, 1.5, count).round(2)
    smoker = generator.choice(["never", "former", "current"], count)
    odds = np.exp(0.12 * (age - 55) + 1.2 * (marker - 5) + (smoker == "current"))
    ill = (generator.random(count) < odds / (1 + odds)).astype(int)
    hospital = np.array(["east", "north", "south"])[np.arange(count) % 3]
    marker[::17] = np.nan
    return pd.DataFrame({"hospital": hospital, "age": age, "marker": marker, "smoker": smoker, "ill": ill})


def survival_study(count=150):
    frame = study(count).drop(columns="ill").dropna()
    generator = np.random.default_rng(1)
    hazard = np.exp(0.03 * frame["age"] + 0.3 * frame["marker"])
    return frame.assign(
        time=np.ceil(generator.exponential(600 / hazard)), status=(generator.random(len(frame)) < 0.7).astype(int)
    )


def write_table(path, frame):
    frame.to_csv(path, index=False)
    return str(path)


def experiment(path, changes=None):
    table = {
        "rounds": 3,
        "task": {"name": "tabular", "path": str(path), "target": "ill", "site_column": "hospital"},
        "clients": {"partition": "natural"},
        "train": {"lr": 0.2, "batch_size": 16},
        "simulation": {"engine": "local"},
    }
    return apply_overrides(table, changes or {})


def train(path, changes=None, out=None):
    return umbel.simulate(experiment(path, changes), out=out)
