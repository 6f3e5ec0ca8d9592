"""Whatever plain PyTorch trains gives the plain loop's result at one site, or is refused by name."""

import collections
import dataclasses
import types
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset
from transformers import BatchEncoding

import umbel
from tests.support.errors import logged, raises
from tests.support.runs import CLIENT_DP, SEEDED, same_bits, weights
from tests.support.zoo import INPUTS, LABELS, REFUSED, WORKING, Zoo, loss_of, scripted, simulate_zoo
from umbel.common.model.attributes import attributes_restored
from umbel.common.model.nested import cloned, to_device

pytestmark = pytest.mark.filterwarnings("ignore")
ALMOST_NO_NOISE = CLIENT_DP | SEEDED | {"privacy.clip": 1.0, "privacy.noise_multiplier": 0.01}
ALMOST_NO_NOISE |= {"privacy.accountant": "rdp"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def plain_loop(name, steps=6):
    model = Zoo(model=name).build_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(INPUTS), LABELS).backward()
        optimizer.step()
    return model


def loaded(name, folder):
    model = Zoo(model=name).build_model()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WORKING)
def test_it_trains_scores_resumes_and_exports_as_a_plain_loop(name, device):
    expected = plain_loop(name)
    close = {"atol": 1e-5 if device == "cpu" else 3e-3, "rtol": 0}  # a GPU's convolutions are in TF32
    whole = simulate_zoo(name, {"train.device": device})
    exported = loaded(name, umbel.export(whole))
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), **close)
    losses = [whole.metrics[-1]["test_loss"], umbel.evaluate(whole)["test_loss"], loss_of(exported)]
    assert losses == pytest.approx([loss_of(expected)] * 3, abs=close["atol"])
    resumed = umbel.resume(simulate_zoo(name, {"rounds": 1, "train.device": device}), overrides={"rounds": 3})
    exact = {"atol": 0, "rtol": 0} if device == "cpu" else close
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), **exact)


