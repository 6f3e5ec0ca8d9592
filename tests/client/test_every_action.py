"""What a site answers to each action when a server sends it directly, outside any honest run."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.hospitals import STRICT, Server, write_hospital
from tests.support.provisioned import CHOSEN, IN_THE_CLEAR, NAMES, patients, provision, study
from tests.support.runs import lines
from tests.support.secure import DEMANDS, SECURE, Liar, write_peers
from umbel.common.failures import Failure
from umbel.common.model.layout import digest
from umbel.common.round import Member, Question, enclosure
from umbel.common.wire.binary import sized
from umbel.common.wire.frames import SUM_STEPS, Action, Instruction, Reply, Status
from umbel.privacy.secure_sum.fixed_point import blocks_for
from umbel.privacy.secure_sum.messages import encode_round_keys
from umbel.queries.cohort import CohortCuts, Wanted
from umbel.queries.evaluate import Evaluate, ScoreSpreads, ScoreSums
from umbel.queries.findings import CompareTable
from umbel.queries.statistics import Describe
from umbel.server.sites.downlink import whole_model
from umbel.statistics.cohort.outline import Outline

TABLE = {"public": True, "ranges": {"age": [20, 90]}, "classes": ["0", "1"], "features": ["age"]}
TABLE_STUDY = {"task": study()["task"] | TABLE, "clients": study()["clients"], "privacy": {"unit": "none"}}
PRIVATE = {"privacy.unit": "provider"}  # so that a small site joins the run
SITE = Member("north", 0, "")
EXAMPLES = {"test/examples": torch.zeros((), dtype=torch.int64)}
OF_SUMS = (Action.TABLE_TOTALS, Action.SCORE_SUMS, Action.SCORE_SPREADS, Action.COHORT_SUMS)
OF_SUMS += (Action.SUBGROUP_SIZES, Action.SUBGROUP_SCORES, Action.PAIRED_SCORES)
WITH_PLAN = {Action.JOIN, Action.REJOIN, Action.SURVEY, Action.CHECK_TABLE, Action.COHORT_OUTLINE}


def send(server, action, sums=None):
    """Send a well-formed question that has no round keys. `sums` has the sums of scores that it names or carries."""
    layout = server.context.layout
    model = Question(whole_model(layout, server.weights), layout.digest(server.weights))
    match action:
        case Action.JOIN | Action.REJOIN | Action.SURVEY | Action.CHECK_TABLE | Action.COHORT_OUTLINE:
            question = Question(server.plan)
        case Action.COHORT_CUTS:
            question = CohortCuts(1, Wanted(outline=Outline())).question(SITE)
        case Action.COMPARE_TABLE:
            question = CompareTable([]).question(SITE)
        case Action.ADAPT:
            question = model._replace(body=sized(b'{"epochs": 1, "alone_epochs": 1}') + model.body)
        case Action.DELIVER:
            question = Question(sized(b"# Card") + b"weights")
        case Action.SCORE_SUMS:
            question = ScoreSums(1, lambda _: model, sums or EXAMPLES).question(SITE)
        case Action.SCORE_SPREADS:
            question = ScoreSpreads(1, lambda _: model, sums or {}).question(SITE)
        case _:
            question = model
    return server.send(Instruction(action, digest([server.plan]), 1, question.digest), question.body)


def outcomes(server):
    """Send every action after a join. Return each reply, and the actions by their reply's failure or status."""
    server.join()
    replies = {action: send(server, action) for action in Action}
    grouped = {}
    for action, reply in replies.items():
        grouped.setdefault(reply.failure or reply.status, set()).add(action)
    return replies, grouped


def test_a_provisioned_site_whose_operator_has_chosen_nothing_answers_only_a_poll_and_a_notice():
    file = provision(changes={}).files[1]
    replies, grouped = outcomes(Server(file, TABLE_STUDY | SECURE))
    assert grouped.pop(Status.OK) == {Action.POLL, Action.NOTICE}
    assert grouped.pop(Status.REFUSED) == WITH_PLAN
    assert list(grouped) == [Status.NEEDS_PLAN]
    assert (bytes(replies[Action.POLL].payload), replies[Action.NOTICE]) == (b'{"secure_sum":true}', Reply())
    logged_actions = [line["action"] for line in lines(file.parent / "state/sent.jsonl")]
    assert logged_actions == ["join", *(action.name.lower() for action in Action)]


