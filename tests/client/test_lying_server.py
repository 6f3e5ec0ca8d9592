"""Real sites with a pinned roster, against a server that lies in a secure sum."""

import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from scipy.stats import chisquare

import umbel
from tests.support.errors import raises
from tests.support.hospitals import STRICT, Server, edit, submit
from tests.support.runs import lines, same_bits, weights
from tests.support.secure import DEMANDS, DISTRIBUTED, NAMES, SECURE, Liar, write_peers
from umbel.client.settings import read_site_file
from umbel.common.failures import Failure
from umbel.common.model.layout import Weights
from umbel.common.storage.state import load_state
from umbel.common.wire.frames import Action, Status
from umbel.privacy.ledger import Ledger
from umbel.privacy.secure_sum import shamir
from umbel.privacy.secure_sum.fixed_point import blocks_for
from umbel.privacy.secure_sum.keys import own_identity, public_bytes
from umbel.privacy.secure_sum.masks import Residues
from umbel.privacy.secure_sum.messages import Survivors
from umbel.privacy.secure_sum.numbers import Format, read_total
from umbel.privacy.secure_sum.roster import IdentityRoster

PLAIN = {"privacy.unit": "none", **SECURE}
PROVIDERS = {"privacy.unit": "provider", "privacy.clip": 0.5, "privacy.noise_multiplier": 2.0} | DISTRIBUTED
PROVIDERS |= {"privacy.sample_rate": 0.5, "privacy.providers_per_round": 4}


@pytest.fixture(params=[False, True], ids=["running", "restarted"])
def liar(request):
    return Liar(write_peers(), restarts=request.param)


def assert_refused(reply, words):
    assert (reply.status, words in reply.reason) == (Status.REFUSED, True), reply.reason


def assert_violation(reply, code, *names):
    for words in (f" {code}: ", *names):
        assert_refused(reply, words)


def colluders_key(name):
    return own_identity(Path(name, "state"), name)


def signed_keys(liar, name, key, **fields):
    signed = liar.signed_keys[name]._replace(identity=public_bytes(key), **fields)
    return signed._replace(signature=key.sign(signed.statement(liar.scope)))


def signed_round_keys(liar, name, mask_key):
    index = NAMES.index(name)
    keys = liar.collector.round_keys[index]._replace(mask_key=mask_key)
    statement = liar.collector.attempt.kit_statement(index, keys)
    return {index: keys._replace(signature=colluders_key(name).sign(statement))}


def unmasking(liar, name, **changes):
    honest = Survivors.decode(liar.collector.to_unmask(name))
    return liar.send(name, liar.instruction(Action.UNMASK), honest._replace(**changes).encode())


def agreeing(liar, name, indices):
    return liar.send(name, liar.instruction(Action.AGREE), Survivors(liar.collector.attempt.number, indices).encode())


def test_an_honest_server_gets_the_sum_and_a_repeat_of_any_step_the_same_bytes(liar):
    steps = []
    liar.round_keys()
    steps.append((liar.instruction(Action.ROUND_KEYS), liar.collector.attempt.encode()))
    liar.inputs(["a", "b", "c"])
    steps.append(liar.training())
    liar.agreement()
    steps.append((liar.instruction(Action.AGREE), liar.collector.to_agree("a")))
    steps.append((liar.instruction(Action.UNMASK), liar.collector.to_unmask("a")))
    before = [liar.good("a", *step) for step in steps[:3]]
    total = read_total(liar.total())
    assert (total.wrapped, float(total.others[0])) == (False, 3 * 24)
    after = [liar.good("a", *step) for step in [*steps, steps[3]]]
    assert (after[:3], after[3]) == (before, after[4])
    assert after[1] == liar.masked["a"]


