"""A real federation over links of the least rate that the manual promises, with Flower's and Umbel's own limits."""

import time

import pytest

from tests.support.federation import Cable, Federation
from tests.support.runs import lines, wait_for
from tests.support.tasks import CLASSES, WIDTH

pytestmark = [pytest.mark.slow, pytest.mark.long]

RATE = 128_000 // 8
MODEL_BYTES = 3_200_000  # 200 s at that rate, which is past the 180 s of an upload and the 60 s of a heartbeat


def test_a_large_model_crosses_a_slow_uplink_and_a_slow_downlink_once(tmp_path):
    federation = Federation(tmp_path / "federation")
    for name, way in (("site-0", "up"), ("site-1", "down")):
        cable = Cable(federation.port)
        cable.rates[way] = RATE
        federation.edit(name, {"connection.address": f"127.0.0.1:{cable.port}"})
    width = MODEL_BYTES // 4 // (WIDTH + 1 + CLASSES)
    with federation.children:
        federation.serve()
        federation.start_sites("site-0", "site-1")
        federation.submit({"rounds": 2, "task.width": width, "strategy.quorum": 2}, out := tmp_path / "run")
        wait_for(lambda: lines(out / "metrics.jsonl") or time.sleep(1), 900)
    assert lines(out / "metrics.jsonl")[0]["clients"] == 2
    traffic = [row.split(",") for row in (out / "traffic.csv").read_text().splitlines()[1:]]
    assert [int(size) > MODEL_BYTES for *_, size in traffic] == [True] * 4  # each way once, so nothing was sent twice
    assert "has left" not in federation.log("serve").read_text()
    assert "restart" not in federation.log("submit").read_text()
