"""The disclosure gate: whatever a query returns, only the declared parts that the policy allows leave the site."""

import ast
from typing import get_args

import pytest
import torch

from tests.support.errors import logged
from tests.support.hospitals import STRICT, Server, edit, write_hospital
from tests.support.runs import ROOT, lines
from tests.support.secure import SECURE, write_peers
from umbel import assembly
from umbel.common.failures import DataError, Failure
from umbel.common.round import Answer, AnswerPart, Contribution, Fact, Query
from umbel.common.wire.binary import sized
from umbel.common.wire.frames import Action, Reply, Status

SECRET = b"the record of a patient"
FACTS = get_args(Fact)
BARE = {"privacy.unit": "none", "strategy.weighting": "uniform"}
CLIENT = {"privacy": {"unit": "client", "clip": 1.0, "noise_multiplier": 1.0}}
ALWAYS = {"settings", "update"}
OF_ANY_BARE_RUN = ALWAYS | {"presence", "buffers", "parts", "errors"}


@pytest.fixture
def ask(monkeypatch):
    """Have a real site answer with `content`, through a query that has these class attributes."""

    def ask(server, content, **declared):
        def answer(request):
            request.admitted()
            if isinstance(content, Exception):
                raise content
            return Answer(content)

        planted = type("Planted", (Query,), {"action": Action.EVALUATE, "answer": staticmethod(answer), **declared})
        monkeypatch.setitem(assembly.QUERY_OF_ACTION, Action.EVALUATE, planted)
        assert server.join().status is Status.OK
        return server.send(server.instruction(action=Action.EVALUATE), b"")

    return ask


def trusting():
    return Server(write_hospital("north", {}), BARE)


def test_an_undeclared_part_stops_the_whole_answer(ask, caplog):
    content = Contribution(["north"], {"declared": b"fine", "extra": SECRET}, metrics={"loss": 1.0})
    part = AnswerPart(("settings",))
    assert ask(trusting(), content, parts={"declared": part}, metrics=part) == Reply.failed(Failure.OTHER)
    assert len(logged(caplog, "undeclared-part")) == 1


def test_a_query_that_declares_no_metrics_sends_none(ask):
    assert ask(trusting(), Contribution(["north"], metrics={"loss": 1.0})) == Reply()


@pytest.mark.parametrize(
    ("policy", "changes", "expected"),
    [
        ({}, BARE, set(FACTS) - {"clip"}),
        ({"figures": []}, BARE, OF_ANY_BARE_RUN),
        ({"figures": ["loss", "statistics"]}, BARE, OF_ANY_BARE_RUN | {"loss", "statistics"}),
        ({"unit": "client"}, CLIENT, ALWAYS | {"presence", "errors", "examples", "scored_examples", "loss", "cosine"}),
        ({}, {}, ALWAYS | {"clip", "evaluation", "scored_examples", "adaptation"}),
        (STRICT, {}, ALWAYS | {"clip"}),
        (STRICT | {"figures": ["examples", "loss", "adaptation", "statistics"]}, {}, ALWAYS | {"clip"}),
        (STRICT | {"figures": ["evaluation"]}, {}, ALWAYS | {"clip", "evaluation"}),
    ],
    ids=["open", "no-figures", "two-figures", "client", "private-run", "strict", "strict-listing", "strict-scores"],
)
def test_each_part_metric_and_count_leaves_only_if_its_fact_may(policy, changes, expected, ask):
    parts = {fact: f"<{fact}>".encode() for fact in FACTS}
    reply = ask(
        Server(write_hospital("north", policy), changes),
        Contribution(["north"], parts, examples=77, metrics=dict.fromkeys(FACTS, 1.0)),
        parts={fact: AnswerPart((fact,), optional=True) for fact in FACTS},
        metrics=AnswerPart(("settings",)),
        metric_facts={fact: fact for fact in FACTS},
    )
    assert {fact for fact in FACTS if f"<{fact}>".encode() in bytes(reply.payload)} == set(reply.metrics) == expected
    assert reply.examples == (77 if "examples" in expected else 0)
    assert set(lines("north/state/sent.jsonl")[-1]["figures"]) == expected


def test_a_required_part_that_is_withheld_stops_the_whole_answer(ask, caplog):
    content = Contribution(["north"], {"both": SECRET}, metrics={"loss": 1.0})
    declared = {"parts": {"both": AnswerPart(("settings", "statistics"))}, "metrics": AnswerPart(("settings",))}
    reply = ask(Server(write_hospital("north")), content, **declared)
    assert (reply.status, reply.metrics, SECRET in bytes(reply.payload)) == (Status.REFUSED, {}, False)
    assert logged(caplog, "part-withheld")