def test_a_bad_cohort_is_refused(liar):
    a, b, c, d = liar.signed_keys.values()
    cohorts = {
        "bad-keys-signature": [a, b, c, d._replace(channel=bytes(range(32)))],
        "not-in-roster": [a, b, c, signed_keys(liar, "d", Ed25519PrivateKey.generate())],
        "repeated-name": [a, b, b, c],
        "repeated-key": [a, b, c, signed_keys(liar, "d", colluders_key("d"), channel=c.channel)],
        "degenerate-key": [a, b, c, signed_keys(liar, "d", colluders_key("d"), channel=bytes(32))],
        "unsafe-threshold": [a, b],
        "bad-cohort": [b, c, d],
    }
    for code, sites in cohorts.items():
        assert_violation(liar.send("a", liar.instruction(Action.ROUND_KEYS), liar.attempt(1, sites).encode()), code)
    liar.round_keys()


def test_signed_keys_from_another_run_are_refused(liar):
    other = Liar(liar.files.values(), run="1" * 16)
    signed = [*list(liar.signed_keys.values())[:3], other.signed_keys["d"]]
    assert_violation(
        liar.send("a", liar.instruction(Action.ROUND_KEYS), liar.attempt(1, signed).encode()), "bad-keys-signature"
    )


def test_an_attempt_must_be_past_the_last(liar):
    liar.round_keys(5)
    fewer = list(liar.signed_keys.values())[:3]
    for attempt in (liar.attempt(4), liar.attempt(5, fewer)):
        assert_violation(liar.send("a", liar.instruction(Action.ROUND_KEYS), attempt.encode()), "old-attempt")
    assert_violation(
        liar.send("a", liar.instruction(Action.ROUND_KEYS, round=2), liar.attempt(5).encode()), "old-attempt"
    )
    stale = liar.training()
    liar.round_keys(6)
    assert_violation(liar.send("a", *stale), "wrong-attempt", "attempt 6")


def test_bad_round_keys_are_refused(liar):
    liar.round_keys(1)
    old = liar.collector.round_keys
    liar.round_keys(2)
    keys = liar.collector.round_keys
    lies = [
        ("below-threshold", {index: keys[index] for index in (0, 1)}),
        ("bad-round-keys-signature", keys | {3: keys[3]._replace(mask_key=bytes(range(32)))}),
        ("bad-round-keys-signature", keys | {3: old[3]}),
        ("unknown-site", keys | {4: old[3]}),
        ("own-keys-missing", {index: keys[index] for index in (1, 2, 3)}),
        ("repeated-mask-key", keys | signed_round_keys(liar, "d", keys[1].mask_key)),
        ("degenerate-key", keys | signed_round_keys(liar, "d", bytes(32))),
    ]
    for code, shown in lies:
        assert_violation(liar.send("a", *liar.training(round_keys=shown)), code)
    assert_violation(liar.send("a", *liar.training(round=2)), "wrong-attempt", "round 1")


def test_a_site_gives_one_input_under_its_round_keys(liar):
    liar.round_keys()
    liar.inputs()
    first = liar.context.initial
    others = [
        {"weights": Weights(first.vector * 2, first.buffers)},
        {"used": Format(32, 1.0)},
        {"round_keys": {index: liar.collector.round_keys[index] for index in (0, 1, 2)}},
        {"accepted": bytes(range(16))},
    ]
    for other in others:
        assert_violation(liar.send("a", *liar.training(**other)), "second-input")


def test_a_site_that_has_lost_its_reply_and_would_now_make_another_sends_nothing():
    liar = Liar(write_peers(), restarts=True)
    liar.round_keys()
    liar.inputs()
    shutil.rmtree(Path("a/state/runs", "0" * 16, "a"))
    assert liar.good("a", *liar.training()) == liar.masked["a"]
    shutil.rmtree(Path("a/state/runs", "0" * 16, "a"))
    next(Path("a/data").rglob("*.png")).unlink()
    reply = liar.send("a", *liar.training())
    assert reply.failure is Failure.UNREPEATABLE


