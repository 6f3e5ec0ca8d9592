"""Validation users and test users: whole sites that never train."""

import json
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from sklearn.metrics import accuracy_score

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, participation, same_bits, traffic, untimed, weights
from tests.support.tables import study, write_table
from tests.support.users import Users, examples_of, index_of, users
from umbel.experiment import load_experiment
from umbel.privacy.units import privacy_of
from umbel.server.evaluator import CentralEvaluator

HELD_OUT = {"clients.validation_users": 3, "clients.test_users": 4}


def held_out(table, split):
    return [index_of(site) for site, own in umbel.partition(table).items() if own.get("held_out") == split]


def test_the_metrics_are_those_of_a_plain_loop_over_users_who_never_train(command):
    Path("users.toml").write_text(tomli_w.dumps(table := users(HELD_OUT | {"rounds": 2})))
    status, out, _ = command("simulate", "users.toml", "--out", "run")
    assert status == 0
    model = weights("run")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    for split, count in (("val", 3), ("test", 4)):
        data = map(examples_of, held_out(table, split))
        errors = [(inputs @ model["weight"].T + model["bias"] - targets).square() for inputs, targets in data]
        losses = [float(each.mean()) for each in errors]
        expected = {"loss": float(torch.cat(errors).mean()), "mean_loss": np.mean(losses), "users": count}
        expected |= {f"p{share}_loss": np.percentile(losses, share) for share in (10, 50, 90)}
        assert {name: last[f"user_{split}_{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
        for text in (out, Path("run/report.html").read_text()):
            assert f"{last[f'user_{split}_p90_loss']:.4g}" in text
    contacted = {index_of(row["receiver"]) for row in traffic("run") if row["sender"] == "server"}
    assert contacted == set(range(12)) - {*held_out(table, "val"), *held_out(table, "test")}
    assert umbel.evaluate("run") == pytest.approx({name: last[name] for name in last if name.startswith("user_test_")})
    assert umbel.evaluate("run", overrides={"evaluate.cohort": 2})["user_test_users"] == 2
    with raises("no-test-data"):  # it would compare the models on their training data
        umbel.evaluate("run", against="run/best.safetensors")


def test_validation_users_pick_the_best_round_and_stop_the_run_and_a_resume_changes_nothing():
    table = users(HELD_OUT | {"rounds": 9, "evaluate.patience": 2, "evaluate.cohort": 2, "clients.per_round": 2})
    # Training moves the model away from the validation users, and the first round is their best.
    table["task"]["spoiled"] = sorted(set(range(12)) - set(held_out(table, "val")))
    table["train"]["lr"] = 0.2
    whole = umbel.simulate(table)
    losses = [line["user_val_loss"] for line in whole.metrics]
    assert (whole.best["figure"], whole.best["round"]) == ("user_val_loss", 1 + np.argmin(losses))
    assert (len(losses), whole.metrics[0]["user_val_users"]) == (whole.best["round"] + 2, 2)
    resumed = umbel.resume(umbel.simulate(table, overrides={"rounds": 2}), overrides={"rounds": 9})
    assert (untimed(resumed.metrics), resumed.best) == (untimed(whole.metrics), whole.best)
    assert same_bits(weights(resumed.folder), weights(whole.folder))


def test_they_count_towards_neither_the_sampling_rate_nor_the_faulty_sites_nor_the_servers_validation_data():
    changes = {"clients.count": 12, "clients.per_round": 2, "evaluate.validation": 0.5, "faults.share": 0.4}
    experiment = load_experiment(users(HELD_OUT | CLIENT_DP | changes))
    assert privacy_of(experiment.config).mechanism.sample_rate == 2 / 5
    data, kept = CentralEvaluator(experiment)._sets["val"]
    assert {data.sites[index] for index in kept} <= set(experiment.simulated_sites())
    result = umbel.simulate(users(HELD_OUT | {"faults.share": 0.4, "rounds": 1}))
    faulty = json.loads((result.folder / "run.json").read_text())["faulty"]
    assert len({row["site"] for row in participation(result.folder)}.intersection(faulty)) == 2


def test_the_test_users_stay_when_the_validation_users_or_the_runs_seed_change():
    other = {"clients.validation_users": 5, "seed": 7, "clients.seed": 0}
    assert held_out(users(HELD_OUT), "test") == held_out(users(HELD_OUT | other), "test")


def test_a_classifiers_metrics_pool_exactly_and_a_metric_that_cant_says_so():
    changes = {"task.name": "synthetic", "clients.partition": "iid", "clients.count": 9, "clients.test_users": 4}
    experiment = load_experiment(users(changes))
    evaluator = CentralEvaluator(experiment)
    found = evaluator.score(evaluator.context.initial)
    indices = np.concatenate([experiment.partition.sites[site] for site in experiment.held_out])
    inputs, labels = experiment.training_data().examples[indices]
    expected = accuracy_score(labels, evaluator.context.model(inputs).argmax(1))
    assert found["user_test_accuracy"] == pytest.approx(expected)

    class Sizes(Users):
        def evaluate(self, model, batches):
            return {"size": sum(size for _, size in batches)}

    evaluator = CentralEvaluator(load_experiment(users(HELD_OUT | {"task.name": Sizes})))
    found = evaluator.score(evaluator.context.initial)
    sizes = [len(examples_of(index)[0]) for index in held_out(users(HELD_OUT), "val")]
    assert "user_val_size" not in found
    assert found["user_val_weighted_mean_size"] == pytest.approx(np.average(sizes, weights=sizes))


def test_a_held_out_hospital_does_not_shape_a_tables_preprocessing():
    write_table("study.csv", frame := study())
    task = {"name": "tabular", "path": "study.csv", "target": "ill", "site_column": "hospital", "test_share": 0.0}
    table = {"task": task, "clients": {"partition": "natural", "test_users": 1}}
    experiment = load_experiment(table).for_simulation()
    (age,) = [each for each in experiment.config.task.options["statistics"] if each["name"] == "age"]
    assert age["mean"] == pytest.approx(frame[~frame.hospital.isin(experiment.held_out)].age.mean())


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"clients.test_users": 12}, "invalid-setting"),
        (HELD_OUT | {"clients.count": 12, "clients.per_round": 6}, "invalid-setting"),
        (HELD_OUT | {"clients.sites": ["site-0"]}, "invalid-setting"),
        (HELD_OUT | {"evaluate.percentiles": [101]}, "invalid-setting"),
        ({"clients.test_users": 2, "evaluate.patience": 1}, "invalid-setting"),
        ({"clients.partition": "iid", "clients.count": 5000, "clients.test_users": 1}, "nothing-held-out"),
    ],
)
def test_bad_settings_are_refused(changes, code):
    with raises(code):
        umbel.simulate(users(changes))


@pytest.mark.slow
def test_a_study_tunes_on_the_validation_users_and_reports_the_test_users():
    imagined = CLIENT_DP | {"privacy.noise_cohort": 5000, "privacy.population": 10**6, "privacy.accountant": "rdp"}
    Path("users.toml").write_text(tomli_w.dumps(users(HELD_OUT | imagined)))
    Path("study.toml").write_text('experiment = "users.toml"\nseeds = [0]\n[tune]\n"train.lr" = [0.0, 0.1]\n')
    (row,) = umbel.study("study.toml", out="study")
    assert (row["train.lr"], "user_test_loss" in row) == (0.1, True)
    assert [name for name in row if "epsilon" in name] == ["imagined_epsilon", "imagined_epsilon_sd"]
    tables = [path.read_text() for path in Path("study").iterdir() if path.suffix in (".md", ".csv", ".tex", ".html")]
    assert tables
    assert all("imagined" in table for table in tables if "epsilon" in table)