def test_no_action_gets_round_the_operators_approval():
    _, grouped = outcomes(Server(provision(changes={"policy.unit": "none"}).files[1], TABLE_STUDY | SECURE))
    assert grouped.pop(Status.OK) == {Action.POLL, Action.NOTICE}
    assert grouped.pop(Failure.AWAITS_APPROVAL) == WITH_PLAN
    assert list(grouped) == [Status.NEEDS_PLAN]


def test_a_provisioned_site_demands_the_secure_sum_and_sends_no_count_loss_or_sum_outside_it():
    replies, grouped = outcomes(Server(provision().files[1], TABLE_STUDY | SECURE | {"clients.holdout": 0.4}))
    masked = {Action.TRAIN, *OF_SUMS, *SUM_STEPS}
    assert grouped[Status.OK] == set(Action) - masked - {Action.LOSS}
    assert grouped[Failure.SCORES_WITHHELD] == {Action.LOSS}
    assert {reply.examples for reply in replies.values()} == {0, 1}
    for action in (Action.EVALUATE, Action.ASSESS):
        scores = Evaluate(1, None).read(SITE, replies[action])
        assert (scores.parts["counts"], scores.parts["sums"]) == ({}, {})
        assert scores.metrics["test_accuracy"] == pytest.approx(round(scores.metrics["test_accuracy"], 2))
    described = Describe(b"").read(SITE, replies[Action.SURVEY]).parts
    assert described["columns"] is None
    assert {(column.count, column.mean) for column in described["outline"].columns} == {(1, 0)}  # placeholders


@pytest.mark.parametrize("figures", [None, ["examples", "loss", "adaptation", "statistics"]])
def test_a_strict_site_sends_nothing_of_its_data_but_a_noised_update(figures):
    policy = STRICT if figures is None else STRICT | {"figures": figures}
    replies, grouped = outcomes(Server(write_hospital("north", policy), {"clients.holdout": 0.4}))
    empty = {Action.NOTICE, Action.ADAPT, Action.DELIVER}
    assert grouped == {
        Status.OK: {Action.POLL, Action.JOIN, Action.REJOIN, Action.TRAIN, *empty},
        Failure.SCORES_WITHHELD: {Action.EVALUATE, Action.ASSESS},
        Status.REFUSED: {
            Action.SURVEY,
            Action.CHECK_TABLE,
            Action.COMPARE_TABLE,
            Action.COHORT_OUTLINE,
            Action.COHORT_CUTS,
            Action.LOSS,
            *OF_SUMS,
            *SUM_STEPS,
        },
    }
    assert all(replies[action] == Reply() for action in empty)
    assert not any(reply.metrics or reply.examples > 1 for reply in replies.values())
    assert [line["action"] for line in lines("north/state/sent.jsonl") if line["noised"]] == ["train"]


def test_a_strict_site_that_lists_evaluation_sends_its_metrics_without_their_counts_or_sums():
    file = write_hospital("north", STRICT | {"figures": ["evaluation"]})
    write_hospital("other")
    Path("other/data/train").rename("north/data/test")
    replies, grouped = outcomes(Server(file))
    scores = Evaluate(1, None).read(SITE, replies[Action.EVALUATE])
    assert "test_accuracy" in scores.metrics
    assert (scores.examples, scores.parts["counts"], scores.parts["outline"], scores.parts["sums"]) == (0, {}, {}, {})
    assert grouped[Status.REFUSED] >= {Action.LOSS, *OF_SUMS}


@pytest.mark.parametrize(
    ("figures", "answered"),
    [
        (None, {Action.LOSS, Action.SCORE_SUMS, Action.SCORE_SPREADS}),
        ([], set()),
        (["loss"], {Action.LOSS}),
        (["evaluation"], set()),
        (["examples", "statistics"], set()),
        (["evaluation", "examples"], {Action.SCORE_SUMS, Action.SCORE_SPREADS}),
    ],
    ids=str,
)
def test_without_masks_a_loss_and_the_sums_of_scores_each_need_their_figures(figures, answered):
    sites = provision(changes=CHOSEN | IN_THE_CLEAR)
    server = Server(sites.files[1], TABLE_STUDY | {"strategy.weighting": "uniform"})
    server.join()
    sums = Evaluate(1, None).read(SITE, send(server, Action.EVALUATE)).parts["sums"]
    pooled = {name.removeprefix("test/"): total for name, total in sums.items()}
    sites.edit({"policy.figures": figures})
    given = {Action.SCORE_SUMS: sums, Action.SCORE_SPREADS: pooled}
    replies = {action: send(server, action, given.get(action)) for action in (Action.LOSS, *OF_SUMS)}
    assert {action for action, reply in replies.items() if reply.status is Status.OK} == answered


