import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, LATTICE, PROVIDER_DP, QUAFL, cli, rows, same_bits, simulate, weights
from tests.support.sites import Line
from tests.support.tasks import Blobs
from umbel.client.adaptation import Adaptation, distillation_loss, fisher_diagonal
from umbel.common.config.schema import AdaptConfig
from umbel.common.model.layout import Weights
from umbel.common.wire.binary import sized
from umbel.common.wire.frames import Action, Status
from umbel.queries.adapt import Adapt
from umbel.server.folder import RunFolder

METHODS = ["alone", "global", "fine-tune", "freeze-base", "ewc", "distil", "chosen"]
QUICK = {"clients.holdout": 0.4, "rounds": 1, "adapt.epochs": 2, "adapt.alone_epochs": 3, "adapt.fisher_examples": 10}


def study(changes=None, **settings):
    """A pipeline for two sites, a function that adapts at one, and a global model that is not the first."""
    line = Line(QUICK | (changes or {}))
    session = line.session(pooled=True)
    context, config = session.context, AdaptConfig(epochs=2, alone_epochs=2, **settings)
    start = Weights(context.initial.vector + 0.1, context.initial.buffers)

    def at(site, weights=start):
        adaptation = Adaptation(session.trainer, context, session.client_data, site, config, batch_size=64)
        return {method: found.weights for method, found in adaptation.candidates(weights, [])}

    return context, at, start


def test_the_fisher_diagonal_is_the_mean_square_of_each_examples_gradient_in_eval_mode():
    context = Line({"task.model": "dropout"}).context
    model, data = context.model.train(), context.load("train")
    found = fisher_diagonal(context, data, np.arange(20))
    inputs, labels, _ = data.examples[:20]
    looped = [
        torch.autograd.grad(cross_entropy(model.eval()(x), y), model.parameters())
        for x, y in zip(inputs, labels, strict=True)
    ]
    torch.testing.assert_close(found, [torch.stack(each).square().mean(0) for each in zip(*looped, strict=True)])
    mapped = vmap(grad(lambda w, x, y: cross_entropy(functional_call(model, w, x), y)), (None, 0, 0))
    torch.testing.assert_close(
        found, [g.square().mean(0) for g in mapped(dict(model.named_parameters()), inputs, labels).values()]
    )


def test_distillation_sums_over_classes_and_averages_over_examples():
    ours, theirs = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    p, q = (theirs / 6).softmax(1), (ours / 6).softmax(1)
    assert distillation_loss(ours, theirs, 6.0) == pytest.approx(36 * float((p * (p / q).log()).sum()) / 5, rel=1e-3)


def test_freeze_base_leaves_the_bases_bits_and_statistics_alone():
    context, at, start = study({"task.model": "tied", "train.weight_decay": 0.1})
    found, layout = at("site-0"), context.layout
    pairs = zip(layout.shared, layout.split(found["freeze-base"].vector), layout.split(start.vector), strict=True)
    assert [slot.name for slot, now, was in pairs if not torch.equal(now, was)] == ["head.weight", "head.bias"]
    assert all(map(torch.equal, found["freeze-base"].buffers, start.buffers))
    assert not all(map(torch.equal, found["fine-tune"].buffers, start.buffers))
    assert all(parameter.requires_grad for parameter in context.model.parameters())


def test_alone_starts_fresh_at_each_site():
    _, at, start = study({"task.model": "tied"})
    at("site-0")
    after_another = at("site-1", Weights(start.vector * 3, start.buffers))["alone"]
    first = study({"task.model": "tied"})[1]("site-1")["alone"]
    assert all(map(torch.equal, [first.vector, *first.buffers], [after_another.vector, *after_another.buffers]))


def test_ewc_and_distillation_hold_the_model_near_the_global_one():
    _, at, start = study(ewc_lambda=300, distil_alpha=0.95)
    moved = {method: (found.vector - start.vector).norm() for method, found in at("site-0").items()}
    assert 0 < moved["ewc"] < 0.8 * moved["fine-tune"]
    assert 0 < moved["distil"] < 0.3 * moved["fine-tune"]


def test_the_choice_ignores_the_test_split():
    line = Line(QUICK)
    outcomes = []
    for shift in (0, 1):
        session = line.session()
        labels, test = session.client_data.data.examples.tensors[1], session.client_data.share("hospital").test
        labels[test] = (labels[test] + shift) % 3
        adaptation = Adaptation(
            session.trainer, session.context, session.client_data, "hospital", line.config.adapt, batch_size=64
        )
        outcomes.append(adaptation.choose(session.context.initial, []))
    (first, model, scores), (second, same_model, spoiled) = outcomes
    assert (first, torch.equal(model.weights.vector, same_model.weights.vector)) == (second, True)
    assert scores["chosen"] == scores[first] > 0.6 > spoiled["chosen"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"task.model": "personal", "downlink.codec": "sign"},
        {"lora.rank": 2},
        CLIENT_DP,
        QUAFL | LATTICE | {"clients.count": 3},
    ],
    ids=["plain", "site-only", "lora", "private", "quafl"],
)
def test_every_site_gets_every_score_and_keeps_its_model(changes):
    folder = simulate(QUICK | changes).folder
    before, summary = weights(folder), umbel.adapt(folder)
    scores = {(row["site"], row["method"]): float(row["score"]) for row in rows(folder / "adaptation.csv")}
    assert list(scores) == [(f"site-{n}", method) for n in range(3) for method in METHODS]
    worse = [scores[f"site-{n}", "alone"] > scores[f"site-{n}", "global"] for n in range(3)]
    assert summary["better_alone_before"] == pytest.approx(np.mean(worse))
    assert same_bits(weights(folder), before)
    assert (umbel.evaluate(folder, site="site-1") == umbel.evaluate(folder)) == (
        summary["sites"]["site-1"]["chosen"] == "global"
    )


