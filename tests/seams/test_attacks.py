"""`umbel.Attack`, the built-in backdoor, and the record of which sites were faulty."""

import json
from pathlib import Path

import pytest
import torch

import umbel
from tests.support import tables
from tests.support.errors import logged, raises
from tests.support.hospitals import Server, write_hospital
from tests.support.quadratics import point, run_quadratics
from tests.support.runs import FEDBUFF, PROVIDER_DP, SEEDED, lines, same_bits, simulate, weights, write_experiment
from tests.support.seams import assert_resumes, column, conflicts_of, example, variant
from tests.support.secure import SECURE
from tests.support.tasks import Blobs
from umbel.common.wire.frames import Status

SOME = {"clients.count": 7, "faults.share": 0.3}
CURVATURES, CENTRES = [1, 4, 2, 3, 1], [0.0, 1.0, -2.0, 0.5, 3.0]
BACKDOOR = {"faults.kind": "backdoor", "faults.share": 0.34, "faults.trigger_value": 6.0, "rounds": 6}


def faulty(folder):
    return json.loads((folder / "run.json").read_text()).get("faulty")


@pytest.mark.parametrize("rule", ["mean", "median"])
def test_the_docs_attack_equals_a_plain_loop_with_the_sites_that_the_run_records(rule, monkeypatch):
    changes = example("robustness.md", "replay:Replay", monkeypatch)
    changes |= {"faults.kind": "replay:Replay", "faults.share": 0.4, "faults.boost": 3, "strategy.aggregate": rule}
    changes |= {"task.curvatures": CURVATURES, "task.centres": CENTRES, "task.sizes": [1] * 5}
    run = run_quadratics("fedavg", 4, changes)
    x, first = 0.0, None
    for _ in range(4):
        updates = [(b - x) * (1 - (1 - 0.1 * a) ** 10) for a, b in zip(CURVATURES, CENTRES, strict=True)]
        first = first or updates
        sent = [3 * first[site] if str(site) in faulty(run) else updates[site] for site in range(5)]
        x += sum(sent) / 5 if rule == "mean" else sorted(sent)[2]
    assert (len(faulty(run)), point(run)) == (2, pytest.approx(x))


class Poisoner(umbel.Attack):
    """Each of these three attacks grows with a count that it keeps, and draws from both kinds of generator."""

    def poison(self, batch, indices, current):
        return [batch[0] + self.noise(batch[0], current) / 10, *batch[1:]]

    def noise(self, like, current):
        current.state["calls"] = current.state.get("calls", 0) + 1
        draws = torch.randn_like(like) + torch.randn(like.shape, generator=current.generator)
        return draws * int(current.state["calls"]) / 50


class Spoiler(umbel.Attack):
    def spoil(self, update, current):
        return update + Poisoner.noise(self, update, current)


class Colluder(umbel.Attack):
    def collude(self, honest, current):
        return sum(honest) / len(honest) + Poisoner.noise(self, current.weights, current)


every_attack = pytest.mark.parametrize("attack", [f"{__name__}:{name}" for name in ("Poisoner", "Spoiler", "Colluder")])
BESIDE = {
    "scaffold": {"algorithm.name": "scaffold", "clients.per_round": 5},
    "fedprox-krum": {"algorithm.name": "fedprox", "strategy.aggregate": "multi-krum", "uplink.codec": "topk"},
    "ditto-clipping": {"algorithm.name": "ditto", "strategy.aggregate": "centered-clipping"},
    "fedbuff": FEDBUFF | {"clients.per_round": 4},
}


@every_attack
@pytest.mark.parametrize("changes", BESIDE.values(), ids=BESIDE)
def test_an_attack_with_state_acts_and_resumes_beside_any_method(attack, changes):
    whole, resumed = assert_resumes(changes | SOME | {"faults.kind": attack})
    honest = simulate(changes | SOME | {"faults.share": 0, "rounds": 4})
    assert not same_bits(weights(whole), weights(honest))
    assert (len(faulty(whole.folder)), faulty(resumed.folder), faulty(honest.folder)) == (2, faulty(whole.folder), None)


@every_attack
def test_workers_and_client_batches_give_the_same_result(attack):
    changes = SOME | {"faults.kind": attack}
    expected = weights(simulate(changes | {"simulation.engine": "local"}))
    for other in (
        {"simulation.engine": "fork", "simulation.workers": 2},
        {"task.name": "tests.support.tasks:Stackable"},
    ):
        torch.testing.assert_close(weights(simulate(changes | other)), expected)


@pytest.mark.parametrize("changes", [SECURE, PROVIDER_DP | SEEDED], ids=["masked", "provider"])
def test_a_site_spoils_its_update_before_masking_and_after_the_noise(changes):
    lazy = variant(umbel.Attack, spoil=lambda self, update, current: 0 * update)
    still = simulate(changes | {"faults.kind": lazy, "faults.share": 1.0})
    assert same_bits(weights(still), weights(simulate({"train.lr": 0})))


def test_colluders_are_refused_under_masks():
    assert len(conflicts_of(SOME | SECURE | {"faults.kind": Colluder})) == 1


class Descent(umbel.Algorithm):
    uplink = {"gradient": umbel.Part(), "loss": umbel.Part(())}  # noqa: RUF012

    def client_update(self, state, delta, client):
        return state, {"gradient": client.gradient(), "loss": client.loss()}

    def server_update(self, state, delta, means, server):
        server.metrics["loss"] = means["loss"]
        return state, -means["gradient"]


class Swapped(Blobs):
    def loss(self, model, batch):
        return super().loss(model, [batch[0], 2 - batch[1], batch[2]])