def test_under_secure_aggregation_nothing_that_adds_up_leaves_unmasked(ask):
    adding = AnswerPart(("loss",), adds=True, optional=True)
    content = Contribution(["a"], {"sums": {"x": torch.ones(3)}, "own": b"own"}, examples=77, metrics={"loss": 1.0})
    parts = {"sums": adding, "own": adding._replace(adds=False)}
    reply = ask(Server(write_peers()[0], BARE | SECURE | {"clients.count": 4}), content, parts=parts, metrics=adding)
    assert reply == Reply(payload=sized(b"") + sized(b"own"))


def test_a_stored_reply_is_held_against_the_policy_as_it_is_now(ask):
    file = write_hospital("north", {})
    server = Server(file, BARE)
    stored = Reply(examples=77, metrics={"loss": 1.0}, payload=sized(SECRET) + b"update")
    parts = {"training": AnswerPart(("loss",), optional=True), "answer": AnswerPart(("update",))}
    assert ask(server, stored, parts=parts, metrics=parts["training"]) == stored
    edit(file, {"policy.figures": ["examples"]})
    trimmed = Reply(examples=77, payload=sized(b"") + b"update")
    assert ask(server, stored, parts=parts, metrics=parts["training"]) == trimmed


@pytest.mark.parametrize("status", list(Status))
def test_a_query_gets_nothing_out_in_a_reply_of_its_own_making(status, ask):
    assert ask(Server(write_hospital("north")), Reply(status, 77, {"loss": 1.0}, SECRET)) == Reply()


@pytest.mark.parametrize(
    ("policy", "changes", "told"), [({}, BARE, Failure.UNKNOWN_CLASS), (STRICT, {}, Failure.OTHER)]
)
def test_a_fault_in_the_data_leaves_as_its_code_or_at_a_strict_site_as_none(policy, changes, told, ask):
    error = DataError(SECRET.decode(), Failure.UNKNOWN_CLASS)
    assert ask(Server(write_hospital("north", policy), changes), error) == Reply.failed(told)


def replies_built_in(source):
    """The lines that make a `Reply`, encode one that was read, or frame bytes. Only reading a reply is harmless."""
    nodes = list(ast.walk(ast.parse(source)))
    annotations = [getattr(node, key, None) for node in nodes for key in ("annotation", "returns")]
    harmless = {inner for each in annotations if each for inner in ast.walk(each)}
    harmless |= {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "decode"}

    def names_in(node):
        return {getattr(inner, "id", None) or getattr(inner, "attr", None) for inner in ast.walk(node)} - {None}

    holders = {"Reply", "content"}  # an `Answer` may hold a stored reply as its content
    for node in nodes:
        if isinstance(node, ast.arg) and node.annotation and "Reply" in names_in(node.annotation):
            holders.add(node.arg)
        if isinstance(node, ast.Assign | ast.NamedExpr) and "Reply" in names_in(node.value):
            holders |= names_in(node.targets[0] if isinstance(node, ast.Assign) else node.target) - {"self"}

    def is_violation(node):
        match node:
            case ast.Name(id="Reply" | "seal") | ast.Attribute(attr="Reply" | "seal"):
                return node not in harmless
            case ast.alias(name="Reply" | "seal"):
                return node.asname is not None
            case ast.Attribute(attr="encode"):
                return bool(names_in(node.value) & holders)
        return False

    return sorted({node.lineno for node in nodes if is_violation(node)})


def test_in_a_sites_code_only_the_gate_builds_a_reply():
    package = ROOT / "umbel"
    folders = ("client", "queries", "privacy", "training")
    files = [package / "assembly.py", *(path for folder in folders for path in (package / folder).rglob("*.py"))]
    assert [path for path in files if replies_built_in(path.read_text())] == [package / "client/gate.py"]


@pytest.mark.parametrize(
    "planted",
    [
        "raw = Reply(payload=rows).encode()",
        "answer = Answer(Reply(payload=rows))",
        "raw = Reply.problem(Status.FAILED, str(error))",
        "raw = frames.Reply(payload=rows)",
        "raw = seal(Status.OK, [rows], version=2)",
        "raw = replace(Reply.decode(raw), payload=rows).encode()",
        "stored = Reply.decode(raw); raw = stored.encode(rows)",
        "raw = answer.content.encode(rows)",
        "def resend(given: Reply): return given.encode(rows)",
        "from umbel.common.wire.frames import Reply as Message",
    ],
)
def test_that_check_finds_a_planted_reply(planted):
    source = (ROOT / "umbel/client/runtime.py").read_text()
    assert replies_built_in(source + planted) == [source.count("\n") + 1]
