from pathlib import Path

import pytest

import umbel
from tests.support.errors import raises
from tests.support.runs import CLIENT_DP, PROVIDER_DP, UPDATE_CODECS, lines, simulate, traffic
from umbel.privacy.ledger import Ledger

both = pytest.mark.parametrize("privacy", [CLIENT_DP, PROVIDER_DP], ids=["client", "provider"])
BUDGET = {"privacy.noise_multiplier": None, "privacy.epsilon": 2.0}


def calculated(rounds, rate):
    return umbel.privacy(noise_multiplier=1.0, sample_rate=rate, rounds=rounds, delta=1e-5)["epsilon"]


@both
def test_asking_for_epsilon_spends_it_and_more_rounds_cannot_get_round_it(privacy):
    result = simulate(privacy | BUDGET)
    assert 1.99 < result.metrics[-1]["epsilon"] <= 2
    longer = umbel.resume(result.folder, overrides={"rounds": 9})
    assert (len(longer.metrics), "budget of epsilon 2" in longer.stopped) == (3, True)
    for key in ("privacy.epsilon", "privacy.noise_multiplier", "privacy.delta", "clients.per_round"):
        with raises("setting-changed"):
            umbel.resume(result.folder, overrides={key: 1e-3 if "delta" in key else 2 if "per" in key else 50})


@both
def test_deleting_the_ledger_or_editing_the_config_does_not_reset_the_budget(privacy):
    folder = simulate(privacy | BUDGET).folder
    config = (folder / "config.toml").read_text()
    (folder / "config.toml").write_text(config.replace("epsilon = 2.0", "epsilon = 20.0"))
    with raises("setting-changed", "privacy.epsilon"):
        umbel.resume(folder, overrides={"rounds": 9})
    (folder / "config.toml").write_text(config)
    for path in (folder / "checkpoint").glob("ledger.*"):
        path.unlink()
    with raises("ledger-behind-checkpoint", "ledger.jsonl", kind=umbel.UsageError):
        umbel.resume(folder, overrides={"rounds": 9})


@both
def test_a_run_stops_cleanly_before_the_round_that_would_pass_and_evaluates_its_last(privacy):
    rate = privacy.get("privacy.sample_rate", 1.0)
    result = simulate(privacy | {"privacy.epsilon": calculated(2, rate) + 0.01, "rounds": 9, "evaluate.every": 0})
    assert [line["epsilon"] for line in result.metrics] == [calculated(1, rate), calculated(2, rate)]
    assert ["test_loss" in line for line in result.metrics] == [False, True]


def test_client_level_sampling_is_poisson_and_stays_out_of_everything_that_is_shared():
    changes = {"clients.count": 6, "clients.per_round": 1, "rounds": 25, "privacy.seeded": True, "uplink.codec": "topk"}
    result = simulate(CLIENT_DP | changes | {"task.nan_groups": [0]})
    assert {name for line in result.metrics for name in line} == {
        "round",
        "seconds",
        "clock",
        "epsilon",
        "test_loss",
        "test_accuracy",
    }
    assert result.metrics[-1]["epsilon"] == calculated(25, 1 / 6)
    assert not any("site-" in path.read_text("latin1") for path in result.folder.iterdir() if path.is_file())
    own = lines(result.folder / "coordinator-only" / "metrics.jsonl")
    assert {0, 1, 2} <= {line["clients"] + line["set_aside"] for line in own}
    assert traffic(result.folder / "coordinator-only")
    assert "coordinator's own" in (result.folder / "coordinator-only" / "README.txt").read_text()


def test_provider_level_epsilon_is_the_worst_sites_at_the_provider_rate_alone():
    result = simulate(PROVIDER_DP | {"clients.count": 4, "clients.per_round": 2, "rounds": 6})
    asked = [row["receiver"] for row in traffic(result.folder) if row["sender"] == "server"]
    for site in set(asked):
        assert Ledger(result.folder / f"checkpoint/sites/ledger-{site}.jsonl").spent().total() == asked.count(site)
    assert result.metrics[-1]["epsilon"] == calculated(max(map(asked.count, asked)), 0.5)
    assert "For comparison only" in result.guarantee
    assert not {"train_loss", "cosine", "lr"} & set(result.metrics[-1])


@both
def test_the_guarantee_is_stated_in_words(privacy):
    result = simulate(privacy)
    for words in ("The unit is one", "delta 1e-05", "It holds against", "evaluation on a site", "floating-point"):
        assert words in result.guarantee
    assert "It holds against" in Path(result.folder, "report.html").read_text()


@both
@pytest.mark.parametrize("codec", [name for name, kind in UPDATE_CODECS.items() if not kind.reads_data])
def test_privacy_learns_with_every_sound_codec(privacy, codec):
    changes = {"uplink.codec": codec, "privacy.noise_multiplier": 0.05, "privacy.seeded": True, "rounds": 4}
    changes |= {"strategy.aggregate": "median"} if privacy is PROVIDER_DP else {}
    result = simulate(privacy | changes | ({"uplink.steps": 2} if codec == "3sfc" else {}))
    assert result.metrics[-1]["test_loss"] < result.metrics[0]["test_loss"]
