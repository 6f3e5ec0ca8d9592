"""The properties that an algorithm gets tested for by being registered."""

import ast
import inspect
import shutil
import sys
from pathlib import Path

import pytest
import torch

import umbel
from tests.support.federation import GATED, Federation
from tests.support.runs import same_bits, simulate, simulate_through, traffic, untimed, weights
from tests.support.states import site_state
from umbel.algorithms import ALGORITHMS
from umbel.client.runtime import ClientRuntime
from umbel.common.round import Declined
from umbel.common.wire.frames import Status
from umbel.queries.train.site import SiteTraining
from umbel.transport.ray_cluster import ray_session

# Between them these use all that an algorithm can keep at a site or send: the others differ only in their arithmetic.
DISTINCT = ("scaffold", "ditto", "fedrep", "fedbn")
every_algorithm = pytest.mark.parametrize("name", ALGORITHMS.builtin)
RICH = {"task.model": "tied", "clients.partition": "dirichlet", "clients.holdout": 0.3, "evaluate.sites": True}
RICH |= {"clients.per_round": 2, "rounds": 4, "train.momentum": 0.5}
CODECS = {"uplink.codec": "topk", "uplink.fraction": 0.5, "downlink.codec": "qsgd"}


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=1e-4, rtol=0)
    assert traffic(first) == traffic(second)


@every_algorithm
def test_it_learns(name):
    metrics = simulate(RICH | {"algorithm.name": name, "clients.per_round": None}).metrics
    assert metrics[-1]["site_test_accuracy"] > 0.75
    assert metrics[-1]["train_loss"] < 0.75 * metrics[0]["train_loss"]


@every_algorithm
def test_forked_workers_give_the_same_result(name):
    changes = RICH | CODECS | {"algorithm.name": name}
    forked = simulate(changes | {"simulation.engine": "fork", "simulation.workers": 2})
    assert_same_run(forked.folder, simulate(changes).folder)


@pytest.mark.slow
def test_ray_gives_the_same_result():
    with ray_session(None):
        for name in DISTINCT:
            changes = RICH | CODECS | {"algorithm.name": name}
            assert_same_run(simulate(changes | {"simulation.engine": "ray"}).folder, simulate(changes).folder)


@pytest.mark.slow
def test_real_supernodes_give_the_same_result(tmp_path):
    federation = Federation(tmp_path / "federation")
    with federation.children:
        federation.serve()
        federation.start_sites("site-0", "site-1")
        for name in DISTINCT:
            changes = GATED | RICH | {"algorithm.name": name, "rounds": 3, "evaluate.every": 0}
            federation.submit(changes, tmp_path / name)
            federation.ends_with(0)
            assert_same_run(tmp_path / name, simulate(changes).folder)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_algorithm
def test_cuda_gives_the_same_result_across_a_resume(name):
    changes = RICH | {"algorithm.name": name}
    half = simulate(changes | {"train.device": "cuda", "simulation.engine": "local", "rounds": 2})
    assert_same_run(umbel.resume(half, overrides={"rounds": 4}).folder, simulate(changes).folder)


@every_algorithm
def test_it_resumes_to_the_same_bits(name):
    changes = RICH | CODECS | {"algorithm.name": name}
    whole = simulate(changes)
    resumed = umbel.resume(simulate(changes | {"rounds": 2}), overrides={"rounds": 4})
    assert same_bits(weights(resumed.folder), weights(whole.folder))
    assert untimed(resumed.metrics) == untimed(whole.metrics)


@every_algorithm
def test_an_update_that_is_not_used_leaves_no_trace(name, monkeypatch):
    """One run loses a site's update of round 2 on the way. In the other that site never hears of the round."""
    changes = RICH | CODECS | {"algorithm.name": name, "clients.per_round": None, "evaluate.every": 0}
    lost = simulate_through(lambda site, number, raw: raw[:-1] if (site, number) == ("site-1", 2) else raw, changes)
    answer = SiteTraining.answer

    def deaf(learner, request):
        if (request.site, request.instruction.round) == ("site-1", 2):
            raise Declined(Status.NO_DATA)
        return answer(learner, request)

    monkeypatch.setattr(SiteTraining, "answer", deaf)
    unasked = simulate(changes)
    assert same_bits(weights(lost.path), weights(unasked.folder))
    assert lost.metrics()[-1]["site_test_loss"] == unasked.metrics[-1]["site_test_loss"]
    assert site_state(lost.path, "site-1") is not None


@every_algorithm
def test_its_bytes_are_those_that_travel_and_hold_its_parts(name, monkeypatch):
    seen, answer = [0, 0], ClientRuntime._reply

    def counted(runtime, request):
        raw = answer(runtime, request)
        _, instruction, body, *_ = request.message
        if not body.startswith(b"{"):  # the plan is not in a round's count
            seen[0] += len(instruction) + len(body)
            seen[1] += len(raw)
        return raw

    monkeypatch.setattr(ClientRuntime, "_reply", counted)
    (line,) = simulate(
        {
            "algorithm.name": name,
            "algorithm.head": [] if name in ("fedper", "fedrep") else None,
            "rounds": 1,
            "clients.count": 1,
        }
    ).metrics
    assert [line["bytes_down"], line["bytes_up"]] == seen
    size, kind = 12 * 16 + 16 + 16 * 3 + 3, ALGORITHMS.builtin[name]
    for counted_bytes, parts in zip(seen, (kind.downlink, kind.uplink), strict=True):
        numbers = size + sum(size if part.shape is None else torch.Size(part.shape).numel() for part in parts.values())
        assert 0 < counted_bytes - 4 * numbers < 100


@every_algorithm
def test_its_file_uses_only_public_names_and_works_as_a_users_copy(name, monkeypatch, tmp_path):
    kind = ALGORITHMS.builtin[name]
    source = Path(inspect.getfile(kind))
    nodes = list(ast.walk(ast.parse(source.read_text())))
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "umbel"}
    assert ([each for each in imported if each.startswith("umbel")], used - set(umbel.__all__)) == (["umbel"], set())
    assert (source.stem, len(source.read_text().splitlines()) <= 120) == (name, True)
    shutil.copy(source, f"my_{name}.py")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    ours, copied = (simulate(RICH | {"algorithm.name": each}) for each in (name, f"my_{name}:{kind.__name__}"))
    assert same_bits(weights(ours.folder), weights(copied.folder))
