"""A real federation on port 443, behind a proxy, with operators who take their time and a site that is revoked."""

import json
import os
import re
import signal
import time
import urllib.request
from urllib.parse import quote

import pytest

import umbel
from tests.support.data import require
from tests.support.errors import raises
from tests.support.federation import Cable, Federation
from tests.support.proxy import ConnectProxy
from tests.support.runs import lines, wait_for
from umbel.cli.main import REVOKED_STATUS
from umbel.client.policy.approvals import Approvals
from umbel.common.errors import Revoked
from umbel.deployment.processes import free_ports

pytestmark = pytest.mark.slow

PUBLIC = "fl.example.test:443"  # only the test's proxy knows this name
CREDENTIALS = "WARD\\nurse:hunter2@/#"


@pytest.fixture
def federation(tmp_path, monkeypatch):
    """Site-0 has to take the proxy. Site-1 takes another port, which is forwarded. Every process knows of the proxy."""
    require(os.geteuid() == 0, "needs root, for port 443")
    federation = Federation(tmp_path / "federation")
    umbel.provision(federation.root, address=PUBLIC)
    settings = federation.coordinator / "coordinator.toml"
    settings.write_text(settings.read_text().replace(f":{federation.port}", ":443"))
    federation.edit("site-0", {"connection.address": PUBLIC, "policy.approval": True})
    federation.edit("site-1", {"connection.address": f"127.0.0.1:{Cable(443).port}", "policy.approval": True})
    (federation.metrics_port,) = free_ports(1)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ConnectProxy({PUBLIC: 443}, CREDENTIALS) as federation.proxy, federation.children:
        for name in ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"):  # gRPC by itself reads none in upper case
            monkeypatch.setenv(name, f"http://{quote(CREDENTIALS, safe=':')}@127.0.0.1:{federation.proxy.port}")
        monkeypatch.setenv("no_proxy", ".ward.test")
        for name in ("site-0", "site-1"):  # first, so that they meet a coordinator that is still starting
            federation.start(name, "site", federation.folder(name))
        federation.serve("--metrics", federation.metrics_port)
        yield federation


def waiting(federation):
    time.sleep(0.3)
    return "".join(run["waiting"] for run in umbel.status(federation.coordinator)["runs"])


def approve(federation, name):
    (request,) = Approvals(federation.folder(name) / "state").pending()
    umbel.site(federation.folder(name), approve=request)


def test_a_federation_in_a_hospitals_network(federation, tmp_path):
    submit = federation.submit({"rounds": 1000}, out := tmp_path / "run")
    wait_for(lambda: "approval at site-0, site-1" in waiting(federation), 400)
    wait_for(lambda: "Approval is awaited from site-0, site-1" in federation.log("submit").read_text())
    approve(federation, "site-0")
    approve(federation, "site-1")
    assert wait_for(lambda: lines(out / "metrics.jsonl"))[0]["clients"] == 2
    assert "approval" not in waiting(federation)

    federation.hold("site-0")
    umbel.provision(federation.root, revoke=["site-0"])
    wait_for(lambda: lines(out / "metrics.jsonl")[-1]["clients"] == 1)
    federation.release("site-0")
    assert federation.states() == {"site-0": "revoked", "site-1": "online"}
    assert federation.processes["site-0"].wait(180) == REVOKED_STATUS
    with raises("site-revoked", kind=Revoked):
        umbel.site(federation.folder("site-0"), check=True)
    submit.send_signal(signal.SIGINT)
    federation.ends_with(130)
    assert [event["site"] for event in lines(out / "events.jsonl") if event["kind"] == "revoked"] == ["site-0"]
    for name in ("submit", "site-0"):
        assert "has revoked" in federation.log(name).read_text()
    assert "heartbeat" not in json.dumps(lines(out / "events.jsonl")) + federation.log("submit").read_text()

    assert set(federation.proxy.requests) == {f"CONNECT {PUBLIC}"}
    assert not [path for path in tmp_path.rglob("*.log") if b"hunter2" in path.read_bytes()]

    (link,) = federation.tree("serve", "flower-superlink")
    link.suspend()
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        scraped = opener.open(f"http://127.0.0.1:{federation.metrics_port}/metrics", timeout=60).read().decode()
    finally:
        link.resume()
    assert re.search(r"^umbel_superlink_up 0", scraped, re.M)
