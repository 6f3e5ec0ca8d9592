"""Which Flower a federation needs, and what happens with another one."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
import uvicorn
from flwr.server.superlink.linkstate.sql_linkstate import SqlLinkState
from flwr.supercore import sql_mixin
from flwr.supercore.object_store import object_store_factory
from flwr.superlink import cli as superlink_cli
from flwr.supernode import start_client_internal
from packaging.requirements import Requirement

import umbel
from tests.support.errors import raises
from tests.support.hospitals import edit
from tests.support.runs import ROOT
from tests.tasks.test_image import write_images
from umbel.client.settings import read_site_file
from umbel.deployment.coordinator import CoordinatorFolder
from umbel.transport.flower import fleet, programs, superlink

RELEASE_OF = {"grpc": "1.39.0", "https": "1.42.0"}
SITE = Path("fed/sites/north")


@pytest.fixture
def install(monkeypatch):
    """Pretend that another release of Flower is installed."""
    return lambda release: monkeypatch.setattr(fleet, "version", lambda _: release)


def transports(root, *sites):
    own = [read_site_file(Path(root, "sites", name, "site.toml")).connection.transport for name in sites]
    return [CoordinatorFolder(Path(root, "coordinator")).settings.transport, *own]


def test_the_accepted_range_the_pins_and_the_install_commands_agree():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (accepted,) = [each.specifier for each in map(Requirement, dependencies) if each.name == "flwr"]
    assert [f"1.{minor}" for minor in range(30, 99) if f"1.{minor}.0" in accepted] == list(fleet.RELEASES)
    for transport, file in {"grpc": "constraints.txt", "https": "constraints-newest-flower.txt"}.items():
        (pin,) = re.findall(r"^flwr==(.*)$", (ROOT / file).read_text(), re.M)
        assert f"=={pin}'" in fleet.INSTALL_COMMANDS[transport]
        assert fleet.INSTALL_COMMANDS[transport] in (ROOT / "docs/flower.md").read_text()


@pytest.mark.parametrize("release", ["1.38.0", "1.43.0", "1.4.0", "2.39.0"])
def test_a_release_outside_the_range_is_refused(install, release):
    install(release)
    with raises("flower-unsupported", release, *fleet.INSTALL_COMMANDS.values()):
        umbel.provision("fed", address="localhost")
    assert not Path("fed").exists()


@pytest.mark.parametrize(("recorded", "installed"), [("grpc", "https"), ("https", "grpc")])
def test_the_transport_is_recorded_and_the_other_flower_is_refused(install, recorded, installed):
    install(RELEASE_OF[recorded])
    umbel.provision("fed", address="localhost", sites=["north"])
    install(RELEASE_OF[installed])
    umbel.provision("fed", address="localhost", sites=["south"])
    assert transports("fed", "north", "south") == [recorded] * 3
    edit(SITE / "site.toml", {"policy.unit": "none"})
    write_images(SITE / "data")
    for start in (
        lambda: umbel.serve("fed/coordinator"),
        lambda: umbel.site(SITE),
        lambda: umbel.site(SITE, check=True),
    ):
        with raises("transport-mismatch", fleet.INSTALL_COMMANDS[recorded], kind=umbel.UsageError):
            start()


def test_folders_that_name_no_transport_mean_grpc(install):
    install(RELEASE_OF["https"])
    assert transports(ROOT / "tests/fixtures/2c1c7ae/hospitals", "north") == ["grpc"] * 2
    umbel.provision("fed", address="localhost")
    Path("fed/federation.toml").write_text('format = 1\naddress = "localhost:9092"\n')
    umbel.provision("fed", sites=["north"])
    assert read_site_file(SITE / "site.toml").connection.transport == "grpc"


def test_a_federation_moves_to_https_with_the_keys_that_it_has():
    umbel.provision("fed", address="localhost", sites=["north"], transport="grpc")
    before = {path: path.read_bytes() for path in Path("fed").rglob("*") if path.is_file()}
    with raises("bad-transport", "http", kind=umbel.UsageError):
        umbel.provision("fed", transport="http")
    (advice,) = umbel.provision("fed", transport="https")
    assert fleet.INSTALL_COMMANDS["https"] in advice
    assert [path.name for path, content in before.items() if path.read_bytes() != content] == ["federation.toml"]
    umbel.provision("fed", sites=["south"])
    assert read_site_file(Path("fed/sites/south/site.toml")).connection.transport == "https"


@pytest.mark.parametrize(
    ("program", "owner", "name"),
    [
        ("flower-superlink", sql_mixin, "SQLITE_PRAGMAS"),
        ("flower-superlink", object_store_factory, "SqlObjectStore"),
        ("flower-superlink", SqlLinkState, "get_message_res"),
        ("flower-superlink", SqlLinkState, "delete_messages"),
        ("flower-superlink", sys.modules[superlink_cli.flower_superlink.__module__], "_run_superlink_http_api"),
        ("flower-supernode", start_client_internal, "_pull_and_store_message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_program_whose_patch_finds_something_else_ends_in_words(monkeypatch, program, owner, name):
    methods = ("get_message_res", "store_message_res", "get_message_ins", "delete_messages")
    patched = [(sql_mixin, "SQLITE_PRAGMAS"), (object_store_factory, "SqlObjectStore"), (uvicorn, "run")]
    for each in [*patched, *((SqlLinkState, method) for method in methods)]:
        monkeypatch.setattr(*each, getattr(*each))  # so that the patches that did go in are taken out again
    if callable(getattr(owner, name)) and name != "SqlObjectStore":
        monkeypatch.setattr(owner, name, lambda something_else: None)
    else:
        monkeypatch.delattr(owner, name)
    monkeypatch.setattr(sys, "argv", ["programs", program])
    monkeypatch.setattr("flwr.supercore.logger.console_handler.timestamps", False)
    with pytest.raises(SystemExit, match=f"{name}.*pip install"):
        programs.main()


@pytest.mark.skipif(fleet.installed_transport() != "https", reason="needs a Flower that speaks HTTPS")
def test_a_fleet_api_with_other_routes_opens_no_port(monkeypatch):
    monkeypatch.setenv(fleet.PUBLIC_VARIABLE, "127.0.0.1:0")
    monkeypatch.setattr("flwr.superlink.routers.fleet.router.router.routes", [])
    with raises("flower-changed", "/v1/fleet/get-run"):
        superlink.serve(pytest.fail, app=None, ssl_keyfile=None, ssl_certfile=None)
