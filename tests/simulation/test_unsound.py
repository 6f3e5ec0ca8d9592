"""Runs that `simulation.allow_unsound` lets through, and the places where the key must do nothing."""

import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch.nn.functional import cross_entropy

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import HospitalTransport, Server, edit, study, write_hospital
from tests.support.runs import (
    CLIENT_DP,
    FEDBUFF,
    PROVIDER_DP,
    QUAFL,
    SEEDED,
    blobs,
    flat,
    lines,
    participation,
    same_bits,
    simulate,
    traffic,
    untimed,
    weights,
)
from tests.support.tasks import Blobs
from tests.test_compatibility import ALLOW, LIFTABLE, MASKS, SCAFFOLD
from umbel.common.wire.frames import Status
from umbel.experiment import load_experiment
from umbel.server.app import work
from umbel.server.evaluator import new_run

STALE = "server-rule-with-stale-updates"
CASES = [(code, changes) for code, examples in LIFTABLE.items() for changes in examples] + [
    (STALE, FEDBUFF | SCAFFOLD | {"downlink.codec": "qsgd", "speed.dropout": 0.2, "task.model": "tied"}),
    (STALE, FEDBUFF | SCAFFOLD | {"evaluate.sites": True, "clients.holdout": 0.3, "strategy.concurrency": 4}),
    (STALE, FEDBUFF | SCAFFOLD | PROVIDER_DP | SEEDED),
    (STALE, FEDBUFF | {"algorithm.name": "feddyn"}),
]


@pytest.mark.parametrize(("code", "changes"), CASES, ids=[code for code, _ in CASES])
def test_a_lifted_run_trains_resumes_to_the_same_bits_and_marks_its_outputs(code, changes):
    with raises("unsound-combination") as refusal:
        simulate(changes)
    (conflict,) = refusal.value.conflicts
    assert conflict.code == code
    changes = changes | ALLOW | {"evaluate.snapshots": [2]}
    whole, part = simulate(changes | {"rounds": 8}), simulate(changes | {"rounds": 2})
    for rounds in (5, 8):
        part = umbel.resume(part, overrides={"rounds": rounds})
    assert same_bits(weights(part.folder), weights(whole.folder))
    assert (untimed(part.metrics), traffic(part.folder)) == (untimed(whole.metrics), traffic(whole.folder))
    assert whole.metrics[-1]["test_loss"] < whole.metrics[0]["test_loss"]
    if "speed.dropout" not in changes:
        assert {event["kind"] for event in lines(whole.folder / "events.jsonl")} == {"joined"}

    for result in (whole, part):
        assert (result.unsound, [line["unsound"] for line in result.metrics]) == ([conflict.reason], [1] * 8)
        assert "This run is unsound" in (result.folder / "report.html").read_text()
        for name in ("model.safetensors", "best.safetensors", "snapshots/round-2.safetensors"):
            with safe_open(result.folder / name, "pt") as file:
                assert file.metadata()["unsound"] == conflict.reason


@pytest.mark.parametrize("algorithm", ["scaffold", "fednova"])
def test_under_fedbuff_it_equals_a_plain_event_loop(algorithm):
    """The sites take 2 full-batch steps at their own paces, and the server steps at every second update."""
    first = weights(simulate({"rounds": 1, "train.lr": 0}).folder)
    model, (inputs, labels, owners) = Blobs().build_model(), Blobs().load("train").examples.tensors
    model.load_state_dict(first)
    paces, distance = [2.0, 4.6, 11.8], 2 * 0.1
    sizes = [int((owners % 3 == site).sum()) for site in range(3)]

    def train(site, start, correction):
        point, rows = start, owners % 3 == site
        for _ in range(2):
            torch.nn.utils.vector_to_parameters(point, model.parameters())
            gradients = torch.autograd.grad(cross_entropy(model(inputs[rows]), labels[rows]), model.parameters())
            point = point - 0.1 * (torch.nn.utils.parameters_to_vector(gradients) + correction)
        return point - start

    current = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    variate, own, at_work, now = torch.zeros_like(current), [torch.zeros_like(current)] * 3, {}, 0
    for version in range(8):
        buffer, served = [], set()
        while len(buffer) < 2:
            for site in {0, 1, 2} - served - at_work.keys():
                at_work[site] = now + paces[site], version, current, variate
                served.add(site)
            site = min(at_work, key=lambda site: at_work[site][0])
            now, since, start, received = at_work.pop(site)
            delta = train(site, start, received - own[site])
            buffer.append((sizes[site], delta / math.sqrt(1 + version - since)))
            if algorithm == "scaffold":
                own[site] = own[site] - received - delta / distance
        weight = sum(size for size, _ in buffer)
        mean = sum(size * delta for size, delta in buffer) / weight
        current = current + mean  # which is FedNova's step too, as all the distances are equal
        if algorithm == "scaffold":
            variate = variate + weight / sum(sizes) * (-mean / distance - variate)
    torch.nn.utils.vector_to_parameters(current, model.parameters())

    changes = {"strategy.name": "fedbuff", "algorithm.name": algorithm, "rounds": 8, "clients.per_round": 2}
    changes |= {"clients.partition": "natural", "train.batch_size": 1000, "train.steps": 2}
    result = simulate(changes | ALLOW | {"speed.step_time": [pace / 2 for pace in paces]})
    assert max(int(row["staleness"]) for row in participation(result.folder)) > 1
    torch.testing.assert_close(weights(result.folder), model.state_dict())


