"""Tables of patients with survival times, and studies of them, for the tests of a cohort's description."""

import numpy as np
import pandas as pd

from umbel.common.config.overrides import apply_overrides
from umbel.experiment import read_experiment
from umbel.server.cohort import simulated_cohort
from umbel.tasks.context import build_task

SURVIVAL = {"task.kind": "survival", "task.time": "days", "task.event": "died"}


def trial(count=300, seed=0, arms=("drug", "placebo")):
    generator = np.random.default_rng(seed)
    arm = generator.integers(len(arms), size=count)
    death = generator.exponential(400 / (1 + arm / 2))
    end = generator.uniform(0, 1500, count)
    columns = {
        "age": generator.normal(60 + arm, 10).round(1),
        "stage": generator.choice(["I", "II", "III"], count),
        "smoker": generator.integers(2, size=count),
        "arm": np.array(arms)[arm],
        "days": np.ceil(np.minimum(death, end)),
        "died": (death <= end).astype(int),
    }
    return pd.DataFrame(columns)


def cohort_of(frame, changes):
    """Return the cohort that a simulation gives for this table, which is written to the working directory."""
    frame.to_csv("trial.csv", index=False)
    table = apply_overrides({"task": {"name": "tabular", "path": "trial.csv"}}, changes)
    config = read_experiment(table, None).config
    return simulated_cohort(config, build_task(config))


def characteristic(cohort, name):
    (found,) = (each for each in cohort.baseline if each.name == name)
    return found
