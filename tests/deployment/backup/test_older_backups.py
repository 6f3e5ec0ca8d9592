"""A run that went on after its backup: its result is right or it stops in words, and no epsilon is too low."""

import contextlib
import re
from pathlib import Path

import pytest

import umbel
from tests.support.backups import NO_PRIVACY, play, provisioned, queue_run, restored
from tests.support.errors import logged, raises
from tests.support.hospitals import STRICT, edit, write_hospital
from tests.support.runs import lines, participation, same_bits, weights
from umbel.client.site import Site
from umbel.privacy.accounting import Release, epsilon
from umbel.privacy.budget import rounded_up

TWO = ["north", "south"]
THREE = ["east", *TWO]
CLIENT = {"privacy": {"unit": "client", "clip": 0.5, "noise_multiplier": 1.0}}
KEEPS_STATE = {
    "scaffold": NO_PRIVACY | {"algorithm.name": "scaffold"},
    "fedper": NO_PRIVACY | {"algorithm.name": "fedper"},
    "patches": NO_PRIVACY | {"downlink.codec": "qsgd"},
    "fedbuff": NO_PRIVACY | {"uplink.codec": "topk", "strategy.name": "fedbuff", "clients.per_round": 1, "rounds": 9},
    "noised": {"uplink.codec": "topk"},
}


class Lost(BaseException):
    """The end of the old coordinator."""


def lose(changes, *, lost_after=None, names=TWO, policy=None):
    """Play a run of five rounds, with a backup after the first. Return the sites' files and the run."""
    coordinator = provisioned(names)
    files = [write_hospital(name, policy or {}) for name in names]
    run = queue_run(coordinator, {"rounds": 5, "clients.count": len(names)} | changes)

    def after_round(number):
        if number == 1:
            umbel.backup(coordinator.path, "backup.zip")
        if number == lost_after:
            raise Lost

    with contextlib.suppress(Lost):
        play(coordinator, run, files, after_round=after_round)
    return files, run


def charges(name):
    return len(lines(Path(name, "state/ledger.jsonl")))


def stated(status):
    return re.search(r"epsilon ([\d.]+) at delta", status["guarantee"][0])[1]


def of_releases(count, run):
    privacy = run.config().privacy
    release = Release(privacy.noise_multiplier, privacy.sample_rate or 1.0)
    return rounded_up(epsilon({release: count}, delta=privacy.delta, accountant=privacy.accountant))


