"""Runs with secure aggregation, against the same runs in the clear."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import umbel
from tests.support.conflicts import conflict
from tests.support.errors import raises
from tests.support.runs import (
    CLIENT_DP,
    PROVIDER_DP,
    SEEDED,
    blobs,
    flat,
    lines,
    participation,
    same_bits,
    simulate,
    simulate_through,
    untimed,
    weights,
)
from tests.support.secure import DISTRIBUTED, SECURE
from umbel.common.round import Contribution
from umbel.common.wire.frames import Action, Reply
from umbel.experiment import load_experiment
from umbel.privacy.secure_sum.fixed_point import to_residues
from umbel.privacy.secure_sum.numbers import Format, read_total
from umbel.queries.train.summands import UpdateSummands
from umbel.tasks.components import Components
from umbel.tasks.context import ModelContext

UNEQUAL = {"clients.count": 7, "clients.partition": "dirichlet"}  # the threshold is 5
SHARED_NOISE = PROVIDER_DP | DISTRIBUTED
STEPS = [Action.ROUND_KEYS, Action.TRAIN, Action.AGREE, Action.UNMASK]
OWN_CODECS = """
import torch, umbel

class Pairs(umbel.LinearCodec):
    def project(self, update, context):
        return torch.nn.functional.pad(update, (0, len(update) % 2)).view(-1, 2)[:, context.round % 2]

    def lift(self, coefficients, context):
        both = coefficients.new_zeros(len(coefficients), 2)
        both[:, context.round % 2] = coefficients
        return both.view(-1)[: context.layout.size]

class Signs(Pairs):
    def project(self, update, context):
        return super().project(update, context).sign()
