from dataclasses import replace

import pytest
import torch

import umbel
from tests.support.runs import LATTICE, QUAFL, blobs, participation, simulate, simulate_through, weights
from tests.support.sites import Line
from umbel.client.records.store import STATE_FORMAT
from umbel.common.codecs.lattice import Lattice, OutOfRange, for_attempt
from umbel.common.storage.state import load_state
from umbel.common.wire.frames import Status
from umbel.server.folder import RunFolder


def models(folder):
    """The server's model, then each site's."""
    run = RunFolder.open(folder)
    sites = [
        load_state(path, version=STATE_FORMAT)["mixed"] for path in sorted(run.sites_path.rglob("contact.safetensors"))
    ]
    return torch.stack([model["vector"].double() for model in [run.checkpoint()["weights"], *sites]])


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_step_without_training_keeps_the_mean_of_all_the_models(tmp_path, dropout):
    stops_training = {"train.schedule": "step", "train.milestones": [8], "train.gamma": 1e-30}
    changes = QUAFL | stops_training | {"clients.count": 4, "rounds": 26, "speed.dropout": dropout}
    seen = []
    umbel.simulate(blobs(changes), out="run", on_round=lambda *_: seen.append(models(tmp_path / "run")))
    last_to_train = [row for row in participation("run") if int(row["round"]) - int(row["staleness"]) - 1 <= 8][-1]
    first, *later = seen[int(last_to_train["round"]) - 1 :]
    assert (len(first), len(later) > 5) == (5, True)
    assert (first[0] - later[-1][0]).abs().max() > 1e-3
    for each in later:
        torch.testing.assert_close(each.mean(0), first.mean(0), atol=1e-6, rtol=0)


def test_a_contact_is_the_papers_two_averages(tmp_path):
    changes = QUAFL | {"clients.count": 2, "rounds": 5, "train.schedule": "step", "train.milestones": [2]}
    changes |= {"train.gamma": 1e-30, "speed.slow_share": 0}
    seen = []
    umbel.simulate(blobs(changes), out="run", on_round=lambda *_: seen.append(models(tmp_path / "run")))
    (server, *sites), after = seen[2], seen[3]
    expected = [(server + sum(sites)) / 3, *((server + 2 * site) / 3 for site in sites)]
    assert (sites[0] - sites[1]).abs().max() > 1e-3
    torch.testing.assert_close(after, torch.stack(expected), atol=1e-6, rtol=0)


@pytest.fixture
def ends():
    """A model, and the context of a receiver whose own is within 0.1 of it."""
    line = Line()
    own = 50 * line.context.initial.vector
    sent = own + torch.linspace(-0.1, 0.1, len(own))
    return sent, replace(line.components.uplink.context(line.context.initial, number=1), own=own)


def test_the_lattice_is_unbiased_far_from_zero(ends):
    (sent, context), codec = ends, Lattice(bits=4, step=0.02)
    decoded = torch.stack([codec.decode(codec.encode(sent, context), context) for _ in range(400)])
    assert (decoded - sent).abs().max() <= 0.02 + 1e-5
    assert (decoded.mean(0) - sent).abs().max() < 4.5 * 0.01 / 400**0.5  # one draw's deviation is at most half a step


def test_one_entry_beyond_the_range_is_caught_and_a_wider_code_recovers_it(ends):
    (sent, context), codec = ends, Lattice(bits=4, step=0.02)
    sent[7] += 0.5
    with pytest.raises(OutOfRange):
        codec.decode(codec.encode(sent, context), context)
    wider = for_attempt(codec, 1)
    assert (wider.decode(wider.encode(sent, context), context) - sent).abs().max() <= 0.02 + 1e-5


@pytest.mark.parametrize("link", ["uplink", "downlink"])
def test_a_run_whose_code_is_far_too_narrow_recovers_every_miss(link):
    changes = QUAFL | {"rounds": 12, "speed.distribution": "fixed"}
    narrow = simulate(changes | {f"{link}.codec": "lattice", f"{link}.bits": 3, f"{link}.step": 1e-4})
    assert sum(line["lattice_misses"] for line in narrow.metrics) > 10
    assert {line["clients"] for line in narrow.metrics} == {2}
    torch.testing.assert_close(weights(narrow.folder), weights(simulate(changes).folder), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "option",
    [
        {},
        {"strategy.damping": True},
        {"strategy.server_averaging": False},
        {"strategy.site_averaging": False},
        {"task.model": "tied"},
    ],
)
def test_it_learns_through_the_lattice(option):
    assert simulate(QUAFL | LATTICE | option | {"rounds": 40, "evaluate.every": 0}).metrics[-1]["test_accuracy"] > 0.85


def test_a_damaged_answer_is_set_aside():
    run = simulate_through(
        lambda site, number, raw: raw[:-9] if number == 5 else raw, QUAFL | {"rounds": 6, "strategy.quorum": 0}
    )
    assert [line["clients"] for line in run.metrics()] == [2, 2, 2, 2, 0, 2]


def test_a_stock_supernode_refuses():
    reply = Line(QUAFL).join()
    assert (reply.status, "umbel site" in reply.reason) == (Status.REFUSED, True)