def test_the_command_sums_up_and_the_adapted_model_exports():
    folder = simulate(QUICK | {"task.model": "personal"}).folder
    assert "Better off alone" in cli("adapt", folder, "--set", "adapt.epochs=1").stdout
    (kept,) = folder.glob("checkpoint/sites/adapted/*/site-2")
    assert same_bits(weights(umbel.export(folder, site="site-2")), weights(kept))
    with raises("no-site-model"):
        umbel.export(folder, site="nowhere")


def test_an_interrupted_adaptation_asks_only_the_sites_that_are_left(monkeypatch):
    folder, asked, honest = simulate(QUICK).folder, [], Adapt.answer

    def adapt(request):
        asked.append(request.site)
        if asked == ["site-0", "site-1"]:
            raise KeyboardInterrupt
        return honest(request)

    monkeypatch.setattr(Adapt, "answer", adapt)
    with pytest.raises(KeyboardInterrupt):
        umbel.adapt(folder)
    assert RunFolder(folder).status()["adapt_state"] == "interrupted"
    resumed = umbel.adapt(folder)
    assert asked == ["site-0", "site-1", "site-1", "site-2"]
    assert resumed == umbel.adapt(simulate(QUICK).folder)
    umbel.adapt(folder, overrides={"adapt.epochs": 1})
    assert len(asked) == 10


@pytest.mark.parametrize(("figures", "told"), [(None, False), (("adaptation",), True)])
def test_under_a_privacy_policy_the_scores_stay_unless_it_allows_them(figures, told):
    line = Line(QUICK | CLIENT_DP, policy={"unit": "client", "figures": figures})
    line.join()
    body = sized(line.config.adapt.model_dump_json().encode()) + line.downlink.body()
    reply = line.send(replace(line.instruction(), action=Action.ADAPT), body)
    assert (reply.status, bool(reply.metrics), bool(reply.payload)) == (Status.OK, told, told)
    (kept,) = line.settings.state_path.rglob("scores.json")
    assert set(json.loads(kept.read_text())["scores"]) == set(METHODS)


def test_the_count_of_test_examples_is_the_policys_to_withhold_and_not_the_runs_privacy():
    told, held_out = {}, {}
    for name, (changes, figures) in {"private": (PROVIDER_DP, None), "hidden": (CLIENT_DP, ["adaptation"])}.items():
        line = Line(QUICK | changes, policy={"figures": figures}, state=name)
        line.join()
        body = sized(line.config.adapt.model_dump_json().encode()) + line.downlink.body()
        told[name] = line.send(line.instruction(action=Action.ADAPT), body).examples
        held_out[name] = len(line.runtime._host._current[1].client_data.share("hospital").test)
    assert (told, all(held_out.values())) == (held_out | {"hidden": 0}, True)


def test_a_site_too_small_to_split_is_reported():
    summary = umbel.adapt(simulate(QUICK | {"task.groups": 12, "clients.count": 6}).folder)
    assert "too small" in summary["sites"]["site-0"]["note"]


def test_without_a_holdout_it_says_what_to_set():
    with raises("nothing-held-out", "clients.holdout", kind=umbel.UsageError):
        umbel.adapt(simulate().folder)


def test_a_task_without_logits_gets_no_distillation(monkeypatch):
    monkeypatch.delattr(Blobs, "logits")
    assert set(study()[1]("site-0")) == set(METHODS) - {"distil", "chosen"}


def test_a_site_that_keeps_its_scores_answers_alike_however_it_went():
    replies = set()
    for number, changes in enumerate([{}, {"task.groups": 1}, {"task.raising_groups": list(range(12))}]):
        line = Line(QUICK | PROVIDER_DP | changes, policy={"unit": "provider", "epsilon": 50.0}, state=f"state{number}")
        line.join()
        body = sized(line.config.adapt.model_dump_json().encode()) + line.downlink.body()
        line.send(replace(line.instruction(), action=Action.ADAPT), body)
        replies.add(line.sent[-1])
    assert len(replies) == 1


def test_the_summary_always_describes_the_model_that_the_site_holds():
    folder = simulate(QUICK).folder
    for epochs in (1, 3, 1):
        told = umbel.adapt(folder, overrides={"adapt.alone_epochs": epochs})["sites"]["site-0"]["scores"]
        (kept,) = folder.glob("checkpoint/sites/adapted/*/site-0/scores.json")
        assert json.loads(kept.read_text())["scores"] == pytest.approx(told, abs=1e-5)
