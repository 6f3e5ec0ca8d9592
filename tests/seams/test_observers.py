"""`umbel.Observer`."""

import json
import math

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.quadratics import run_quadratics
from tests.support.runs import CLIENT_DP, FEDBUFF, QUAFL, SEEDED, lines, participation, same_bits, simulate, weights
from tests.support.seams import assert_resumes, column, conflicts_of, example, variant
from tests.support.secure import SECURE

STRATEGIES = {"sync": {"clients.count": 5, "clients.partition": "dirichlet"}, "fedbuff": FEDBUFF, "quafl": QUAFL}
RULES = {
    "median": {"strategy.aggregate": "median"},
    "clipping": {"strategy.aggregate": "centered-clipping", "strategy.nearest_neighbor_mixing": 1},
    "fedbuff-median": FEDBUFF | {"strategy.aggregate": "median", "clients.per_round": 3},
    "scaffold": {"algorithm.name": "scaffold", "uplink.codec": "topk"},
}
every_method = pytest.mark.parametrize("changes", (STRATEGIES | RULES).values(), ids=STRATEGIES | RULES)


@pytest.fixture
def drift(monkeypatch):
    return example("observers.md", "drift:Drift", monkeypatch) | {"simulation.observers": ["drift:Drift"]}


def observed(changes):
    """Return a run, and the `ObservedRound` of each of its steps."""
    seen = []
    kind = variant(umbel.Observer, observe=lambda self, current: seen.append(current) or {})
    return simulate(changes | {"simulation.observers": [kind]}), seen


def test_the_docs_observer_equals_a_plain_loop(drift):
    metrics = lines(run_quadratics("fedavg", 3, drift | {"task.centres": [-1.0, 2.0]}) / "metrics.jsonl")
    x = path = 0.0
    for line in metrics:
        updates = [(centre - x) * (1 - (1 - 0.1 * curvature) ** 10) for curvature, centre in ((1, -1), (4, 2))]
        step = sum(updates) / 2
        x, path = x + step, path + abs(step)
        agreement = sum(math.copysign(0.5, update * step) for update in updates)
        assert (line["observer_path"], line["observer_agreement"]) == pytest.approx((path, agreement))


@every_method
def test_its_state_survives_a_resume(drift, changes):
    whole, _ = assert_resumes(drift | changes, rounds=8)
    paths = column(whole.metrics, "observer_path")
    assert 0 < paths[3] < paths[-1]


class Vandal(umbel.Observer):
    def observe(self, current):
        for vector in (*current.updates.values(), current.aggregate, current.before, current.after):
            vector.normal_()
        return {}


@every_method
def test_it_changes_neither_the_run_nor_what_the_next_observer_sees(drift, changes):
    both = simulate(drift | changes | {"simulation.observers": [Vandal, "drift:Drift"]})
    assert same_bits(weights(both), weights(simulate(changes)))
    assert column(both.metrics, "observer_agreement") == column(simulate(drift | changes).metrics, "observer_agreement")


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_weighted_mean_of_the_updates_is_the_aggregate(name):
    result, seen = observed(STRATEGIES[name] | {"rounds": 8} | ({"clients.per_round": 4} if name == "fedbuff" else {}))
    rows = participation(result.folder)
    for current in seen:
        total = sum(current.weights[site] * update for site, update in current.updates.items())
        torch.testing.assert_close(total / sum(current.weights.values()), current.aggregate)
        own = [row for row in rows if int(row["round"]) == current.round]
        assert current.staleness == {row["site"]: int(row["staleness"]) for row in own}
    if name == "fedbuff":
        assert sum(len(current.updates) for current in seen) < len(rows), "no site was in one step twice"
    assert same_bits(seen[-1].named(seen[-1].after), weights(result))
    assert torch.equal(seen[0].after, seen[1].before)


def test_it_sees_what_the_colluders_send_and_what_a_robust_rule_makes_of_it():
    faults = {"faults.share": 0.4, "faults.kind": "ipm", "faults.scale": 2.0}
    result, seen = observed(faults | {"clients.count": 5, "strategy.aggregate": "median"})
    for current in seen:
        assert sorted(current.faulty) == json.loads((result.folder / "run.json").read_text())["faulty"]
        honest = torch.stack([update for site, update in current.updates.items() if site not in current.faulty])
        for site in current.faulty:
            torch.testing.assert_close(current.updates[site], -2 * honest.mean(0))
        torch.testing.assert_close(current.aggregate, torch.stack(list(current.updates.values())).median(0).values)


class Choosy(umbel.Algorithm):
    def server_receive(self, delta, parts, server):
        if server.site == "site-1":
            raise umbel.WireError("not this one")
        return {}


def test_an_update_that_the_algorithm_sets_aside_is_not_shown():
    _, seen = observed({"algorithm.name": Choosy})
    assert [list(current.updates) for current in seen] == [["site-0", "site-2"]] * 3


def test_a_step_of_pure_noise_is_not_observed():
    _, seen = observed(CLIENT_DP | SEEDED | {"clients.count": 8, "clients.per_round": 1, "rounds": 10})
    assert 0 < len(seen) < 10
    assert all(current.updates for current in seen)


class Constant(umbel.Observer):
    value: float = 1.0

    def observe(self, current):
        return {"value": self.value}


def test_an_observer_takes_settings_and_no_other_overwrites_its_metric():
    result = simulate({"simulation.observers": [{"name": Constant, "value": 3}]})
    assert column(result.metrics, "observer_value") == [3] * 3
    with raises("metric-given-twice", "observer_value"):
        simulate({"simulation.observers": [{"name": Constant, "value": 3}, Constant]})


@pytest.mark.parametrize(
    ("observe", "code", "name"),
    [
        (lambda *_: None, "not-named-numbers", "observe"),
        (lambda self, current: {"mean": current.aggregate}, "metric-not-a-number", "mean"),
        (lambda self, current: current.state.update(past=[]) or {}, "not-named-tensors", "current.state"),
        (lambda self, current: setattr(self, "_last", current.after) or {}, "state-on-self", "_last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_names_the_mistake(observe, code, name):
    with raises(code, "Variant", name):
        simulate({"simulation.observers": [variant(umbel.Observer, observe=observe)]})


def test_it_is_refused_under_masks():
    assert conflicts_of(SECURE | {"simulation.observers": [Constant]}) == ["observer-without-updates"]
