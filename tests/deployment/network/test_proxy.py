"""Which proxy a site takes from its environment."""

import os

import pytest

from tests.support.errors import raises
from umbel.deployment.network.proxy import proxy_environment, proxy_for, through


@pytest.fixture(autouse=True)
def _no_inherited_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "None"),
        ({"https_proxy": "http://proxy.test:3128/"}, "proxy.test:3128"),
        ({"HTTPS_PROXY": "proxy.test:3128"}, "proxy.test:3128"),
        ({"HTTPS_PROXY": "upper.test:1", "https_proxy": "lower.test:2"}, "lower.test:2"),
        ({"HTTPS_PROXY": "upper.test:1", "https_proxy": ""}, "None"),
        ({"http_proxy": "plain.test:1", "https_proxy": "http://[fd00::1]"}, "[fd00::1]:80"),
        ({"http_proxy": "plain.test:1"}, "plain.test:1"),
        ({"ALL_PROXY": "socks5://proxy.test:1"}, "None"),
    ],
)
def test_the_proxy_comes_from_the_usual_variables(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(proxy_for("fl.example.test", 443)) == expected


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        *((host, "", True) for host in ("localhost", "127.0.0.1", "127.0.1.1", "[::1]")),
        *(("FL.example.test", entry, True) for entry in ("*", "a, .example.test", "*.example.test", "example.test")),
        ("fl.example.test", "fl.example.test:443", True),
        *(("fl.example.test", entry, False) for entry in ("ample.test", "fl.example.test:80", ",", ".", "10.0.0.0/8")),
        ("10.1.2.3", "10.0.0.0/8", True),
        ("11.1.2.3", "10.0.0.0/8", False),
        ("[fd00::2]", "fd00::/8", True),
    ],
)
def test_no_proxy_and_loopback_exempt_a_coordinator(monkeypatch, host, no_proxy, is_direct):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(host, 443) is None) == is_direct


@pytest.mark.parametrize(
    "value",
    ["https://me:secret@proxy.test", "socks5://me:secret@proxy.test", "http://me:secret/x@proxy.test", "me:secret"],
)
def test_a_proxy_that_flower_cannot_use_is_refused_without_its_password(monkeypatch, value):
    monkeypatch.setenv("https_proxy", value)
    with raises("bad-proxy", "https_proxy") as caught:
        proxy_for("fl.example.test", 443)
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


def test_only_the_environment_for_flower_has_the_password(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://WARD%5Cme:se%2Fcret@proxy.test:3128")
    proxy = proxy_for("fl.example.test", 443)
    assert proxy.credentials == "WARD\\me:se/cret"
    assert "cret" not in f"{proxy} {proxy!r}"
    before = dict(os.environ)
    with through(proxy):
        assert os.environ["https_proxy"] == "http://WARD%5Cme:se%2Fcret@proxy.test:3128"
        assert proxy_for("127.0.0.1", 1) is None
    assert dict(os.environ) == before
    assert not proxy_environment(None)["HTTPS_PROXY"]
