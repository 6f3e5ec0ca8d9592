"""`umbel.Selection`, power-of-choice and `clients.sites`."""

import pytest
import torch

import umbel
from tests.support import tables
from tests.support.errors import raises
from tests.support.hospitals import edit, submit, write_hospital
from tests.support.quadratics import point, run_quadratics
from tests.support.runs import (
    CLIENT_DP,
    EXAMPLE_DP,
    FEDBUFF,
    PROVIDER_DP,
    QUAFL,
    lines,
    participation,
    same_bits,
    simulate,
    simulate_through,
    traffic,
    weights,
)
from tests.support.seams import assert_resumes, column, conflicts_of, example, variant
from tests.support.secure import SECURE
from umbel.common.seeding import numpy_generator
from umbel.common.wire.frames import Action, Reply, Status

POWER = {"clients.selection": "power-of-choice", "clients.count": 6, "clients.per_round": 2}
CURVATURES, CENTRES, SIZES = [1, 4, 2, 3, 1, 2], [0.0, 1.0, -2.0, 0.5, 3.0, -1.0], [1, 2, 3, 4, 5, 9]
QUADRATICS = {"task.curvatures": CURVATURES, "task.centres": CENTRES, "task.sizes": SIZES}


@pytest.fixture
def longest_wait(monkeypatch):
    name = "longest_wait:LongestWait"
    return POWER | example("selection.md", name, monkeypatch) | {"clients.selection": name}


def cohorts(folder):
    found = {}
    for row in participation(folder):
        found.setdefault(row["round"], []).append(row["site"])
    return list(found.values())


@pytest.mark.parametrize("weighting", ["uniform", "examples"])
@pytest.mark.parametrize("candidates", [None, 3, 6])
def test_power_of_choice_equals_a_plain_loop(candidates, weighting):
    x, expected = 0.0, []
    for number in range(1, 7):
        chances = [size / sum(SIZES) for size in SIZES]
        drawn = numpy_generator(0, number, "selection").choice(6, candidates or 4, replace=False, p=chances)
        losses = {site: CURVATURES[site] / 2 * (x - CENTRES[site]) ** 2 for site in drawn}
        chosen = sorted(sorted(drawn, key=losses.get, reverse=True)[:2])
        ends = [CENTRES[site] + (x - CENTRES[site]) * (1 - 0.1 * CURVATURES[site]) ** 10 for site in chosen]
        shares = [SIZES[site] if weighting == "examples" else 1 for site in chosen]
        x = sum(share * end for share, end in zip(shares, ends, strict=True)) / sum(shares)
        expected.append([str(site) for site in chosen])
    changes = {"clients.selection_options.candidates": candidates, "strategy.weighting": weighting}
    run = run_quadratics("fedavg", 6, POWER | QUADRATICS | changes)
    assert cohorts(run) == expected
    assert point(run) == pytest.approx(x)


def test_the_candidates_are_sent_the_model_and_that_counts_in_the_bytes():
    result = simulate(POWER | {"rounds": 1, "clients.selection_options.candidates": 5})
    sent = [row for row in traffic(result.folder) if row["sender"] == "server" and row["round"] == "1"]
    assert len({row["receiver"] for row in sent}) == 5
    assert result.metrics[0]["bytes_down"] // (4 * (12 * 16 + 16 + 16 * 3 + 3)) == 5 + 2


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"algorithm.name": "scaffold", "downlink.codec": "qsgd", "uplink.codec": "topk"},
        {"algorithm.name": "fedper"},
    ],
    ids=["plain", "scaffold-compressed", "fedper"],
)
def test_power_of_choice_resumes_and_is_the_same_on_workers(changes):
    changes = POWER | changes | {"clients.partition": "dirichlet", "task.model": "dropout"}
    whole, _ = assert_resumes(changes)
    forked = simulate(changes | {"rounds": 4, "simulation.engine": "fork", "simulation.workers": 2})
    assert cohorts(forked.folder) == cohorts(whole.folder)
    assert column(lines(whole.folder / "events.jsonl"), "kind") == ["joined"]