"""


def assert_near(secure, clear, tolerance=1e-5):
    torch.testing.assert_close(weights(secure), weights(clear), atol=tolerance, rtol=0)


def losing(sites, rounds=(2,)):
    return lambda site, number, raw: b"" if site in sites and number in rounds else raw


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"strategy.weighting": "uniform", "clients.per_round": 4, "train.lr": 1e-4},
        {"task.model": "tied", "task.dtype": "float64"},
        {"lora.rank": 2, "strategy.optimizer": "yogi", "strategy.lr": 0.01},
        {"downlink.codec": "lowrank", "downlink.bits": 12, "downlink.rank": 20},
        {"speed.dropout": 0.1, "speed.latency": 1.0, "seed": 3},
        {"faults.share": 0.2, "faults.kind": "scaled"},
        {"train.schedule": "exponential", "train.gamma": 0.01, "train.warmup_steps": 5},
        PROVIDER_DP | SEEDED,
        *({"algorithm.name": name} for name in ("scaffold", "fednova", "feddyn", "ditto")),
        {"algorithm.name": "scaffold", "strategy.weighting": "uniform", "clients.per_round": 4},
        {"algorithm.name": "fedbn", "task.model": "tied"},
    ],
    ids=str,
)
def test_the_weights_and_metrics_are_those_of_the_clear_run(changes):
    secure, clear = (simulate(UNEQUAL | changes | keys) for keys in (SECURE, {}))
    assert_near(secure.folder, clear.folder, 1e-4)
    for name in {"clients", "train_loss", "local_steps", "lr"} & clear.metrics[-1].keys():
        assert [line[name] for line in secure.metrics] == pytest.approx([line[name] for line in clear.metrics], 1e-3)
    assert {row["local_steps"] for row in participation(secure.folder)} == {""}


@pytest.mark.parametrize("adversary", ["lying", "curious"])
@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
def test_sites_may_drop_at_each_step_and_count_once_their_input_is_in(step, adversary):
    lost = losing({"site-0", "site-4"})
    changes = UNEQUAL | {"algorithm.name": "scaffold"}
    secure = simulate_through(lost, changes | SECURE | {"secure_aggregation.adversary": adversary}, action=step)
    in_time = step in (Action.AGREE, Action.UNMASK)
    clear = simulate_through(losing(set() if in_time else {"site-0", "site-4"}), changes)
    assert_near(secure.path, clear.path)
    assert [line["clients"] for line in secure.metrics()] == [7, 7 if in_time else 5, 7]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
def test_with_too_few_left_nothing_more_is_asked_and_the_round_is_empty(step):
    changes = UNEQUAL | {"uplink.codec": "random-k", "uplink.fraction": 0.5, "strategy.quorum": 0}
    lost = losing({"site-0", "site-1", "site-2"})
    secure = simulate_through(lost, changes | SECURE | {"secure_aggregation.bits": 32}, action=step)
    assert [line["clients"] for line in secure.metrics()] == [7, 0, 7]
    assert_near(secure.path, simulate_through(losing({f"site-{n}" for n in range(7)}), changes).path, 1e-4)
    asked = [row for row in (secure.path / "traffic.csv").read_text().split() if row.startswith("2,server,site-6")]
    assert len(asked) == STEPS.index(step) + 1
    with raises("no-quorum", "4 sites", "needs 5", kind=umbel.RunError):
        simulate_through(lost, UNEQUAL | SECURE, action=step)


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.name)
def test_one_site_whose_bytes_are_wrong_never_spoils_the_model(step):
    def spoil(site, number, raw):
        reply = Reply.decode(raw)
        wrong = bytes(each ^ 0x55 for each in reply.payload)
        return replace(reply, payload=wrong).encode() if (site, number) == ("site-1", 3) else raw

    secure = simulate_through(spoil, UNEQUAL | SECURE | {"strategy.quorum": 0}, action=step)
    missing = {Action.ROUND_KEYS: {"site-1"}, Action.TRAIN: {f"site-{n}" for n in range(7)}}.get(step, set())
    assert_near(secure.path, simulate_through(losing(missing, (3,)), UNEQUAL | {"strategy.quorum": 0}).path)


@pytest.mark.parametrize("codec", ["none", "rotation"])
def test_a_sum_that_wraps_is_reported_and_left_out_and_the_next_has_room(codec):
    sudden = {"uplink.codec": codec, "rounds": 4, "task.name": "growing:Growing"}
    Path("growing.py").write_text(
        "from tests.support.tasks import Blobs\nfrom pathlib import Path\n"
        "class Growing(Blobs):\n"
        "    def loss(self, model, batch):\n"
        "        return super().loss(model, batch)['loss'] * (1 if Path('grown').exists() else 1e-4)\n"
    )
    table = blobs(SECURE | sudden | {"import_path": str(Path.cwd()), "simulation.engine": "local"})
    result = umbel.simulate(table, on_round=lambda *_: Path("grown").touch())
    assert [(line["wrapped"], line["clients"]) for line in result.metrics] == [(0, 3), (1, 0), (0, 3), (0, 3)]
    assert result.metrics[1]["test_loss"] == result.metrics[0]["test_loss"] > 1.5 * result.metrics[3]["test_loss"]
    assert [event["round"] for event in lines(result.folder / "events.jsonl") if event["kind"] == "wrapped"] == [2]


@pytest.mark.parametrize(
    ("codec", "saving"),
    [
        ({"uplink.codec": "rotation"}, 5),
        ({"uplink.codec": "random-k", "uplink.fraction": 0.5}, 8),
        ({"uplink.codec": "shared-lowrank", "uplink.rank": 2}, 8),
    ],
    ids=str,
)
def test_a_summed_codec_learns_sends_little_and_resumes_bit_for_bit(codec, saving):
    changes = {"task.width": 500, "train.lr": 0.02, "rounds": 8}
    keys = changes | SECURE | codec | {"secure_aggregation.bits": 5}
    secure, dense = simulate(keys), simulate(changes)
    assert secure.metrics[-1]["test_loss"] < 1.2 * dense.metrics[-1]["test_loss"]
    assert secure.metrics[-1]["bytes_up"] * saving < dense.metrics[-1]["bytes_up"]
    resumed = umbel.resume(simulate(keys | {"rounds": 4}), overrides={"rounds": 8})
    assert same_bits(weights(resumed.folder), weights(secure.folder))
    assert untimed(resumed.metrics) == untimed(secure.metrics)


def test_shared_low_rank_is_a_projection_that_finds_the_leading_directions():
    table = blobs(SECURE | {"uplink.codec": "shared-lowrank", "uplink.rank": 2, "task.width": 40})
    context = ModelContext(load_experiment(table).config, torch.device("cpu"))
    summands = UpdateSummands(Components(context), weighted=False, rotated=True)
    update = torch.randn(context.layout.size, generator=torch.Generator().manual_seed(0))
    shared = summands.first_shared
    for _ in range(300):
        mapping = summands.round_map(1, context.initial, shared)
        shared = summands.next_shared(mapping, mapping.project(update))
    rotated = mapping.rotate(mapping.project(update))
    decoded = mapping.lift(mapping.unrotate(rotated))
    assert float(rotated.norm()) == pytest.approx(float(decoded.norm()), rel=1e-5)
    for matrix, found in zip(context.layout.split(update), context.layout.split(decoded), strict=True):
        if matrix.ndim == 2:
            left, values, right = torch.linalg.svd(matrix, full_matrices=False)
            matrix = left[:, :2] * values[:2] @ right[:2]
        torch.testing.assert_close(found, matrix, atol=1e-3, rtol=0)


def test_a_users_linear_codec_is_summed_and_one_that_is_not_linear_is_refused():
    Path("linear_codecs.py").write_text(OWN_CODECS)
    own = {"import_path": str(Path.cwd()), "uplink.codec": "linear_codecs:Pairs"}
    assert_near(simulate(own | SECURE | {"secure_aggregation.bits": 32}).folder, simulate(own).folder, 1e-4)
    with raises("codec-not-linear", "Signs.project", kind=umbel.UsageError):
        simulate(own | SECURE | {"uplink.codec": "linear_codecs:Signs"})


@pytest.mark.parametrize("engine", ["fork", "spawn"])
def test_workers_give_the_same_model(engine):
    there = simulate(UNEQUAL | SECURE | {"simulation.engine": engine, "simulation.workers": 2})
    assert (flat(weights(there.folder)) - flat(weights(simulate(UNEQUAL).folder))).abs().max() < 1e-5


def test_every_protocol_round_counts_on_the_virtual_clock():
    timed = {"speed.latency": 1.0, "rounds": 1}
    assert simulate(timed | SECURE).metrics[0]["clock"] == simulate(timed).metrics[0]["clock"] + 3 * 2


@pytest.mark.parametrize(
    ("changes", "code", "remedy"),
    [
        ({"strategy.aggregate": "median"}, "masks-need-mean", "aggregate=mean"),
        ({"strategy.aggregate": "lora-svd", "lora.rank": 2}, "masks-need-mean", "aggregate=mean"),
        ({"strategy.nearest_neighbor_mixing": 1}, "masks-need-mean", "nearest_neighbor_mixing="),
        ({"strategy.name": "fedbuff"}, "masks-need-sync", "name=sync"),
        ({"uplink.codec": "topk"}, "masks-need-linear-codec", "codec=shared-lowrank"),
        ({"downlink.codec": "shared-lowrank"}, "codec-needs-masks", "downlink.codec=lowrank"),
        ({"uplink.codec": "rotation", "secure_aggregation.enabled": False}, "codec-needs-masks", "enabled=true"),
        (CLIENT_DP, "masks-with-server-noise", "privacy.noise=distributed"),
        ({"clients.count": 2}, "masks-cohort-size", "clients.count=3"),
        ({"clients.count": 301}, "masks-cohort-size", "clients.per_round=100"),
        ({"secure_aggregation.threshold": 11}, "masks-threshold", "threshold=7"),
        ({"secure_aggregation.threshold": 5}, "masks-threshold", "threshold=6"),
        ({"secure_aggregation.colluders": 4}, "masks-threshold", "threshold=8"),
        ({"secure_aggregation.bits": 5}, "masks-too-few-bits", "bits="),
        ({"algorithm.name": "scaffold", "clients.per_round": 5}, "masks-hide-total-weight", "weighting=uniform"),
        (SHARED_NOISE | {"secure_aggregation.enabled": False}, "distributed-noise-needs-masks", "enabled=true"),
        (SHARED_NOISE | {"algorithm.name": "scaffold"}, "distributed-noise-with-algorithm", "name=fedavg"),
        (SHARED_NOISE | {"algorithm.name": "feddyn"}, "distributed-noise-with-algorithm", "name=fedavg"),
        (
            SHARED_NOISE | {"uplink.codec": "random-k", "uplink.error_feedback": True},
            "distributed-noise-with-error-feedback",
            "error_feedback=false",
        ),
        (SHARED_NOISE | {"privacy.accountant": "pld"}, "distributed-noise-needs-rdp", "accountant=rdp"),
    ],
)
def test_what_does_not_combine_is_refused_with_the_remedy(changes, code, remedy):
    with conflict(code, remedy):
        load_experiment(blobs(SECURE | {"clients.count": 10} | changes))


def test_ten_sites_default_to_a_threshold_of_seven_with_three_colluders_and_the_summary_says_so(command):
    status, printed, _ = command("simulate", "digits", "--set=rounds=1", "--set=secure_aggregation.enabled=true")
    words = " ".join(printed.split())
    assert (status, "at least 7 sites" in words, "at most 3 site(s)" in words) == (0, True, True)
    assert "could have invented peers" in words


@pytest.mark.parametrize(("weight", "change"), [(30_000_000, 1e3), (1000, 3e12)], ids=["many examples", "raw units"])
def test_large_counters_and_buffers_fit(weight, change):
    context = ModelContext(load_experiment(blobs(SECURE | {"task.model": "tied"})).config, torch.device("cpu"))
    summands = UpdateSummands(Components(context), weighted=True, rotated=False)
    sizes = [(slot.size, change if slot.dtype.is_floating_point else 1e6) for slot in context.layout.buffers]
    changes = torch.cat([torch.full((size,), value, dtype=torch.float64) for size, value in sizes])
    parts = {"update": torch.zeros(summands.size, dtype=torch.int64), "buffers": changes}
    integers = summands.of_site(Format(32, 1.0), weight, Contribution(["a"], parts, metrics={"loss": 2.0}))
    read = summands.read_others(read_total(to_residues(integers).signed()).others, sites=1)
    assert (read.metrics, read.buffer_changes.tolist()) == ({"loss": 2.0}, changes.tolist())


def test_an_update_that_fits_no_sum_fails_the_run_with_the_remedy():
    with raises("no-quorum", "train.lr", kind=umbel.RunError):
        simulate(SECURE | {"faults.share": 0.4, "faults.kind": "scaled", "faults.scale": 1e12})
