"""The version has one source, rises with each release, and is recorded where a reader looks for it."""

import json
import re

from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

import umbel
from tests.support.runs import ROOT, simulate


def test_the_changelog_opens_with_this_version_and_each_release_is_above_the_last():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == umbel.__version__
    releases = [tuple(map(int, heading.split("."))) for heading in headings]
    assert releases == sorted(set(releases), reverse=True)
    assert releases[-1] > (0, 1, 0)  # the release before the changelog began


def test_the_package_and_the_command_have_this_version(command):
    assert ProjectMetadata(str(ROOT), PluginManager()).version == umbel.__version__
    assert command("--version")[:2] == (0, f"umbel {umbel.__version__}\n")


def test_a_run_records_each_version_that_has_worked_on_it_with_its_first_round(monkeypatch):
    folder = simulate({"rounds": 1, "simulation.engine": "local"}).folder
    umbel.resume(folder, overrides={"rounds": 2})
    monkeypatch.setattr("umbel.server.loop.VERSION", "9.0.0")
    umbel.resume(folder, overrides={"rounds": 3})
    assert json.loads((folder / "run.json").read_text())["umbel"] == {umbel.__version__: 1, "9.0.0": 3}
