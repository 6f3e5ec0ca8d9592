"""The algorithms that correct drift or unequal work, on quadratics whose answers are known."""

import shutil

import pytest
import torch

import umbel
from tests.support.errors import logged
from tests.support.quadratics import point, run_quadratics, server_state
from tests.support.runs import PROVIDER_DP, SEEDED, flat, lines, same_bits, simulate, simulate_through, weights
from tests.support.states import site_state
from umbel.common.config.schema import TrainConfig
from umbel.common.model.schedule import distance_travelled
from umbel.common.wire.frames import Reply, Status
from umbel.experiment import load_experiment

WEIGHTED = {"task.sizes": [3, 1]}
UNEQUAL_WORK = {"task.curvatures": [1, 1], "task.sizes": [2, 20], "strategy.weighting": "uniform", "train.lr": 0.01}
UNEQUAL_WORK |= {"train.steps": None, "train.batch_size": 1}


def near(value):
    return pytest.approx(value, abs=1e-6)


def test_fedavg_settles_off_the_optimum():
    assert point(run_quadratics("fedavg", 30)) == near(0.604126)
    assert point(run_quadratics("fedavg", 30, WEIGHTED)) == near(0.337171)


def test_scaffold_reaches_the_optimum():
    run = run_quadratics("scaffold", 50)
    assert [point(run, number) for number in (1, 2, 3)] == near([0.496977, 0.685221, 0.756524])
    assert point(run) == pytest.approx(0.8, abs=1e-9)
    assert point(run_quadratics("scaffold", 50, WEIGHTED)) == near(0.571429)


@pytest.mark.parametrize("changes", [{"train.momentum": 0.9, "train.lr": 0.01}, {"strategy.momentum": 0.5}], ids=str)
def test_scaffold_converges_with_momentum(changes):
    assert point(run_quadratics("scaffold", 70, changes)) == near(0.8)


@pytest.mark.parametrize("changes", [{"rounds": 1}, {"clients.count": 1}, {"train.steps": 1}], ids=str)
def test_scaffold_is_fedavg_in_its_first_round_at_a_lone_site_and_with_one_step(changes):
    ours, plain = (
        flat(weights(simulate(changes | {"algorithm.name": name}).folder)) for name in ("scaffold", "fedavg")
    )
    torch.testing.assert_close(ours, plain, atol=1e-6, rtol=0)


def test_feddyn_reaches_the_optimum_and_first_moves_twice_as_far_as_fedprox():
    run = run_quadratics("feddyn", 50, {"algorithm.alpha": 1})
    assert [point(run, number) for number in (1, 2, 3, None)] == near([0.799219, 0.842907, 0.813264, 0.8])
    assert point(run, 1) == pytest.approx(2 * point(run_quadratics("fedprox", 1, {"algorithm.mu": 1})), abs=1e-12)


def test_fedprox_is_the_released_proximal_key():
    ours = simulate({"algorithm.name": "fedprox", "algorithm.mu": 2.0})
    torch.testing.assert_close(
        weights(ours.folder), weights(simulate({"train.proximal": 2.0}).folder), atol=1e-6, rtol=0
    )


def test_fednova_corrects_unequal_work_and_nothing_else():
    assert point(run_quadratics("fedavg", 150, UNEQUAL_WORK)) == near(0.901482)
    assert point(run_quadratics("fednova", 150, UNEQUAL_WORK)) == near(0.477818)
    assert point(run_quadratics("fednova", 30)) == near(0.604126)


def test_fednova_bounds_a_claimed_distance():
    def tiny_claim(site, number, raw):
        reply = Reply.decode(raw)
        payload = torch.tensor([1e-20]).numpy().tobytes() + bytes(reply.payload[4:])
        return (
            Reply(reply.status, reply.examples, reply.metrics, payload).encode() if number and site == "site-0" else raw
        )

    assert flat(weights(simulate_through(tiny_claim, {"algorithm.name": "fednova", "rounds": 1}).path)).abs().max() < 5


def test_the_distance_has_its_closed_forms():
    rates = [0.1] * 10
    assert distance_travelled(TrainConfig(), rates) == pytest.approx(1.0)
    assert distance_travelled(TrainConfig(momentum=0.9), rates) == near(4.138106)
    assert distance_travelled(TrainConfig(proximal=2), rates) == pytest.approx((1 - 0.8**10) / 2)


@pytest.mark.parametrize("name", ["scaffold", "fednova", "feddyn"])
def test_a_rate_of_zero_moves_nothing(name):
    assert point(run_quadratics(name, 3, {"train.lr": 0, "task.start": [0.3]})) == 0.3