def test_a_run_without_state_at_its_sites_ends_as_it_did_the_first_time():
    files, first = lose(NO_PRIVACY)
    coordinator, run = restored("backup.zip", sites=TWO)
    assert len(run.metrics()) == 1
    assert play(coordinator, run, files)["state"] == "finished"
    assert same_bits(weights(run.path), weights(first.path))
    assert len(list(Path("north/state/models").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lost_after", [1, 2, 3])
@pytest.mark.parametrize("kind", ["scaffold", "fedper"])
def test_sites_with_state_go_back_two_rounds_and_the_result_is_exact(kind, lost_after, caplog):
    files, _ = lose(KEEPS_STATE[kind], lost_after=lost_after)
    coordinator, run = restored("backup.zip", sites=TWO)
    play(coordinator, run, files)
    undisturbed = queue_run(coordinator, {"rounds": 5, "clients.count": 2} | KEEPS_STATE[kind], "undisturbed")
    play(coordinator, undisturbed, files)
    assert same_bits(weights(run.path), weights(undisturbed.path))
    assert logged(caplog, "state-lost") == []


@pytest.mark.parametrize(
    "kind", [kind if kind == "fedper" else pytest.param(kind, marks=pytest.mark.slow) for kind in KEEPS_STATE]
)
def test_sites_that_are_further_ahead_stop_the_run_and_pay_nothing(kind, caplog):
    files, _ = lose(KEEPS_STATE[kind])
    paid = charges("north")
    coordinator, run = restored("backup.zip", sites=TWO)
    with raises("sites-ahead", f"start_from={run.path}", kind=umbel.RunError):
        play(coordinator, run, files)
    assert (charges("north"), logged(caplog, "state-lost")) == (paid, [])
    if kind != "fedbuff":  # a site that had not yet been used starts from no state, which is right
        assert len(run.metrics()) == 1
    following = queue_run(coordinator, KEEPS_STATE[kind] | {"clients.count": 2, "start_from": str(run.path)}, "next")
    assert play(coordinator, following, files)["state"] == "finished"


@pytest.mark.slow
def test_secure_sums_go_on_under_new_attempts_however_often_one_backup_is_restored():
    files, first = lose(NO_PRIVACY | {"secure_aggregation.enabled": True}, names=THREE)
    for target in ("once", "twice"):
        coordinator, run = restored("backup.zip", target, sites=THREE)
        play(coordinator, run, files)
        assert len(participation(run.path)) == 5 * 3
        for name, tensor in weights(run.path).items():
            assert tensor == pytest.approx(weights(first.path)[name], abs=1e-3)


def test_the_epsilon_of_noise_at_the_sites_counts_the_lost_rounds():
    files, _ = lose({}, lost_after=4, policy=STRICT)
    coordinator, run = restored("backup.zip", sites=TWO)
    status = play(coordinator, run, files)
    assert (status["state"], charges("north")) == ("finished", 4 + 4)
    assert stated(status) == of_releases(8, run) == rounded_up(run.metrics()[-1]["epsilon"])


@pytest.mark.slow
def test_the_lost_rounds_count_against_the_runs_budget():
    files, _ = lose({"privacy.epsilon": 6.0, "privacy.noise_multiplier": None}, lost_after=3, policy=STRICT)
    coordinator, run = restored("backup.zip", sites=TWO)
    status = play(coordinator, run, files)
    assert (status["state"], status["round"], charges("north")) == ("stopped", 3, 5)
    assert float(of_releases(5, run)) == float(stated(status)) <= 6


@pytest.mark.slow
def test_a_site_that_never_comes_back_counts_as_having_played_the_whole_plan():
    files, _ = lose({"rounds": 6, "strategy.join_timeout": 0.01}, lost_after=2, policy=STRICT)
    coordinator, run = restored("backup.zip", sites=["north"])

    def stop(number):
        raise umbel.StopEarly

    assert stated(play(coordinator, run, files[:1], after_round=stop)) == of_releases(6, run)


@pytest.mark.parametrize("noise", ["independent", pytest.param("correlated", marks=pytest.mark.slow)])
def test_a_run_whose_coordinator_adds_the_noise_stops_with_the_epsilon_of_its_whole_plan(noise):
    changes = CLIENT | {"privacy.noise": noise, "clients.per_round": 1}
    files, first = lose(changes)
    coordinator, run = restored("backup.zip", sites=TWO)
    at_backup = weights(run.path)
    status = play(coordinator, run, files)
    assert (status["state"], status["round"], stated(status)) == ("stopped", 1, stated(first.status()))
    assert same_bits(weights(run.path), at_backup)
    assert any(paragraph.startswith("No total over all runs") for paragraph in status["guarantee"])
    models = Path("north/state/models", status["id"])
    assert same_bits(weights(models), at_backup)
    assert same_bits(weights(f"{models}-replaced"), weights(first.path))


@pytest.mark.slow
def test_the_whole_plan_counts_only_as_far_as_the_budget_allowed():
    files, first = lose(CLIENT | {"rounds": 10**7, "privacy.epsilon": 10.0})
    assert 1 < first.status()["round"] < 10
    coordinator, run = restored("backup.zip", sites=TWO)
    assert stated(play(coordinator, run, files)) == stated(first.status())


@pytest.mark.slow
def test_a_moved_run_keeps_its_budget():
    files, _ = lose(CLIENT | {"privacy.noise": "correlated", "clients.per_round": 1}, lost_after=1)
    coordinator, run = restored("backup.zip", moved=True)
    status = play(coordinator, run, files)
    assert (status["state"], len(lines(coordinator.ledger_path))) == ("finished", 5)
    assert not any("backup" in paragraph for paragraph in status["guarantee"])


def test_a_site_that_restores_its_copy_as_the_manual_says_has_a_void_total():
    (file, _), _ = lose({"rounds": 1}, policy=STRICT)
    for name in ("ledger.jsonl", "ledger.head"):
        Path("north/state", name).unlink()
    with raises("ledger-lost"):
        Site(file).ledger()
    edit(file, {"policy.epsilon": None, "policy.unit": "none"})
    assert "lost" in Site(file).ledger().voids
