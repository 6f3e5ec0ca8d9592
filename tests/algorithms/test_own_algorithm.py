"""Algorithms as a user would write them, and the mistakes that one makes."""

import sys
from pathlib import Path

import pytest
import torch

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import Server, edit, write_hospital
from tests.support.quadratics import point, run_quadratics
from tests.support.runs import CLIENT_DP, PROVIDER_DP, ROOT, cli, lines, same_bits, simulate, weights
from umbel.common.wire.frames import Status


class MimeLite(umbel.Algorithm):
    downlink = {"momentum": umbel.Part()}  # noqa: RUF012
    uplink = {"gradient": umbel.Part()}  # noqa: RUF012

    def server_init(self, server):
        return {"momentum": torch.zeros_like(server.weights)}

    def broadcast(self, state, server):
        return state

    def local_step(self, step):
        step.apply(0.5 * step.gradient() + 0.5 * step.received["momentum"])

    def client_update(self, state, delta, client):
        return state, {"gradient": client.gradient()}

    def server_update(self, state, delta, means, server):
        return {"momentum": 0.5 * means["gradient"] + 0.5 * state["momentum"]}, delta


def test_an_algorithm_with_parts_both_ways_equals_a_plain_loop():
    x = momentum = 0.0
    sites = [(1, 0, 0.75), (4, 1, 0.25)]
    for _ in range(4):
        ends = []
        for curvature, centre, _ in sites:
            y = x
            for _ in range(10):
                y -= 0.1 * (0.5 * curvature * (y - centre) + 0.5 * momentum)
            ends.append(y)
        momentum = 0.5 * sum(share * curvature * (x - centre) for curvature, centre, share in sites) + 0.5 * momentum
        x = sum(share * end for (*_, share), end in zip(sites, ends, strict=True))
    assert point(run_quadratics(MimeLite, 4, {"task.sizes": [3, 1], "train.batch_size": 2})) == pytest.approx(x)


def test_the_docs_example_runs(monkeypatch, tmp_path):
    tutorial = (ROOT / "docs/tutorial-algorithm.md").read_text()
    Path("fedcm.py").write_text(tutorial.split("```python\n")[1].split("```")[0])
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    last = simulate({"algorithm.name": "fedcm:FedCM", "algorithm.alpha": 0.5, "rounds": 5}).metrics[-1]
    assert (last["test_accuracy"] > 0.85, last["algorithm_momentum_norm"] > 0) == (True, True)


def mistaken(**members):
    kind = type("Mistaken", (umbel.Algorithm,), {"__module__": __name__, **members})
    globals()["Mistaken"] = kind
    return kind


def in_place(self, step):
    step.start.add_(1)
    step.apply(step.gradient())


MISTAKES = [
    ({"local_step": in_place}, "changed-in-place", "local_step"),
    ({"broadcast": lambda self, state, server: {"c": server.weights}}, "undeclared-parts", "downlink"),
    ({"uplink": {"n": umbel.Part(())}}, "parts-without-method", "client_update"),
    ({"uplink": ["n"]}, "bad-parts", "uplink"),
    ({"client_update": lambda self, state, delta, client: (state, {"n": 1})}, "wrong-parts", "uplink"),
    ({"client_update": lambda self, state, delta, client: state}, "not-a-pair", "(state, parts)"),
    ({"client_update": lambda self, state, delta, client: ({"last": delta}, {})}, "state-without-init", "client_init"),
    ({"client_update": lambda self, state, delta, client: client.distance}, "undeclared-distance", "uses_distance"),
    ({"client_update": lambda self, state, delta, client: (delta.mul_(2), {})}, "changed-in-place", "client_update"),
    ({"server_update": lambda self, state, delta, means, server: (state, 1.0)}, "not-a-vector", "server_update"),
    ({"server_update": lambda self, state, delta, means, server: (state, delta / 0)}, "not-finite", "server_update"),
    (
        {"server_init": lambda self, server: {"past": []}, "server_update": lambda *given: given[1:3]},
        "not-named-tensors",
        "server_init",
    ),
    ({"client_start": lambda self, state, client: client.weights[1:]}, "not-a-vector", "client_start"),
    ({"client_start": lambda self, state, client: client.weights.mul_(2)}, "changed-in-place", "client_start"),
    ({"phases": lambda self: []}, "bad-phases", "phases"),
    ({"_history": []}, "state-on-self", "_history"),
    ({"local_steps": lambda self, step: None}, "misspelt-method", "local_step?"),
]


@pytest.mark.parametrize(("members", "code", "name"), MISTAKES, ids=[f"{code} {name}" for _, code, name in MISTAKES])
def test_the_error_names_the_mistake(members, code, name):
    with raises(code, "Mistaken", name):
        simulate({"algorithm.name": mistaken(**members)})


