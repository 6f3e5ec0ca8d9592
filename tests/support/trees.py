"""Boosted trees without a run: a solver's two ends in a loop, and tables that are hard to bin."""

import numpy as np
import pandas as pd
import torch

from umbel.statistics.solver import SiteRows
from umbel.statistics.trees.forest import Forest, TreeEnsemble
from umbel.statistics.trees.losses import Logistic, Softmax, SquaredError
from umbel.statistics.trees.model import Boosting, TreesSettings
from umbel.statistics.trees.solver import BoostedTrees

LOSSES = {"two": Logistic(), "three": Softmax(3), "number": SquaredError()}


def solver_for(width, kind="two", **keys):
    settings = TreesSettings(**keys)
    boosting = Boosting(settings, LOSSES[kind], tuple(map(str, range(width))), np.ones(width, bool))
    return BoostedTrees(settings, lambda: boosting)


def site_of(solver, inputs, targets):
    return solver.at_site(SiteRows(inputs, targets, np.arange(len(inputs))), None)


def grow(inputs, targets, kind="two", *, sites=1, restarts=False, **keys):
    """Return the model and its bins' edges. With `restarts`, both ends start anew in every round."""
    solver = solver_for(inputs.shape[1], kind, **keys)
    shares = np.array_split(np.random.default_rng(sites).permutation(len(inputs)), sites)
    server = solver.at_server()
    ends = []
    while not server.is_done:
        if restarts or not ends:
            state, server = server.state(), solver.at_server()
            server.restore(state)
            ends = [site_of(solver, inputs[share], targets[share]) for share in shares]
        question = server.question()
        answers = [site.answer(question) for site in ends]
        declared = solver.parts(question)
        assert {name: each.shape for name, each in answers[0].items()} == {n: e.shape for n, e in declared.items()}
        server.advance({name: sum(answer[name] for answer in answers) for name in declared})
    settings = TreesSettings(**keys)
    model = TreeEnsemble(Forest.empty(settings.count, LOSSES[kind].outputs, 2**settings.depth), inputs.shape[1])
    server.write_into(model)
    return model, [own[own < 3.1e38] for own in question["edges"]]


def margins(model, inputs):
    return model(torch.from_numpy(inputs)).numpy()


def targets_from(signal, kind, generator):
    noisy = signal + generator.normal(size=len(signal))
    return noisy.astype(np.float32) if kind == "number" else np.digitize(noisy, [0] if kind == "two" else [-0.5, 1])


def awkward_table(kind, count=300, seed=0):
    """A table with a skewed column, an outlier, integers, categories, and missing cells that tell of the outcome."""
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "crp": generator.lognormal(0, 2, count).round(2),
            "ph": generator.normal(7.4, 0.05, count).round(3),
            "score": generator.integers(-2, 6, count),
            "ward": generator.choice(["Süd", "north", "east", None], count),
            "hospital": generator.choice(["a", "b", "c"], count),
        }
    )
    lacks = generator.random(count) < 0.2
    signal = np.log1p(table.crp) - 20 * (table.ph - 7.4) + 2 * (table.ward == "Süd") - table.score / 2 - 2 * lacks
    table.loc[lacks, "ph"] = np.nan
    table.loc[0, "crp"] = 1e9
    targets = targets_from(signal.to_numpy(), kind, generator)
    return table.assign(outcome=100 + 30 * targets if kind == "number" else targets)
