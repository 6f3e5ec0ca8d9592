"""What the server holds in memory while it asks the sites, and what it does about them before and after the rounds."""

import pytest

import umbel
from tests.support.errors import raises
from tests.support.hospitals import edit, study, submit, write_hospital
from tests.support.runs import simulate
from umbel.common.wire.frames import Action, kind_of
from umbel.transport.simulated import SimulatedTransport

PLAIN = {"privacy": {"unit": "none"}}


@pytest.fixture
def held(monkeypatch):
    """For each reply to an instruction to train, how many earlier replies were still in memory when it was made."""
    counts, answered = [], SimulatedTransport.answered

    class Tracked(bytes):
        alive = 0

        def __init__(self, raw):
            counts.append(Tracked.alive)
            Tracked.alive += 1

        def __del__(self):
            Tracked.alive -= 1

    def track(self, key, raw, *summed):
        return answered(
            self, key, Tracked(raw) if kind_of(self.waiting[key].instruction) == Action.TRAIN else raw, *summed
        )

    monkeypatch.setattr(SimulatedTransport, "answered", track)
    return counts


@pytest.mark.parametrize(
    "changes",
    [{}, {"algorithm.name": "scaffold"}, {"uplink.codec": "topk"}, {"secure_aggregation.enabled": True}],
    ids=str,
)
def test_a_round_holds_one_reply_at_a_time(changes, held):
    simulate(changes | {"clients.count": 4})
    assert held == [0] * 12


def test_fedbuff_holds_one_reply_at_a_time_from_real_sites(held):
    files = [write_hospital(name, {}) for name in ("north", "south", "east")]
    submit(files, PLAIN | {"strategy.name": "fedbuff", "clients.per_round": 2})
    assert held == [0] * 4


def test_a_site_that_refuses_the_last_model_is_logged_as_undelivered():
    files = [write_hospital(name, {}) for name in ("north", "south")]
    strict = {"policy.unit": "provider", "policy.epsilon": 1.0}
    run = submit(files, PLAIN | {"rounds": 1}, on_round=lambda *_: edit(files[1], strict))
    assert [(event.kind, event.site) for event in run.events()[1:]] == [("undelivered", "south")]


def test_a_simulation_cannot_start_from_a_real_sites_own_model():
    north = write_hospital("north", {"share_own_model": False})
    changes = PLAIN | {"start_from": str(submit([north], PLAIN).path), "task.path": "north/data", "clients.count": 2}
    with raises("no-consent", "start_from", "north", kind=umbel.RunError):
        umbel.simulate(study(changes | {"task.providers": "folders"}))