def test_an_algorithm_at_a_poisoning_site_reads_the_poisoned_data():
    flipped = simulate({"algorithm.name": Descent, "faults.share": 1.0, "faults.kind": "label-flip"})
    swapped = simulate({"algorithm.name": Descent, "task.name": Swapped})
    torch.testing.assert_close(weights(flipped), weights(swapped))
    assert column(flipped.metrics, "algorithm_loss") == pytest.approx(column(swapped.metrics, "algorithm_loss"))


def test_the_backdoors_success_is_the_share_of_triggered_examples_that_get_the_target():
    result = simulate(BACKDOOR | {"faults.target": 1})
    inputs, labels, _ = Blobs().load("test").examples.tensors
    triggered = inputs[labels != 1].index_fill(1, torch.tensor([10, 11]), 6.0)
    success = float((result.model()(triggered).argmax(1) == 1).float().mean())
    assert result.metrics[-1]["backdoor_success"] == pytest.approx(success)
    assert success > 0.8
    assert result.metrics[-1]["test_accuracy"] > 0.8


def test_the_backdoor_works_on_images_and_a_robust_rule_weakens_it():
    def last(changes):
        backdoor = {"rounds": 10, "clients.partition": "iid", "clients.alpha": None, "faults.kind": "backdoor"}
        return umbel.simulate("digits", overrides=backdoor | {"faults.share": 0.3} | changes).metrics[-1]

    mean, krum, nobody = last({}), last({"strategy.aggregate": "multi-krum"}), last({"faults.share": 0.01})
    assert (mean["backdoor_success"] > 0.5, mean["test_accuracy"] > 0.8) == (True, True), mean
    assert max(krum["backdoor_success"], nobody["backdoor_success"]) < 0.2


def test_the_backdoor_works_on_a_table():
    path = tables.write_table("study.csv", tables.study())
    changes = BACKDOOR | {"faults.target": 1, "task.features": ["age", "marker", "smoker"]}
    attacked, clean = (
        umbel.simulate(tables.experiment(path, changes | {"faults.share": share})).metrics[-1] for share in (1.0, 0.01)
    )
    assert attacked["backdoor_success"] > max(0.9, clean["backdoor_success"])


def test_a_study_tabulates_the_backdoors_success_at_the_round_that_validation_accuracy_picks():
    write_experiment(BACKDOOR | {"evaluate.validation": 0.2})
    Path("study.toml").write_text(
        'experiment = "experiment.toml"\nseeds = 1\ntable.metric = "backdoor_success"\n[rows.mean]\n'
    )
    (row,) = umbel.study("study.toml", out="study")
    (run,) = (path.parent for path in Path("study").rglob("metrics.jsonl"))
    best = max(lines(run / "metrics.jsonl"), key=lambda line: line["val_accuracy"])
    assert (row["backdoor_success"], row["round"]) == (best["backdoor_success"], best["round"])
    assert all(
        each in (run / "report.html").read_text() for each in ("backdoor success", f"Faulty sites: {faulty(run)[0]}")
    )
    (row,) = umbel.sweep("experiment.toml", out="sweep")
    assert 0 <= row["backdoor_success"] <= 1


@pytest.mark.parametrize(("share", "warnings"), [(None, 1), (0.05, 1), (0.34, 0)])
def test_an_attack_without_an_attacker_is_pointed_out(share, warnings, caplog):
    simulate(BACKDOOR | {"faults.share": share, "rounds": 1})
    assert len(logged(caplog, "no-faulty-site")) == warnings


def test_an_attack_names_its_arguments_freely_and_cannot_change_the_global_weights():
    def spoil(self, delta, now):
        now.weights.zero_()
        return delta

    harmless = variant(umbel.Attack, spoil=spoil, poison=lambda self, examples, places, now: examples)
    attacked = simulate(SOME | {"faults.kind": harmless})
    torch.testing.assert_close(weights(attacked.folder), weights(simulate({"clients.count": 7}).folder))


def test_the_backdoor_resumes_and_refuses_a_target_that_is_no_class():
    assert_resumes(BACKDOOR | {"faults.trigger_value": None})
    with raises("unknown-target", "faults.target"):
        simulate(BACKDOOR | {"faults.target": 3})


def test_a_real_site_refuses_to_be_faulty():
    reply = Server(write_hospital("north", {}), {"privacy": None, "faults.share": 1.0}).join()
    assert (reply.status, reply.reason.split()[0]) == (Status.REFUSED, "faults.share")


def same(self, update, current):
    return update


MISTAKES = {
    "no method": ({}, "attack-does-nothing", "spoil"),
    "a misspelt method": ({"spoil": same, "colude": same}, "misspelt-method", "collude?"),
    "no vector": ({"spoil": lambda *_: None}, "not-a-vector", "spoil"),
    "a short vector": ({"collude": lambda *_: torch.zeros(2)}, "not-a-vector", "collude"),
    "an infinite vector": ({"collude": lambda self, honest, current: current.weights / 0}, "not-finite", "collude"),
    "a list in the state": (
        {"spoil": lambda self, update, current: current.state.update(past=[]) or update},
        "not-named-tensors",
        "current.state",
    ),
    "a private attribute": ({"spoil": same, "_past": []}, "state-on-self", "_past"),
    "state on self": ({"spoil": lambda self, update, _: setattr(self, "_last", update)}, "state-on-self", "_last"),
}


@pytest.mark.parametrize(("members", "code", "name"), MISTAKES.values(), ids=MISTAKES)
def test_the_error_names_the_mistake(members, code, name):
    with raises(code, "Variant", name):
        simulate(SOME | {"faults.kind": variant(umbel.Attack, **members)})
