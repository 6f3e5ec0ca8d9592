"""A program written against a release keeps working: its names, arguments, flags and keys stay."""

import json
import re

import pytest

import umbel
from tests.support import surface
from tests.support.runs import ROOT

RELEASES = sorted((ROOT / "tests" / "fixtures").glob("*/surface.json"))
# What has changed on purpose. CHANGELOG.md must give the upgrade step for each.
REMOVED_MEMBERS = ("example_losses", "begin_parameters")
CHANGED_KEYS = ("format", "policy.unit", "policy.approval", "policy.figures")


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def released(request):
    stored = json.loads(request.param.read_text())
    functions = {name: each for name, each in stored["functions"].items() if not name.endswith(REMOVED_MEMBERS)}
    keys = {key: each for key, each in stored["keys"].items() if key.partition(".")[2] not in CHANGED_KEYS}
    return stored | {"functions": functions, "keys": keys}


def test_each_break_has_its_upgrade_step():
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert [name for name in (*REMOVED_MEMBERS, *CHANGED_KEYS) if not re.search(f"[`.]{name}[` ]", changelog)] == []


def test_every_public_name_takes_the_calls_that_it_took(released):
    today = surface.functions()
    assert set(released["functions"]) <= set(today)
    for name, before in released["functions"].items():
        if before is not None:
            required = {each["name"] for each in before if each["default"] is None}  # these may have gained a default
            now = [each | {"default": None} if each["name"] in required else each for each in today[name]]
            positional = [each for each in before if each["kind"] != "KEYWORD_ONLY"]
            assert now[: len(positional)] == positional, name
            assert all(each in now for each in before), name
            assert all(each["default"] is not None for each in now if each not in before), name


def test_every_command_takes_the_arguments_and_flags_that_it_took(released):
    today = surface.commands()
    for name, before in released["commands"].items():
        assert today[name]["arguments"] == before["arguments"], name
        for flag, default in before["flags"].items():
            assert default in (today[name]["flags"][flag], "required"), (name, flag)
        assert "required" not in [today[name]["flags"][flag] for flag in today[name]["flags"].keys() - before["flags"]]


def test_every_key_keeps_its_default_and_its_values(released):
    today = surface.keys()
    for key, before in released["keys"].items():
        assert today[key]["default"] == before["default"], key
        assert set(before["values"]) <= set(today[key]["values"]), key
    assert set(released["recipes"]) <= set(umbel.recipes())