@pytest.mark.parametrize(
    ("local_step", "code"),
    [
        (lambda self, step: None, "step-takes-no-gradient"),
        (lambda self, step: step.apply(step.gradient()[1:]), "not-a-vector"),
        (lambda self, step: step.gradient(), "step-returns-value"),
        (lambda self, step: step.gradient().mul(1).any() and None, "step-never-moves"),
        (lambda self, step: step.weights.sub_(step.gradient()).any() and None, "step-changes-copy"),
        (lambda self, step: setattr(step, "weight", step.gradient()), "exception"),
        (lambda self, step: step.state.update(last=step.gradient()), "read-only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_names_the_mistake_in_a_step(local_step, code):
    with raises(code):
        simulate({"algorithm.name": mistaken(local_step=local_step)})


@pytest.mark.parametrize("privacy", [CLIENT_DP, PROVIDER_DP], ids=["client", "provider"])
def test_privacy_refuses_a_part_that_is_made_from_the_data(privacy):
    with raises("unsound-combination", "MimeLite"):
        simulate(privacy | {"algorithm.name": MimeLite, "train.steps": 2})


def test_provider_privacy_keeps_the_data_out_of_a_sites_state():
    kind = mistaken(client_init=lambda self, client: {"gradient": client.gradient()})
    with raises("reads-past-noise", "client.gradient"):
        simulate(PROVIDER_DP | {"algorithm.name": kind})


def test_client_privacy_keeps_the_size_of_the_sample_from_the_algorithm():
    seen = []
    kind = mistaken(
        server_update=lambda self, state, delta, means, server: (
            seen.append((server.count, server.share)) or (state, delta)
        )
    )
    simulate(CLIENT_DP | {"algorithm.name": kind, "clients.count": 8, "clients.per_round": 2, "rounds": 6})
    assert seen == [(2, 0.25)] * 6


def test_a_real_site_runs_a_users_algorithm_only_if_its_file_allows_it():
    file, name = write_hospital("north", {}), f"{__name__}:MimeLite"
    server = Server(file, {"algorithm.name": name, "privacy.unit": "none"})
    assert server.join().reason.startswith("allow.algorithms")
    edit(file, {"allow.algorithms": [name]})
    assert server.join().status is Status.OK


def test_a_strict_site_times_an_algorithms_own_steps():
    policy = {"unit": "provider", "epsilon": 50.0, "reply_seconds": 1e5, "load_seconds": 0.5, "max_providers": 10}
    assert Server(write_hospital("north", policy), {"algorithm.name": "scaffold"}).join().status is Status.OK


class ByHand(umbel.Algorithm):
    """Plain SGD without the optimiser, which reports the mean distance and the mean squared length of an update."""

    uplink = {"distance": umbel.Part(shape=())}  # noqa: RUF012
    uses_distance = True

    def local_step(self, step):
        step.weights -= step.lr * step.gradient()

    def client_update(self, state, delta, client):
        return state, {"distance": client.distance}

    def server_receive(self, delta, parts, server):
        return parts | {"square": server.named(delta)["y"].square().sum()}

    def server_update(self, state, delta, means, server):
        server.metrics.update(means)
        return state, delta


def test_steps_that_assign_the_weights_count_in_the_distance_and_refuse_what_they_would_ignore():
    run = run_quadratics(ByHand, 1)
    (line,) = lines(run / "metrics.jsonl")
    assert (point(run), line["algorithm_distance"]) == pytest.approx((0.496977, 1), abs=1e-6)
    assert line["algorithm_square"] == pytest.approx((1 - 0.6**10) ** 2 / 2)
    with raises("step-ignores-key", "train.momentum"):
        run_quadratics(ByHand, 1, {"train.momentum": 0.5})


def test_an_extra_loss_is_trained_on_and_leaves_batchnorm_alone():
    def pulled(self, step):
        def extra(model, batch):
            anchors = step.named(step.start)
            return (
                sum((model.get_parameter(name) - was).square().sum() for name, was in anchors.items())
                + 0 * model(batch[0]).sum()
            )

        step.apply(step.gradient(extra=extra))

    ours = simulate({"algorithm.name": mistaken(local_step=pulled), "task.model": "tied"})
    torch.testing.assert_close(
        weights(ours.folder), weights(simulate({"train.proximal": 2.0, "task.model": "tied"}).folder)
    )


def test_random_draws_in_any_method_follow_from_the_seed():
    changes = {
        "algorithm.name": mistaken(server_update=lambda self, state, delta, *_: (state, torch.randn_like(delta)))
    }
    resumed = umbel.resume(simulate(changes | {"rounds": 1}), overrides={"rounds": 3})
    assert same_bits(weights(resumed.folder), weights(simulate(changes).folder))


class Hoarding(umbel.Algorithm):
    past: list = []  # noqa: RUF012

    def server_update(self, state, delta, means, server):
        self.past.append(server.round)
        return state, delta

    def aggregate(self):
        pass


def test_state_in_a_field_is_refused_and_a_method_that_nobody_calls_is_pointed_out(caplog):
    with raises("state-on-self", "self.past"):
        simulate({"algorithm.name": Hoarding})
    assert "Hoarding.aggregate" in logged(caplog, "uncalled-method")[0]


def test_a_resume_says_when_the_algorithms_file_has_changed():
    (file := Path("mine.py")).write_text("import umbel\nclass Mine(umbel.Algorithm): pass\n")
    assert cli("simulate", "--set", "algorithm.name=mine:Mine", "--set", "rounds=1", "--out", "run").returncode == 0
    file.write_text(file.read_text() + "# edited\n")
    assert "the module of Mine has changed" in cli("resume", "run", "--set", "rounds=2").stderr