def test_a_bad_list_of_survivors_is_refused(liar):
    liar.round_keys(names=["a", "b", "c"])
    assert_violation(agreeing(liar, "a", [0, 1, 2]), "no-input")
    liar.inputs(["a", "b", "c"])
    lists = {
        "below-threshold": [0, 1],
        "not-a-survivor": [1, 2, 3],
        "unknown-survivor": [0, 1, 3],
        "unordered-list": [0, 1, 1],
    }
    for code, indices in lists.items():
        assert_violation(agreeing(liar, "a", indices), code)


def test_no_site_gives_both_shares_of_a_peer(liar):
    liar.round_keys()
    liar.inputs()
    assert_violation(unmasking(liar, "a"), "survivors-not-signed")
    liar.agreement()
    assert_violation(agreeing(liar, "a", [0, 1, 2]), "second-survivors-list")
    assert_violation(unmasking(liar, "a", indices=[0, 1, 2]), "second-survivors-list")
    assert unmasking(liar, "a").status is Status.OK
    assert_violation(unmasking(liar, "a", indices=[0, 1, 2]), "second-survivors-list")


def test_a_server_that_tells_sites_different_lists_gets_at_most_one_secret_of_each():
    """It wants b's seed from one group and b's mask key from the other. Site d colludes, and signs both lists."""
    liar = Liar(write_peers())
    liar.round_keys()
    liar.inputs()
    told = {"a": [0, 2, 3], "b": [0, 1, 2, 3], "c": [0, 2, 3]}
    signed = {name: bytes(agreeing(liar, name, indices).payload) for name, indices in told.items()}
    attempt = liar.collector.attempt
    view = attempt.view([liar.envelope.model, liar.envelope.parts], liar.collector.round_keys)
    forged = {name: colluders_key("d").sign(attempt.survivors_statement(view, told[name])) for name in "ab"}
    without_b = {0: signed["a"], 2: signed["c"], 3: forged["a"]}
    assert unmasking(liar, "a", indices=told["a"], signatures=without_b).status is Status.OK
    with_b = {1: signed["b"], 3: forged["b"]}
    assert_violation(unmasking(liar, "b", signatures=with_b), "below-threshold", "2 signatures")
    assert_violation(unmasking(liar, "b", signatures={0: signed["a"], **with_b}), "bad-survivors-signature")


def test_sites_that_are_shown_different_models_sign_nothing_together_and_their_sum_is_noise():
    for adversary, policy in (("lying", DEMANDS), ("curious", {})):
        run = adversary.encode().hex().ljust(16, "0")
        liar = Liar(write_peers(policy), {"secure_aggregation.adversary": adversary}, run=run)
        liar.round_keys()
        first = liar.context.initial
        odd = liar.good("a", *liar.training(weights=Weights(first.vector * 0, first.buffers)))
        liar.inputs(["b", "c", "d"])
        liar.collector.take_input("a", odd)
        if adversary == "lying":
            liar.agreement()
            assert agreeing(liar, "a", [0, 1, 2, 3]).status is Status.OK
            assert_violation(unmasking(liar, "a"), "bad-survivors-signature")
        else:
            total = read_total(liar.total(NAMES))
            assert total.wrapped
            assert total.update.std() > 2**31 / 3  # 0.58 for uniform integers; a true sum is under a 1000th


@pytest.mark.parametrize("bits", [5, 32])
def test_what_the_server_gets_from_one_site_is_uniform_even_without_the_self_mask(bits):
    liar = Liar(write_peers(), {"task.hidden": [2000], "train.lr": 0.0})
    liar.format = Format(bits, 1.0)
    liar.round_keys()
    liar.inputs()
    liar.agreement()
    shares = {index: bytes(unmasking(liar, name).payload)[: shamir.SHARE_BYTES] for index, name in enumerate("abc")}
    seed = shamir.combine(shares)
    assert liar.collector.attempt.seed_hash(seed) == liar.collector.round_keys[0].seed_hash
    received = Residues.unpack(blocks_for(liar.summands.outline(liar.format)), liar.masked["a"])
    for _ in range(2):
        values = received.signed()[0]
        for shift in {0, bits - 5}:
            assert chisquare(np.bincount((values >> shift) % 32, minlength=32)).pvalue > 1e-7
        received.mask(liar.collector.attempt.self_key(seed), subtract=True)


