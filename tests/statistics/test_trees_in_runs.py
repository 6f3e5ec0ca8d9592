"""Boosted trees through whole simulations: their export, masks, a resume, and what they refuse."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost

import umbel
from tests.support.data import real_table
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, ROOT, same_bits, weights
from tests.support.trees import LOSSES, awkward_table
from umbel.common.config.overrides import apply_overrides
from umbel.experiment import load_experiment


def experiment(kind="two", changes=None, table=None):
    (awkward_table(kind) if table is None else table).to_csv("table.csv", index=False)
    task = {"name": "tabular", "path": "table.csv", "target": "outcome", "site_column": "hospital", "model": "trees"}
    task |= {"kind": "regression" if kind == "number" else "classification", "trees": {"count": 3}}
    return apply_overrides({"task": task, "simulation": {"engine": "local"}}, changes or {})


def run_the_manual(table):
    """Run the manual's code for XGBoost on this table, and return its variables."""
    table.to_csv("heart.csv", index=False)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "trees.md").read_text(), re.DOTALL)
    exec(code, found := {})
    return found


@pytest.mark.parametrize("kind", LOSSES)
def test_xgboost_gives_the_predictions_of_the_export_also_on_edges(kind):
    result = umbel.simulate(experiment(kind), overrides={"task.accept": ["unseen-category:ward"]})
    export = umbel.export(result, out="trees-export")
    booster = xgboost.Booster(model_file=export / "xgboost.json")
    splits = booster.trees_to_dataframe()
    tables = [
        fresh := awkward_table(kind, 20, seed=1),
        fresh.assign(crp=np.nan, score=np.nan),
        fresh.assign(ward="new"),
    ]
    for name, edge in splits.loc[splits.Feature.isin(fresh.columns), ["Feature", "Split"]].drop_duplicates().to_numpy():
        near = [edge, np.nextafter(edge, -np.inf), float(np.nextafter(np.float32(edge), -np.inf))]
        tables += [fresh.assign(**{name: value}) for value in near if edge < 1e38]
    assert len(tables) > 10
    manual = run_the_manual(pd.concat(tables))
    (path,) = umbel.predict(result, "heart.csv")
    own = pd.read_csv(path).filter(regex={"two": "probability 1", "three": "probability", "number": "prediction"}[kind])
    np.testing.assert_allclose(manual["predictions"], own.squeeze(axis=1), rtol=1e-5, atol=1e-5)

    rows = xgboost.DMatrix(manual["inputs"], feature_names=booster.feature_names)
    outputs = result.model()(torch.from_numpy(manual["inputs"])).numpy()
    (target,) = json.loads((export / "preprocessing.json").read_text())["outputs"]
    shap = booster.predict(rows, pred_contribs=True).sum(-1).reshape(outputs.shape)
    np.testing.assert_allclose(shap, outputs * target.get("scale", 1) + target.get("mean", 0), rtol=1e-4, atol=1e-4)

    gains = pd.Series(booster.get_score(importance_type="total_gain")).groupby(lambda name: name.split("_")[0]).sum()
    importances = pd.read_csv(export / "importances.csv", index_col="column")
    np.testing.assert_allclose(importances.gain[gains.index], gains, rtol=1e-4)
    assert "| crp | in its own units |" in (export / "model_card.md").read_text()
    assert (result.folder / "importances.csv").read_text() == (export / "importances.csv").read_text()


def test_xgboost_loads_a_model_whose_columns_have_names_that_it_forbids():
    table = awkward_table("two").rename(columns={"crp": "crp [mg/l]"})
    result = umbel.simulate(experiment(table=table, changes={"task.trees.count": 1}))
    umbel.export(result, out="trees-export")
    manual = run_the_manual(table)
    booster = xgboost.Booster(model_file="trees-export/xgboost.json")
    np.testing.assert_allclose(booster.predict(xgboost.DMatrix(manual["inputs"])), manual["predictions"])


@pytest.mark.parametrize("features", [None, ["ward"]])
def test_masks_other_sites_and_a_resume_give_the_same_bits(features):
    changes = {"task.test_share": 0, "task.trees.count": 2, "task.trees.depth": 2, "task.features": features}
    clear = umbel.simulate(experiment("three", changes | {"clients.partition": "iid", "clients.count": 2}))

    def interrupt(record, _):
        if record["round"] == len(clear.metrics) - 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        umbel.simulate(
            experiment("three", changes | {"secure_aggregation.enabled": True}), out="run", on_round=interrupt
        )
    assert not Path("run", "importances.csv").exists()
    assert same_bits(weights(umbel.resume("run")), weights(clear))


def test_a_comparison_has_each_site_alone_and_a_pooled_model_that_equals_the_federated_one():
    found = umbel.compare(experiment(changes={"task.trees.count": 1, "task.trees.depth": 2}), out="compared")
    assert same_bits(weights("compared/federated"), weights("compared/pooled"))
    assert [site for site, results in found["alone"].items() if "failed" not in results] == ["a", "b", "c"]
    with raises("no-gradients"):
        umbel.adapt("compared/federated")


def test_a_new_run_has_its_settings_written_out():
    stored = load_experiment(experiment(changes={"task.trees": None})).config
    assert (stored.task.options["trees"]["count"], stored.rounds) == (50, 155)
    assert (
        "trees"
        not in load_experiment(experiment(changes={"task.trees": None, "task.model": "mlp"})).config.task.options
    )


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"task.kind": "count"}, "invalid-setting"),
        ({"task.solver": "sgd"}, "invalid-setting"),
        ({"task.model": "linear"}, "invalid-setting"),
        ({"task.trees.depth": 9}, "invalid-setting"),
        ({"task.trees.deep": 2}, "unknown-key"),
        ({"task.penalty": 1}, "idle-key"),
        ({"task.trees.count": 2000, "task.trees.depth": 8}, "too-large"),
        ({"train.lr": 0.5}, "unsound-combination"),
        (CLIENT_DP, "unsound-combination"),
    ],
)
def test_what_trees_cannot_do_is_refused(changes, code):
    with raises(code):
        load_experiment(experiment(changes=changes))


@pytest.mark.slow
def test_gusto_with_four_regions_held_out_is_as_good_as_scikit_learn():
    table = pd.read_csv(real_table("trials/gusto.csv.gz"))
    held_out = table.regl.isin([4, 8, 12, 16])
    table[held_out].to_csv("held-out.csv", index=False)
    changes = {"task.target": "day30", "task.site_column": "regl", "task.test_share": 0, "task.trees": None}
    changes["task.features"] = ["tx", "age", "Killip", "sysbp", "pulse", "pmi", "ant", "sex"]
    result = umbel.simulate(experiment(changes=changes, table=table[~held_out]))
    scores = umbel.evaluate(result, overrides={"task.path": "held-out.csv"})
    assert scores["test_auroc"] == pytest.approx(0.821, abs=0.005)