def test_asking_for_losses_changes_no_training():
    changes = {"task.model": "tied", "downlink.codec": "qsgd", "algorithm.name": "scaffold"}
    assert same_bits(weights(simulate(changes | {"clients.selection": "power-of-choice"})), weights(simulate(changes)))


def test_a_real_site_that_withholds_its_loss_comes_last():
    files = [write_hospital(name, {}) for name in "abc"]
    edit(files[0], {"policy.figures": ["examples"]})
    run = submit(files, POWER | {"clients.count": 3, "privacy": None, "rounds": 4})
    assert cohorts(run.path) == [["b", "c"]] * 4


def test_the_docs_rule_takes_the_sites_in_turn_across_a_resume(longest_wait):
    for result in assert_resumes(longest_wait):
        assert cohorts(result.folder) == [[f"site-{n}", f"site-{n + 1}"] for n in (0, 2, 4, 0)]


def test_a_round_that_begins_again_gives_the_rule_the_same_state():
    seen = []

    def choose(self, current):
        seen.append((current.round, int(current.state.get("calls", 0))))
        current.state["calls"] = seen[-1][1] + 1
        return current.sites[:1]

    def refuse(site, number, raw):
        return Reply.problem(Status.REFUSED, "no").encode() if (site, number) == ("site-0", 2) else raw

    changes = {"clients.selection": variant(umbel.Selection, choose=choose), "clients.per_round": 1}
    simulate_through(refuse, changes, action=Action.TRAIN)
    assert seen == [(1, 0), (2, 1), (2, 1), (3, 2)]


def test_a_rule_that_takes_the_usual_sample_is_uniform():
    kind = variant(umbel.Selection, choose=lambda self, current: current.sample())
    assert same_bits(*(weights(simulate(POWER | {"clients.selection": each})) for each in (kind, "uniform")))


MISTAKES = {
    "a stranger": ({"choose": lambda *_: ["elsewhere"]}, "bad-selection", "elsewhere"),
    "places for names": ({"choose": lambda *_: [0, 1]}, "bad-selection", "current.sites"),
    "one name": ({"choose": lambda *_: "site-0"}, "bad-selection", "list"),
    "nothing returned": ({"choose": lambda *_: None}, "bad-selection", "list"),
    "twice": ({"choose": lambda *_: ["site-0", "site-0"]}, "bad-selection", "site-0"),
    "too many": ({"choose": lambda self, current: current.sites}, "bad-selection", "2"),
    "undeclared sizes": ({"choose": lambda self, current: current.sizes()}, "undeclared-asking", "asks_sites"),
    "undeclared losses": ({"choose": lambda self, current: current.losses([])}, "undeclared-asking", "asks_sites"),
    "a stranger's loss": (
        {"asks_sites": True, "choose": lambda self, current: current.losses(["elsewhere"])},
        "bad-selection",
        "elsewhere",
    ),
    "nobody": ({"choose": lambda self, current: []}, "bad-selection", "Variant.choose"),
    "a list in the state": (
        {"choose": lambda self, current: current.state.update(last=[]) or current.sample()},
        "not-named-tensors",
        "current.state",
    ),
    "state in a field": (
        {"__annotations__": {"turns": dict}, "turns": {}, "choose": lambda self, current: self.turns.update(a=1) or []},
        "state-on-self",
        "turns",
    ),
}


@pytest.mark.parametrize(("members", "code", "name"), MISTAKES.values(), ids=MISTAKES)
def test_the_error_names_the_mistake(members, code, name):
    with raises(code, name):
        simulate(POWER | {"clients.selection": variant(umbel.Selection, **members)})


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        (CLIENT_DP, "selection-with-client-privacy"),
        (PROVIDER_DP, "selection-asks-protected-sites"),
        (EXAMPLE_DP, "selection-asks-protected-sites"),
        (SECURE | {"clients.per_round": 3}, "selection-asks-protected-sites"),
        (FEDBUFF, "selection-needs-sync"),
        (QUAFL, "selection-needs-sync"),
    ],
)
def test_power_of_choice_is_refused_where_it_would_break_a_guarantee(changes, code):
    assert conflicts_of(POWER | changes | {"simulation.allow_unsound": True}) == [code]


