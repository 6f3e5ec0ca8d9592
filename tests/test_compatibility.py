"""Every pair of choices works or is refused, and no module goes by a choice's name."""

import ast
from typing import get_args

import pytest
import torch

import umbel
from scripts import combinations
from tests.support.runs import ROOT, lines, weights
from tests.support.sites import Line
from umbel.algorithms import ALGORITHMS
from umbel.common.config.schema import PrivacyConfig, StrategyName
from umbel.privacy.base import Privacy
from umbel.privacy.units import KINDS

NAMES = {
    "unit": (set(get_args(PrivacyConfig.model_fields["unit"].annotation)), ("privacy/", "client/settings.py")),
    "strategy": (set(get_args(StrategyName)), ("strategies/",)),
    "algorithm": (set(ALGORITHMS.builtin), ("algorithms/",)),
}


@pytest.mark.parametrize("seam", NAMES)
def test_only_a_seam_and_the_config_compare_its_names(seam):
    names, homes = NAMES[seam]
    found = []
    for path in (ROOT / "umbel").rglob("*.py"):
        if not str(path.relative_to(ROOT / "umbel")).startswith((*homes, "common/config/")):
            tests = [
                node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare | ast.MatchValue)
            ]
            constants = [each for node in tests for each in ast.walk(node) if isinstance(each, ast.Constant)]
            found += [f"{path.name}:{each.lineno}" for each in constants if each.value in names]
    assert found == []


def test_a_new_unit_discloses_nothing_until_it_says_so(monkeypatch):
    class Careless(Privacy):
        def at_client(self, work):
            return work.train_site()

        open_budget = None

    monkeypatch.setitem(KINDS, ("none", "independent"), Careless)
    line = Line({"task.model": "tied", "uplink.codec": "sign"})
    line.join()
    reply = line.train()
    assert (reply.examples, reply.metrics, len(line.decode(reply))) == (1, {}, line.context.layout.size)
    with pytest.raises(umbel.UsageError, match="would leave a site without noise"):
        Line({"algorithm.name": "fednova"})


def test_the_page_of_combinations_is_what_the_parts_declare(capsys):
    combinations.main()
    assert capsys.readouterr().out == (ROOT / "docs/combinations.md").read_text(), "run `make docs`"


@pytest.mark.slow
@pytest.mark.parametrize("first", combinations.CHOICES)
def test_every_pair_that_is_not_refused_trains(first):
    small = {"task.name": "tests.support.tasks:Blobs", "task.model": "tied", "import_path": str(ROOT), "rounds": 3}
    small["clients.partition"] = "iid"  # the recipe's would leave a site without data
    for pair in (pair for pair in combinations.pairs() if pair[0] == first and not combinations.refusal(*pair)):
        folder = umbel.simulate(
            "digits", overrides=combinations.overrides(*pair) | small | {"task.providers": None}
        ).folder
        events = [event for path in folder.rglob("events.jsonl") for event in lines(path) if event["kind"] != "joined"]
        assert (len(lines(folder / "metrics.jsonl")), events) == (3, []), pair
        assert all(torch.isfinite(each).all() for name, each in weights(folder).items() if name != "mask"), pair
