"""Example-level privacy: each example's gradient, the bound on it, and what a site pays and refuses."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import umbel
from tests.privacy.test_guarantee import sums_before_noise
from tests.support.conflicts import conflict
from tests.support.errors import raises
from tests.support.runs import EXAMPLE_DP, PROVIDER_DP, SEEDED, flat, same_bits, simulate, weights
from tests.support.sites import Line
from tests.support.tasks import SECRET, Blobs
from umbel.common.wire.frames import Status
from umbel.privacy.accounting import Release, epsilon
from umbel.privacy.ledger import Ledger, Void
from umbel.privacy.mechanism import PrivateSum

ONE_FULL_STEP = EXAMPLE_DP | SEEDED | {"privacy.sample_rate": 1.0, "train.steps": 1, "rounds": 1, "clients.count": 1}
ONE_FULL_STEP |= {"evaluate.central": False}
# A divisor under four keeps a simulation from taking many examples at once.
both_backends = pytest.mark.parametrize("divisor", [1, 16], ids=["one-by-one", "vectorised"])


class MeanOfTokens(nn.Module):
    def forward(self, vectors):
        return vectors.mean(1)


class TinyT5(nn.Module):
    def __init__(self):
        from transformers import T5Config, T5ForConditionalGeneration

        super().__init__()
        sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        self.t5 = T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0))

    def forward(self, tokens):
        return self.t5(tokens, decoder_input_ids=tokens[:, :2], use_cache=False).logits[:, -1, :3]


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 9), nn.ReLU(), nn.Linear(9, 3)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same"),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, (3, 2), stride=(2, 1), padding=(1, 0), bias=False),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.Flatten(),
        nn.Linear(60, 3),
    ),
    "embedding": lambda: nn.Sequential(
        nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 8), nn.LayerNorm(8), MeanOfTokens(), nn.Linear(8, 3)
    ),
    "t5": TinyT5,
    "dropout": lambda: nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(72, 3)),
    "spectral": lambda: nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(72, 3))),
    "mixing": lambda: nn.Sequential(nn.BatchNorm2d(2, track_running_stats=False), nn.Flatten(), nn.Linear(72, 3)),
    "batchnorm": lambda: nn.Sequential(nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(72, 3)),
    "renormed": lambda: nn.Sequential(nn.Embedding(20, 3, max_norm=1.0), MeanOfTokens()),
}


class Records(umbel.Task):
    model: str = "mlp"
    count: int = 12
    last_scale: float = 1.0  # of the twelfth example's loss

    def build_model(self):
        return MODELS[self.model]()

    def load(self, split):
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(12, 2, 6, 6, generator=generator) * torch.linspace(0.05, 2, 12).view(-1, 1, 1, 1)
        if self.model in ("embedding", "t5", "renormed"):
            inputs = torch.randint(20, (12, 5), generator=generator)
        columns = inputs, torch.arange(12) % 3, torch.tensor([1.0] * 11 + [self.last_scale])
        return umbel.Data(TensorDataset(*(column[: self.count] for column in columns)))

    def loss(self, model, batch):
        return (cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).mean()


def records(model, divisor=16, **keys):
    task = {"task.name": f"{__name__}:Records", "task.model": model} | {f"task.{k}": v for k, v in keys.items()}
    return ONE_FULL_STEP | task | {"train.batch_size": divisor} | ({"lora.rank": 2} if model == "t5" else {})


@both_backends
@pytest.mark.parametrize("name", ["mlp", "cnn", "embedding", "t5"])
def test_the_clipped_sum_is_that_of_opacuss_gradients(name, divisor, caplog):
    from opacus import GradSampleModule

    changes = records(name, divisor) | ({"lora.targets": ["q", "v"]} if name == "t5" else {})
    context = Line(changes).context
    model = GradSampleModule(copy.deepcopy(context.model).train(), strict=False)
    for module in model.modules():
        module.inplace = False
    context.task.loss(model, context.load("train").examples.tensors).backward()
    gradients = torch.cat([each.grad_sample.flatten(1) for each in model.parameters() if each.requires_grad], dim=1)
    clip = float(gradients.norm(dim=1).median())
    expected = (clip / gradients.norm(dim=1)).clamp(max=1) @ gradients
    with caplog.at_level("INFO", "umbel"):
        (total,) = sums_before_noise(lambda: simulate(changes | {"privacy.clip": clip}))
    assert float((total - expected).norm()) < 1e-4 * float(expected.norm())
    assert ("backend: vectorised" in caplog.text) == (divisor > 1)
    assert "one by one, after" not in caplog.text


@both_backends
@pytest.mark.parametrize(
    ("name", "scale"),
    [
        *((name, 50) for name in ("dropout", "spectral")),
        *((name, scale) for name in ("cnn", "embedding") for scale in (1e6, 1e25, 3e38)),
    ],
)
def test_one_more_example_moves_the_sum_by_at_most_the_clip(name, scale, divisor):
    (fewer,), (more,) = (
        sums_before_noise(lambda count=count: simulate(records(name, divisor, count=count, last_scale=scale)))
        for count in (11, 12)
    )
    assert (0 if scale > 1e30 else 0.49) <= float((more - fewer).norm()) <= 0.5


def test_a_run_is_dp_sgd_with_momentum_in_a_plain_loop(monkeypatch):
    noises = []
    draw = PrivateSum._noise
    monkeypatch.setattr(PrivateSum, "_noise", lambda self: noises.append(draw(self)) or noises[-1].clone())
    changes = records("mlp", 5) | {"rounds": 2, "train.steps": 2, "train.momentum": 0.8, "train.keep_optimizer": True}
    trained = weights(simulate(changes).folder)
    context = Line(changes).context
    model, parameters = context.model, list(context.model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.8)
    for noise in noises:
        total = 0.5 * noise.float()
        for example in context.load("train").examples:
            loss = context.task.loss(model, [each[None] for each in example])
            gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters))
            total += gradient * min(1, 0.5 / gradient.norm())
        for parameter, part in zip(parameters, context.layout.split(total / 5), strict=True):
            parameter.grad = part
        optimizer.step()
    assert len(noises) == 4
    torch.testing.assert_close(flat(trained), flat(model.state_dict()), atol=1e-5, rtol=0)


def test_samples_are_poisson_and_an_empty_one_still_gets_its_noise():
    changes = {**EXAMPLE_DP, "rounds": 1, "clients.count": 1, "evaluate.central": False, "train.steps": 300}
    changes |= {"task.name": "tests.support.tasks:Canaries", "task.count": 20, **SEEDED}
    sizes = torch.tensor([float(total.count_nonzero()) for total in sums_before_noise(lambda: simulate(changes))])
    assert (len(sizes), float(sizes.min())) == (300, 0)
    assert float(sizes.mean()) == pytest.approx(2, abs=0.25)
    assert float(sizes.var()) == pytest.approx(1.6, abs=0.4)


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "steps", "rdp", "pld"),
    [(1, 0.01, 10, 100, 2.101, 1.828), (2, 0.05, 30, 20, 3.051, 2.795), (1.1, 256 / 60000, 7, 2009, 2.597, 2.382)],
)
def test_epsilons_are_the_published_ones(noise, rate, rounds, steps, rdp, pld):
    given = {"noise_multiplier": noise, "sample_rate": rate, "rounds": rounds, "steps": steps, "delta": 1e-5}
    assert umbel.privacy(**given, accountant="rdp")["epsilon"] == pytest.approx(rdp, abs=2e-3)
    assert umbel.privacy(**given)["epsilon"] == pytest.approx(pld, rel=5e-3)


def test_a_run_pays_for_steps_and_resumes_to_the_same_bits():
    changes = EXAMPLE_DP | SEEDED | {"task.model": "dropout", "uplink.codec": "topk", "clients.holdout": 0.2}
    whole = simulate(changes)
    resumed = umbel.resume(simulate(changes | {"rounds": 1}).folder, overrides={"rounds": 3})
    assert same_bits(weights(whole.folder), weights(resumed.folder))
    assert resumed.metrics[-1]["epsilon"] == pytest.approx(epsilon({Release(1.0, 0.2): 9}, delta=1e-5), rel=1e-8)
    assert "train_loss" not in resumed.metrics[-1]


@pytest.mark.parametrize(
    "changes",
    [
        {"secure_aggregation.enabled": True},
        {"strategy.aggregate": "median"},
        {"lora.rank": 4, "rounds": 8},
        {"algorithm.name": "scaffold"},
        {"train.optimizer": "adamw", "train.lr": 0.03, "train.precision": "bfloat16", "train.proximal": 0.01},
    ],
    ids=str,
)
def test_it_learns_beside_other_choices(changes):
    result = simulate(EXAMPLE_DP | SEEDED | {"train.lr": 0.5, "privacy.noise_multiplier": 0.3, "rounds": 6} | changes)
    assert result.metrics[-1]["test_accuracy"] > 0.8


class TwoGradients(umbel.Algorithm):
    def local_step(self, step):
        step.apply(step.gradient() + step.gradient())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (records("mixing"), ("batchnorm-mixes-examples", "'0'")),
        (records("batchnorm"), ("untrained-batchnorm", "'0'")),
        (records("renormed"), ("layer-rescales-rows", "'0'")),
        ({"algorithm.name": f"{__name__}:TwoGradients"}, ("second-gradient",)),
        ({"privacy.noise": "distributed"}, ("invalid-setting", "privacy.noise")),
    ],
)
def test_what_it_cannot_cover_is_refused(changes, expected):
    with raises(*expected):
        simulate(EXAMPLE_DP | changes)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"train.steps": None}, "example-privacy-needs-steps"),
        ({"train.precision": "float16"}, "example-privacy-with-float16"),
        ({"algorithm.name": "fedsam"}, "example-privacy-with-extra-gradients"),
    ],
)
def test_settings_that_it_cannot_pay_for_are_refused(changes, code):
    with conflict(code):
        simulate(EXAMPLE_DP | changes)


@pytest.mark.parametrize("unit", ["client", "provider"])
def test_a_policy_for_a_larger_unit_refuses_it(unit):
    reply = Line(EXAMPLE_DP, policy={"unit": unit, "epsilon": 9.0 if unit == "provider" else None}).join()
    assert (reply.status, reply.reason[:11]) == (Status.REFUSED, "policy.unit")


@pytest.mark.usefixtures("no_time_passes")
def test_a_site_holds_its_total_and_keeps_one_for_each_unit():
    policy = {"unit": "example", "epsilon": 6.0, "reply_seconds": 0.5}
    providers = Line(PROVIDER_DP | {"privacy.noise_multiplier": 8.0}, policy=policy)
    providers.join()
    assert providers.train().status is Status.OK
    line = Line(EXAMPLE_DP, policy=policy, run="1" * 16)
    line.join()
    replies = [line.train(number) for number in range(1, 6)]
    paid = sum(reply.status is Status.OK for reply in replies)
    assert 0 < paid < 5
    assert replies[-1].reason.startswith("policy.epsilon")
    assert (replies[0].examples, replies[0].metrics) == (1, {})
    assert line.train(paid).payload == replies[paid - 1].payload  # a repeat is free, and draws no new noise
    ledger = Ledger(line.settings.ledger_path("hospital"))
    assert ledger.enforced("example") == {Release(1.0, 0.2, steps=3): paid, Release(4.0, 1.0): 1}
    assert ledger.enforced("provider") == {Release(8.0, 0.5): 1}
    assert (ledger.void_for("example"), ledger.void_for("provider")) == ([], [Void.EXAMPLES])


def test_a_real_site_hides_examples_that_fail_and_that_it_has_none(caplog, monkeypatch):
    for run, keys in enumerate([{"task.raising_groups": [0, 1, 2], "task.nan_groups": [3]}, {}]):
        line = Line(EXAMPLE_DP | keys, policy={"unit": "example", "epsilon": 99.0}, run=str(run) * 16)
        if not keys:
            monkeypatch.setattr(Blobs, "load", lambda *_: None)
        line.join()
        assert bool(line.decode(line.train()).isfinite().all())
    assert "adds zero" in caplog.text
    assert SECRET not in caplog.text


class Timed(Blobs):
    def made_up_examples(self):
        return TensorDataset(torch.zeros(1, 12), torch.zeros(1, dtype=torch.long), torch.zeros(1))


@pytest.mark.parametrize(("most", "status"), [(10, Status.OK), (10**7, Status.REFUSED)])
def test_a_site_with_a_fixed_reply_time_rehearses_its_largest_sample(most, status):
    policy = {"unit": "example", "epsilon": 99.0, "reply_seconds": 60, "load_seconds": 0.5, "max_examples": most}
    assert Line(EXAMPLE_DP | {"task.name": f"{__name__}:Timed"}, policy=policy).join().status is status
