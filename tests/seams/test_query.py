"""`umbel.Query`: the docs' FedProto, a query that shares weights, a plain statistic, and users' mistakes."""

import ast
import copy
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

import umbel
from tests.support import tables
from tests.support.errors import raises
from tests.support.federation import GATED, Federation
from tests.support.hospitals import STRICT, Server, edit, submit, write_hospital
from tests.support.runs import (
    CLIENT_DP,
    FEDBUFF,
    PROVIDER_DP,
    lines,
    same_bits,
    simulate,
    simulate_through,
    traffic,
    untimed,
    weights,
)
from tests.support.seams import assert_resumes, column, conflicts_of, example, variant
from tests.support.secure import SECURE, write_peers
from tests.support.tasks import Blobs
from umbel.common.wire.frames import Action, Status
from umbel.transport.ray_cluster import ray_session

PROTO = "fedproto:FedProto"
CLINICS = {"clients.partition": "natural", "train.batch_size": 80}  # so a round is one step on all of a site's data
RICH = {"clients.count": 4, "clients.per_round": 3, "clients.partition": "dirichlet", "clients.holdout": 0.3}
RICH |= {"task.model": "dropout", "train.momentum": 0.5, "train.keep_optimizer": True}
AT_HOSPITALS = {"query.name": PROTO, "privacy": None}


@pytest.fixture
def proto(monkeypatch):
    return example("own-query.md", PROTO, monkeypatch) | {"query.name": PROTO}


def server_state(run):
    return weights(run, "query.safetensors")


def clinics():
    inputs, labels, owners = Blobs().load("train").examples.tensors
    return {f"clinic {n}": (inputs[owners % 3 == n], labels[owners % 3 == n]) for n in range(3)}


def plain_fedproto(models, data, rounds, lr, pull=1.0):
    """Train each of the `models` in place with one full step a round, and return the last prototypes."""
    prototypes = None
    for _ in range(rounds):
        found = []
        for site, (inputs, labels) in data.items():
            model = models[site]
            loss = cross_entropy(model(inputs), labels)
            if prototypes is not None:
                loss = loss + pull * (model[:-1](inputs) - prototypes[labels]).square().mean()
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            with torch.no_grad():
                for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                    parameter -= lr * gradient
                found.append((model[:-1](inputs), labels))
        features, labels = map(torch.cat, zip(*found, strict=True))
        prototypes = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    return prototypes


def test_the_example_is_short_and_uses_only_public_names(proto):
    text = Path("fedproto.py").read_text()
    nodes = list(ast.walk(ast.parse(text)))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert imports == ["import torch", "import umbel"]
    assert [name for name in attributes if name.startswith("_")] == []
    assert len(text.splitlines()) < 100


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_fedproto_equals_a_plain_loop(proto, masks):
    result = simulate(proto | CLINICS | masks | {"rounds": 4, "query.pull": 5.0, "train.lr": 0.3})
    first = simulate({"rounds": 1, "train.lr": 0}).model()
    models = {site: copy.deepcopy(first) for site in clinics()}
    prototypes = plain_fedproto(models, clinics(), rounds=4, lr=0.3, pull=5.0)
    torch.testing.assert_close(server_state(result)["prototypes"], prototypes)
    for site, model in models.items():
        torch.testing.assert_close(result.model(site=site).state_dict(), model.state_dict())


def test_no_weights_travel_and_only_the_sites_have_a_model(proto):
    result = simulate(proto | {"clients.holdout": 0.3, "task.width": 64})
    prototypes, model = 4 * 3 * 64, 4 * 12 * 64
    assert prototypes < max(int(row["bytes"]) for row in traffic(result.folder)) < model
    assert result.metrics[-1]["site_test_accuracy"] > 0.75
    assert "test_accuracy" not in result.metrics[-1]
    with raises("no-global-model"):
        result.model()


