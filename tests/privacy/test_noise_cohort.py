"""`privacy.noise_cohort`: a simulation adds the noise of an imagined deployment, and claims nothing for itself."""

import json
import re
from pathlib import Path

import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent, calibrate_dp_mechanism
from dp_accounting.mechanism_calibration import ExplicitBracketInterval
from dp_accounting.rdp import RdpAccountant

import umbel
from tests.support.errors import raises
from tests.support.runs import (
    CLIENT_DP,
    PROVIDER_DP,
    SEEDED,
    blobs,
    flat,
    same_bits,
    untimed,
    weights,
    write_experiment,
)
from umbel.client.policy.admission import admit
from umbel.client.policy.refusal import Refusal
from umbel.client.settings import pooled_settings
from umbel.compatibility import require_no_simulation_keys
from umbel.experiment import load_experiment, make_plan
from umbel.privacy.admission import why_too_exposed
from umbel.privacy.units import privacy_of
from umbel.reports.troubles import troubles
from umbel.server.folder import RunFolder
from umbel.server.tracking import sent_settings

DEPLOYMENT = {"privacy.noise_cohort": 5000, "privacy.population": 1_000_000}
# The Renyi accountant is quick.
IMAGINED = CLIENT_DP | DEPLOYMENT | {"privacy.accountant": "rdp", "clients.count": 8, "clients.per_round": 4}


def deployed_rounds(noise, rounds):
    return SelfComposedDpEvent(PoissonSampledDpEvent(5000 / 1_000_000, GaussianDpEvent(noise)), rounds)


@pytest.mark.slow
def test_the_noise_on_the_sum_has_the_deviation_of_the_formula():
    """With a learning rate of 0 every update is zero, so a round moves the weights by the noise over per_round."""
    z = calibrate_dp_mechanism(
        RdpAccountant, lambda noise: deployed_rounds(noise, 2), 0.5, 1e-5, ExplicitBracketInterval(1, 3), tol=1e-4
    )
    changes = {"privacy.epsilon": 0.5, "rounds": 2, "train.lr": 0.0, "task.width": 4000, "evaluate.snapshots": [1]}
    result = umbel.simulate(blobs(IMAGINED), overrides=changes | {"clients.test_users": 2})
    noise = 4 * (flat(weights(result.folder)) - flat(weights(result.folder, "snapshots/round-1.safetensors")))
    assert RunFolder(result.folder).config().privacy.noise_multiplier == pytest.approx(z, rel=2e-3)
    assert float(noise.std()) == pytest.approx(z * 0.5 * 4 / 5000, rel=0.02)  # 7 standard errors of 64,003 values
    assert result.metrics[-1]["imagined_epsilon"] == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize("quantile", [None, 0.5])
def test_the_mean_and_an_adaptive_clip_get_the_noise_that_the_deployment_would_draw(quantile):
    def round_of(changes, cohort):
        table = blobs(CLIENT_DP | SEEDED | {"privacy.clip_quantile": quantile} | changes)
        state = {}
        total = privacy_of(load_experiment(table).config).at_server(1, torch.zeros(20), state)
        for number in range(cohort):
            total.add(torch.full((20,), 0.01 if number % 4 else 5.0))
        return total.result(), state

    deployed = round_of({"clients.count": 1000, "clients.per_round": 200}, 200)
    imagined = IMAGINED | {"privacy.noise_cohort": 200, "privacy.population": 1000}
    torch.testing.assert_close(round_of(imagined, 4), deployed)


def test_every_output_calls_the_epsilon_imagined_and_no_ledger_is_charged(command):
    experiment = write_experiment(IMAGINED | {"privacy.epsilon": 3.0, "rounds": 2})
    status, out, err = command("simulate", experiment, "--out", "run")
    run = RunFolder(Path("run"))
    assert (status, list(run.path.rglob("ledger*"))) == (0, [])
    noise = run.config().privacy.noise_multiplier
    expected = RdpAccountant().compose(deployed_rounds(noise, 2)).get_epsilon(1e-5)
    assert run.metrics()[-1]["imagined_epsilon"] == pytest.approx(expected)
    assert command("export", "run", "--out", "exported")[0] == 0
    texts = [out, err, json.dumps(sent_settings(run.config())), *troubles(run)]
    files = ["run/metrics.jsonl", "run/run.json", "run/report.html", *Path("exported").glob("*.md")]
    texts += [Path(each).read_text() for each in files]
    assert len(texts) == 8
    for text in texts:
        lines = [line for line in re.split(r"\n|<text|<div|, \"", text) if "epsilon" in line.lower()]
        assert lines
        assert [line for line in lines if "imagined" not in line] == []
    assert run.status()["guarantee"][0].startswith("This run has no privacy guarantee.")


def test_a_resumed_run_goes_on_counting_and_stops_where_the_deployment_would():
    table = blobs(IMAGINED | SEEDED)
    table["privacy"]["epsilon"] = RdpAccountant().compose(deployed_rounds(1.0, 3)).get_epsilon(1e-5) + 1e-9
    whole = umbel.simulate(table, overrides={"rounds": 5})
    resumed = umbel.resume(umbel.simulate(table, overrides={"rounds": 2}), overrides={"rounds": 5})
    assert (len(whole.metrics), "imagined" in whole.stopped) == (3, True)
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert same_bits(weights(resumed.folder), weights(whole.folder))


def test_the_calculator_labels_it_too():
    usual = umbel.privacy(rounds=9, delta=1e-6, noise_multiplier=1, accountant="rdp", sample_rate=0.005)
    given = {"rounds": 9, "delta": 1e-6, "noise_multiplier": 1, "accountant": "rdp", "noise_cohort": 5000}
    imagined = umbel.privacy(**given, population=10**6)
    assert {name: value for name, value in imagined.items() if "epsilon" in name} == {
        "imagined_epsilon": usual["epsilon"]
    }
    for wrong in ({}, {"population": 10}, {"population": 10**6, "sample_rate": 0.1}):
        with raises("bad-arguments"):
            umbel.privacy(**given, **wrong)


@pytest.mark.parametrize(
    "changes",
    [
        DEPLOYMENT,
        PROVIDER_DP | DEPLOYMENT,
        CLIENT_DP | {"privacy.noise_cohort": 50},
        CLIENT_DP | {"privacy.population": 50},
        IMAGINED | {"privacy.population": 4999},
        IMAGINED | {"privacy.noise": "correlated"},
        IMAGINED | {"privacy.noise": "distributed", "secure_aggregation.enabled": True},
    ],
)
def test_settings_for_which_the_formula_is_wrong_are_refused(changes):
    with raises("invalid-setting"):
        load_experiment(blobs(changes))


@pytest.mark.parametrize("changes", [IMAGINED, {"clients.test_users": 1}, {"clients.partition": "on-demand"}])
def test_real_sites_and_their_coordinator_refuse_the_keys_of_a_cross_device_simulation(changes):
    config = load_experiment(blobs(changes)).config
    plan = make_plan(config, "0" * 16)
    simulated = pooled_settings(config, Path("state"))
    admit(plan, simulated)
    with raises("only-in-simulations", kind=Refusal):
        admit(plan, simulated.model_copy(update={"pooled": False}))
    with raises("unsound-combination"):
        require_no_simulation_keys(config)
    with raises("unsound-combination"):
        umbel.demo(blobs(changes), out="demo")
    assert not Path("demo").exists()
    assert why_too_exposed(plan, simulated.policy.model_copy(update={"unit": "client"}))
