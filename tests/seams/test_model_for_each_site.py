"""IFCA and APFL as a user's algorithms, which pick the weights that a site trains from and is scored with."""

import pytest
import torch

import umbel
from tests.support.errors import raises
from tests.support.hospitals import edit, submit, write_hospital
from tests.support.quadratics import point, run_quadratics, server_state
from tests.support.runs import PROVIDER_DP, flat, lines, simulate, weights
from tests.support.seams import assert_resumes, column, example, variant
from tests.support.secure import SECURE
from umbel.api.result import result_of
from umbel.common.seeding import seeded_globals
from umbel.server.folder import RunFolder

IFCA = "ifca:Ifca"
CURVATURES, CENTRES, SIZES = [1, 2, 1, 3, 2], [-3.0, -2.0, 2.0, 3.0, 4.0], [20, 10, 10, 30, 20]
SITES = {"task.curvatures": CURVATURES, "task.centres": CENTRES, "task.sizes": SIZES, "clients.holdout": 0.4}
RICH = {"task.model": "tied", "clients.partition": "dirichlet", "clients.holdout": 0.3, "clients.count": 4}


@pytest.fixture
def ifca(monkeypatch):
    return example("own-algorithm.md", IFCA, monkeypatch) | {"algorithm.name": IFCA}


def loss(site, y):
    return CURVATURES[site] / 2 * (y - CENTRES[site]) ** 2


def gradient(site, y):
    return CURVATURES[site] * (y - CENTRES[site])


def mean(values):
    """Return the mean of a dict from sites to numbers, weighted by the sites' sizes."""
    return sum(SIZES[site] * value for site, value in values.items()) / sum(SIZES[site] for site in values)


def assert_scored_with(run, models):
    """`models` has, for each round, the weight that each site should have been scored with."""
    expected = [mean({site: loss(site, y) for site, y in enumerate(each)}) for each in models]
    assert column(lines(run / "metrics.jsonl"), "site_test_loss") == pytest.approx(expected, rel=1e-5)
    result = result_of(RunFolder(run))
    assert [result.model(site=str(site))["y"].item() for site in range(5)] == pytest.approx(models[-1])


@pytest.mark.parametrize("masks", [{}, SECURE], ids=["clear", "masked"])
def test_ifca_equals_a_plain_loop(ifca, masks):
    with seeded_globals(0, 1, "", "server_init"):
        models = [0.1 * torch.randn(1, dtype=torch.float64).item() for _ in range(2)]

    def best(site):
        return min((0, 1), key=lambda cluster: loss(site, models[cluster]))

    scored = []
    for _ in range(4):
        ends = [{}, {}]
        for site in range(5):
            y = models[best(site)]
            for _ in range(10):
                y -= 0.1 * gradient(site, y)
            ends[best(site)][site] = y
        models = [mean(cluster) for cluster in ends]
        scored.append([models[best(site)] for site in range(5)])
    run = run_quadratics(IFCA, 4, ifca | SITES | masks)
    state = server_state(run)["state"]
    assert [state["first"].item(), state["second"].item()] == pytest.approx(models)
    assert min(models) < -2 < 2 < max(models) == pytest.approx(point(run))
    assert_scored_with(run, scored)


class Apfl(umbel.Algorithm):
    """Each step trains the site's own weights v on the loss at `alpha` v + (1 - `alpha`) w (Deng et al. 2020)."""

    alpha: float = 0.25

    def client_init(self, client):
        return {"own": client.weights}

    def local_step(self, step):
        own = step.memory.get("own", step.state["own"])
        step.memory["own"] = own - step.lr * self.alpha * step.gradient(at=step.weights.lerp(own, self.alpha))
        step.apply(step.gradient())

    def client_update(self, state, delta, client):
        return {"own": client.memory["own"]}, {}

    def scored_weights(self, state, client):
        return client.weights.lerp(state["own"], self.alpha)


def test_apfl_equals_a_plain_loop():
    x, own, scored = 0.0, [0.0] * 5, []
    for _ in range(3):
        ends = {}
        for site in range(5):
            y = x
            for _ in range(10):
                own[site] -= 0.1 * 0.25 * gradient(site, 0.25 * own[site] + 0.75 * y)
                y -= 0.1 * gradient(site, y)
            ends[site] = y
        x = mean(ends)
        scored.append([0.25 * v + 0.75 * x for v in own])
    run = run_quadratics(Apfl, 3, SITES)
    assert point(run) == pytest.approx(x)
    assert_scored_with(run, scored)


def test_a_personal_model_can_be_mixed_with_the_global_one():
    def mixed(self, state, client):
        return client.weights.lerp(client.personal, 0.5)

    kind = variant(umbel.Algorithm, personal_step=lambda self, step: step.apply(step.gradient()), scored_weights=mixed)
    run = run_quadratics(kind, 2, SITES)
    alone = [[b * (1 - (1 - 0.1 * a) ** n) for a, b in zip(CURVATURES, CENTRES, strict=True)] for n in (10, 20)]
    assert_scored_with(run, [[(v + point(run, number)) / 2 for v in alone[number - 1]] for number in (1, 2)])


@pytest.mark.parametrize("name", [IFCA, f"{__name__}:Apfl"], ids=["ifca", "apfl"])
def test_each_resumes_with_compression_and_sites_that_sit_out(ifca, name):
    codecs = {"uplink.codec": "topk", "uplink.fraction": 0.5, "downlink.codec": "qsgd"}
    results = assert_resumes(ifca | RICH | codecs | {"algorithm.name": name, "clients.per_round": 2})
    assert torch.equal(*(flat(dict(result.model(site="site-1").named_parameters())) for result in results))


@pytest.mark.parametrize("name", [IFCA, f"{__name__}:Apfl"], ids=["ifca", "apfl"])
def test_workers_and_client_batches_give_the_same_result(ifca, name):
    changes = ifca | RICH | {"algorithm.name": name, "task.model": None}
    expected = simulate(changes | {"simulation.engine": "local"})
    for other in (
        {"simulation.engine": "fork", "simulation.workers": 2},
        {"task.name": "tests.support.tasks:Stackable"},
    ):
        result = simulate(changes | other)
        torch.testing.assert_close(weights(result), weights(expected))
        assert result.metrics[-1]["site_test_loss"] == pytest.approx(expected.metrics[-1]["site_test_loss"], rel=1e-4)


def test_a_real_site_keeps_the_model_of_its_cluster(ifca, tmp_path):
    files = [write_hospital(name, {}) for name in "ab"]
    for file in files:
        edit(file, {"allow.algorithms": [IFCA]})
    run = submit(files, ifca | {"privacy": None, "clients.holdout": 0.4})
    (own,) = (tmp_path / "a/state/personal").glob("*/a")
    kept = flat(weights(own)).float().sort().values
    assert [torch.equal(kept, model.sort().values) for model in server_state(run.path)["state"].values()].count(
        True
    ) == 1


def test_provider_privacy_keeps_the_loss_from_the_algorithm():
    kind = variant(umbel.Algorithm, client_start=lambda self, state, client: client.weights * client.loss())
    with raises("reads-past-noise", "client.loss"):
        simulate(PROVIDER_DP | {"algorithm.name": kind})


def test_scored_weights_must_be_a_vector():
    with raises("not-a-vector", "scored_weights"):
        simulate(RICH | {"algorithm.name": variant(umbel.Algorithm, scored_weights=lambda *_: None)})
