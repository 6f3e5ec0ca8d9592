"""Boosted trees at real sites: the policy's limits, and a coordinator that sends other trees than it declared."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import umbel
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study
from tests.support.runs import same_bits, weights
from tests.support.trees import site_of, solver_for
from umbel.client.settings import Policy
from umbel.common.errors import WireError
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.round import Question, enclosure
from umbel.common.wire.frames import Action, Instruction, Status
from umbel.statistics.trees.bins import NO_EDGE
from umbel.statistics.trees.model import HESSIANS, ROWS

TREES = {"train": None, "rounds": None, "evaluate": None, "task.model": "trees", "task.trees": {"count": 2, "depth": 2}}
ROSTER = {"secure_aggregation": True, "roster_path": "roster.toml"}


def test_one_approval_gives_the_pooled_trees_under_masks_and_each_site_can_export_them():
    hospitals = provision(changes={"policy.unit": "none"})
    experiment = study(TREES | {"task.test_share": 0})
    with pytest.raises(umbel.UmbelError):
        hospitals.submit(experiment)
    assert hospitals.approve() == [1, 1, 1]
    run = hospitals.submit(experiment)
    assert run.config().secure_aggregation.enabled
    pd.concat(patients(seed=seed) for seed in range(3)).to_csv("pooled.csv", index=False)
    pooled = {"task.path": "pooled.csv", "task.site_column": None, "clients": None, "simulation.engine": "local"}
    simulated = umbel.simulate(study(TREES | pooled | {"task.test_share": 0}))
    assert same_bits(weights(run.path), weights(simulated))
    (delivered,) = hospitals.files[0].parent.glob("state/models/*")
    assert (umbel.export(delivered) / "xgboost.json").read_text() == (
        umbel.export(simulated) / "xgboost.json"
    ).read_text()


def test_clear_histograms_need_consent_and_a_small_site_declines():
    frames = {name: patients(seed=seed) for seed, name in enumerate(NAMES)} | {"east": patients(4)}
    hospitals = provision(frames, CHOSEN | IN_THE_CLEAR)
    with pytest.raises(umbel.UmbelError, match=r"policy\.clear_histograms"):
        hospitals.submit(study(TREES))
    hospitals.edit({"policy.clear_histograms": True})
    run = hospitals.submit(study(TREES))
    events = map(json.loads, (run.path / "events.jsonl").read_text().splitlines())
    declined = [(event["site"], event["detail"]) for event in events if event["kind"] == "declined"]
    assert declined == [("east", Failure.TOO_FEW_PATIENTS.value)]

    def ask(question):
        body, body_digest, *_ = enclosure(safetensors.numpy.save(question))(Question())
        return hospitals.send(
            "north", Instruction(Action.TRAIN, digest([run.plan(run.config())]), 1, body_digest), body
        )

    allowed = run.config().rounds - len(run.metrics())
    answered = [ask(question_for(4, base=number)).status is Status.OK for number in range(allowed + 1)]
    assert answered == [True] * allowed + [False]


@pytest.mark.parametrize(
    ("policy", "masked", "keys", "refused_by"),
    [
        (ROSTER, True, {}, ""),
        ({"clear_histograms": True}, False, {}, ""),
        ({}, False, {}, "policy.clear_histograms"),
        ({}, True, {}, "policy.clear_histograms"),  # without a roster, the coordinator can play all the peers
        (ROSTER, False, {}, "policy.clear_histograms"),
        (ROSTER, True, {"depth": 5}, "policy.max_tree_depth"),
        (ROSTER | {"max_tree_depth": 0}, True, {"depth": 1}, "policy.max_tree_depth"),
        (ROSTER, True, {"count": 166}, "policy.max_tree_rounds"),
    ],
)
def test_the_policy_limits_the_trees(policy, masked, keys, refused_by):
    reason = solver_for(1, **keys).why_refused(Policy(unit="none", **policy), masked=masked)
    assert reason.partition(":")[0] == refused_by


def question_for(width, *, tree=0, level=0, depth=2, bins=64, base=0):
    edges = np.full((width, bins - 1), NO_EDGE)
    edges[:, 0] = 0.5
    nodes = tree + 1, 1, 2**depth - 1
    return {
        "tree": np.array(tree),
        "level": np.array(level),
        "edges": edges,
        "base": np.full(1, base, np.float32),
        "values": np.zeros((tree, 1, 2**depth), np.float32),
        "inputs": np.zeros(nodes, np.int32),
        "thresholds": np.full(nodes, 0.5, np.float32),
        "missing_left": np.zeros(nodes, bool),
    }


def binary_site(**keys):
    inputs = (np.arange(64)[:, None] >> np.arange(6) & 1).astype(np.float32)
    return site_of(solver_for(6, **keys), inputs, np.arange(64) % 2)


@pytest.mark.parametrize(
    "question",
    [
        question_for(6, level=2),
        question_for(6, level=-1),
        question_for(6, depth=3),
        question_for(6, tree=1) | {"values": np.zeros((1, 1, 8), np.float32)},
        question_for(6, tree=2),
        question_for(6, bins=65),
        question_for(6, base=np.nan),
        question_for(6, tree=1) | {"values": np.full((1, 1, 4), 1e30, np.float32)},
        question_for(6) | {"inputs": np.full((1, 1, 3), 6, np.int32)},
        question_for(6) | {"edges": question_for(6)["edges"][:, ::-1]},
        {"stage": np.array(5), "ranges": np.zeros((6, 128), np.int64)},
        {"stage": np.array(0), "ranges": np.zeros((6, 129), np.int64)},
        {},
    ],
)
def test_a_site_takes_only_the_trees_of_its_run(question):
    site = binary_site(count=2, depth=2)
    assert site.answer(question_for(6, tree=1, level=1))["histograms"][0, ROWS].sum() == 32 * 6
    with pytest.raises(WireError):
        site.answer(question)


def test_made_up_earlier_trees_can_still_leave_weight_on_one_patient_as_the_manual_warns():
    question = question_for(6, tree=6, depth=1)
    question["inputs"][:6, 0, 0] = np.arange(6)
    question["values"][:, 0, 0] = -100
    site = binary_site(count=7, depth=1)
    site.answer(question_for(6, tree=3, depth=1))  # the site doesn't keep margins from other trees
    assert np.count_nonzero(site.answer(question)["histograms"][0, HESSIANS]) == 6