@pytest.mark.parametrize("name", WORKING)
def test_it_adapts_by_every_method(name):
    keys = {"adapt.epochs": 1, "adapt.alone_epochs": 1, "adapt.fisher_examples": 2, "adapt.lr": 0.2}
    result = simulate_zoo(name, {"rounds": 1, "clients.holdout": 0.4} | keys)
    row = umbel.adapt(result)["sites"]["site-0"]["scores"]
    assert all(row[method] != row["global"] for method in ("alone", "fine-tune", "freeze-base", "ewc", "distil"))
    exported = loaded(name, umbel.export(result, site="site-0"))
    assert loss_of(exported) == pytest.approx(umbel.evaluate(result, site="site-0")["test_loss"], abs=1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_go_wrong_is_refused_by_name_before_anything_is_written(name):
    with raises(*REFUSED[name][1:], kind=umbel.UsageError):
        simulate_zoo(name)
    assert not list(Path().rglob("config.toml"))


class UnusualBuffers(Zoo):
    def build_model(self):
        model = nn.Sequential(nn.Linear(8, 3))
        if self.model == "nan":
            model.register_buffer("kept", torch.tensor([[torch.nan, 1], [torch.inf, 2]]).T)
        elif self.model == "minimum":
            model.append(torch.ao.quantization.MinMaxObserver())
        elif self.model.startswith("observers"):
            model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
            model = torch.ao.quantization.prepare_qat(model)
            if self.model == "observers-run-once":
                model(INPUTS)
        return model


@pytest.mark.parametrize("sites", [1, 5])
def test_a_buffer_that_stays_nan_changes_nothing_and_survives_a_resume(sites):
    changes = {"clients.count": sites}
    begun = simulate_zoo("nan", changes | {"rounds": 1}, UnusualBuffers)
    trained = weights(umbel.resume(begun, overrides={"rounds": 3}).folder)
    torch.testing.assert_close(trained.pop("kept"), UnusualBuffers(model="nan").build_model().kept, equal_nan=True)
    assert same_bits(trained, weights(simulate_zoo("none", changes, UnusualBuffers).folder))


@pytest.mark.parametrize(
    ("name", "code", "buffer"),
    [("minimum", "buffer-starts-non-finite", "1.min_val"), ("observers", "buffer-resized", "weight_fake_quant.scale")],
)
def test_an_observer_that_has_seen_nothing_is_refused_by_name(name, code, buffer):
    with raises(code, buffer, kind=umbel.UsageError):
        simulate_zoo(name, {"clients.count": 3}, UnusualBuffers)
    assert not list(Path().rglob("config.toml"))


def test_observers_train_after_the_remedy():
    metrics = simulate_zoo("observers-run-once", {"clients.count": 3}, UnusualBuffers).metrics
    assert metrics[-1]["test_loss"] < metrics[0]["test_loss"]


def test_state_that_only_training_reads_is_warned_of_and_a_kept_activation_is_not(caplog):
    simulate_zoo("kept-activation")
    assert "state_dict" not in caplog.text
    simulate_zoo("counter")
    assert "Training depends on calls" in caplog.text


def test_an_export_that_would_not_load_is_refused():
    with raises("export-not-tensor", "_extra_state"):
        umbel.export(simulate_zoo("versioned"))


@pytest.mark.parametrize("changes", [{"train.optimizer": "adamw"}, {"train.precision": "float16"}])
def test_a_float16_model_trains_in_float32_and_by_the_first_conventions_with_plain_sgd_alone(changes):
    assert simulate_zoo("half", changes).metrics[-1]["train_loss"] > 0
    assert simulate_zoo("half").metrics[-1]["test_loss"] == pytest.approx(loss_of(plain_loop("half")), abs=0.01)
    with raises("float16-weights", "head.weight"):
        simulate_zoo("half", changes | {"conventions": 1})


class Ages(Zoo):
    """Targets so large that float16's first loss scale overflows. The loss takes its batch apart."""

    def load(self, split):
        return umbel.Data([{"inputs": row, "ages": 50 + 10 * row[:3]} for row in INPUTS])

    def loss(self, model, batch):
        return mse_loss(model(batch.pop("inputs").mul_(0.5)).float(), batch.pop("ages"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ["fedavg", "fedsam"])
def test_float16_takes_every_step_of_a_short_round(algorithm, device):
    changes = {"train.lr": 0.05, "algorithm.name": algorithm, "train.device": device}
    full, half = (simulate_zoo("rebound-buffer", changes | {"train.precision": p}, Ages) for p in ("full", "float16"))
    torch.testing.assert_close(weights(half.folder), weights(full.folder), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("name", ["spectral-norm", "old-spectral-norm"])
def test_under_privacy_spectral_norm_divides_by_the_largest_singular_value(name):
    result = simulate_zoo(name, ALMOST_NO_NOISE | {"rounds": 6})
    model = loaded(name, umbel.export(result))
    assert loss_of(model) == pytest.approx(result.metrics[-1]["test_loss"], abs=1e-5)
    assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(1, abs=0.01)


def test_under_privacy_other_statistics_are_refused_or_warned_of(caplog):
    with raises("untrained-instance-norm", "'1'"):
        simulate_zoo("instance-norm", ALMOST_NO_NOISE)
    simulate_zoo("spectral-norm", ALMOST_NO_NOISE)
    assert "buffer" not in caplog.text
    simulate_zoo("rebound-buffer", ALMOST_NO_NOISE)
    assert "changes the buffer mean" in caplog.text


ADAPTED = [
    ("conv1d", ["1"], {}),
    ("conv1d", ["1"], {"lora.adapters": 2}),
    ("conv1d", ["1"], {"lora.dora": True}),
    ("conv2d", ["1"], {"strategy.aggregate": "lora-svd"}),
    ("conv3d", ["1"], {"strategy.aggregate": "lora-svd"}),
    ("dilated", ["1"], {}),
    ("circular", ["1"], {}),
    ("grouped", ["1"], {"strategy.aggregate": "lora-svd"}),
    ("embedding", ["words"], {"strategy.aggregate": "lora-svd"}),
    ("embedding", ["words"], {"lora.freeze_a": True}),
    ("embedding", ["words"], {"lora.dora": True}),
    ("transformer-layer", ["linear1", "linear2"], {}),
    ("transformer-layer", ["self_attn"], {"strategy.aggregate": "lora-svd"}),
    ("transformer", ["self_attn", "linear1"], {"lora.freeze_a": True}),
    ("weight-norm", ["0"], {}),
    ("old-weight-norm", ["0"], {}),
    ("pruned", ["0"], {}),
    ("subclass", ["0"], {}),
]
NO_MERGE = {"grouped", "weight-norm", "old-weight-norm", "pruned", "subclass"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "targets", "changes"), ADAPTED, ids=str)
def test_adapters_on_every_kind_of_layer_learn_resume_and_export(name, targets, changes, device):
    changes = changes | {"lora.rank": 2, "lora.targets": targets, "train.lr": 0.5, "train.device": device}
    result = simulate_zoo(name, changes)
    said = pytest.approx(result.metrics[-1]["test_loss"], abs=1e-5 if device == "cpu" else 3e-3)
    assert result.metrics[-1]["test_loss"] < result.metrics[0]["test_loss"] - 1e-4
    resumed = umbel.resume(simulate_zoo(name, changes | {"rounds": 1}), overrides={"rounds": 3})
    assert device != "cpu" or same_bits(weights(resumed.folder), weights(result.folder))
    out = umbel.export(result)
    model = peft.PeftModel.from_pretrained(loaded(name, out / "base"), out / "adapter", torch_device="cpu")
    assert cross_entropy(model.eval()(INPUTS.clone().requires_grad_()), LABELS).item() == said
    if name in NO_MERGE:
        with raises("adapter-cannot-merge", targets[0], "--merged"):
            umbel.export(result, merged=True)
    else:
        assert loss_of(loaded(name, umbel.export(result, merged=True))) == said


@pytest.mark.parametrize(
    ("name", "changes", "code", "named"),
    [
        ("lstm", {"lora.targets": ["lstm"]}, "layer-takes-no-adapter", "lstm"),
        ("transformer-layer", {"lora.targets": ["out_proj"]}, "layer-takes-no-adapter", "out_proj"),
        (
            "transformer-layer",
            {"lora.targets": ["self_attn"], "lora.dora": True},
            "layer-unsuited-to-lora",
            "lora.dora",
        ),
        ("embedding", {"lora.targets": ["words"], "lora.adapters": 2}, "layer-unsuited-to-lora", "words"),
        ("grouped", {"lora.targets": ["1"], "lora.rank": 3}, "layer-unsuited-to-lora", "2"),
    ],
)
def test_a_layer_that_takes_no_such_adapter_is_named(name, changes, code, named):
    with raises(code, named):
        simulate_zoo(name, {"lora.rank": 2} | changes)


def test_a_layer_that_lora_leaves_untrained_is_warned_of(caplog):
    simulate_zoo("conv1d", {"lora.rank": 2})
    assert logged(caplog, "layers-without-adapter")
    simulate_zoo("weight-read", {"lora.rank": 2})
    assert "adapter of body got no gradient" in caplog.text


class Fields(dict):
    inputs = property(lambda self: self["inputs"])


@dataclasses.dataclass(frozen=True)
class Record:
    inputs: torch.Tensor
    note: str = "kept"


class Graph:
    def __init__(self, inputs):
        self.inputs = inputs

    def to(self, device):
        return Graph(self.inputs.to(device))


BATCHES = {
    "dict-subclass": lambda inputs: Fields(inputs=inputs),
    "encoding": lambda inputs: BatchEncoding({"inputs": inputs}),
    "named-tuple": collections.namedtuple("Pair", "inputs"),
    "dataclass": Record,
    "own-to": Graph,
    "namespace": lambda inputs: types.SimpleNamespace(inputs=inputs),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_keeps_its_type_and_is_moved_without_changing_the_original(kind):
    batch = BATCHES[kind](INPUTS)
    moved = to_device({"nested": [batch]}, torch.device("meta"))["nested"][0]
    assert type(moved) is type(batch) is type(cloned(batch))
    assert (moved.inputs.is_meta, batch.inputs.is_meta) == (True, False)


class Tabled(Zoo):
    """Its own members have the names of Umbel's helpers and of a script's parts."""

    build_optimizer: str = "mine"
    table = property(lambda self: TensorDataset(INPUTS, LABELS))

    def load(self, split):
        return umbel.Data(self.table)

    def batch(self, examples, indices, *, training):
        return Fields(inputs=INPUTS[indices], labels=LABELS[indices])

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch.inputs), batch["labels"])


def test_a_plain_tasks_own_members_keep_their_meaning():
    result = simulate_zoo("tied", {"task.build_optimizer": "theirs"}, Tabled)
    assert result.metrics[-1]["test_loss"] == pytest.approx(loss_of(plain_loop("tied")), abs=1e-5)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.last = torch.zeros(1)

    def forward(self, inputs):
        self.last = inputs.detach()
        return inputs @ self.weight.T


@pytest.mark.parametrize("convert", [lambda model: model, scripted], ids=["plain", "scripted"])
def test_what_a_module_keeps_of_one_providers_batch_is_gone_before_the_next(convert):
    model = convert(nn.Sequential(Remembering()))
    (layer,) = model.children()
    weight = layer.weight
    with attributes_restored(model):
        model(INPUTS)
        assert torch.equal(layer.last, INPUTS)
    assert (layer.last.tolist(), layer.weight is weight) == ([0], True)