@pytest.mark.parametrize("changes", [{}, {"privacy.noise_multiplier": 9.0}], ids=["bare", "private"])
def test_a_loss_voids_the_ledgers_total_and_a_run_with_provider_privacy_gets_none(changes):
    server = Server(write_hospital("north", {}), changes or {"privacy.unit": "none"})
    server.join()
    reply = send(server, Action.LOSS)
    assert (list(reply.metrics), list(server.site.ledger().voids)) == (([], []) if changes else (["loss"], ["scores"]))


def test_without_masks_a_site_with_a_rare_outcome_gives_no_sums_of_scores_and_no_spreads():
    tables = {name: patients() for name in NAMES} | {"north": patients(60).assign(disease=[1] * 4 + [0] * 56)}
    sites = provision(tables, CHOSEN | IN_THE_CLEAR)
    study_of_most = TABLE_STUDY | {"task.test_share": 0.8}
    large, small = (Server(file, study_of_most) for file in sites.files[:2])
    large.join(), small.join()
    outline = Evaluate(1, None).read(SITE, send(large, Action.EVALUATE)).parts["sums"]
    query = ScoreSums(1, None, outline)
    told = [query.read(SITE, send(each, Action.SCORE_SUMS, outline)).parts["sums"] for each in (large, small)]
    assert [any(total.any() for total in sums.values()) for sums in told] == [True, False]
    pooled = {name.removeprefix("test/"): total for name, total in outline.items()}
    assert send(small, Action.SCORE_SPREADS, pooled) == Reply.failed(Failure.TOO_FEW_PATIENTS)


def test_a_site_with_too_few_patients_to_train_answers_no_query_on_its_data():
    server = Server(write_hospital("north", {"min_cell_size": 9}), {"privacy.unit": "none"})
    assert server.join() == Reply.failed(Failure.TOO_FEW_PATIENTS)
    _, grouped = outcomes(server)
    assert grouped[Status.OK] == {Action.POLL, Action.NOTICE}


def test_under_masks_the_scores_of_adaptation_are_rounded_like_a_sites_own_metrics():
    """The global model's exact accuracy would give away the counts that the secure sum of scores hides."""
    write_peers()
    file = write_hospital("a", DEMANDS | {"min_cell_size": 2}, {f"p{number}": 3 for number in range(61)})
    server = Server(file, {"privacy.unit": "none", "clients.count": 4, "clients.holdout": 0.6} | SECURE)
    server.join()
    told = send(server, Action.ADAPT).metrics
    (kept,) = Path("a/state/adapted").rglob("scores.json")
    exact = json.loads(kept.read_text())["scores"]
    assert told == pytest.approx({method: round(score, 2) for method, score in exact.items()}, abs=1e-6)
    assert told != pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("policy", [DEMANDS, {}], ids=["pinned", "no-roster"])
def test_a_few_patients_enter_a_masked_sum_only_under_a_pinned_roster(policy):
    """Without a roster the server could play all the peers, and so read the site's own sums."""
    liar = Liar(write_peers(policy | {"min_cell_size": 9}), {"clients.holdout": 0.4} | PRIVATE)
    liar.round_keys()
    layout, weights = liar.context.layout, liar.context.initial
    model = Question(whole_model(layout, weights), layout.digest(weights))
    question = ScoreSums(1, lambda _: model, EXAMPLES).question(SITE)
    keys = encode_round_keys(liar.collector.round_keys)
    sent = enclosure(keys, 1)(question)
    liar.collector.expect_inputs([question.digest, keys], blocks_for(EXAMPLES), Action.SCORE_SUMS)
    for name in liar.files:
        liar.collector.take_input(
            name, liar.good(name, liar.instruction(Action.SCORE_SUMS, model=sent.digest), sent.body)
        )
    liar.agreement(liar.files)
    assert bool(liar.total(liar.files)[0].any()) == bool(policy)
