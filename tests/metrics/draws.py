"""Made-up predictions with a known truth, and the two rounds in which sites pool their metrics."""

import numpy as np
import torch

import umbel
from umbel.data.tables.preprocessing import Encoding
from umbel.metrics import pooled_intervals, pooled_metrics
from umbel.tasks.tabular.outcomes.regression import Regression
from umbel.tasks.tabular.survival import survival_scores


def added(parts):
    totals = {}
    for part in parts:
        for name, value in part.items():
            totals[name] = totals[name] + value if name in totals else value
    return totals


def pooled(sites, task=None):
    """Return the pooled metrics and intervals of pairs of a site's scores and its examples' patients."""
    sums = added(scores.sums() for scores, _ in sites)
    spreads = added(scores.spread_sums(sums, patients) for scores, patients in sites)
    return pooled_metrics(task, sums), pooled_intervals(task, sums, spreads)


def alike(random, count, rows):
    """Return standard normal numbers, of which each patient's `rows` have a correlation of 0.8."""
    return np.repeat(random.normal(size=count), rows) * 0.8**0.5 + random.normal(size=count * rows) * 0.2**0.5


def binary(random, count, rows, share=0.3, threshold=0.7):
    labels = np.repeat(random.random(count) < share, rows)
    logits = 1.4 * (alike(random, count, rows) + 1.4 * labels - threshold)
    return umbel.classification_metrics(torch.from_numpy(logits), torch.from_numpy(labels))


def rare(random, count, rows):
    """Ten events in 300 patients, with a threshold that finds most of them."""
    return binary(random, count, rows, share=1 / 30)


def rare_calibrated(random, count, rows):
    """Ten events in 300 patients, with true risks, so that the events make most of the loss."""
    return binary(random, count, rows, share=1 / 30, threshold=0.7 + np.log(29) / 1.4)


def four_classes(random, count, rows):
    labels = np.repeat(random.integers(4, size=count), rows)
    logits = np.stack([alike(random, count, rows) for _ in range(4)], 1) + 1.2 * np.eye(4)[labels]
    return umbel.classification_metrics(torch.from_numpy(logits), torch.from_numpy(labels))


def regression(random, count, rows):
    guesses = alike(random, count, rows)
    targets = guesses + 0.8 * alike(random, count, rows)
    outcome = Regression(Encoding(name="level", mean=50.0, scale=3.0))
    return outcome.metrics(torch.from_numpy(guesses)[:, None], torch.from_numpy(targets))


def survival(random, count, rows, follow_up=1.0):
    risks = np.repeat(random.normal(size=count), rows)
    times = np.repeat(random.exponential(size=count), rows) / np.exp(0.8 * risks)
    return survival_scores(risks, np.minimum(times, follow_up), (times < follow_up).astype(float))


def rare_survival(random, count, rows):
    """About ten events in 300 patients."""
    return survival(random, count, rows, follow_up=0.025)


def coverage(draw, rows, patients=300, draws=500):
    """Return for each metric the share of its intervals that cover the truth, and the number of those intervals."""
    random = np.random.default_rng(0)
    truth = pooled_metrics(None, draw(random, 400_000, 1).sums())
    covered = {}
    for _ in range(draws):
        sites = [(draw(random, patients, rows), np.arange(patients * rows) // rows)]
        for name, (low, high) in pooled(sites)[1].items():
            covered.setdefault(name, []).append(low <= truth[name] <= high)
    return {name: (float(np.mean(hits)), len(hits)) for name, hits in covered.items()}
