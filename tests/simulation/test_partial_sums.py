"""A simulation's partial sums give the weights, traffic and events that each site's own bytes would."""

from typing import ClassVar

import pytest
import torch

import umbel
from tests.support.both_ways import FEW_ROWS, RAGGED
from tests.support.runs import CLIENT_DP, SEEDED, blobs, lines, untimed, weights
from umbel.strategies.learners.update_sums import ClearUpdateSum


class Choosy(umbel.Algorithm):
    """Its server rejects one site's update, and another site sends a part that isn't finite."""

    uplink: ClassVar = {"size": umbel.Part(shape=())}
    logs: bool = False

    def client_update(self, state, delta, client):
        return state, {"size": delta.norm() / (client.site != "site-4")}

    def server_receive(self, delta, parts, server):
        if server.site == "site-0":
            raise umbel.WireError("it is unwelcome")
        if self.logs:
            server.metrics["sizes"] = server.metrics.get("sizes", 0) + float(parts["size"])
        return {"unit": delta / parts["size"]} if server.site != "site-2" else {}

    def server_update(self, state, delta, means, server):
        return state, delta + 0.01 * means["unit"]


class Fussy(umbel.Algorithm):
    def client_start(self, state, client):
        if client.site == "site-3":
            raise umbel.WireError("it can't start")
        return client.weights


class Differences(umbel.Codec):
    """It wrongly reads with the encoder's state, which a server never has. A simulation must not hide that."""

    keeps_state: ClassVar = True

    def encode(self, update, context):
        context.state["last"] = update.clone()
        return (update / 2).numpy().tobytes()

    def read(self, reader, context):
        return reader.tensor(context.layout.size) + context.state.get("last", 0) / 2


@pytest.fixture
def merged(monkeypatch):
    """Compare a run with the same one in bytes, and return how many sites each of its partial sums held."""

    def run(changes, atol=1e-5):
        sizes, honest = [], ClearUpdateSum._merge
        monkeypatch.setattr(
            ClearUpdateSum,
            "_merge",
            lambda self, site, total: (total and sizes.append(len(total.sites)), honest(self, site, total)),
        )
        summed = umbel.simulate(blobs(RAGGED | changes))
        monkeypatch.setattr(ClearUpdateSum, "can_merge", False)
        apart = umbel.simulate(blobs(RAGGED | changes))
        torch.testing.assert_close(weights(summed.folder), weights(apart.folder), atol=atol, rtol=0)
        assert untimed(summed.metrics) == [pytest.approx(line, abs=10 * atol) for line in untimed(apart.metrics)]
        assert lines(summed.folder / "events.jsonl") == lines(apart.folder / "events.jsonl")
        traffic = [next(each.folder.rglob("traffic.csv")).read_text() for each in (summed, apart)]
        assert traffic[0] == traffic[1]
        return sizes

    return run


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"task.model": "personal"}, [7, 7]),
        ({"task.dtype": "bfloat16"}, [7, 7]),
        ({"uplink.codec": "qsgd", "task.dtype": "float64"}, [7, 7]),
        ({"uplink.codec": "topk", "downlink.codec": "sign", "task.dtype": "float64"}, [7, 7]),
        ({"faults.kind": "scaled", "faults.share": 0.3}, [7, 7]),
        ({"speed.step_time": 1, "speed.uplink_mbps": 0.01}, [7, 7]),
        ({"algorithm.name": "scaffold", "simulation.engine": "fork", "simulation.workers": 2}, None),
        ({"algorithm.name": Choosy}, [5, 5]),
        ({"algorithm.name": Choosy, "algorithm.logs": True}, []),
        ({"algorithm.name": Fussy}, [6, 6]),
        ({"uplink.codec": Differences}, []),
        ({"strategy.aggregate": "median"}, []),
        ({"speed.step_time": 1, "strategy.deadline": 5}, []),
    ],
    ids=str,
)
def test_a_partial_sum_changes_nothing(changes, sizes, merged):
    found = merged(changes)
    assert found == sizes or (sizes is None and len(found) == 4 and sum(found) == 14)


@pytest.mark.parametrize("changes", [{}, {"uplink.codec": "sign"}, {"train.weight_decay": 0.1}], ids=str)
def test_a_partial_sum_is_clipped_as_the_server_would_clip(changes, merged):
    """The sign codec makes an update longer than the bound, so the site's own clipping is not enough."""
    assert merged(CLIENT_DP | SEEDED | FEW_ROWS | {"privacy.clip": 0.01, "task.dtype": "float64"} | changes, 1e-6)


class Bulky(umbel.Algorithm):
    """Its server logs a metric for some sites, whose updates therefore travel as bytes between the summed ones."""

    def server_receive(self, delta, parts, server):
        if server.site in ("site-1", "site-2", "site-6"):
            server.metrics[server.site] = delta.norm()
        return {}


def test_a_partial_sum_leaves_early_if_the_replies_behind_it_grow_large(merged, monkeypatch):
    monkeypatch.setattr("umbel.queries.train.summing._HELD_BYTES", 0)
    assert sum(merged({"algorithm.name": Bulky})) == 8
