"""Each label's pooled AUROC is scikit-learn's, and its interval is that of a two-class model on the known labels."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from umbel.metrics import classification_metrics, pooled_intervals, pooled_metrics
from umbel.metrics.scores import multi_label_metrics
from umbel.tasks.image import ImageTask


def draw(count, scale):
    generator = np.random.default_rng(0)
    labels = (generator.random((600, count)) < 0.2).astype(int)
    logits = scale * (generator.normal(size=labels.shape) + labels) - 2
    labels[generator.random(labels.shape) < 0.2] = -1
    return torch.tensor(logits), torch.tensor(labels)


def added(sums):
    return {name: sum(each[name] for each in sums) for name in sums[0]}


@pytest.mark.parametrize(("count", "scale"), [(3, 1), (14, 0.01), (14, 5), (40, 2)])
def test_the_sites_sums_give_the_metrics_of_all_their_examples(count, scale):
    logits, labels = draw(count, scale)
    names = ["Erguß/链", "x" * 200, *map(str, range(count - 2))]
    sites = [multi_label_metrics(*part, names) for part in zip(logits.chunk(3), labels.chunk(3), strict=True)]
    pooled = pooled_metrics(ImageTask(), added([each.sums() for each in sites]))
    areas = [roc_auc_score(own[own >= 0], scores[own >= 0]) for scores, own in zip(logits.T, labels.T, strict=True)]
    expected = [log_loss(labels[labels >= 0], logits.sigmoid()[labels >= 0]), np.mean(areas), *areas]
    assert list(pooled)[:4] == ["loss", "auroc", "auroc_Erguß/链", "auroc_label 2"]
    assert list(pooled.values()) == pytest.approx(expected, abs=0.002)
    assert list(multi_label_metrics(logits, labels, names).values()) == pytest.approx(expected)


def test_a_labels_interval_is_that_of_a_classifier_of_the_examples_that_have_it_known():
    def intervals(scores, count):
        return pooled_intervals(ImageTask(), scores.sums(), scores.spread_sums(scores.sums(), np.arange(count)))

    logits, labels = draw(2, 1)
    known = labels[:, 0] >= 0
    alone = intervals(classification_metrics(logits[known, :1], labels[known, 0]), int(known.sum()))
    found = intervals(multi_label_metrics(logits, labels, ["a", "b"]), len(labels))
    assert found["auroc_a"] == pytest.approx(alone["auroc"], abs=0.001)
    assert np.ptp(found["auroc"]) < np.ptp(found["auroc_a"])
