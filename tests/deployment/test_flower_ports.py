"""A real coordinator as another machine sees it, on whichever Flower is installed. The tests run in order.

The other machine is a second network namespace, joined to the tests' own by a veth pair. `make test-newest-flower` runs
all of this file. On the pinned Flower, test_federation.py covers what the tests that are marked `long` do here.
"""

import contextlib
import datetime
import json
import os
import pkgutil
import socket
import ssl
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import flwr.proto
import httpx
import pytest
import torch
from fastapi.routing import iter_route_contexts
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.superlink.main import create_app

import umbel
from tests.support import outsider
from tests.support.data import require
from tests.support.errors import raises
from tests.support.federation import GATED, Federation
from tests.support.runs import UMBEL, lines, simulate, wait_for, weights
from umbel.deployment.certificates import read_node_key, write_node_key
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.deployment.provisioning import template
from umbel.transport.flower import fleet
from umbel.transport.flower.public_port import FLEET_PATHS, MAX_REQUEST_BYTES

pytestmark = pytest.mark.slow

INSIDE, OUTSIDE = "192.0.2.1", "192.0.2.2"  # reserved for documentation, and here only the veth pair's two ends
HTTPS = fleet.installed_transport() == "https"
REFUSED = 404 if HTTPS else "no HTTP"
CONTROL, FLEET = "/v1/control/list-nodes", "/v1/fleet/pull-messages"
only_https = pytest.mark.skipif(not HTTPS, reason="needs a Flower that speaks HTTPS")


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    require([name for _, name in socket.if_nameindex()] == ["lo"], "needs scripts/loopback-only")
    federation = Federation(tmp_path_factory.mktemp("federation"), host=INSIDE)
    with federation.children:
        other = federation.start("other", "unshare", "--net", "sleep", "3600", program=[]).pid
        wait_for(lambda: Path(f"/proc/{other}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        federation.outside = ["nsenter", "--net", "--target", str(other)]
        near = f"ip link add near type veth peer name far netns {other} && ip addr add {INSIDE}/24 dev near"
        far = f"ip addr add {OUTSIDE}/24 dev far && ip link set far up && ip link set lo up"
        subprocess.run(["sh", "-c", f"{near} && ip link set near up"], check=True)
        subprocess.run([*federation.outside, "sh", "-c", far], check=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FLWR_INTERNAL_GRPC_CONTROL_API", "1")  # with which Flower would open more ports
            patch.setenv("FLWR_INTERNAL_GRPC_FLEET_API", "1")
            federation.serve()
        yield federation
        subprocess.run(["ip", "link", "delete", "near"], check=True)


def request(path, method="POST", host=INSIDE, more="Content-Length: 0\r\n"):
    return f"{method} {path} HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/protobuf\r\n{more}\r\n"


def answers(federation, http=(), methods=(), *, port=None, local=False):
    """Send raw HTTP requests and empty gRPC calls, by default from outside to the public port."""
    question = {
        "host": "127.0.0.1" if local else INSIDE,
        "port": port or federation.port,
        "ca": str(federation.coordinator / "ca.pem"),
        "http": list(http),
        "methods": list(methods),
    }
    command = [*([] if local else federation.outside), sys.executable, "-P", outsider.__file__]
    return json.loads(subprocess.check_output(command, input=json.dumps(question).encode()))


def other_routes():
    """Return (method, path) for each route of the installed Flower's app that isn't the Fleet API's."""
    routes = {(method, route.path) for route in iter_route_contexts(create_app().routes) for method in route.methods}
    return sorted(route for route in routes if not route[1].startswith("/v1/fleet/"))


def test_the_superlink_opens_one_public_port_and_control_is_out_of_reach(federation):
    listening = {
        (each.laddr.ip, each.laddr.port)
        for process in federation.tree("serve")
        for each in process.net_connections()
        if each.status == "LISTEN"
    }
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    assert listening == {(everywhere, federation.port), ("127.0.0.1", federation.control_port)}
    asked = request(CONTROL)
    assert answers(federation, [asked], port=federation.control_port) == {asked: "closed port"}
    assert answers(federation, [asked], port=federation.control_port, local=True) == {asked: 200}


def test_each_route_but_the_fleet_apis_is_refused_on_the_public_port(federation):
    routes = other_routes()
    paths = {path for _, path in routes}
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task", "/docs", "/openapi.json", "/health"} <= paths
    found = answers(federation, [request(path, method) for method, path in routes], paths)
    assert {found[request(path, method)] for method, path in routes} == {REFUSED}
    assert {found[path] for path in paths} == {"UNAVAILABLE" if HTTPS else "UNIMPLEMENTED"}  # the same, by HTTP/2


def test_no_grpc_service_but_the_fleet_api_answers_on_the_public_port(federation):
    names = [each.name for each in pkgutil.iter_modules(flwr.proto.__path__) if each.name.endswith("_pb2")]
    files = [import_module(f"flwr.proto.{name}").DESCRIPTOR for name in names]
    services = [service for file in files for service in file.services_by_name.values()]
    methods = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    assert "/flwr.proto.Control/StartRun" in methods
    found = answers(federation, methods=[*methods, "/grpc.health.v1.Health/Check"])
    served = {method: status for method, status in found.items() if status not in ("UNIMPLEMENTED", "UNAVAILABLE")}
    expected = [] if HTTPS else [method for method in methods if method.startswith("/flwr.proto.Fleet/")]
    assert served == dict.fromkeys(expected, "UNAUTHENTICATED")


def test_no_other_spelling_of_a_path_gets_through(federation):
    paths = [
        "/v1/fleet/../control/list-nodes",
        "/v1/fleet/%2e%2e/control/list-nodes",
        "/v1/fleet/..%2fcontrol%2flist-nodes",
        "/v1/fleet/%252e%252e/control/list-nodes",
        "/v1/fleet/..\\control\\list-nodes",
        f"{FLEET}/../../control/list-nodes",
        f"{FLEET};{CONTROL}",
        f"{FLEET}?{CONTROL}",
        f"{FLEET}%00{CONTROL}",
        f"{CONTROL}?{FLEET}",
        f"{CONTROL}#{FLEET}",
        f"/{CONTROL}",
        f"https://127.0.0.1{CONTROL}",
        f"/{FLEET}",
        f"{FLEET}/",
        FLEET.upper(),
        "/v1/fleet%2fpull-messages",
        "/v1//fleet/pull-messages",
        "/v1/fleet/",
        "/",
    ]
    websocket = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    websocket += "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    asked = [
        *map(request, paths),
        *(request(FLEET, method) for method in ("GET", "HEAD", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE")),
        *(request(path, "GET", more=websocket) for path in (FLEET, CONTROL)),
        request(CONTROL, host=f"x{FLEET}?"),
        request(CONTROL, host="127.0.0.1", more=f"X-Forwarded-For: 127.0.0.1\r\nX-Original-URL: {FLEET}\r\n"),
    ]
    assert answers(federation, asked) == dict.fromkeys(asked, REFUSED)


@only_https
def test_the_fleet_api_wants_a_signature_and_reads_no_huge_request(federation):
    expected = {request(path): 401 for path in FLEET_PATHS}
    expected[request("/v1/fleet/pull-object", host="x/v1/runtime/pull-object?")] = 401
    expected[request(FLEET, more=f"Content-Length: {MAX_REQUEST_BYTES + 1}\r\n")] = 413
    expected[request(FLEET, more="Transfer-Encoding: chunked\r\n")] = 411
    assert answers(federation, expected) == expected


def test_a_site_with_the_other_flower_is_told_what_the_coordinator_speaks(federation, monkeypatch):
    spoken = fleet.installed_transport()
    address, authority = f"127.0.0.1:{federation.port}", federation.coordinator / "ca.pem"
    fleet.require_same_transport(address, authority)
    monkeypatch.setattr(fleet, "installed_transport", lambda: "grpc" if HTTPS else "https")
    with raises("transport-mismatch", fleet.INSTALL_COMMANDS[spoken]):
        fleet.require_same_transport(address, authority)


@only_https
def test_a_key_signs_for_its_own_node_alone_and_a_wrong_clock_is_named(federation, monkeypatch):
    signing = import_module("flwr.supernode.node_auth_http_interceptor")
    client_class = import_module("flwr.supernode.fleet_http_client").FleetHttpClient
    with contextlib.closing(CoordinatorFolder(federation.coordinator).control()) as control:
        nodes = {node.name: {"node_id": node.id} for node in control.nodes()}
    key = read_node_key(federation.folder("site-0") / "site.key")
    signers = [signing.NodeAuthHttpInterceptor(key, key.public_key())]
    authority = (federation.coordinator / "ca.pem").read_bytes()
    with client_class.from_server_address(f"127.0.0.1:{federation.port}", False, authority, signers) as client:
        assert not client.PullMessages(PullMessagesRequest(node=nodes["site-0"])).messages_list
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            client.PullMessages(PullMessagesRequest(node=nodes["site-1"]))
    monkeypatch.setattr(signing, "now", lambda: datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5))
    with raises("wrong-clock"):
        umbel.site(federation.folder("site-0"), check=True)


@pytest.mark.long
def test_a_run_with_a_site_on_the_other_machine_equals_its_simulation(federation, tmp_path):
    federation.start("site-1", "site", federation.folder("site-1"), program=[*federation.outside, *UMBEL])
    federation.start_sites("site-0")
    changes = {"rounds": 2, "task.width": 90_000, "strategy.quorum": 2}  # a model of more than one chunk
    federation.submit(changes, out := tmp_path / "run")
    federation.ends_with(0)
    assert [line["clients"] for line in lines(out / "metrics.jsonl")] == [2, 2]
    torch.testing.assert_close(weights(out), weights(simulate(GATED | changes).folder), atol=1e-4, rtol=0)


@pytest.mark.long
def test_an_unknown_key_stays_out_and_a_site_is_cut_off_when_it_is_revoked(federation):
    write_node_key(Path("unknown.key"), Path("unknown.pub"))
    (node,) = federation.tree("site-1", "flower-supernode")
    umbel.provision(federation.root, revoke=["site-1"])
    wait_for(lambda: not node.is_running())
    assert federation.states() == {"site-0": "online", "site-1": "revoked"}
    for key in (Path("unknown.key"), federation.folder("site-1") / "site.key"):
        with pytest.raises(fleet.SignInError) as refusal:
            fleet.sign_in(f"127.0.0.1:{federation.port}", federation.coordinator / "ca.pem", read_node_key(key))
        assert refusal.value.cause != "unreachable"
    federation.children.stop(federation.processes["site-1"])


@pytest.mark.long
def test_another_account_is_hung_up_on_at_the_control_port(federation):
    require(os.geteuid() == 0, "needs root")
    with contextlib.ExitStack() as stack:
        os.seteuid(65534)  # a socket belongs to the account that makes it
        stack.callback(os.seteuid, 0)
        plain = socket.socket()
    context = ssl.create_default_context(cafile=federation.coordinator / "ca.pem")
    plain.connect(("127.0.0.1", federation.control_port))
    with plain, contextlib.suppress(ConnectionError, ssl.SSLError):
        connection = context.wrap_socket(plain, server_hostname="127.0.0.1")
        connection.sendall(request(CONTROL).encode())
        assert connection.recv(4) == b""


@pytest.mark.long
def test_more_than_twenty_runs_are_all_listed(federation):
    (executor,) = federation.tree("serve", "flower-superexec")
    executor.suspend()  # so that none of the runs starts
    with contextlib.closing(CoordinatorFolder(federation.coordinator).control()) as control:
        started = {control.start({"pyproject.toml": template("app.toml").encode()}, {}) for _ in range(21)}
        assert started <= {run.id for run in control.runs()}
    executor.kill()