def test_a_rule_that_asks_nothing_is_refused_only_under_client_privacy(longest_wait):
    assert conflicts_of(longest_wait | CLIENT_DP) == ["selection-with-client-privacy"]
    for changes in (PROVIDER_DP, SECURE):
        result = simulate(longest_wait | changes | {"clients.per_round": 3, "rounds": 2})
        assert cohorts(result.folder) == [["site-0", "site-1", "site-2"], ["site-3", "site-4", "site-5"]]


def test_named_sites_train_on_the_data_that_they_have_in_the_full_run():
    run = run_quadratics("fedavg", 1, QUADRATICS | {"clients.sites": ["4", "1"]})
    ends = {site: CENTRES[site] * (1 - (1 - 0.1 * CURVATURES[site]) ** 10) for site in (1, 4)}
    assert cohorts(run) == [["1", "4"]]
    assert point(run) == pytest.approx((2 * ends[1] + 5 * ends[4]) / 7)


@pytest.mark.parametrize("changes", [{}, POWER, FEDBUFF, QUAFL], ids=["uniform", "power", "fedbuff", "quafl"])
def test_only_named_sites_are_ever_sent_anything(changes):
    named = ["site-1", "site-3", "site-4"]
    scored = {"clients.holdout": 0.3, "evaluate.sites": True}
    result = simulate(changes | scored | {"clients.count": 6, "clients.per_round": 2, "clients.sites": named})
    assert sorted({row["receiver"] for row in traffic(result.folder)} - {"server"}) == named


def test_client_privacy_counts_only_the_named_sites():
    named = {"clients.count": 8, "clients.sites": ["site-1", "site-3", "site-4", "site-6"]}
    few, four = (simulate(CLIENT_DP | {"clients.per_round": 2} | each) for each in (named, {"clients.count": 4}))
    assert few.metrics[-1]["epsilon"] == four.metrics[-1]["epsilon"]


def test_real_sites_that_are_not_named_take_no_part():
    files = [write_hospital(name, {}) for name in "abc"]
    run = submit(files, {"privacy": None, "clients.sites": ["a", "c"]})
    alone = submit([files[0], files[2]], {"privacy": None})
    assert cohorts(run.path) == [["a", "c"]] * 2
    torch.testing.assert_close(weights(run.path), weights(alone.path))


def test_a_name_that_is_no_site_is_refused():
    with raises("unknown-site", "site-9"):
        simulate({"clients.sites": ["site-0", "site-9"]})


def test_statistics_cover_only_the_named_sites_and_refuse_a_misspelt_one():
    frame = tables.study()
    path = tables.write_table("study.csv", frame)
    found = umbel.stats(tables.experiment(path, {"clients.sites": ["north", "south"]}))
    assert {site: own["rows"] for site, own in found["sites"].items()} == {
        site: (frame["hospital"] == site).sum() for site in ("north", "south")
    }
    with raises("unknown-site", "North"):
        umbel.stats(tables.experiment(path, {"clients.sites": ["North", "south"]}))


def test_a_comparison_of_named_sites_has_no_row_that_trained_on_the_others():
    path = tables.write_table("study.csv", tables.study())
    found = umbel.compare(tables.experiment(path, {"clients.sites": ["north", "south"], "rounds": 1}), out="compared")
    assert (sorted(found), list(found["alone"])) == (["alone", "federated"], ["north", "south"])


def test_a_rules_key_under_clients_is_pointed_to_its_place():
    with pytest.raises(umbel.UsageError, match=r"clients\.selection_options\.candidates"):
        simulate({"clients.selection": "power-of-choice", "clients.candidates": 2})