def test_fedsam_steps_along_the_gradient_uphill_and_bears_a_zero_gradient():
    bowl = {"task.curvatures": [1], "task.centres": [0], "task.sizes": [1], "train.steps": 1, "algorithm.rho": 0.5}
    assert point(run_quadratics("fedsam", 1, bowl | {"task.start": [3, 4]})) == near([3 - 0.33, 4 - 0.44])
    assert point(run_quadratics("fedsam", 1, bowl | {"task.start": [0, 0]})) == [0, 0]


@pytest.mark.parametrize(
    "changes",
    [
        {"task.model": "dropout"},
        {"task.model": "tied", "train.weight_decay": 0.1, "train.momentum": 0.9, "train.clip_grad_norm": 0.5},
        {"task.model": "personal", "train.proximal": 0.3},
        {"train.precision": "float16", "train.clip_grad_norm": 0.5},
    ],
    ids=str,
)
def test_fedsam_with_no_radius_is_fedavg_bit_for_bit(changes):
    ours = simulate(changes | {"algorithm.name": "fedsam", "algorithm.rho": 0})
    assert same_bits(weights(ours.folder), weights(simulate(changes).folder))


def test_fedsams_second_pass_leaves_batchnorm_alone():
    one_step = {"task.model": "tied", "rounds": 1, "train.steps": 1}
    ours, plain = (weights(simulate(one_step | {"algorithm.name": name}).folder) for name in ("fedsam", "fedavg"))
    assert torch.equal(ours["norm.running_var"], plain["norm.running_var"])
    assert (ours["norm.num_batches_tracked"], torch.equal(ours["head.weight"], plain["head.weight"])) == (1, False)


UNEVEN = {"clients.count": 5, "clients.per_round": 3, "clients.partition": "dirichlet", "rounds": 6}
coupled = pytest.mark.parametrize("name", ["scaffold", "feddyn"])


def assert_server_holds_the_mean_of_the_sites(folder, uniform=False):
    sizes = load_experiment(folder / "config.toml").simulated_sites()
    shares = {site: 1 if uniform else size for site, size in sizes.items()}
    server = server_state(folder)
    ((key, held),) = server["state"].items()
    states = {site: site_state(folder, site) for site in shares}
    current = {site: state.algorithm[key] for site, state in states.items() if state and state.epoch == server["epoch"]}
    mean = sum(shares[site] * state for site, state in current.items()) / sum(shares.values())
    assert held.abs().max() > 1e-5
    torch.testing.assert_close(held, mean, atol=1e-5 * float(held.abs().max()), rtol=0)


@coupled
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"speed.dropout": 0.3},
        {"uplink.codec": "topk", "uplink.fraction": 0.1, "downlink.codec": "qsgd"},
        {"task.dtype": "bfloat16", "train.schedule": "cosine", "train.momentum": 0.5},
        {"task.nan_groups": [0]},
        PROVIDER_DP | SEEDED | {"train.steps": 2},
    ],
    ids=["sampling", "dropouts", "codecs", "half", "divergence", "provider"],
)
def test_the_servers_state_is_the_mean_of_all_the_sites_after_a_resume_too(name, changes):
    result = simulate(UNEVEN | {"algorithm.name": name, "rounds": 3} | changes)
    umbel.resume(result, overrides={"rounds": 6})
    assert_server_holds_the_mean_of_the_sites(result.folder, uniform="privacy.unit" in changes)


@coupled
def test_a_site_that_loses_its_state_makes_all_start_afresh(name):
    folder = simulate({"algorithm.name": name, "rounds": 2}).folder
    shutil.rmtree(next(folder.glob("checkpoint/sites/runs/*/site-1")))
    umbel.resume(folder, overrides={"rounds": 3})
    umbel.resume(folder, overrides={"rounds": 5})
    (reset,) = [event for event in lines(folder / "events.jsonl") if event["kind"] == "reset"]
    assert (reset["round"], "site-1 has lost its own" in reset["detail"]) == (4, True)
    assert_server_holds_the_mean_of_the_sites(folder)


@coupled
def test_a_site_that_leaves_makes_all_start_afresh(name):
    refusal = Reply.problem(Status.REFUSED, "it has had enough").encode()
    changes = {"algorithm.name": name, "rounds": 5}
    run = simulate_through(lambda site, number, raw: refusal if (site, number) == ("site-2", 3) else raw, changes)
    ((key, held),) = server_state(run.path)["state"].items()
    mean = sum(site_state(run.path, site).algorithm[key] for site in ("site-0", "site-1")) / 2
    assert server_state(run.path)["epoch"] == 4
    torch.testing.assert_close(held, mean)


def test_sites_that_return_rarely_are_warned_of(caplog):
    simulate({"algorithm.name": "scaffold", "clients.count": 60, "clients.per_round": 1, "rounds": 1})
    assert logged(caplog, "stale-state")
