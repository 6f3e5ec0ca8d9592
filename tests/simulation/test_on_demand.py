"""Sites whose data is loaded only when they are sampled."""

import tracemalloc

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, SEEDED, blobs, flat, participation, same_bits, untimed, weights
from tests.support.users import LOADED, ON_DEMAND, Users, examples_of, index_of, users
from umbel.experiment import load_experiment
from umbel.server.sites.on_demand import OnDemandRoster
from umbel.tasks.splits.on_demand import load_site

HELD_OUT = {"clients.validation_users": 200_000, "clients.test_users": 300_000, "evaluate.cohort": 3}
FEDBUFF = {"strategy.name": "fedbuff", "strategy.concurrency": 8, "speed.slow_share": 0.3, "speed.dropout": 0.1}


def test_a_round_is_the_weighted_mean_of_the_sampled_sites_steps_and_few_other_sites_are_loaded():
    LOADED.clear()
    result = umbel.simulate(users(ON_DEMAND | {"rounds": 2, "evaluate.snapshots": [1]}))
    sampled = [index_of(row["site"]) for row in participation(result.folder)]
    model = torch.nn.Linear(3, 1)
    model.load_state_dict(weights(result.folder, "snapshots/round-1.safetensors"))
    inputs, targets = map(torch.cat, zip(*map(examples_of, sampled[5:]), strict=True))
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    expected = {name: each.detach() - 0.1 * each.grad for name, each in model.named_parameters()}
    torch.testing.assert_close(weights(result.folder), expected)
    assert len(set(sampled)) == 10
    assert len(set(LOADED) - set(sampled)) <= 16  # those from which the backend is chosen


@pytest.mark.parametrize(
    "changes", [CLIENT_DP | SEEDED | {"privacy.accountant": "rdp"}, FEDBUFF, {"uplink.codec": "sign"}]
)
def test_a_resumed_run_is_the_same_and_no_held_out_user_trains(changes):
    table = users(ON_DEMAND | HELD_OUT | changes)
    whole = umbel.simulate(table)
    resumed = umbel.resume(umbel.simulate(table, overrides={"rounds": 1}), overrides={"rounds": 3})
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert same_bits(weights(resumed.folder), weights(whole.folder))
    assert whole.metrics[-1]["user_test_users"] == 3


def test_the_training_sites_are_all_but_the_held_out_ones_and_fedbuff_can_leave_out_the_busy():
    experiment = load_experiment(users(ON_DEMAND | {"clients.count": 20, "clients.test_users": 6}))
    sites = experiment.simulated_sites()
    tested = {f"site-{index}" for index in sites._roles.held_out["test"]}
    assert sorted(map(index_of, [*sites, *tested])) == list(range(20))
    assert not any(name in sites for name in (*tested, "site-20", "site-01", "site--1", "7", "site-"))
    roster = OnDemandRoster.__new__(OnDemandRoster)
    roster._sites = sites
    names = list(sites)
    for busy in ([], names[:2], names[3:6] + names[-1:], names):
        assert list(roster.others(names, busy)) == [name for name in names if name not in busy]


def test_a_site_that_draws_its_examples_gets_the_same_ones_each_time():
    class Drawn(Users):
        def load_site(self, index):
            return umbel.Data(torch.randn(3))

    config = load_experiment(users(ON_DEMAND)).config
    first, other, again = (load_site(Drawn(), config, index).examples for index in (5, 6, 5))
    assert (torch.equal(first, again), torch.equal(first, other)) == (True, False)


def test_sites_without_data_are_set_aside():
    result = umbel.simulate(users(ON_DEMAND | {"task.empty_from": 600_000, "clients.per_round": 12, "rounds": 1}))
    assert 0 < result.metrics[0]["set_aside"] == 12 - len(participation(result.folder))


def test_what_needs_all_the_sites_data_is_refused():
    for table, code in (
        (blobs(ON_DEMAND), "no-load-site"),
        (users(ON_DEMAND | {"task.empty_from": 0, "clients.count": 9}), "no-training-data"),
        (users({"clients.partition": "iid", "clients.count": 10**6 + 1}), "invalid-setting"),
        (blobs(ON_DEMAND | {"task.name": "tabular"}), "needs-pooled-data"),
    ):
        with raises(code):
            umbel.simulate(table)
    with raises("needs-pooled-data"):
        umbel.partition(users(ON_DEMAND))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"algorithm.name": "fednova"}, CLIENT_DP | {"privacy.accountant": "rdp"}, FEDBUFF])
def test_a_billion_sites_need_a_few_megabytes_and_a_small_folder(changes):
    table = users(ON_DEMAND | HELD_OUT | changes | {"rounds": 1})
    umbel.simulate(table)  # which imports what the run needs
    peaks = []

    def note(*_):
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.reset_peak()

    tracemalloc.start()
    try:
        result = umbel.simulate(table, overrides={"clients.count": 10**9, "rounds": 2}, on_round=note)
    finally:
        tracemalloc.stop()
    assert peaks[1] < 10e6
    assert sum(path.stat().st_size for path in result.folder.rglob("*") if path.is_file()) < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fork", *(pytest.param(each, marks=pytest.mark.long) for each in ("spawn", "ray"))])
def test_every_engine_gives_the_same_model_and_the_same_users_scores(engine):
    for changes in (ON_DEMAND | HELD_OUT, {"clients.validation_users": 3, "clients.test_users": 2}):
        local = umbel.simulate(users(changes))
        other = umbel.simulate(users(changes | {"simulation.engine": engine, "simulation.workers": 1}))
        torch.testing.assert_close(flat(weights(other.folder)), flat(weights(local.folder)), atol=1e-6, rtol=1e-5)
        assert untimed(other.metrics)[-1] == pytest.approx(untimed(local.metrics)[-1], rel=1e-4)