def assert_same_run(first, second):
    torch.testing.assert_close(server_state(first), server_state(second))
    assert traffic(first) == traffic(second)
    metrics = [untimed(lines(Path(run, "metrics.jsonl"))) for run in (first, second)]
    for ours, theirs in zip(*metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize("engine", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_same_result(proto, engine):
    workers = {"simulation.engine": engine, "simulation.workers": 2}
    assert_same_run(simulate(proto | RICH | workers), simulate(proto | RICH | {"simulation.engine": "local"}))


@pytest.mark.slow
def test_ray_gives_the_same_result(proto):
    with ray_session(None):
        assert_same_run(simulate(proto | RICH | {"simulation.engine": "ray"}), simulate(proto | RICH))


@pytest.mark.slow
def test_real_supernodes_give_the_same_result(proto, tmp_path):
    federation = Federation(tmp_path / "federation")
    for site in ("site-0", "site-1"):
        shutil.copy("fedproto.py", federation.folder(site) / "code")
        federation.edit(site, {"allow.queries": [PROTO]})
    changes = proto | RICH | GATED | {"clients.per_round": None, "evaluate.every": 0}
    with federation.children:
        federation.serve()
        federation.start_sites("site-0", "site-1")
        federation.submit(changes, tmp_path / "real")
        federation.ends_with(0)
    assert_same_run(tmp_path / "real", simulate(changes))


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_it_resumes_to_the_same_bits(proto, masks):
    whole, resumed = assert_resumes(proto | RICH | masks)
    assert same_bits(server_state(whole), server_state(resumed))
    assert same_bits(*(result.model(site="site-1").state_dict() for result in (whole, resumed)))


def allowing(files):
    for file in files:
        edit(file, {"allow.queries": [PROTO]})
    return files


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_real_sites_equal_a_plain_loop_across_a_restart(proto, masks):
    files = allowing(write_peers() if masks else [write_hospital(name, {}) for name in "abcd"])
    changes = proto | AT_HOSPITALS | masks | {"train.steps": 1, "train.batch_size": 24, "train.lr": 0.1}
    run = submit(files, {"rounds": 3}, resume=submit(files, changes).path)
    context = Server(files[0], changes | {"clients.count": 4}).context
    data = {}
    for name in "abcd":
        task = type(context.task)(**context.task.model_dump() | {"path": Path(name, "data").resolve()})
        data[name] = task.batch(task.load("train").examples, torch.arange(24), training=False)
    models = {name: copy.deepcopy(context.model) for name in data}
    torch.testing.assert_close(server_state(run.path)["prototypes"], plain_fedproto(models, data, rounds=3, lr=0.1))
    (own,) = Path("a/state/personal").glob("*/a")
    torch.testing.assert_close(weights(own), models["a"].state_dict())
    assert umbel.evaluate(own, overrides={"task.path": "a/data"})["test_loss"] > 0
    assert list(Path("a/state").glob("models/*")) == []  # the server's weights are untrained


def test_a_site_runs_a_query_only_if_its_file_lists_it(proto):
    server = Server(file := write_hospital("north", {}), proto | AT_HOSPITALS)
    reply = server.join()
    assert (reply.status, reply.reason.partition(":")[0]) == (Status.REFUSED, "allow.queries")
    assert server.train().status is not Status.OK
    allowing([file])
    assert server.join().status is Status.OK


@pytest.mark.parametrize(
    ("policy", "key"),
    [(STRICT, "policy.unit"), ({"unit": "client"}, "policy.unit"), ({"figures": ["loss"]}, "policy.figures")],
    ids=["strict", "client", "no-statistics"],
)
def test_a_sites_policy_refuses_a_query_that_it_lists(proto, policy, key):
    server = Server(*allowing([write_hospital("north", policy)]), proto | AT_HOSPITALS)
    reply = server.join()
    assert (reply.status, reply.reason.partition(":")[0]) == (Status.REFUSED, key)
    assert server.train().status is not Status.OK


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_sites_that_withhold_their_loss_and_their_small_classes_still_answer(proto, masks):
    policy = {"figures": ["statistics"], "min_cell_size": 8}
    files = allowing([write_hospital(name, policy, {f"{name}-{n}": 1 for n in range(8)}) for name in "abc"])
    run = submit(files, proto | AT_HOSPITALS | masks)
    assert (run.metrics()[-1]["clients"], "train_loss" in run.metrics()[-1]) == (3, False)
    assert not server_state(run.path)["known"].any()


class Averaging(umbel.Query):
    """FedAvg, written as a query."""

    def parts(self, model):
        return dict(model.named_parameters()) | {"examples": 0}

    def answer(self, question, site):
        site.train()
        count = len(site.data)
        return {name: count * value for name, value in site.model.named_parameters()} | {"examples": count}

    def finish(self, state, total, server):
        server.model.load_state_dict({name: total[name] / total["examples"] for name in server.model.state_dict()})
        return state


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_a_query_that_averages_the_weights_is_fedavg(masks):
    ours, fedavg = simulate(RICH | masks | {"query.name": Averaging}), simulate(RICH)
    torch.testing.assert_close(weights(ours), weights(fedavg))
    for name in ("train_loss", "test_loss", "clients"):
        assert column(ours.metrics, name) == pytest.approx(column(fedavg.metrics, name), rel=1e-5)


def test_a_query_that_shares_weights_resumes_to_the_same_bits():
    assert_resumes(RICH | {"query.name": Averaging})


class Census(umbel.Query):
    """Counts the classes, and adds up how often each site has answered."""

    def parts(self, model):
        return {"classes": torch.zeros(3, dtype=torch.int64), "sum": 0.0, "turns": 0}

    def answer(self, question, site):
        site.state["turns"] = site.state.get("turns", 0) + 1
        total = sum(batch[0][:, 0].double().sum() for batch in site.batches())
        return {"classes": one_hot(torch.as_tensor(site.data.labels), 3).sum(0), "sum": total} | site.state

    def finish(self, state, total, server):
        server.metrics.update(mean=total["sum"] / total["classes"].sum(), turns=total["turns"], sites=len(server.sites))
        return total


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_a_statistic_equals_that_of_the_pooled_data_and_leaves_the_model_alone(masks):
    result = simulate(masks | {"query.name": Census, "clients.partition": "dirichlet", "evaluate.batch_size": 7})
    inputs, labels, _ = Blobs().load("train").examples.tensors
    assert torch.equal(server_state(result)["classes"], labels.bincount())
    assert column(result.metrics, "query_mean") == pytest.approx([float(inputs[:, 0].double().mean())] * 3, rel=1e-12)
    assert column(result.metrics, "query_turns") == [3, 6, 9]
    assert same_bits(weights(result), weights(simulate({"train.lr": 0})))


def test_under_masks_no_reply_holds_a_sites_own_answer():
    own = clinics()["clinic 0"][0][:, 0].double().sum().numpy().tobytes()[2:]  # the last bits depend on the order

    def shows(masks):
        replies = []
        simulate_through(lambda *call: replies.append(call[2]) or call[2], CLINICS | masks | {"query.name": Census})
        return any(own in reply for reply in replies)

    assert (shows({}), shows(SECURE)) == (True, False)


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_a_site_whose_answer_is_damaged_is_left_out_and_rolls_back(masks):
    def damage(site, number, raw):
        return raw[:-1] if (site, number) == ("site-1", 2) else raw

    run = simulate_through(damage, masks | {"query.name": Census, "clients.count": 5}, action=Action.TRAIN)
    assert column(run.metrics(), "query_sites") == [5, 4, 5]
    assert column(run.metrics(), "query_turns") == [5, 8, 14]


def test_an_answer_that_is_not_finite_is_set_aside():
    def answer(self, question, site):
        return Census.answer(self, question, site) | ({"sum": math.nan} if site.name == "site-0" else {})

    assert column(simulate({"query.name": variant(Census, answer=answer)}).metrics, "query_sites") == [2, 2, 2]


def test_random_draws_follow_from_the_seed():
    def answer(self, question, site):
        return Census.answer(self, question, site) | {"sum": question["shift"] + torch.randn(())}

    kind = variant(Census, ask=lambda *_: {"shift": torch.randn(())}, answer=answer)
    whole, _ = assert_resumes({"query.name": kind})
    assert len(set(column(whole.metrics, "query_mean"))) == 4


def answering(**changes):
    return {"answer": lambda self, question, site: Census.answer(self, question, site) | changes}


def keeping(self, question, site):
    site.state["history"] = []
    return {"classes": torch.ones(3), "sum": 0, "turns": 0}


def spoiling(self, state, total, server):
    server.model[0].bias.data /= 0
    return state


MISTAKES = {
    "no parts": ({"parts": lambda *_: {}}, "bad-parts", "parts"),
    "shapes for parts": ({"parts": lambda *_: {"sum": (3,)}}, "not-named-tensors", "parts"),
    "a type that can't add": ({"parts": lambda *_: {"sum": torch.zeros(1, dtype=torch.bool)}}, "bad-parts", "int64"),
    "an undeclared part": (answering(secret=1), "wrong-parts", "secret"),
    "a wrong shape": (answering(sum=torch.zeros(2)), "wrong-parts", "'sum': [2]"),
    "a fraction for a count": (answering(turns=0.5), "wrong-parts", "turns"),
    "no answer": ({"answer": lambda *_: None}, "not-named-tensors", "answer"),
    "a list in the site's state": ({"answer": keeping}, "not-named-tensors", "site.state"),
    "no next state": ({"finish": lambda *_: None}, "not-named-tensors", "finish"),
    "a state of NaN": ({"finish": lambda *_: {"mean": torch.zeros(1) / 0}}, "not-finite", "mean"),
    "infinite weights": ({"finish": spoiling}, "not-finite", "finish"),
    "a vector as a metric": (
        {"finish": lambda self, state, total, server: server.metrics.update(total) or state},
        "metric-not-a-number",
        "classes",
    ),
    "state on self": ({"ask": lambda self, *_: setattr(self, "_calls", 1) or {}}, "state-on-self", "_calls"),
    "a misspelt method": ({"starts": lambda *_: {}}, "misspelt-method", "start?"),
    "a string for discloses": ({"discloses": "loss"}, "bad-discloses", "discloses"),
    "nothing disclosed": ({"discloses": ()}, "bad-discloses", "statistics"),
}


@pytest.mark.parametrize(("members", "code", "name"), MISTAKES.values(), ids=MISTAKES)
def test_the_error_names_the_mistake(members, code, name):
    with raises(code, "Variant", name):
        simulate({"query.name": variant(Census, **members)})


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        (CLIENT_DP, "query-with-privacy"),
        (PROVIDER_DP, "query-with-privacy"),
        (FEDBUFF, "query-needs-sync"),
        ({"algorithm.name": "fedprox"}, "query-with-update-settings"),
        ({"uplink.codec": "topk"}, "query-with-update-settings"),
        ({"faults.share": 0.5}, "query-with-update-settings"),
        ({"strategy.aggregate": "median"}, "query-with-server-settings"),
        ({"strategy.momentum": 0.9}, "query-with-server-settings"),
        ({"warm_start.steps": 2}, "own-models-with-first-weights"),
    ],
)
def test_settings_that_a_query_would_ignore_or_break_are_refused(proto, changes, code):
    assert code in conflicts_of(proto | changes | {"simulation.allow_unsound": True})


class Rows(umbel.Query):
    def parts(self, model):
        return {"rows": 0}

    def answer(self, question, site):
        return {"rows": len(site.data)}

    def finish(self, state, total, server):
        return total


def test_a_query_can_read_a_sites_share_of_a_table():
    path = tables.write_table("study.csv", tables.study())
    changes = {"query.name": Rows, "task.test_share": 0, "evaluate.central": False, "rounds": 1}
    result = umbel.simulate(tables.experiment(path, changes))
    assert server_state(result.folder)["rows"] == len(tables.study())