def test_secrets_are_private_and_erased_and_no_count_or_metric_leaves_bare():
    liar = Liar(write_peers(), {"algorithm.name": "scaffold"})
    liar.round_keys()
    record = Path("a/state/runs", "0" * 16, "a.secure")
    assert {"seed", "mask_key"} <= load_state(record, version=1).keys()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (record, Path("a/state/identities/a.key"))} == {0o600}
    shutil.rmtree("a/state/runs")
    run = submit(list(liar.files.values()), PLAIN | {"algorithm.name": "scaffold"})
    (record,) = Path("a/state/runs").glob("*/a.secure")
    assert not {"seed", "mask_key", "own_share"} & load_state(record, version=1).keys()
    sent = lines("a/state/sent.jsonl")
    assert {(line["examples"] <= 1, *line["figures"]) for line in sent} == {(True,)}
    assert run.metrics()[-1]["train_loss"] > 0


def test_a_resumed_run_goes_on_from_the_last_attempt_and_the_sites_still_refuse_an_old_one():
    files = write_peers()
    run = submit(files, PLAIN | {"rounds": 1})
    submit(files, {"rounds": 2}, resume=run.path)
    assert run.status()["secure_aggregation"]["attempts"] == 2
    assert "masks off either" in run.status()["guarantee"][-2]
    assert IdentityRoster.read(Path("roster.toml")).fingerprint in (run.path / "report.html").read_text()
    run.set_status(secure_aggregation=run.status()["secure_aggregation"] | {"attempts": 0})
    with raises("too-few-sites", "old-attempt"):
        submit(files, {"rounds": 3}, resume=run.path)


@pytest.mark.parametrize(
    ("policy", "changes", "words"),
    [
        (DEMANDS, {"secure_aggregation.enabled": False}, "policy.secure_aggregation"),
        (DEMANDS, {"secure_aggregation.adversary": "curious"}, "'lying'"),
        (DEMANDS | {"min_peers": 3}, {}, "policy.min_peers"),
        (DEMANDS | {"colluders": 2}, {}, "policy.colluders"),
        (DEMANDS, {"clients.count": 5, "secure_aggregation.threshold": 3}, "policy.colluders"),
    ],
)
def test_a_policy_refuses_a_weaker_run_at_every_instruction(policy, changes, words):
    server = Server(write_peers(policy)[0], {"clients.count": 4} | PLAIN | changes)
    assert_refused(server.join(), words)
    assert server.train().status is Status.NEEDS_PLAN


def test_a_policy_that_comes_in_mid_run_stops_even_a_stored_clear_reply():
    file = write_peers({})[0]
    server = Server(file, {"privacy.unit": "none"})
    assert (server.join().status, server.train().status) == (Status.OK, Status.OK)
    edit(file, {f"policy.{key}": value for key, value in DEMANDS.items()})
    assert_refused(server.train(), "policy.secure_aggregation")


def test_in_a_secure_run_an_instruction_to_train_without_round_keys_gets_no_update():
    server = Server(write_peers()[0], {"clients.count": 4} | PLAIN)
    server.join()
    assert server.train().status is Status.FAILED


def test_a_site_with_another_roster_is_named_and_one_that_lost_its_keys_joins_again():
    files = write_peers()
    edit(files[3], {"policy.roster_path": None, "policy.secure_aggregation": None})

    def lose(record, _):
        if record["round"] == 1:
            next(Path("a/state/runs").glob("*/a.secure")).unlink()

    run = submit(files, PLAIN | {"rounds": 3}, on_round=lose)
    assert [line["clients"] for line in run.metrics()] == [3, 3, 3]
    assert [event.site for event in run.events() if "its roster is none" in event.detail] == ["d"]


