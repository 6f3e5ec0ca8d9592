import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import umbel
from tests.support.errors import raises
from tests.support.runs import (
    CLIENT_DP,
    FEDBUFF,
    PROVIDER_DP,
    QUAFL,
    UPDATE_CODECS,
    lines,
    participation,
    simulate,
    weights,
)
from tests.support.tasks import Blobs
from umbel.server.folder import RunFolder

# One full-batch step a round. The sites answer every 1, 2.3 and 5.9 seconds.
THREE_PACES = {
    "strategy.name": "fedbuff",
    "clients.partition": "natural",
    "clients.per_round": 1,
    "train.batch_size": 1000,
    "speed.step_time": [1.0, 2.3, 5.9],
    "rounds": 10,
}


def test_it_equals_a_plain_event_loop():
    first = weights(simulate({"rounds": 1, "train.lr": 0}).folder)
    model, (inputs, labels, owners) = Blobs().build_model(), Blobs().load("train").examples.tensors

    def delta(site, start):
        model.load_state_dict(start)
        rows = owners % 3 == site
        gradients = torch.autograd.grad(cross_entropy(model(inputs[rows]), labels[rows]), model.parameters())
        return {name: -0.1 * gradient for name, gradient in zip(model.state_dict(), gradients, strict=True)}

    paces, current, times = THREE_PACES["speed.step_time"], first, []
    at_work = {site: (pace, 0, first) for site, pace in enumerate(paces)}
    for version in range(10):
        site = min(at_work, key=lambda site: at_work[site][0])
        now, since, start = at_work[site]
        current = {
            name: current[name] + step / math.sqrt(1 + version - since) for name, step in delta(site, start).items()
        }
        at_work[site] = now + paces[site], version + 1, current
        times.append(now)
    result = simulate(THREE_PACES)
    assert [line["clock"] for line in result.metrics] == pytest.approx(times)
    torch.testing.assert_close(weights(result.folder), current)


def test_only_the_versions_that_sites_train_from_are_kept():
    result = simulate(THREE_PACES | {"rounds": 40})
    assert len(RunFolder.open(result.folder).checkpoint()["strategy"]["versions"]) <= 2


def test_an_update_past_the_staleness_limit_is_dropped():
    folder = simulate(THREE_PACES | {"strategy.max_staleness": 3}).folder
    assert {row["site"] for row in participation(folder)} == {"clinic 0", "clinic 1"}
    assert [event["site"] for event in lines(folder / "events.jsonl") if "max_staleness" in event["detail"]] == [
        "clinic 2"
    ]


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"uplink.codec": name} | ({"uplink.steps": 2} if kind.synthetic else {})
            for name, kind in UPDATE_CODECS.items()
        ),
        {"downlink.codec": "lowrank", "task.model": "tied"},
        {"strategy.aggregate": "median", "clients.per_round": 3},
        {"strategy.aggregate": "trimmed-mean", "clients.per_round": 3},
        {"strategy.concurrency": 3, "speed.dropout": 0.3},
    ],
    ids=str,
)
def test_it_learns(changes):
    metrics = simulate(FEDBUFF | {"rounds": 10} | changes).metrics
    assert metrics[-1]["test_loss"] < metrics[0]["test_loss"]
    assert any(line["staleness"] for line in metrics)


def test_under_privacy_no_site_passes_its_budget_and_no_steps_are_told():
    result = simulate(FEDBUFF | PROVIDER_DP | {"privacy.epsilon": 7, "rounds": 100})
    assert "epsilon" in result.stopped
    assert max(line["epsilon"] for line in result.metrics) <= 7
    assert not any("local_steps" in line for line in result.metrics)
    assert {row["local_steps"] for row in participation(result.folder)} == {""}


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        (FEDBUFF | CLIENT_DP, "client-privacy-needs-sync"),
        (FEDBUFF | {"uplink.codec": "lattice"}, "model-codec-needs-quafl"),
        (QUAFL | PROVIDER_DP, "quafl-with-privacy"),
        (QUAFL | {"uplink.codec": "topk"}, "quafl-with-update-codec"),
        (QUAFL | {"strategy.aggregate": "median"}, "quafl-with-other-server-rule"),
        ({"strategy.name": "quafl"}, "quafl-needs-steps"),
    ],
)
def test_what_is_unsound_is_refused_with_the_reason(changes, code):
    with raises("unsound-combination", kind=umbel.UsageError) as caught:
        simulate(changes)
    assert code in [conflict.code for conflict in caught.value.conflicts]


def test_a_key_of_another_strategy_is_refused():
    with raises("invalid-setting"):
        simulate({"strategy.interval": 3})
