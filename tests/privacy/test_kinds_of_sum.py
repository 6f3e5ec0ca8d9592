"""A sum among all the sites and a cohort's sum share one protocol. A server that lies can't mix the two up."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.support.errors import raises
from tests.support.runs import blobs
from tests.support.secure import NAMES, SECURE, Liar, write_peers
from umbel.client.masking import Masks
from umbel.common.config.plans import read_plan
from umbel.common.config.schema import Config
from umbel.common.wire.broadcast import Broadcast
from umbel.common.wire.frames import AMONG_ALL, NO_TOKEN, Action, Status
from umbel.common.wire.tensors import encode_outline
from umbel.privacy.secure_sum.collector import Collector
from umbel.privacy.secure_sum.masks import Block, Residues
from umbel.privacy.secure_sum.messages import encode_round_keys
from umbel.privacy.secure_sum.participant import InputRequest
from umbel.privacy.secure_sum.thresholds import Thresholds
from umbel.server.sites.downlink import whole_model

FIVE = [*NAMES, "e"]
OF_THREE = {"clients.per_round": 3, "secure_aggregation.threshold": 3}  # among all five, the threshold is 4


def ask_round_keys(liar, *, among_all, threshold, number=1, names=None):
    """Begin an attempt of one kind, and return the replies."""
    keys = [liar.signed_keys[name] for name in names or liar.files]
    liar.collector = Collector(replace(liar.attempt(number, keys), threshold=threshold))
    instruction = liar.instruction(Action.ROUND_KEYS, model=AMONG_ALL if among_all else NO_TOKEN)
    replies = {each.name: liar.send(each.name, instruction, liar.collector.attempt.encode()) for each in keys}
    for name, reply in replies.items():
        if reply.status is Status.OK:
            liar.collector.take_round_keys(name, reply.payload)
    return replies


def score_sums(liar):
    """Return an instruction to add a sum that no task has, so that each site adds zeros, and its body."""
    layout, weights = liar.context.layout, liar.context.initial
    outline = encode_outline({"test/none": torch.zeros(2, dtype=torch.int64)})
    inner = Broadcast(model=layout.digest(weights), epoch=0, parts=outline)
    keys = encode_round_keys(liar.collector.round_keys)
    outer = Broadcast(model=inner.digest, epoch=liar.collector.attempt.number, parts=keys)
    return liar.instruction(Action.SCORE_SUMS, model=outer.digest), outer.wrap(inner.wrap(whole_model(layout, weights)))


def assert_violation(reply, code):
    assert (reply.status, f" {code}: " in reply.reason) == (Status.REFUSED, True), reply.reason


def test_round_keys_for_one_kind_of_sum_mask_no_input_of_the_other():
    liar = Liar(write_peers(names=FIVE), OF_THREE)
    ask_round_keys(liar, among_all=False, threshold=3, names=FIVE[:3])
    assert_violation(liar.send("a", *score_sums(liar)), "wrong-attempt")
    ask_round_keys(liar, among_all=True, threshold=4, number=2)
    assert_violation(liar.send("a", *liar.training()), "wrong-attempt")


def test_neither_kind_of_sum_gets_the_others_threshold():
    liar = Liar(write_peers(names=FIVE), OF_THREE)
    assert_violation(ask_round_keys(liar, among_all=True, threshold=3, names=FIVE[:3])["a"], "unsafe-threshold")
    assert_violation(ask_round_keys(liar, among_all=False, threshold=4)["a"], "unsafe-threshold")


@pytest.mark.parametrize("among_all", [False, True])
def test_the_two_kinds_share_one_series_of_attempt_numbers(among_all):
    liar = Liar(write_peers(names=FIVE), OF_THREE)
    kinds = {False: {"threshold": 3, "names": FIVE[:3]}, True: {"threshold": 4}}
    assert ask_round_keys(liar, among_all=among_all, number=2, **kinds[among_all])["a"].status is Status.OK
    for number in (1, 2):
        replies = ask_round_keys(liar, among_all=not among_all, number=number, **kinds[not among_all])
        assert_violation(replies["a"], "old-attempt")


def test_round_keys_that_have_masked_an_update_mask_no_scores_even_where_the_thresholds_are_alike():
    liar = Liar(write_peers())
    liar.round_keys()
    liar.inputs(["a"])
    assert_violation(liar.send("a", *score_sums(liar)), "second-input")


def test_masks_cancel_only_between_sites_that_were_asked_the_same_query():
    """Peers that add zeros to a sum of scores would otherwise take the masks off one site's update."""
    liar = Liar(write_peers())
    liar.round_keys()
    attempt, round_keys = liar.collector.attempt, liar.collector.round_keys
    blocks = [Block(64, 64)]

    def masked(name, action):
        masks = Masks(read_plan(liar.plan), liar.sites[name].settings)
        with masks.participant(name, among_all=action is not Action.TRAIN) as participant:
            request = InputRequest(liar.instruction(action), attempt.number, round_keys, [b"one body for both"])
            return participant.mask(request, Residues(blocks))

    def total(actions):
        liar.collector.expect_inputs([b"one body for both"], blocks)
        for name, action in zip(NAMES, actions, strict=True):
            liar.collector.take_input(name, masked(name, action))
        liar.agreement(NAMES)
        return liar.total(NAMES)[0]

    assert not total([Action.TRAIN] * 4).any()
    liar.round_keys(2)
    attempt, round_keys = liar.collector.attempt, liar.collector.round_keys
    with raises("bad-survivors-signature"):
        total([Action.TRAIN, *[Action.SCORE_SUMS] * 3])


def test_a_sum_among_all_bears_any_colluders_that_the_cohorts_sum_bears():
    """So a site that has admitted the run's thresholds is as safe in either kind of sum, and refuses neither."""
    plain = Config.model_validate(blobs(SECURE))
    for count, cohort, threshold, colluders, adversary in itertools.product(
        range(3, 14), range(3, 14), range(2, 14), range(12), ("lying", "curious")
    ):
        keys = {"threshold": threshold, "colluders": 0, "adversary": adversary}
        clients = plain.clients.model_copy(update={"count": count, "per_round": cohort})
        secure = plain.secure_aggregation.model_copy(update=keys)
        config = plain.model_copy(update={"clients": clients, "secure_aggregation": secure})
        if cohort <= count and not Thresholds.of(config).assuming(colluders).flaw():
            of_all = Thresholds.of(config, among_all=True).assuming(colluders)
            assert (of_all.sites, of_all.flaw(), of_all.threshold >= threshold) == (count, "", True)


def test_round_keys_among_all_admit_no_more_sites_than_the_runs_own_colluders_allow():
    """With 3 colluders, two groups of 5 could be made of 7 sites. A site that assumes only 1 would not notice."""
    policy = {"secure_aggregation": True, "roster_path": "../roster.toml", "colluders": 1}
    keys = {"clients.count": 6, "clients.per_round": 5, "secure_aggregation.threshold": 5}
    liar = Liar(write_peers(policy, list("abcdefg")), keys | {"secure_aggregation.colluders": 3})
    assert_violation(ask_round_keys(liar, among_all=True, threshold=5)["a"], "unsafe-threshold")
