"""Paired differences equal DeLong's test, and their intervals hold their level. Curves equal scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve as reference_roc

import umbel
from tests.metrics.draws import added, alike
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics.classification import binary_histogram
from umbel.metrics.curves import calibration_curve, roc_curve, youden_threshold
from umbel.metrics.differences import paired_differences, paired_spreads
from umbel.metrics.scores import finished
from umbel.metrics.small_cells import CellRule
from umbel.metrics.terms import as_arrays
from umbel.tasks.tabular.outcomes.regression import Regression
from umbel.tasks.tabular.survival import survival_scores


def scored(logits, labels):
    return umbel.classification_metrics(torch.from_numpy(logits), torch.from_numpy(labels))


def two_logits(random, count, rows, share):
    labels = np.repeat(random.random(count) < share, rows)
    first = 1.4 * (alike(random, count, rows) + 1.4 * labels - 0.7)
    return first, 0.6 * first + 0.8 * alike(random, count, rows), labels


def classifiers(random, count, rows, share=0.3):
    first, second, labels = two_logits(random, count, rows, share)
    return scored(first, labels), scored(second, labels)


def rare(random, count, rows):
    return classifiers(random, count, rows, share=1 / 30)


def regressions(random, count, rows):
    guesses = alike(random, count, rows)
    targets = torch.from_numpy(guesses + 0.8 * alike(random, count, rows))
    outcome = Regression(Encoding(name="level"))
    worse = guesses + 0.4 * alike(random, count, rows)
    return tuple(outcome.metrics(torch.from_numpy(each)[:, None], targets) for each in (guesses, worse))


def hazards(random, count, rows):
    risks = random.normal(size=count)
    times = random.exponential(size=count) / np.exp(0.8 * risks)
    events = (times < 1).astype(float)
    return tuple(
        survival_scores(each, np.minimum(times, 1), events) for each in (risks, risks + random.normal(size=count))
    )


def differences(sites):
    """`sites` has each site's pair of scores, and its examples' patients."""
    pooled = tuple(added(pair[place].sums() for pair, _ in sites) for place in (0, 1))
    spreads = added(paired_spreads(pair, None, pooled, np.arange(len(own)), own) for pair, own in sites)
    return paired_differences(pooled, spreads).metrics


def test_the_aurocs_difference_over_three_sites_has_delongs_error():
    first, second, labels = two_logits(np.random.default_rng(0), 1500, 1, 0.3)
    parts = np.split(np.arange(1500), [200, 900])
    found = differences([((scored(first[at], labels[at]), scored(second[at], labels[at])), at) for at in parts])[
        "auroc"
    ]
    wins = [(each[labels, None] > each[~labels]).astype(float) for each in (first, second)]
    gaps = wins[0] - wins[1]
    error = np.sqrt(gaps.mean(1).var(ddof=1) / labels.sum() + gaps.mean(0).var(ddof=1) / (~labels).sum())
    assert found.difference == pytest.approx(gaps.mean(), abs=2e-4)
    assert (found.high - found.low) / 2 == pytest.approx(1.96 * error, rel=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("draw", "rows"), [(classifiers, 4), (rare, 1), (regressions, 4), (hazards, 1)])
def test_paired_intervals_hold_their_level(draw, rows):
    random = np.random.default_rng(0)
    first, second = (finished(each.sums()) for each in draw(random, 200_000, 1))
    covered = {}
    for _ in range(500):
        for name, each in differences([(draw(random, 300, rows), np.arange(300 * rows) // rows)]).items():
            if each.low is not None:
                covered.setdefault(name, []).append(each.low <= first[name] - second[name] <= each.high)
    shares = {name: (round(float(np.mean(hits)), 3), len(hits)) for name, hits in covered.items()}
    print(shares)
    if draw is rare:  # the models part on two or three of the ten events, which makes these intervals too wide
        assert min(shares.pop(name)[0] for name in ("sensitivity", "ppv", "npv")) >= 0.92
    assert shares
    assert {name: share for name, (share, _) in shares.items() if not 0.92 <= share <= 0.98} == {}


def test_a_site_notices_when_two_models_decide_differently_for_a_few_patients():
    logits, other, labels = two_logits(np.random.default_rng(0), 400, 1, 0.5)
    rule = CellRule(np.arange(400), 5)
    terms = scored(logits, labels).terms
    assert terms.few_decisions_differ(scored(logits * np.where(np.arange(400) == 7, -1, 1), labels).terms, rule)
    assert not terms.few_decisions_differ(scored(other, labels).terms, rule)
    assert not terms.few_decisions_differ(terms, rule)


@pytest.mark.parametrize("shift", [0, -4])
def test_curves_and_youdens_threshold_from_the_histogram_are_those_of_the_scores(shift):
    random = np.random.default_rng(1)
    logits = random.normal(shift, 1.3, 5000)
    risks = 1 / (1 + np.exp(-logits))
    labels = random.random(5000) < risks
    histogram = binary_histogram(as_arrays(scored(logits, labels).sums()))
    across, up, _ = reference_roc(labels, risks, drop_intermediate=False)
    for point in roc_curve(histogram):
        assert np.hypot(across - point[0], up - point[1]).min() < 1e-5
    flagged = risks > youden_threshold(histogram)
    assert flagged[labels].mean() - flagged[~labels].mean() == pytest.approx((up - across).max(), abs=0.003)
    for group, rows in zip(calibration_curve(histogram, independent=True), np.split(risks.argsort(), 10), strict=True):
        assert (group.predicted, group.observed) == pytest.approx((risks[rows].mean(), labels[rows].mean()), abs=0.01)
        assert group.low <= group.observed <= group.high
    assert youden_threshold(binary_histogram(as_arrays(scored(0 * logits, labels).sums()))) is None