@pytest.mark.parametrize(("policy", "claimed"), [(DEMANDS, 2), ({}, 1)], ids=["pinned", "listed"])
def test_a_ledger_claims_its_peers_noise_only_under_a_pinned_roster(policy, claimed):
    files = write_peers(STRICT | policy)
    run = submit(files, PROVIDERS)
    charges = lines("a/state/ledger.jsonl")
    assert [(each["honest"], each["claimed"], each["noise_multiplier"]) for each in charges] == [(2, claimed, 2.0)] * 2
    ((enforced, count),) = Ledger(read_site_file(files[0]).ledger_path("a")).enforced("provider").items()
    assert (enforced.noise_multiplier, count) == (pytest.approx(2 * (claimed / 2) ** 0.5), 2)
    text = " ".join(run.status()["guarantee"])
    assert "at most 1 site(s) collude" in text
    assert ("It holds against the server," in text, "can't be sure of all" in text) == (claimed == 2, claimed == 1)


def test_each_attempt_is_charged_and_a_refused_one_is_not():
    liar = Liar(write_peers(STRICT | DEMANDS), PROVIDERS)
    for number in (1, 2):
        liar.round_keys(number)
        assert_violation(
            liar.send("a", *liar.training(round_keys={0: liar.collector.round_keys[0]})), "below-threshold"
        )
        liar.inputs()
        liar.inputs()
    assert len(lines("a/state/ledger.jsonl")) == 2


def test_a_site_can_hold_a_total_for_itself_as_a_whole():
    files = write_peers(DEMANDS | {"unit": "client", "epsilon": 4.0})
    clients = {"privacy.unit": "client", "privacy.noise_multiplier": 2.0, "rounds": 9} | DISTRIBUTED
    with raises("too-few-sites", "policy.epsilon"):
        submit(files, clients, out="run")
    assert len(lines("run/metrics.jsonl")) == len(lines("a/state/ledger.jsonl")) == 2
    with raises("sites-missing", "privacy.unit"):
        submit(files, PROVIDERS)


def test_a_site_with_a_total_puts_no_count_into_a_sum_and_gives_no_scores():
    files = write_peers(DEMANDS | {"unit": "client", "epsilon": 20.0, "figures": ["examples"]})
    with pytest.raises(AssertionError, match="count of examples would enter the sum"):
        Liar(files, {"privacy.unit": "client"} | DISTRIBUTED, forged={"weighting": "examples"})
    edit(files[0], {"policy.figures": None})
    assert not read_site_file(files[0]).policy.allows("evaluation")


@pytest.mark.parametrize("step", [2.0**-70, 5e-324])
def test_a_step_that_is_too_fine_for_a_sites_update_shows_in_the_sum_and_not_in_its_reply(step):
    liar = Liar(write_peers())
    liar.format = Format(64, step)
    liar.round_keys()
    liar.inputs()
    liar.agreement()
    assert read_total(liar.total()).wrapped


def test_a_new_roster_at_every_site_costs_no_round_and_no_residual():
    files = write_peers()
    changes = PLAIN | {"rounds": 3, "uplink.codec": "random-k"}

    def grow(record, _):
        roster = IdentityRoster.read(path := Path("roster.toml"))
        IdentityRoster(sites=roster.sites | {"e": "ab" * 32}).write(path)

    assert same_bits(*(weights(submit(files, changes, on_round=hook).path) for hook in (None, grow)))


def test_with_a_threshold_of_two_the_last_two_sites_are_not_asked_for_a_sum_that_they_would_refuse():
    files = write_peers({}, NAMES[:3])
    changes = PLAIN | {"secure_aggregation.adversary": "curious", "rounds": 3}
    with raises("too-few-sites", "2", "3", kind=umbel.RunError):
        submit(files, changes, on_round=lambda *_: edit(files[0], {"policy.unit": "client"}))