def test_fednova_under_fedbuff_normalises_unequal_work():
    unequal = FEDBUFF | ALLOW | {"train.steps": None, "train.epochs": 1, "clients.partition": "dirichlet"}
    nova, plain = (flat(weights(simulate(unequal | {"algorithm.name": name}).folder)) for name in ("fednova", "fedavg"))
    assert (nova - plain).abs().max() > 1e-4


@pytest.mark.parametrize("rule", [{"strategy.aggregate": "median"}, {"strategy.lr": 0.5}, {"strategy.momentum": 0.5}])
def test_quafl_uses_the_server_rule_that_was_let_through(rule):
    changes = QUAFL | ALLOW | {"rounds": 6, "clients.per_round": 3}
    assert not same_bits(weights(simulate(changes | rule).folder), weights(simulate(changes).folder))


def test_workers_in_other_processes_lift_the_rule_too():
    changes = FEDBUFF | SCAFFOLD | ALLOW
    spawned = simulate(changes | {"simulation.engine": "spawn", "simulation.workers": 1})
    assert same_bits(weights(spawned.folder), weights(simulate(changes).folder))


def test_a_sound_run_with_the_key_has_no_mark():
    result = simulate(ALLOW)
    with safe_open(result.folder / "model.safetensors", "pt") as file:
        assert (result.unsound, "unsound" in result.metrics[-1], "unsound" in file.metadata()) == ([], False, False)


def test_using_the_model_says_that_its_run_is_unsound(caplog):
    result = simulate(FEDBUFF | SCAFFOLD | ALLOW)
    assert "This run is unsound" in (umbel.export(result) / "model_card.md").read_text()
    umbel.evaluate(result)
    assert len(logged(caplog, "unsound")) == 2


def test_a_resume_cannot_shed_the_mark():
    result = simulate(FEDBUFF | SCAFFOLD | ALLOW)
    with raises("unsound-combination"):
        umbel.resume(result, overrides={"rounds": 4, "simulation.allow_unsound": False})
    assert umbel.resume(result, overrides={"rounds": 4}).unsound == result.unsound != []


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        (FEDBUFF | CLIENT_DP, "client-privacy-needs-sync"),
        (FEDBUFF | SCAFFOLD | MASKS, STALE),
        (QUAFL | PROVIDER_DP, "quafl-with-privacy"),
        (CLIENT_DP | {"strategy.aggregate": "median"}, "client-privacy-needs-mean"),
        (CLIENT_DP | SCAFFOLD, "client-privacy-with-reading-algorithm"),
        (FEDBUFF | PROVIDER_DP | {"algorithm.name": "fednova"}, "part-without-noise"),
    ],
)
def test_a_rule_that_protects_data_stands(changes, code):
    with raises("unsound-combination") as refusal:
        umbel.simulate(blobs(changes | ALLOW), out="run")
    assert (code in [conflict.code for conflict in refusal.value.conflicts], Path("run").exists()) == (True, False)


AT_A_HOSPITAL = ALLOW | {"privacy": {"unit": "none"}, "algorithm.name": "fedprox", "train.proximal": 0.1}


def test_the_server_of_real_sites_refuses_the_key():
    run, _ = new_run(load_experiment(study(AT_A_HOSPITAL)), "run")
    with raises("unsound-combination", "simulation.allow_unsound") as refusal:
        work(HospitalTransport([write_hospital("north", {})]), "", "run", "", "")
    assert ([conflict.code for conflict in refusal.value.conflicts], run.metrics()) == (["only-in-simulations"], [])


def test_a_real_site_refuses_the_plan_whatever_the_server_or_its_own_file_says():
    file = write_hospital("north", {})
    assert Server(file, AT_A_HOSPITAL | {"train.proximal": 0}).join().status is Status.OK
    assert Server(file, AT_A_HOSPITAL, run="1" * 16).join().status is Status.REFUSED
    edit(file, {"allow.unsound": True})
    assert Server(file, AT_A_HOSPITAL, run="2" * 16).join().status is Status.REFUSED
