"""The algorithms that give each site a model of its own."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import umbel
from tests.support.errors import logged, raises
from tests.support.hospitals import submit, write_hospital, write_patients
from tests.support.quadratics import point, run_quadratics
from tests.support.runs import CLIENT_DP, PROVIDER_DP, SEEDED, same_bits, simulate, simulate_through, traffic, weights
from tests.support.states import site_state
from tests.support.tasks import Blobs
from umbel.training.step import Step

TIED = {"task.model": "tied", "train.weight_decay": 0.1, "train.momentum": 0.9}


@pytest.mark.parametrize(
    "changes",
    [TIED, {"task.model": "dropout"}, {"task.name": "tests.support.tasks:Stackable"}, PROVIDER_DP | SEEDED],
    ids=["buffers", "dropout", "stacked", "provider"],
)
def test_dittos_global_model_is_fedavgs_bit_for_bit(changes):
    assert same_bits(weights(simulate(changes | {"algorithm.name": "ditto"}).folder), weights(simulate(changes).folder))


def test_dittos_personal_model_goes_on_from_round_to_round_and_is_pulled_to_the_model_received():
    def personal(run):
        return float(site_state(run, "1").personal["vector"])

    assert personal(run_quadratics("ditto", 3, {"algorithm.pull": 0, "train.steps": 1})) == pytest.approx(1 - 0.6**3)
    first = run_quadratics("ditto", 1, {"algorithm.pull": 2, "train.steps": 60})
    assert personal(first) == pytest.approx((4 * 1 + 2 * 0) / 6)
    settled = run_quadratics("ditto", 30, {"algorithm.pull": 2})
    assert personal(settled) == pytest.approx((4 * 1 + 2 * point(settled)) / 6)


@pytest.mark.parametrize("name", ["fedper", "fedrep"])
def test_an_empty_head_is_fedavg(name):
    ours = simulate(TIED | {"algorithm.name": name, "algorithm.head": []})
    assert same_bits(weights(ours.folder), weights(simulate(TIED).folder))


def test_fedper_at_a_lone_site_is_ordinary_training():
    ours, plain = (simulate({"algorithm.name": name, "clients.count": 1}) for name in ("fedper", "fedavg"))
    torch.testing.assert_close(weights(umbel.export(ours, site="site-0")), weights(plain.folder), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["fedper", "fedrep"])
def test_no_head_travels_and_the_server_does_not_score_what_it_lacks(name, caplog):
    result = simulate({"algorithm.name": name, "clients.holdout": 0.3, "evaluate.every": 0})
    body = 4 * (12 * 16 + 16)
    assert max(int(row["bytes"]) for row in traffic(result.folder)) < body + 100 < body + 4 * (16 * 3 + 3)
    heads = [site_state(result.folder, f"site-{number}").site_only[0] for number in (0, 1)]
    assert not torch.equal(*heads)
    assert ("site_test_accuracy" in result.metrics[-1], "test_accuracy" in result.metrics[-1]) == (True, False)
    with raises("needs-site", "--site"):
        umbel.evaluate(result)
    assert umbel.evaluate(result, site="site-0")["test_accuracy"] > 0.7
    umbel.export(result)
    assert logged(caplog, "partly-untrained")


def test_fedreps_frozen_part_keeps_its_bits_through_its_phase(monkeypatch):
    seen, take = [], Step._take

    def watched(step):
        before = {name: value.clone() for name, value in step._context.model.state_dict().items()}
        take(step)
        after = step._context.model.state_dict()
        seen.append(
            (
                {name for name in after if not torch.equal(before[name], after[name])},
                int(after["norm.num_batches_tracked"]),
            )
        )

    monkeypatch.setattr(Step, "_take", watched)
    monkeypatch.setattr("umbel.api.runs.try_out", None)
    simulate(TIED | {"algorithm.name": "fedrep", "rounds": 1, "clients.count": 1, "train.batch_size": 120})
    head = {"head.weight", "head.bias"}
    assert seen[:4] == [(head, 0)] * 4
    assert [(bool(changed), changed & head, count) for changed, count in seen[4:]] == [
        (True, set(), 1),
        (True, set(), 2),
    ]


class Shifted(Blobs):
    """Each clinic's inputs have another offset, and BatchNorm sits in a Sequential under no telling name."""

    def build_model(self):
        return nn.Sequential(nn.Sequential(nn.BatchNorm1d(12)), nn.Linear(12, 3))

    def load(self, split):
        data = super().load(split)
        inputs, labels, owners = data.examples.tensors
        return umbel.Data(TensorDataset(inputs + 10 * (owners % 3)[:, None], labels, owners), sites=data.sites)


@pytest.mark.parametrize("privacy", [{}, CLIENT_DP], ids=["plain", "client"])
def test_fedbn_keeps_each_sites_statistics_and_sends_only_the_rest(privacy):
    sent = []
    changes = {"task.name": Shifted, "clients.partition": "natural", "clients.count": 3, "algorithm.name": "fedbn"}
    run = simulate_through(
        lambda site, number, raw: sent.append(len(raw)) or raw, changes | privacy | {"train.epochs": 5}
    )
    means = [weights(umbel.export(run.path, site=f"clinic {number}"))["0.0.running_mean"].mean() for number in range(3)]
    assert [float(mean - means[0]) for mean in means] == pytest.approx([0, 10, 20], abs=0.5)
    assert 4 * (12 * 3 + 3) < max(sent) < 4 * (12 * 3 + 3) + 48


def test_fedbn_without_batchnorm_says_that_it_is_fedavg(caplog):
    assert same_bits(weights(simulate({"algorithm.name": "fedbn"}).folder), weights(simulate().folder))
    assert logged(caplog, "nothing-personal")


def test_a_head_that_the_model_lacks_is_named():
    with raises("unknown-module", "head"):
        simulate(TIED | {"algorithm.name": "fedper", "algorithm.head": ["haed"]})


@pytest.mark.parametrize("name", ["ditto", "fedper"])
def test_a_real_site_can_use_its_own_model(name):
    file = write_hospital("north", {})
    submit([file], {"algorithm.name": name, "privacy.unit": "none", "train.steps": 30})
    (folder,) = file.parent.glob("state/personal/*/north")
    assert umbel.evaluate(folder)["test_accuracy"] == 1


def test_a_strict_site_never_scores_its_personal_model():
    def scores(name):
        file = write_hospital(name, {"unit": "provider", "epsilon": 50.0, "figures": ["evaluation"]}, {"a": 4, "b": 4})
        write_patients(f"{name}/held", {"c": 4, "d": 4})
        (file.parent / "held/train").rename(file.parent / "data/test")
        still = {"privacy.clip": 1e-9, "evaluate.sites": True, "algorithm.name": name}
        return submit([file], still).metrics()[-1]["site_test_mean_loss"]  # a strict site sends no sums

    assert scores("ditto") == pytest.approx(scores("fedavg"), abs=1e-6)


def test_a_run_in_which_nobody_can_score_says_so(caplog):
    simulate({"algorithm.name": "fedper"})
    assert logged(caplog, "own-models-unscored")
